"""Two switches for work on the kernels. Both are read when a call is first prepared."""

import hashlib
import os
from ast import literal_eval
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

Config = TypeVar("Config", bound=Any)

NAMES = {
    "decode",
    "clusters",
    "prefill",
    "costs",
    "combine",
    "mla",
    "mla_costs",
    "backward",
    "jobs",
    "early_keys",
    "write_cache",
    "merge",
}
NAMES |= {"append", "triton_append_rows"}
NAMES |= {f"triton_{name}" for name in ("attend_tiles", "attend_stream_k", "assign_splits", "combine", "write_rows")}
NAMES |= {f"triton_{name}" for name in ("merge_rows", "differentiate_queries", "differentiate_keys")}
NAMES |= {"triton_classify", "triton_differentiate_mask"}


def overridden(kernel: str, config: Config) -> Config:
    """With `ATTN_OPS_CONFIG` applied: entries like `prefill.block_keys=64`, separated by commas."""
    changes = {}
    for entry in filter(None, os.environ.get("ATTN_OPS_CONFIG", "").split(",")):
        target, _, value = entry.strip().partition("=")
        name, _, field = target.partition(".")
        if not (name and field and value):
            raise ValueError(f"ATTN_OPS_CONFIG has {entry!r}, but each entry must be KERNEL.FIELD=VALUE")
        if name not in NAMES | {kernel}:
            raise ValueError(f"ATTN_OPS_CONFIG has {entry!r}, but the kernels are {', '.join(sorted(NAMES))}")
        if name != kernel:
            continue
        if field not in (known := [f.name for f in fields(config)]):
            raise ValueError(f"ATTN_OPS_CONFIG has {entry!r}, but the fields of {kernel} are {', '.join(known)}")
        changes[field] = literal_eval(value)
    return replace(config, **changes) if changes else config


def dump(kernel: str, config: object, files: dict[str, str | bytes]) -> None:
    """Writes a built kernel's files, given by suffix, into `ATTN_OPS_DUMP_DIR` if that is set."""
    if not (folder := os.environ.get("ATTN_OPS_DUMP_DIR")):
        return
    Path(folder).mkdir(parents=True, exist_ok=True)
    stem = f"{kernel}-{hashlib.sha256(repr(config).encode()).hexdigest()[:8]}"
    for suffix, content in files.items():
        Path(folder, f"{stem}.{suffix}").write_bytes(content.encode() if isinstance(content, str) else content)

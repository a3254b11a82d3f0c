"""Prefill, decode and paged attention as `torch.library` ops. Importing this package registers `torch.ops.attn`."""

from importlib import import_module
from types import ModuleType

from attn_ops import _ops  # noqa: F401
from attn_ops._api import (
    append,
    decode,
    decode_with_lse,
    dropout_mask,
    merge,
    paged,
    paged_into,
    paged_with_lse,
    prefill,
    prefill_with_lse,
    write_cache,
)
from attn_ops._explain import explain

__version__ = "0.2.0"

__all__ = [
    "append",
    "decode",
    "decode_with_lse",
    "dropout_mask",
    "explain",
    "merge",
    "paged",
    "paged_into",
    "paged_with_lse",
    "prefill",
    "prefill_with_lse",
    "write_cache",
]


def __getattr__(name: str) -> ModuleType:
    """`attn_ops.compat` and `attn_ops.serving` need no import of their own, and cost nothing until they are used."""
    if name in ("compat", "serving"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""The table of options. Schemas, checks, DTensor rules and a problem's features all follow from it.

An option fails closed: every kernel declines a call that uses it, until the kernel lists it as supported.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from attn_ops._require import FLOAT_DTYPES, FP8_DTYPES, INDEX_DTYPES, need_dtype, need_shape, wrong_shape

if TYPE_CHECKING:
    from attn_ops._calls.writes import Write
    from attn_ops._problem import Problem

BACKEND_NAMES = ("auto", "cuda", "triton", "torch", "flash")
MAX_DRAFT = 64

PREFILL, CACHED = ("prefill",), ("decode", "paged")
ATTENTION, CACHE_USERS = (*PREFILL, *CACHED), (*CACHED, "write_cache")

# Checks take the option's name, its value and the call. Fakes run them too, so they read no tensor's values.


def _finite(name: str, value: float, p: "Problem") -> None:
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value}, but must be finite")


def _window(name: str, value: int, p: "Problem") -> None:
    if value < -1:
        raise ValueError(f"{name} is {value}, but must be 0 or more, or -1 for no bound")
    if type(value) is int and value >= 2**63:
        raise ValueError(f"{name} is {value}, but must fit in 64 bits")


def _cap(name: str, value: float, p: "Problem") -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} is {value}, but must be positive and finite, or 0 for no cap")


def _slopes(name: str, t: Tensor, p: "Problem") -> None:
    need_dtype(name, t, (torch.float32,))
    need_shape(name, t, "[H] or [B, H]", (p.heads,), (p.batch, p.heads))


def _float_per_head(name: str, t: Tensor, p: "Problem") -> None:
    if not t.is_floating_point():
        raise TypeError(f"{name} has dtype {t.dtype}, but must have a float dtype")
    need_shape(name, t, "[H]", (p.heads,))


def index_per_sequence(name: str, t: Tensor, p: "Problem") -> None:
    need_dtype(name, t, INDEX_DTYPES)
    need_shape(name, t, "[B]", (p.batch,))


def probability(name: str, value: float, p: object = None) -> None:
    if not 0 <= value < 1:
        raise ValueError(f"{name} is {value}, but must be at least 0 and below 1")


def one_int64(name: str, t: Tensor, p: object = None) -> None:
    need_dtype(name, t, (torch.int64,))
    if t.numel() != 1:
        raise wrong_shape(name, t, "a tensor of one element")


def _fp8_scale(name: str, t: Tensor, call: "Problem | Write") -> None:
    if call.stored_dtype not in FP8_DTYPES:
        raise ValueError(f"{name} was given for a {call.stored_dtype} cache, but is for fp8 caches only")
    need_dtype(name, t, (torch.float32,))
    if t.numel() != 1 and (t.numel() != call.kv_heads or call.kv_heads not in t.shape):
        raise wrong_shape(name, t, f"a tensor of 1 or Hk = {call.kv_heads} elements")


def _draft_mask(name: str, t: Tensor, p: "Problem") -> None:
    need_dtype(name, t, (torch.bool,))
    if t.ndim != p.q.ndim - 1 or t.shape[:-1] != p.q.shape[:-2] or t.shape[-1] > MAX_DRAFT:
        raise wrong_shape(name, t, f"q.shape[:-2] = {list(p.q.shape[:-2])} and then N <= {MAX_DRAFT}")
    conflicts = {
        "causal=False": not p.causal,
        "alibi_slopes": p.alibi_slopes is not None,
        "q_positions": p.q_positions is not None,
    }
    for other, given in conflicts.items():
        if given:
            raise ValueError(f"{name} was given with {other}, but cannot be combined with it")


def _key_ranges(name: str, t: Tensor, p: "Problem") -> None:
    need_dtype(name, t, INDEX_DTYPES)
    need_shape(name, t, "q.shape[:-2] + (2,)", (*p.q.shape[:-2], 2))


def _attn_mask(name: str, t: Tensor, p: "Problem") -> None:
    if p.packed:
        raise ValueError(f"{name} was given with cu_seqlens_q, but is for dense calls only. Use key_ranges")
    need_dtype(name, t, (torch.bool, *FLOAT_DTYPES))
    full = (p.batch, p.heads, p.max_q_len, p.capacity)
    if t.ndim > 4 or any(size != 1 and size != whole for size, whole in zip(t.shape, full[4 - t.ndim :], strict=True)):
        raise wrong_shape(name, t, f"one that broadcasts to [B, H, Sq, Sk] = {list(full)}")


def backend_name(name: str, value: str, p: object = None) -> None:
    if value not in BACKEND_NAMES:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(BACKEND_NAMES)}")


# A sharding gives the dimensions of a value that follow the sequences and the heads; see _axes.py.


def _whole(value: Any) -> dict[str, int]:
    return {}


def _by_sequence(t: Tensor) -> dict[str, int]:
    return {"batch": 0}


def _by_head(t: Tensor) -> dict[str, int]:
    return {"batch": 0, "heads": 1} if t.ndim == 2 else {"heads": 0}


def _by_kv_head(t: Tensor) -> dict[str, int]:
    return {"heads": t.shape.index(max(t.shape))} if t.numel() > 1 else {}


def _unless_broadcast(t: Tensor) -> dict[str, int]:
    dims = {"batch": t.ndim - 4, "heads": t.ndim - 3}
    return {kind: dim for kind, dim in dims.items() if dim >= 0 and t.shape[dim] != 1}


class Option(NamedTuple):
    type: str  # as a schema spells it
    default: Any
    ops: tuple[str, ...]
    check: Callable[[str, Any, Any], None] | None = None  # of any value but None
    sharding: Callable[[Any], dict[str, int]] | None = None  # without one, DTensors refuse it and vmap loops

    def is_used(self, value: Any) -> bool:
        return value is not None and (self.default is None or value != self.default)


OPTIONS: dict[str, Option] = {}


def option(*columns: Any) -> Any:
    return Option(*columns)


class Options:
    """Rows are in the schemas' order, which exported programs record: add new ones at the end."""

    scale: float | None = option("float?", None, ATTENTION, _finite, _whole)
    causal: bool = option("bool", True, ATTENTION, None, _whole)
    window_left: int = option("SymInt", -1, ATTENTION, _window, _whole)
    window_right: int = option("SymInt", -1, ATTENTION, _window, _whole)
    softcap: float = option("float", 0.0, ATTENTION, _cap, _whole)
    alibi_slopes: Tensor | None = option("Tensor?", None, ATTENTION, _slopes, _by_head)
    sinks: Tensor | None = option("Tensor?", None, ATTENTION, _float_per_head, _by_head)
    seq_starts: Tensor | None = option("Tensor?", None, ATTENTION, index_per_sequence, _by_sequence)
    q_positions: Tensor | None = option("Tensor?", None, ATTENTION, index_per_sequence, _by_sequence)
    seq_ends: Tensor | None = option("Tensor?", None, PREFILL, index_per_sequence, _by_sequence)
    dropout_p: float = option("float", 0.0, PREFILL, probability)  # every rank would drop the same weights
    dropout_seed: Tensor | None = option("Tensor?", None, PREFILL, one_int64, _whole)
    k_scale: Tensor | None = option("Tensor?", None, CACHE_USERS, _fp8_scale, _by_kv_head)
    v_scale: Tensor | None = option("Tensor?", None, CACHE_USERS, _fp8_scale, _by_kv_head)
    cache_dtype: torch.dtype | None = option("ScalarType?", None, CACHE_USERS, None, _whole)
    draft_mask: Tensor | None = option("Tensor?", None, CACHED, _draft_mask, _by_sequence)
    batch_invariant: bool = option("bool", False, ATTENTION, None, _whole)
    backend: str = option("str", "auto", ATTENTION, backend_name, _whole)
    key_ranges: Tensor | None = option("Tensor?", None, ATTENTION, _key_ranges, _by_sequence)
    attn_mask: Tensor | None = option("Tensor?", None, PREFILL, _attn_mask, _unless_broadcast)


# The rows move to OPTIONS and leave their defaults behind, for the problems that inherit from the class.
for _name, _row in list(vars(Options).items()):
    if isinstance(_row, Option):
        OPTIONS[_name] = _row
        setattr(Options, _name, _row.default)


@cache
def options_of(op: str) -> dict[str, Option]:
    return {name: row for name, row in OPTIONS.items() if op in row.ops}

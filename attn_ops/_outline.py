"""An attention call with its lengths rounded up, so that a growing sequence seldom needs anything prepared anew.

Kernels divide their work on the device, so what was chosen and planned for some length also serves a slightly shorter
one. Checks, backend, config and grid follow from the outline. The exact sizes and strides go into each launch.
"""

from collections.abc import Hashable
from math import gcd
from typing import Any, NamedTuple

from attn_ops._options import OPTIONS
from attn_ops._problem import Problem

# Any other argument keeps both lengths exact, until it is listed here as having no dimension along them.
_ALONG_NEITHER = {
    *("op", "with_lse", "q", "k", "v", "out", "block_table", "cu_seqlens_q", "cu_seqlens_k", "seq_lens"),
    *("seq_starts", "seq_ends", "q_positions", "alibi_slopes", "sinks", "k_scale", "v_scale", "dropout_seed"),
    *(name for name, option in OPTIONS.items() if not option.type.startswith("Tensor")),
}
_ALONG_QUERIES_ONLY = {"draft_mask", "key_ranges"}

FEW_QUERIES = 64  # up to here, each count may have tiles of its own shape
QUERY_STEP = 32  # no more than most tiles have, so that their number hardly changes
MOST_ELEMENTS = 2**29  # of q; rounding must not take its rows past their limit


class Bounds(NamedTuple):
    max_q_len: int
    capacity: int
    rounded: dict[str, tuple[int, int]]  # for each tensor whose length was: its axis, and that length


def _may_round_queries(p: Problem, count: int) -> bool:
    """Not where plans count on each sequence's number of them, or would take a decode step for a chunk."""
    if p.out is not None or p.q.numel() >= MOST_ELEMENTS:
        return False
    return p.op == "prefill" if p.cu_seqlens_q is None else count > 2 * p.cu_seqlens_q.numel()


def round_keys(count: int) -> int:
    """Up, to 4 significant bits. The limit of 2**30 is itself round."""
    return count + -count % max(32, 1 << count.bit_length() >> 4)


def rows_are_aligned(strides: tuple[int, ...], itemsize: int) -> bool:
    return gcd(*strides[:-1]) * itemsize % 16 == 0


def bounds_of(p: Problem, backend: str) -> Bounds:
    """The call may not have been checked yet."""
    arguments, table, rounded = p.__dict__, p.block_table, {}
    if others := arguments.keys() - _ALONG_NEITHER:
        others = {name for name in others if arguments[name] is not None}
    if backend == "flash":  # what it takes depends on the exact lengths
        others.add("backend")
    q_axis, k_axis = 1 if p.cu_seqlens_q is None else 0, 1 if p.cu_seqlens_k is None else 0
    q_shape, k_strides, v_strides = p.q.shape, p.k.stride(), p.v.stride()
    queries = q_len = q_shape[q_axis] if len(q_shape) == 3 + q_axis else 1
    keys = k_len = p.v.shape[k_axis] if len(v_strides) == 3 + k_axis else 1

    if q_len > FEW_QUERIES and not others and _may_round_queries(p, q_len):
        queries, rounded["q"] = q_len + -q_len % QUERY_STEP, (q_axis, q_len)
    if table is not None:
        keys *= (width := table.shape[1] if table.ndim == 2 else 1)
        growing = {"block_table": (1, width)} if width > 1 else {}
    else:  # what can read keys that are not rows depends on their exact number
        in_rows = k_len > 1 and len(k_strides) == len(v_strides) and k_strides[-1] == v_strides[-1] == 1
        growing = dict.fromkeys("kv", (k_axis, k_len)) if in_rows else {}
    if not growing or not others <= _ALONG_QUERIES_ONLY:
        return Bounds(queries, keys, rounded)
    if p.op == "prefill" and k_len == q_len:  # a plan tells a whole prompt by the two being equal
        return Bounds(queries, queries, rounded | growing)
    return Bounds(queries, round_keys(keys), rounded | growing)


def outline_signature(p: Problem, bounds: Bounds, signature: tuple) -> Hashable:
    """Calls that share it pass or fail their checks alike, as those compare lengths only with each other."""
    names, *parts = signature
    for name, (axis, length) in bounds.rounded.items():
        (*shape,), strides, dtype, device, misalignment = parts[at := names.index(name)]
        shape[axis] -= length
        if p.op == "decode":  # a cache's strides don't grow, and TMA reads it in runs of 8 keys
            shape.append(length % 8 == 0)
        elif name == "block_table" or rows_are_aligned(strides, dtype.itemsize):  # others' strides may
            strides = strides[axis], strides[-1]
        parts[at] = name, *shape, strides, dtype, device, misalignment
    return bounds.max_q_len, bounds.capacity, names, *parts


class Outline(Problem):
    """A checked call, whose `max_q_len`, `tokens` and `capacity` are upper bounds."""

    __slots__ = ("capacity", "max_q_len")

    def __init__(self, p: Problem, bounds: "Bounds | Outline") -> None:
        self.__dict__ = p.__dict__
        self.max_q_len, self.capacity = bounds.max_q_len, bounds.capacity  # type: ignore[misc]

    def replace(self, **changes: Any) -> "Outline":
        return Outline(super().replace(**changes), self)

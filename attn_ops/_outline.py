"""An attention call with its lengths rounded up, so that a growing sequence seldom needs anything prepared anew.

Kernels divide their work on the device, so what was chosen and planned for some length also serves a slightly shorter
one. Checks, backend, config and grid follow from the outline. The exact sizes and strides go into each launch.
"""

from collections.abc import Hashable
from math import gcd
from typing import Any

from torch import Tensor

from attn_ops._problem import NOT_TENSORS, Problem, describe

# An option that is a tensor keeps both lengths exact, until it is listed here as having no dimension along them.
_INPUTS = {"q", "k", "v", "out", "block_table", "cu_seqlens_q", "cu_seqlens_k", "seq_lens"}
_BY_SEQUENCE_OR_HEAD = {"seq_starts", "seq_ends", "q_positions", "alibi_slopes", "sinks", "k_scale", "v_scale"}
_ALONG_NEITHER = {*_INPUTS, *_BY_SEQUENCE_OR_HEAD, "dropout_seed"}
_NOT_ALONG_KEYS = {*_ALONG_NEITHER, "draft_mask", "key_ranges"}

FEW_QUERIES = 64  # up to here, each count may have tiles of its own shape
QUERY_STEP = 32  # no more than most tiles have, so that their number hardly changes
MOST_ELEMENTS = 2**29  # of q; rounding must not take its rows past their limit


def _rounded_keys(count: int) -> int:
    """To 4 significant bits. The limit of 2**30 is itself round."""
    return count + -count % max(32, 1 << count.bit_length() >> 4)


def _loosely(t: Tensor, axis: int, length: int) -> Hashable:
    """As `describe`, with `axis` counted from `length`. Other strides may grow with it, if that misaligns no row."""
    shape, strides = [*t.shape], t.stride()
    shape[axis] -= length
    if len(shape) == 2 or gcd(*strides[:-1]) * t.itemsize % 16 == 0:  # a table's rows need no alignment
        strides = strides[axis], strides[-1]
    return *shape, strides, t.dtype, t.device, t.data_ptr() % 16


class Outline(Problem):
    """`max_q_len`, `tokens` and `capacity` are upper bounds. It may be made before the call's checks have run."""

    __slots__ = ("_axes", "capacity", "max_q_len")

    def __init__(self, **arguments: Any) -> None:
        self.__dict__ = arguments
        self._axes: dict[str, tuple[int, int]] = {}  # for each tensor with a rounded length: its axis, and that length
        q, k, v, table = self.q, self.k, self.v, self.block_table
        tensors = {name for name, value in arguments.items() if type(value) not in NOT_TENSORS}
        q_axis, k_axis = int(self.cu_seqlens_q is None), int(self.cu_seqlens_k is None)
        q_len = q.shape[q_axis] if q.ndim == 3 + q_axis else 1
        k_len = v.shape[k_axis] if v.ndim == 3 + k_axis else 1
        width = table.shape[1] if table is not None and table.ndim == 2 else 1
        self.max_q_len, self.capacity = q_len, k_len * width  # type: ignore[misc]

        if tensors <= _ALONG_NEITHER and self._may_round_queries(q_len):
            self.max_q_len = q_len + -q_len % QUERY_STEP  # type: ignore[misc]
            self._axes["q"] = q_axis, q_len
        if not tensors <= _NOT_ALONG_KEYS:
            return
        if table is not None and width > 1:
            self._axes["block_table"] = 1, width
        elif table is None and k_len > 1 and k.ndim == v.ndim and k.stride(-1) == v.stride(-1) == 1:
            self._axes["k"] = self._axes["v"] = k_axis, k_len
        else:
            return
        is_prompt = self.op == "prefill" and k_len == q_len  # which a plan tells by the two being equal
        self.capacity = self.max_q_len if is_prompt else _rounded_keys(k_len * width)  # type: ignore[misc]

    def replace(self, **changes: Any) -> "Outline":
        """With the same bounds."""
        changed = Outline(**(self.__dict__ | changes))
        changed.max_q_len, changed.capacity = self.max_q_len, self.capacity  # type: ignore[misc]
        return changed

    def _may_round_queries(self, count: int) -> bool:
        """Not where plans count on each sequence's number of them, or would take a decode step for a chunk."""
        if count <= FEW_QUERIES or self.out is not None or self.q.numel() >= MOST_ELEMENTS:
            return False
        return self.op == "prefill" if self.cu_seqlens_q is None else count > 2 * self.cu_seqlens_q.numel()

    def signature(self) -> Hashable:
        """Calls that share it pass or fail their checks alike, as those compare lengths only with each other."""
        arguments, axes = self.__dict__, self._axes
        exact = describe([value for name, value in arguments.items() if name not in axes])
        loose = [_loosely(arguments[name], *axis) for name, axis in axes.items()]
        # A cache's strides don't grow, and what can read it depends on them, and on whether it ends in a run of 8.
        cache = self.op == "decode" and (self.k.stride(), self.v.stride(), "v" in axes and axes["v"][1] % 8 == 0)
        is_latent = self.k.data_ptr() == self.v.data_ptr()
        return (self.max_q_len, self.capacity, *arguments, *axes, *exact, *loose, cache, is_latent)


def outline_of(p: Problem, backend: str) -> Problem:
    """What `flash` takes depends on the exact lengths."""
    return p if backend == "flash" else Outline(**p.__dict__)

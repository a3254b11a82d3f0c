"""Keeps a graph's padding rows out of caches whose slots don't come from its step.

A step's own slots are -1 there. Slots that come from an input hold zeros or an earlier step's, and no value suits every
input: -1 is a bad token or length. So the write itself is intercepted, while the graph is recorded.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from attn_ops._ops.schemas import ARGUMENT_TYPES
from attn_ops._torch_private import intercepting_ops

Result = TypeVar("Result")

# Each op's arguments, in order. Compiled code calls the private ones.
_WRITES = {
    getattr(torch.ops.attn, name).default: list(ARGUMENT_TYPES[name])
    for name in ("write_cache", "_write_cache_placed", "append", "_append_placed")
}


class PaddedCall(Generic[Result]):
    """`call`, in which no write to a cache stores a padding row. At the first call, every row must be padding."""

    def __init__(self, call: Callable[[], Result], step_slots: Sequence[Tensor]) -> None:
        self._call, self._step_slots = call, step_slots
        self._first, self._masks = True, False

    def __call__(self) -> Result:
        if not (self._first or self._masks):
            return self._call()
        with intercepting_ops(self._run_op):
            result = self._call()
        self._first = False
        return result

    def _run_op(self, op: Any, args: tuple, options: dict[str, Any]) -> Any:
        if names := _WRITES.get(op):
            args = tuple(self._without_padding(dict(zip(names, args, strict=False))).values())
        elif "k" in options and args and args[0] in _WRITES:  # a graph that was not lowered wraps it in another op
            options = self._without_padding(options)
        return op(*args, **options)

    def _without_padding(self, write: dict[str, Any]) -> dict[str, Any]:
        own, k, slots, offsets = self._step_slots[0], write["k"], write.get("slots"), write.get("cu_seqlens")
        if slots is not None:
            return write | {"slots": self._masked(slots)}
        if (rows := k.shape[:-2].numel()) != len(own):
            raise ValueError(
                f"function appends {rows} rows in a step of {len(own)}, so those of padding cannot be told apart. "
                "Give slots in place of seq_lens"
            )
        self._masks = True
        if offsets is not None:  # padding comes last, and is left outside every sequence
            return write | {"cu_seqlens": offsets.clamp(max=(own >= 0).sum())}
        each = rows // len(k)  # tokens before a sequence's start are skipped
        return write | {"seq_lens": write["seq_lens"].masked_fill(own[::each] < 0, -each)}

    def _masked(self, slots: Tensor) -> Tensor:
        own = self._step_slots[0]
        if any(slots.is_set_to(t) for t in self._step_slots):
            return slots
        if slots.shape == own.shape:
            self._masks = True
            return slots.masked_fill(own < 0, -1)
        if self._first and (slots >= 0).any():
            raise ValueError(
                f"function writes to slots of shape {list(slots.shape)} in a step of {len(own)} rows, so those "
                "of padding cannot be told apart. Give one slot for each row, or -1 for rows where step.slots is -1"
            )
        return slots

"""Keeps a graph's padding rows out of caches whose slots don't come from its step.

A step's own slots are -1 there. Slots that come from an input hold zeros or an earlier step's, and no value suits every
input: -1 is a bad token or length. So the write itself is intercepted, while the graph is recorded.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from attn_ops._torch_private import intercepting_ops

Result = TypeVar("Result")

# Where `slots` is among the arguments. Compiled code calls the second op.
_SLOTS = {torch.ops.attn.write_cache.default: 4, torch.ops.attn._write_cache_placed.default: 7}


class PaddedCall(Generic[Result]):
    """`call`, in which no `write_cache` stores a padding row. At the first call, every row must be padding."""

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
        if (place := _SLOTS.get(op)) is not None:
            args = (*args[:place], self._masked(args[place]), *args[place + 1 :])
        elif "slots" in options and args and args[0] in _SLOTS:  # a graph that was not lowered wraps it in another op
            options = options | {"slots": self._masked(options["slots"])}
        return op(*args, **options)

    def _masked(self, slots: Tensor) -> Tensor:
        own = self._step_slots[0]
        if any(slots.is_set_to(t) for t in self._step_slots):
            return slots
        if slots.shape == own.shape:
            self._masks = True
            return slots.masked_fill(own < 0, -1)
        if self._first and (slots >= 0).any():
            raise ValueError(
                f"function gives write_cache slots of shape {list(slots.shape)} in a step of {len(own)} rows, so those "
                "of padding cannot be told apart. Give one slot for each row, or -1 for rows where step.slots is -1"
            )
        return slots

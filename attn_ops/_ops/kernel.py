"""An op's real kernel. Each layer of a model repeats the call before it, which is told without building a signature."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import compress
from math import gcd
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from attn_ops._calls import Call
from attn_ops._ops import run
from attn_ops._ops.by_address import ByAddress, attend_by_address
from attn_ops._torch_private import tensor_guard

NO_REPEAT = object()

Guard = Callable[[tuple, Mapping[str, Any]], list[int] | None]


def _are_aligned(*values: Any) -> bool:
    return not any(t.data_ptr() % 16 for t in values if isinstance(t, Tensor))


def make_guard(args: tuple, options: Mapping[str, Any]) -> Guard:
    """It gives the tensors' addresses, if the arguments have the types, dispatch keys and signature of these.

    It holds no tensor.
    """
    names, values = [*options], (*args, *options.values())
    is_other = [not isinstance(value, Tensor) for value in values]
    tensors_of = itemgetter(*(at for at, other in enumerate(is_other) if not other))
    others, are_alike = [*compress(values, is_other)], tensor_guard(tensors_of(values))
    types, address = [*map(type, values)], Tensor.data_ptr

    def guard(args: tuple, options: Mapping[str, Any]) -> list[int] | None:
        values = (*args, *options.values())
        if [*map(type, values)] != types or [*options] != names or [*compress(values, is_other)] != others:
            return None
        tensors = tensors_of(values)
        if not are_alike(*tensors):
            return None
        addresses = [*map(address, tensors)]
        return None if gcd(*addresses) % 16 else addresses

    return guard


class Repeat(NamedTuple):
    """What runs a call again."""

    guard: Guard
    by_address: ByAddress | None
    settings: tuple
    launch: Any


@dataclass(slots=True)
class Latest:
    """An op's last call."""

    launch: Any = None
    repeat: Repeat | None = None
    was_repeated: bool = False


class RealKernel:
    """`lower` makes a call of the op's arguments, and `execute` runs that with its launch."""

    def __init__(self, lower: Callable[..., Call], execute: Callable[[Any, Any], Any]) -> None:
        self.lower, self.execute = lower, execute

    def run(self, *args: Any, **options: Any) -> Any:
        results = self.repeat(args, options)
        return self.run_anew(args, options) if results is NO_REPEAT else results

    def repeat(self, args: tuple, options: Mapping[str, Any]) -> Any:
        """Runs the call if it is like the last."""
        if not (cell := run.memo_for(self)) or not (latest := cell[0]).repeat:
            return NO_REPEAT
        guard, by_address, settings, launch = latest.repeat
        if not (addresses := guard(args, options)):
            return NO_REPEAT
        latest.was_repeated = True
        if by_address and (out := by_address(addresses)) is not None:
            return out
        call = self.lower(*args, **options)
        return self.execute(call, launch) if run.settings_of(call) == settings else NO_REPEAT

    def run_anew(self, args: tuple, options: Mapping[str, Any]) -> Any:
        launch = run.launch_for(call := self.lower(*args, **options))
        cell, kept = run.memo_for(self), run.memo_for((self, launch))
        latest = cell[0] if cell else Latest()
        # A guard is worth making for a call that came twice, or follows one that did. Only aligned tensors pass one.
        if (launch is latest.launch or (latest.was_repeated and not kept)) and _are_aligned(*args, *options.values()):
            by_address = attend_by_address(self.lower, args, options, call, launch)
            kept[:] = [Repeat(make_guard(args, options), by_address, run.settings_of(call), launch)]
        cell[:] = [Latest(launch, kept[0] if kept else None)]
        return self.execute(call, launch)

"""An op's real kernel. Each layer of a model repeats the call before it, which is told without building a signature."""

from collections.abc import Callable, Mapping
from itertools import compress
from math import gcd
from operator import itemgetter
from typing import Any

from torch import Tensor

from attn_ops._calls import Call
from attn_ops._ops import run
from attn_ops._torch_private import tensor_guard

NO_REPEAT = object()


def _are_aligned(*values: Any) -> bool:
    return not any(t.data_ptr() % 16 for t in values if isinstance(t, Tensor))


def make_guard(args: tuple, options: Mapping[str, Any]) -> Callable[[tuple, Mapping[str, Any]], bool]:
    """It passes only arguments with the types, the dispatch keys and the signature of these, and holds no tensor."""
    count, names, values = len(args), [*options], (*args, *options.values())
    is_other = [not isinstance(value, Tensor) for value in values]
    tensors_of = itemgetter(*(at for at, other in enumerate(is_other) if not other))
    others, are_alike = [*compress(values, is_other)], tensor_guard(tensors_of(values))
    types, address = [*map(type, others)], Tensor.data_ptr

    def passes(args: tuple, options: Mapping[str, Any]) -> bool:
        if len(args) != count or [*options] != names:
            return False
        values = (*args, *options.values()) if names else args
        if others and ([*map(type, given := [*compress(values, is_other)])] != types or given != others):
            return False
        tensors = tensors_of(values)
        return are_alike(*tensors) and not gcd(*map(address, tensors)) % 16

    return passes


class RealKernel:
    """`lower` makes a call of the op's arguments, and `execute` runs that with its launch."""

    def __init__(self, lower: Callable[..., Call], execute: Callable[[Any, Any], Any]) -> None:
        self.lower, self.execute = lower, execute

    def run(self, *args: Any, **options: Any) -> Any:
        results = self.repeat(args, options)
        return self.run_anew(args, options) if results is NO_REPEAT else results

    def repeat(self, args: tuple, options: Mapping[str, Any]) -> Any:
        """Runs the call if it is like the last."""
        guard, settings, launch = run.memo_for(self) or (None, None, None)
        if guard and guard(args, options) and run.settings_of(call := self.lower(*args, **options)) == settings:
            return self.execute(call, launch)
        return NO_REPEAT

    def run_anew(self, args: tuple, options: Mapping[str, Any]) -> Any:
        call, latest = self.lower(*args, **options), run.memo_for(self)
        launch = run.launch_for(call)
        # Only what has come twice is worth a guard, and only aligned tensors pass one.
        if latest and latest[2] is launch and _are_aligned(*args, *options.values()):
            latest[:] = make_guard(args, options), run.settings_of(call), launch
        else:
            latest[:] = None, None, launch
        return self.execute(call, launch)

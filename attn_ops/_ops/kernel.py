"""An op's real kernel. Each layer of a model repeats the call before it, which is told without building a signature."""

from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any

from torch import Tensor

from attn_ops._ops import run
from attn_ops._problem import NOT_TENSORS, Call
from attn_ops._torch_private import tensor_guard, tensor_passes

NO_REPEAT = object()

_misalignment, _address = (15).__and__, Tensor.data_ptr


class Guard:
    """Passes only arguments that have the types, the dispatch keys and the signature of these. It holds no tensor."""

    def __init__(self, args: tuple, options: Mapping[str, Any]) -> None:
        values = (*args, *options.values())
        self._form = [*options, *map(type, values)]
        self._is_other = [type(value) in NOT_TENSORS for value in values]
        self._is_tensor = [not is_other for is_other in self._is_other]
        tensors, self._others = [*compress(values, self._is_tensor)], [*compress(values, self._is_other)]
        self._guards, self._misalignments = [*map(tensor_guard, tensors)], [*map(_misalignment, map(_address, tensors))]

    def passes(self, args: tuple, options: Mapping[str, Any]) -> bool:
        values = (*args, *options.values())
        return (
            [*options, *map(type, values)] == self._form
            and all(map(tensor_passes, self._guards, tensors := [*compress(values, self._is_tensor)]))
            and [*compress(values, self._is_other)] == self._others
            and [*map(_misalignment, map(_address, tensors))] == self._misalignments
        )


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
        if guard and guard.passes(args, options) and run.settings_of(call := self.lower(*args, **options)) == settings:
            return self.execute(call, launch)
        return NO_REPEAT

    def run_anew(self, args: tuple, options: Mapping[str, Any]) -> Any:
        call, latest = self.lower(*args, **options), run.memo_for(self)
        launch = run.launch_for(call)
        if latest and latest[2] is launch:  # only what has come twice is worth a guard
            latest[:] = Guard(args, options), run.settings_of(call), launch
        else:
            latest[:] = None, None, launch
        return self.execute(call, launch)

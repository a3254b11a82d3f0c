"""Tells that a call has the signature of the one before it, faster than building one does."""

from itertools import compress

from torch import Tensor

from attn_ops._problem import NOT_TENSORS
from attn_ops._torch_private import tensor_guard, tensor_passes

_misalignment = (15).__and__


class Guard:
    """Passes only arguments that `describe` would not tell from these. It holds no tensor."""

    def __init__(self, values: tuple) -> None:
        self._is_other = [type(value) in NOT_TENSORS for value in values]
        self._is_tensor = [not is_other for is_other in self._is_other]
        tensors, self._others = [*compress(values, self._is_tensor)], [*compress(values, self._is_other)]
        self._guards = [*map(tensor_guard, tensors)]
        self._misalignments = [_misalignment(t.data_ptr()) for t in tensors]

    def passes(self, values: tuple) -> bool:
        tensors = [*compress(values, self._is_tensor)]
        return (
            all(map(tensor_passes, self._guards, tensors))
            and [*compress(values, self._is_other)] == self._others
            and [*map(_misalignment, map(Tensor.data_ptr, tensors))] == self._misalignments
        )

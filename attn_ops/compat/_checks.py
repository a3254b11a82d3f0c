"""Checks of what the ops cannot see: the caller's own layout, and arguments that repeat a shape."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attn_ops._ops.values import values_are_checked


def need_dimensions(name: str, t: Tensor, *dimensions: str | int) -> None:
    """A letter stands for any size."""
    if t.ndim != len(dimensions) or any(
        not isinstance(wanted, str) and size != wanted for size, wanted in zip(t.shape, dimensions, strict=True)
    ):
        raise ValueError(f"{name} has shape {list(t.shape)}, but must be [{', '.join(map(str, dimensions))}]")


def need_equal(name: str, given: int, meaning: str, actual: int) -> None:
    if given != actual:
        raise ValueError(f"{name} is {given}, but must be {meaning}, {actual}")


def need_like(name: str, t: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    """`copy_` would broadcast and cast in silence."""
    need_dimensions(name, t, *shape)
    if t.dtype != dtype:
        raise TypeError(f"{name} has dtype {t.dtype}, but must be {dtype}")


def refuse_given(reason: str, **arguments: object) -> None:
    """None, False and 0 count as left out."""
    for name, value in arguments.items():
        if value is not None and (not isinstance(value, (int, float)) or value):
            raise NotImplementedError(f"{name} was given, but {reason}")


def is_readable(t: Tensor) -> bool:
    """Whether to check a tensor's values: where the ops would, unless the call is being traced."""
    return not torch.compiler.is_compiling() and type(t) is Tensor and values_are_checked(t)


def unpack(name: str, packed: Tensor, *dimensions: str | int) -> tuple[Tensor, ...]:
    """The views of a packed QKV or KV, split along the one dimension that is given as a number."""
    need_dimensions(name, packed, *dimensions)
    return packed.unbind([isinstance(size, int) for size in dimensions].index(True))

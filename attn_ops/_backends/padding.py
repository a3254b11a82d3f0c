"""Copies for kernels that read rows 16 bytes at a time. Zeros at the end of a head change no product."""

from collections.abc import Sequence

from torch import Tensor


def _padded_size(size: int, like: Tensor) -> int:
    return size + -size % (16 // like.element_size())


def new_aligned_rows(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Empty, and a view that leaves the padding out, for a kernel that never multiplies it."""
    *rows, size = shape
    return like.new_empty(*rows, _padded_size(size, like))[..., :size]


def padded_copy(t: Tensor) -> Tensor:
    """Contiguous, with each row filled up with zeros."""
    *rows, size = t.shape
    padded = _padded_size(size, t)
    copy = (t.new_zeros if padded > size else t.new_empty)(*rows, padded)
    copy[..., :size] = t
    return copy


def unpadded(t: Tensor, size: int) -> Tensor:
    return t if t.shape[-1] == size else t.new_empty(*t.shape[:-1], size).copy_(t[..., :size])

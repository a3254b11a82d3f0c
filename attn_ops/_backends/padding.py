"""Copies for kernels that read rows 16 bytes at a time. Zeros at the end of a head change no product."""

from torch import Tensor


def padded_copy(t: Tensor) -> Tensor:
    """Contiguous, with each row filled up to a multiple of 16 bytes."""
    size = t.shape[-1]
    spare = -size % (16 // t.element_size())
    copy = (t.new_zeros if spare else t.new_empty)(*t.shape[:-1], size + spare)
    copy[..., :size] = t
    return copy


def unpadded(t: Tensor, size: int) -> Tensor:
    return t if t.shape[-1] == size else t.new_empty(*t.shape[:-1], size).copy_(t[..., :size])

"""Which of the memory layouts that the kernels can read a tensor has."""

from math import gcd
from typing import Literal

from torch import Tensor

from attn_ops._problem import key_strides

CacheLayout = Literal["rows", "x-packed", "transposed"]


def _aligned(t: Tensor, outer_dims: tuple[int, ...], alignment: int) -> bool:
    shape, strides = t.shape, t.stride()
    step = gcd(*[strides[dim] for dim in outer_dims if shape[dim] > 1]) * t.element_size()
    return step % alignment == t.data_ptr() % alignment == 0


def has_aligned_rows(t: Tensor) -> bool:
    return t.stride(-1) == 1 and _aligned(t, tuple(range(t.ndim - 1)), 16)


def has_short_strides(keys: Tensor) -> bool:
    """Whether the strides from key to key, and within a key, fit the kernels' 32 bits."""
    inner = (0,) if keys.ndim == 3 else (1, 3)
    return all(keys.shape[dim] == 1 or keys.stride(dim) * keys.element_size() < 2**32 for dim in inner)


def key_layout(k: Tensor) -> CacheLayout | None:
    if k.ndim < 5:
        return "rows" if has_aligned_rows(k) else None
    strides = key_strides(k)
    if strides.dim != 1 or not _aligned(k, (0, 1, 2), 16):
        return None
    if k.shape[3] == 1 or strides.chunk == strides.chunk_size:
        return "rows"
    return "x-packed" if strides.chunk_size * k.element_size() == 16 and has_aligned_rows(k) else None


def value_layout(v: Tensor) -> CacheLayout | None:
    if has_aligned_rows(v):
        return "rows"
    # Transposed values are copied 8 keys at a time.
    if v.ndim == 4 and v.stride(1) == 1 and v.shape[1] % 8 == 0 and _aligned(v, (0, 2, 3), 8 * v.element_size()):
        return "transposed"
    return None

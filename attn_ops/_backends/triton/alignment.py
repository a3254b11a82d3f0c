"""How wide a tensor's loads can be."""

from math import gcd

from torch import Tensor


def vector_along(t: Tensor, axis: int, least_bytes: int = 16) -> int:
    """The most elements, up to 16 bytes, that are always contiguous and aligned; 1 if under `least_bytes`."""
    size, axis = t.element_size(), axis % t.ndim
    others = (stride for i, stride in enumerate(t.stride()) if i != axis and t.shape[i] > 1)
    width = gcd(16, t.data_ptr(), *(n * size for n in (t.shape[axis], *others)))
    return max(1, width // size) if t.stride(axis) == 1 and width >= least_bytes else 1


def is_readable(t: Tensor) -> bool:
    """By 16-byte loads, for `[..., tokens, heads, size]`. Kernels take the token stride, in bytes, as 32 bits."""
    return vector_along(t, -1) > 1 and (t.shape[-3] == 1 or t.stride(-3) * t.element_size() < 1 << 32)

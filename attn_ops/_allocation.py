"""New tensors of one shape, for the buffers that every call needs."""

from collections.abc import Callable
from functools import lru_cache, partial
from math import prod

import torch
from torch import Tensor

from attn_ops._torch_private import current_gpu, empty_on_current_gpu, is_deterministic


@lru_cache(maxsize=256)
def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """Each tensor is contiguous, and as `torch.empty` leaves it."""
    empty, index = partial(torch.empty, *shape, dtype=dtype, device=device), device.index
    if device.type != "cuda" or 0 in shape:
        return empty
    strides = tuple([prod(shape[dim + 1 :]) for dim in range(len(shape))])
    # In deterministic mode `torch.empty` fills the tensor.
    return lambda: (
        empty() if current_gpu() != index or is_deterministic() else empty_on_current_gpu(shape, strides, dtype)
    )

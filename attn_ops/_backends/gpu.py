"""All that a config may depend on of the GPU, so that configs and plans can be made and tested without one."""

from functools import cache
from typing import Any, NamedTuple

import torch


class Gpu(NamedTuple):
    capability: tuple[int, int]  # (0, 0) for anything but an NVIDIA GPU
    sms: int
    shared_bytes: int  # the most that one CTA may have
    l2_bytes: int


@cache
def gpu_of(index: int) -> Gpu:
    card: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return Gpu((0, 0), card.multi_processor_count, card.shared_memory_per_block, card.L2_cache_size)
    return Gpu(
        (card.major, card.minor), card.multi_processor_count, card.shared_memory_per_block_optin, card.L2_cache_size
    )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)

"""The classify kernel, which finds the blocks that `attn_mask` hides wholly, and those that it leaves as they are."""

from ctypes import c_int32, c_int64, c_uint32
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch

from attn_ops._backends.cuda.kernel import KernelConfig, KernelLaunch
from attn_ops._backends.cuda.layouts import has_aligned_rows
from attn_ops._backends.cuda.structs import Divisor, divisor, struct
from attn_ops._backends.gpu import ceil_div
from attn_ops._problem import Problem

MASK_DTYPES = (torch.bool, torch.float16, torch.bfloat16, torch.float32)
CHUNKS_AT_ONCE = 4  # for each thread, as in csrc/classify/classify.cu

BlockStates = struct("BlockStates", (c_int64, "offset mask_bytes"), (c_uint32, "seq head_set tile"))
ClassifySchedule = struct(
    "ClassifySchedule",
    (BlockStates, "states"),
    (Divisor, "blocks tiles head_sets tile_heads row_chunks"),
    (c_int32, "tile_tokens first_token block_keys tokens"),
)


@dataclass(frozen=True, kw_only=True)
class MaskFlags:
    """In the config of each kernel that reads `attn_mask`."""

    attn_mask: bool
    mask_dtype: torch.dtype  # bool where there is none
    aligned_mask: bool  # its rows begin at multiples of 16 bytes


def mask_flags(p: Problem) -> dict[str, Any]:
    if p.attn_mask is None:
        return {"attn_mask": False, "mask_dtype": torch.bool, "aligned_mask": True}
    return {"attn_mask": True, "mask_dtype": p.attn_mask.dtype, "aligned_mask": has_aligned_rows(p.broadcast_mask)}


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(KernelConfig):
    name = "classify"

    mask_dtype: torch.dtype


class Classification(NamedTuple):
    launch: KernelLaunch
    states: Any  # a BlockStates
    scratch_bytes: int  # with all that lies before the states


def decline(p: Problem) -> str | None:
    """Why the kernels cannot read this call's mask, if it has one."""
    if p.attn_mask is None:
        return None
    mask = p.broadcast_mask
    if mask.dtype not in MASK_DTYPES:
        return f"it takes no attn_mask of {mask.dtype}"
    if p.capacity > 1 and (mask.shape[3] == 1 or mask.stride(3) != 1):
        return "it needs an attn_mask whose entries are contiguous along the keys"
    return "it takes an attn_mask of fewer than 2^35 entries" if mask.numel() >= 2**35 else None


def plan(
    p: Problem, offset: int, tile_tokens: int, tile_heads: int, block_keys: int, first_token: int = 0
) -> Classification:
    """It takes scratch from `offset` on. Tile 0 begins at `first_token`, which is not above 0."""
    mask = p.broadcast_mask
    batch, heads, tokens, _ = mask.shape
    if tokens == 1:
        first_token = 0
    tile_heads = min(tile_heads, heads)
    shape = (batch, heads // tile_heads, ceil_div(tokens - first_token, tile_tokens), ceil_div(p.capacity, block_keys))
    row_chunks = ceil_div(min(block_keys, p.capacity) * mask.element_size(), 16) + (not has_aligned_rows(mask))
    counts = map(divisor, (*shape[:0:-1], tile_heads, row_chunks))
    offset = 16 * ceil_div(offset, 16) + 16  # after the copy of the mask's last chunk
    mask_bytes = (1 + sum((n - 1) * mask.stride(dim) for dim, n in enumerate(mask.shape))) * mask.itemsize
    states = BlockStates(offset, mask_bytes, *(prod(shape[dim + 1 :]) * (shape[dim] > 1) for dim in range(3)))
    schedule = ClassifySchedule(states, *counts, tile_tokens, first_token, block_keys, tokens)
    warps = min(8, ceil_div(min(tile_tokens, tokens) * tile_heads * row_chunks, 32 * CHUNKS_AT_ONCE))
    launch = KernelLaunch(ClassifyConfig(mask_dtype=mask.dtype), (prod(shape), 1), 32 * warps, tail=bytes(schedule))
    return Classification(launch, states, offset + 16 * ceil_div(prod(shape), 16))

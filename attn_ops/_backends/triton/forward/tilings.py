"""The forward kernels' tile shapes. None depends on the batch or on a length, which `batch_invariant` relies on."""

import torch

from attn_ops._backends.gpu import Gpu
from attn_ops._backends.triton.configs import (
    SLICE,
    Access,
    Config,
    Tiling,
    accesses,
    before_ampere,
    can_slice,
    make_config,
    padded,
)
from attn_ops._backends.triton.runtime import HOPPER
from attn_ops._backends.triton.score_mod import score_flags
from attn_ops._problem import Problem

SMALL_TILE, MEDIUM_TILE, LARGE_TILE = 16, 64, 128


def _key_widths(dim: int) -> tuple[int, int]:
    """192 and 576 would waste much of the next power of two, so their last 64 elements are a product of their own."""
    width = padded(dim, 64)
    return (width // 2, 64) if 128 < dim <= width // 2 + 64 else (width, 0)


def _tiling(p: Problem, gpu: Gpu, tile: int) -> Tiling:
    """`tile` is the most rows that are of use; wide heads get fewer. All but Hopper's fit 99 KB of shared memory."""
    widest = max(sum(_key_widths(p.dim)), padded(p.v_dim, 64))
    hopper, (k_access, v_access) = gpu.capability == HOPPER, accesses(p)
    if p.q.dtype == torch.float32 and hopper and k_access != Access():
        if tile == SMALL_TILE:
            return Tiling(tile, 32, 4, 2, 2 if widest <= 128 else 1)
        if widest > 128 and can_slice(p, gpu):
            return Tiling(tile, 64, tile // 16, 3, LARGE_TILE // tile, SLICE)
        if widest > 128:
            return Tiling(64, 32, 4, 2, 1)
        return Tiling(64, 64, 4, 2, 2) if widest <= 64 else Tiling(tile, 64, tile // 16, 2, 1)
    if p.q.dtype == torch.float32 or k_access == Access() or before_ampere(gpu):
        size = 32 if widest <= 128 else 16  # small tiles keep the unrolled code, and the build, short
        return Tiling(min(tile, size), size, 8, 1 if k_access == Access() or before_ampere(gpu) else 2, 1)
    if widest > 256:
        return Tiling(min(tile, 32), 32, 8, 3, 1) if hopper else Tiling(16, 16, 4, 2, 1)
    transposed = k_access.tokens > 1 or v_access.tokens > 1  # such a block makes a second trip through shared memory
    if tile == SMALL_TILE:  # bound by memory: what counts is the bytes in flight
        block = 64 if widest <= 128 else 32
        if not hopper:
            return Tiling(tile, block, 4, 2, 2 - transposed)
        converted = p.stored_dtype != p.q.dtype and widest <= 128 and not transposed  # then warps are best left apart
        return Tiling(tile, 32, 1, 3, 8) if converted else Tiling(tile, block, 4, 3, 2)
    if not hopper:
        return Tiling(tile, 32 if transposed else 64, tile // 16, 2, 1) if widest <= 128 else Tiling(64, 32, 4, 2, 1)
    if tile == MEDIUM_TILE:
        return Tiling(tile, 64 if widest <= 128 else 32, 4, 2, 2)
    # Keys that pass through registers, and scores that need more of them, leave room for half a block.
    plain = not (transposed or p.stored_dtype != p.q.dtype or score_flags(p).any)
    if 64 < widest <= 128:
        return Tiling(64, 64, 4, 3, 2) if plain else Tiling(tile, 64, 8, 3, 1)
    plain &= p.draft_mask is None  # the other tilings have no registers to spare
    if widest <= 64:
        return Tiling(tile, 64, 8, 3, 2 if plain and p.block_table is None else 1)
    return Tiling(tile, 64 if plain else 32, 8, 2, 1)


def forward_config(p: Problem, gpu: Gpu, tile: int) -> Config:
    tiling = _tiling(p, gpu, tile)
    return make_config(p, gpu, tiling, *((padded(p.dim, 64), 0) if tiling.slice else _key_widths(p.dim)))

"""What is fixed when an attention kernel is built, as a pure function of the problem's signature and the GPU.

Only what changes the inner loop is here. Head counts, exact head sizes, page size, strides, windows, causality, sinks
and the index tensors are run-time arguments, so they share builds.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from attn_ops._backends.gpu import Gpu
from attn_ops._backends.triton.attn_mask import MaskFormat, mask_format
from attn_ops._backends.triton.runtime import DTYPES, HOPPER, INTERPRETED, KernelConfig, vector_along
from attn_ops._backends.triton.score_mod import ScoreFlags, score_flags
from attn_ops._problem import Problem
from attn_ops._require import FP8_DTYPES

SMALL_TILE, MEDIUM_TILE, LARGE_TILE = 16, 64, 128
PAGE_RUN = 16  # the usual page sizes are multiples of this, and so is every block


class Tiling(NamedTuple):
    tile: int  # query rows
    block: int  # keys
    warps: int
    stages: int
    residents: int  # programs that run at once on one SM


class Access(NamedTuple):
    """How many neighbouring elements one 16-byte load brings, along each axis. Both are 1 where nothing lines up."""

    dims: int = 1
    tokens: int = 1


@dataclass(frozen=True, kw_only=True)
class ResultConfig(KernelConfig):
    dtype: Any  # of q and out
    v_width: int  # Dv, padded
    row_vector: int  # as Access.dims, for q and out


@dataclass(frozen=True, kw_only=True)
class Config(ResultConfig):
    tile: int
    block: int
    residents: int
    k_width: int  # D is padded to k_width + k_tail, two powers of two
    k_tail: int
    k_access: Access
    v_access: Access
    paged: bool
    page_run: int  # so many keys, from a multiple of that, are sure to share a page
    stored: Any  # the dtype of k and v; uint8 for fp8
    fp8: str  # "e4m3", "e5m2" or ""
    converts_e4m3: bool  # whether the GPU has an instruction for it
    operand: Any  # the dtype of matrix products
    precision: str
    mods: ScoreFlags
    mask: MaskFormat
    draft: bool
    key_ranges: bool
    dropout: bool


def padded(size: int, least: int) -> int:
    """The next power of two."""
    return max(least, 1 << (size - 1).bit_length())


def _key_widths(dim: int) -> tuple[int, int]:
    """192 and 576 would waste much of the next power of two, so their last 64 elements are a product of their own."""
    width = padded(dim, 64)
    return (width // 2, 64) if 128 < dim <= width // 2 + 64 else (width, 0)


def _access(keys: Tensor) -> Access:
    dims = vector_along(keys, -1)
    # Packed sequences start at any token, so their tokens never line up.
    return Access(dims=dims) if dims > 1 or keys.ndim == 3 else Access(tokens=vector_along(keys, 1))


def _has_short_strides(p: Problem) -> bool:
    """Whether the strides that the inner loop multiplies by, in bytes, fit 32 bits."""
    axes = [(t, 0 if t.ndim == 3 else 1) for t in (p.k, p.v)]
    if p.block_table is not None:
        axes += [(p.k, 0), (p.v, 0), (p.block_table, 1)]
    return all(t.shape[axis] == 1 or t.stride(axis) * t.element_size() < 1 << 32 for t, axis in axes)


def before_ampere(gpu: Gpu) -> bool:
    """There Triton uses no tensor cores and no asynchronous copies, and shared memory may be only 64 KB."""
    return (0, 0) < gpu.capability < (8, 0)


def _tiling(p: Problem, gpu: Gpu, tile: int, k_access: Access, v_access: Access) -> Tiling:
    """`tile` is the most rows that are of use; wide heads get fewer. All but Hopper's fit 99 KB of shared memory."""
    widest = max(sum(_key_widths(p.dim)), padded(p.v_dim, 64))
    hopper = gpu.capability == HOPPER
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


def register_cap(tiling: Tiling) -> int | None:
    """For each thread, so that the tiling's residents fit."""
    registers = (1 << 16) // (tiling.residents * tiling.warps * 32) // 8 * 8
    return registers if registers < 256 else None


def choose_config(p: Problem, gpu: Gpu, tile: int) -> Config:
    """Nothing here depends on the batch or on a length, which `batch_invariant` relies on."""
    k_access, v_access = _access(p.k), _access(p.v)
    vectorised = Access() not in (k_access, v_access) and _has_short_strides(p)
    if not vectorised:  # all awkward layouts share one build
        k_access = v_access = Access()
    rows = [p.q] if p.out is None else [p.q, p.out]
    row_vector = min(vector_along(t, -1) for t in rows)
    tiling = _tiling(p, gpu, tile, k_access, v_access)
    whole_runs = vectorised and p.block_table is not None and p.page_size % PAGE_RUN == 0
    k_width, k_tail = _key_widths(p.dim)
    fp8 = dict(zip(FP8_DTYPES, ("e4m3", "e5m2"), strict=True)).get(p.stored_dtype, "")
    tf32 = p.q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Config(
        warps=tiling.warps,
        stages=tiling.stages,
        registers=register_cap(tiling),
        pdl=gpu.capability == HOPPER,
        dtype=DTYPES[p.q.dtype],
        v_width=padded(p.v_dim, 64),
        row_vector=row_vector if vectorised and p.v_dim % row_vector == 0 else 1,
        tile=tiling.tile,
        block=tiling.block,
        residents=tiling.residents,
        k_width=k_width,
        k_tail=k_tail,
        k_access=k_access,
        v_access=v_access,
        paged=p.block_table is not None,
        page_run=PAGE_RUN if whole_runs else max(k_access.tokens, v_access.tokens),
        stored=tl.uint8 if fp8 else DTYPES[p.q.dtype],
        fp8=fp8,
        converts_e4m3=gpu.capability >= (8, 9),
        operand=tl.float32 if INTERPRETED and p.q.dtype == torch.bfloat16 else DTYPES[p.q.dtype],  # NumPy has no bf16
        precision="tf32" if tf32 and gpu.capability >= (8, 0) else "ieee",
        mods=score_flags(p),
        mask=mask_format(p),
        draft=p.draft_mask is not None,
        key_ranges=p.key_ranges is not None,
        dropout=p.dropout_p > 0,
    )


def combine_config(config: Config) -> ResultConfig:
    return ResultConfig(pdl=config.pdl, dtype=config.dtype, v_width=config.v_width, row_vector=1)

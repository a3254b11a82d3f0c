"""What is fixed when an attention kernel is built, as a pure function of the problem's signature and the GPU.

Only what changes the inner loop is here. Head counts, exact head sizes, page size, strides, windows, causality, sinks
and the index tensors are run-time arguments, so they share builds.
"""

from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from attn_ops._backends.gpu import Gpu, ceil_div
from attn_ops._backends.triton.alignment import vector_along
from attn_ops._backends.triton.attn_mask import MaskFormat, mask_format
from attn_ops._backends.triton.runtime import DTYPES, HOPPER, INTERPRETED, KernelConfig
from attn_ops._backends.triton.score_mod import ScoreFlags, score_flags
from attn_ops._problem import Problem
from attn_ops._require import FP8_DTYPES

LEAST_COPY = 4  # bytes: the narrowest asynchronous copy
SLICE = 32  # dimensions: 128 bytes of each row
PAGE_RUN = 16  # the usual page sizes are multiples of this, and so is every block


class Tiling(NamedTuple):
    tile: int  # query rows
    block: int  # keys
    warps: int
    stages: int
    residents: int  # programs that run at once on one SM
    slice: int = 0  # how many of a head's dimensions a product takes at a time; 0 for all. See slices.py


class Access(NamedTuple):
    """How many neighbouring elements one load brings, along each axis. Both are 1 where nothing lines up."""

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
    slice: int
    k_slices: int  # in a head; 1 if it is not sliced
    v_slices: int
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


def _access(keys: Tensor) -> Access:
    dims = vector_along(keys, -1, LEAST_COPY)
    # Packed sequences start at any token, so their tokens never line up.
    return Access(dims=dims) if dims > 1 or keys.ndim == 3 else Access(tokens=vector_along(keys, 1))


def _has_short_strides(p: Problem) -> bool:
    """Whether the strides that the inner loop multiplies by, in bytes, fit 32 bits."""
    axes = [(t, 0 if t.ndim == 3 else 1) for t in (p.k, p.v)]
    if p.block_table is not None:
        axes += [(p.k, 0), (p.v, 0), (p.block_table, 1)]
    return all(t.shape[axis] == 1 or t.stride(axis) * t.element_size() < 1 << 32 for t, axis in axes)


def accesses(p: Problem) -> tuple[Access, Access]:
    """To k and to v. All awkward layouts share one build."""
    both = _access(p.k), _access(p.v)
    return both if Access() not in both and _has_short_strides(p) else (Access(), Access())


def before_ampere(gpu: Gpu) -> bool:
    """There Triton uses no tensor cores and no asynchronous copies, and shared memory may be only 64 KB."""
    return (0, 0) < gpu.capability < (8, 0)


def _precision(p: Problem, gpu: Gpu) -> str:
    """Of float32 products; see products.py."""
    if p.q.dtype != torch.float32 or gpu.capability < (8, 0):
        return "ieee"
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "bf16x6" if gpu.capability == HOPPER else "ieee"


def can_slice(p: Problem, gpu: Gpu) -> bool:
    """Slices are read as float32, from contiguous rows. Triton 3.6 cannot compile their loops for TF32."""
    contiguous = p.k.ndim <= 4 and all(each.dims > 1 for each in accesses(p))
    return gpu.capability == HOPPER and p.stored_dtype == torch.float32 and contiguous and _precision(p, gpu) != "tf32"


def _mask_format(p: Problem, gpu: Gpu, tiling: Tiling) -> MaskFormat:
    """Beside bfloat16 parts, entries that the loop cannot pipeline are loaded directly."""
    mask = mask_format(p)
    if p.attn_mask is None or p.attn_mask.itemsize > 4 or _precision(p, gpu) != "bf16x6":
        return mask
    if mask.pipelined and not tiling.slice and tiling.stages > 1:
        return mask
    return mask._replace(pipelined=False, direct=True)


def register_cap(tiling: Tiling) -> int | None:
    """For each thread, so that the tiling's residents fit."""
    registers = (1 << 16) // (tiling.residents * tiling.warps * 32) // 8 * 8
    return registers if registers < 256 else None


def make_config(p: Problem, gpu: Gpu, tiling: Tiling, k_width: int, k_tail: int = 0) -> Config:
    k_access, v_access = accesses(p)
    vectorised = k_access != Access()
    rows = [p.q] if p.out is None else [p.q, p.out]
    row_vector = gcd(p.v_dim, *(vector_along(t, -1, LEAST_COPY) for t in rows))
    whole_runs = vectorised and p.block_table is not None and p.page_size % PAGE_RUN == 0
    fp8 = dict(zip(FP8_DTYPES, ("e4m3", "e5m2"), strict=True)).get(p.stored_dtype, "")
    return Config(
        warps=tiling.warps,
        stages=tiling.stages,
        registers=register_cap(tiling),
        pdl=gpu.capability == HOPPER,
        dtype=DTYPES[p.q.dtype],
        v_width=padded(p.v_dim, 64),
        row_vector=row_vector if vectorised else 1,
        tile=tiling.tile,
        block=tiling.block,
        residents=tiling.residents,
        k_width=k_width,
        k_tail=k_tail,
        slice=tiling.slice,
        k_slices=ceil_div(p.dim, tiling.slice) if tiling.slice else 1,
        v_slices=ceil_div(p.v_dim, tiling.slice) if tiling.slice else 1,
        k_access=k_access,
        v_access=v_access,
        paged=p.block_table is not None,
        page_run=PAGE_RUN if whole_runs else max(k_access.tokens, v_access.tokens),
        stored=tl.uint8 if fp8 else DTYPES[p.q.dtype],
        fp8=fp8,
        converts_e4m3=gpu.capability >= (8, 9),
        operand=tl.float32 if INTERPRETED and p.q.dtype == torch.bfloat16 else DTYPES[p.q.dtype],  # NumPy has no bf16
        precision=_precision(p, gpu),
        mods=score_flags(p),
        mask=_mask_format(p, gpu, tiling),
        draft=p.draft_mask is not None,
        key_ranges=p.key_ranges is not None,
        dropout=p.dropout_p > 0,
    )

"""The kernel that sums up `attn_mask` for the attention kernels that follow it: one byte for each cell.

A cell is 16 tokens by 16 keys, over all query heads of a KV head. Every tile and block is made of whole cells, so one
summary serves any tiling. The cells are `[B, Hk, rows, row_bytes]`, and are broadcast wherever the mask is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from attn_ops._backends.gpu import Gpu, ceil_div
from attn_ops._backends.triton.attn_mask import (
    MaskFormat,
    MaskLayout,
    as_bias,
    entry_pointers,
    mask_format,
    mask_layout,
)
from attn_ops._backends.triton.runtime import (
    HOPPER,
    KernelConfig,
    Long,
    address,
    device_gpu,
    kernel,
    load,
    pdl_wait,
    pointer,
    with_overrides,
)
from attn_ops._problem import Problem

CELL = tl.constexpr(16)
SEEN, MIXED = tl.constexpr(1), tl.constexpr(2)  # a cell's bits: some entry is not hidden; some entry changes a score
WIDEST_BLOCK = 128  # rows of cells are padded to this many keys, so that one aligned load reads a block's
CELLS_AT_ONCE = tl.constexpr(16)


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(KernelConfig):
    mask: MaskFormat


class CellLayout(NamedTuple):
    """As `call.cells`. Strides are in bytes, and 0 where the mask is broadcast."""

    sequence: Long
    kv_head: Long
    row: Long
    column: int


class Extent(NamedTuple):
    """Of what the mask holds of its own."""

    kv_heads: int
    group_size: int
    tokens: int
    keys: int  # where it is broadcast along them, one block's
    rows: int
    row_bytes: int


class Buffers(NamedTuple):
    mask: Long
    cells: Long


def _extent(p: Problem) -> Extent:
    _, heads, tokens, keys = p.broadcast_mask.shape
    keys = keys if keys > 1 else WIDEST_BLOCK
    row_bytes = ceil_div(keys, WIDEST_BLOCK) * WIDEST_BLOCK // CELL.value
    kv_heads = min(heads, p.kv_heads)
    return Extent(kv_heads, heads // kv_heads, tokens, keys, ceil_div(tokens, CELL.value), row_bytes)


def _shape(p: Problem) -> tuple[int, ...]:
    extent = _extent(p)
    return p.broadcast_mask.shape[0], extent.kv_heads, extent.rows, extent.row_bytes


def cell_layout(p: Problem) -> CellLayout:
    if p.attn_mask is None:
        return CellLayout._make((0, 0, 0, 0))
    shape = _shape(p)
    strides = (prod(shape[dim + 1 :]) * (shape[dim] > 1) for dim in range(3))
    return CellLayout._make((*strides, int(p.broadcast_mask.shape[3] > 1)))


def classify_config(p: Problem, gpu: Gpu) -> ClassifyConfig:
    return with_overrides(classify, ClassifyConfig(pdl=gpu.capability == HOPPER, mask=mask_format(p)))


@kernel
def classify(at: Buffers, layout: MaskLayout, extent: Extent, config: tl.constexpr) -> None:
    """A program for each run of cells in a row."""
    pdl_wait(config)
    runs = (extent.row_bytes + CELLS_AT_ONCE - 1) // CELLS_AT_ONCE
    row, columns = tl.program_id(0) // runs, tl.program_id(0) % runs * CELLS_AT_ONCE + tl.arange(0, CELLS_AT_ONCE)
    kv_head, sequence = row // extent.rows % extent.kv_heads, row // extent.rows // extent.kv_heads
    tokens = (row % extent.rows * CELL + tl.arange(0, CELL))[:, None]
    keys = (tl.program_id(0) % runs * CELLS_AT_ONCE * CELL + tl.arange(0, CELLS_AT_ONCE * CELL))[None, :]
    real = (tokens < extent.tokens) & (keys < extent.keys // config.mask.vector * config.mask.vector)

    # Two counts in each word. A cell has too few entries for one to run into the other.
    counts = tl.full((CELL, CELLS_AT_ONCE * CELL), 0, tl.int32)
    for member in range(extent.group_size):
        pointers = entry_pointers(at.mask, layout, sequence, kv_head * extent.group_size + member, tokens, keys, config)
        bias = as_bias(tl.load(pointers, real, 0))
        counts |= tl.where(bias != float("-inf"), 1, 0) | tl.where(bias != 0, 1 << 16, 0)
    counts = tl.sum(tl.sum(tl.reshape(tl.where(real, counts, 0), (CELL, CELLS_AT_ONCE, CELL)), 2), 0)
    states = tl.where((counts & 0xFFFF) != 0, SEEN, 0) | tl.where((counts >> 16) != 0, MIXED, 0)
    cells = pointer(at.cells, tl.uint8) + row.to(tl.int64) * extent.row_bytes + columns
    tl.store(cells, states.to(tl.uint8), columns < extent.row_bytes)


def prepare_classify(p: Problem) -> Callable[[Problem], Tensor | None]:
    """A function that gives a call's cells, if it has a mask."""
    if p.attn_mask is None:
        return lambda p: None
    device, layout, extent, shape = p.q.device, mask_layout(p), _extent(p), _shape(p)
    start = load(classify, classify_config(p, device_gpu(device)), device)
    programs = prod(shape[:3]) * ceil_div(extent.row_bytes, CELLS_AT_ONCE.value)

    def launch(p: Problem) -> Tensor:
        cells = torch.empty(shape, dtype=torch.uint8, device=device)
        start(programs, Buffers._make(map(address, (p.attn_mask, cells))), layout, extent)
        return cells

    return launch

"""`merge`: two results over disjoint keys become one."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from attn_ops._backends.gpu import Gpu, ceil_div
from attn_ops._backends.triton.runtime import (
    DTYPES,
    HOPPER,
    KernelConfig,
    Long,
    device_gpu,
    kernel,
    load,
    pdl_wait,
    pointer,
    with_overrides,
)
from attn_ops._calls.merge import Merge, MergeLaunch


@dataclass(frozen=True, kw_only=True)
class MergeConfig(KernelConfig):
    dtype: Any
    rows: int = 8
    width: int = 128


class Rows(NamedTuple):
    """A tensor with three leading dimensions: its address, then its strides."""

    address: Long
    outer: Long
    middle: Long
    inner: Long
    dim: Long


class Merged(NamedTuple):
    out: Long  # contiguous, as is lse
    lse: Long
    rows: int
    middle: int  # this and the rest are sizes
    inner: int
    dim: int


@triton.jit
def _row_starts(t: Rows, merged: Merged, rows: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    planes, inner = rows // merged.inner, (rows % merged.inner).to(tl.int64)
    outer, middle = (planes // merged.middle).to(tl.int64), (planes % merged.middle).to(tl.int64)
    return pointer(t.address, dtype) + (outer * t.outer + middle * t.middle + inner * t.inner)


@kernel
def merge_rows(out_a: Rows, lse_a: Rows, out_b: Rows, lse_b: Rows, merged: Merged, config: tl.constexpr) -> None:
    pdl_wait(config)
    rows = tl.program_id(0) * config.rows + tl.arange(0, config.rows)
    real = rows < merged.rows
    a = tl.load(_row_starts(lse_a, merged, rows, tl.float32), real, 0.0)
    b = tl.load(_row_starts(lse_b, merged, rows, tl.float32), real, 0.0)
    a, b = tl.where(a == float("inf"), -a, a), tl.where(b == float("inf"), -b, b)  # either infinity marks an empty side
    # The weights come from the difference, which stays exact where the joint lse is too large to resolve it.
    lesser = tl.exp(-tl.abs(tl.where(a == b, 0.0, a - b)))
    tl.store(pointer(merged.lse, tl.float32) + rows, tl.maximum(a, b) + tl.log(1 + lesser), real)
    weight_a, weight_b = tl.where(a < b, lesser, 1.0) / (1 + lesser), tl.where(a < b, 1.0, lesser) / (1 + lesser)

    starts_a, starts_b = _row_starts(out_a, merged, rows, config.dtype), _row_starts(out_b, merged, rows, config.dtype)
    starts = pointer(merged.out, config.dtype) + rows.to(tl.int64) * merged.dim
    for start in range(0, merged.dim, config.width):
        dims = (start + tl.arange(0, config.width)).to(tl.int64)[None, :]
        inside = real[:, None] & (dims < merged.dim)
        # An empty side may hold anything, so it is not read.
        part_a = tl.load(starts_a[:, None] + dims * out_a.dim, inside & (a != float("-inf"))[:, None], 0)
        part_b = tl.load(starts_b[:, None] + dims * out_b.dim, inside & (b != float("-inf"))[:, None], 0)
        out = part_a.to(tl.float32) * weight_a[:, None] + part_b.to(tl.float32) * weight_b[:, None]
        tl.store(starts[:, None] + dims, out.to(config.dtype), inside)


def merge_config(m: Merge, gpu: Gpu) -> MergeConfig:
    return MergeConfig(pdl=gpu.capability == HOPPER, dtype=DTYPES[m.out_a.dtype])


def prepare_merge(m: Merge) -> MergeLaunch:
    device, rows, dim = m.out_a.device, m.lse_a.numel(), m.out_a.shape[-1]
    *outer, middle, inner = (1, 1, *m.lse_a.shape)
    shapes = [(prod(outer), middle, inner, size) for size in (dim, 1, dim, 1)]
    # Only more than three leading dimensions can need a copy. Whether they do follows from the signature.
    reshaped = list(map(Tensor.reshape, vars(m).values(), shapes))
    copies = any(new.data_ptr() != t.data_ptr() for new, t in zip(reshaped, vars(m).values(), strict=True))
    strides = [t.stride() for t in reshaped]
    config = with_overrides(merge_rows, merge_config(m, device_gpu(device)))
    start, programs = load(merge_rows, config, device), ceil_div(rows, config.rows)

    def launch(m: Merge, out: Tensor, lse: Tensor) -> None:
        inputs = list(map(Tensor.reshape, vars(m).values(), shapes) if copies else vars(m).values())
        arguments = [Rows._make((t.data_ptr(), *each)) for t, each in zip(inputs, strides, strict=True)]
        start(programs, *arguments, Merged._make((out.data_ptr(), lse.data_ptr(), rows, middle, inner, dim)))

    return launch

"""The kernel of `merge`."""

from ctypes import c_int32, c_int64, c_void_p
from dataclasses import dataclass
from struct import Struct

import torch
from torch import Tensor

from attn_ops._backends.cuda.kernel import KernelConfig, KernelLaunch
from attn_ops._backends.cuda.layouts import has_aligned_rows
from attn_ops._backends.cuda.loader import lone_starter
from attn_ops._backends.cuda.structs import Divisor, divisor, struct
from attn_ops._backends.experiments import overridden
from attn_ops._backends.gpu import ceil_div
from attn_ops._calls.merge import Merge, MergeLaunch

LEADING = 4

MergeStrides = struct("MergeStrides", (c_int64 * LEADING, "out lse"), (c_int64, "column"))
MergeParams = struct(
    "MergeParams",
    (c_void_p * 4, "sides"),
    (c_void_p, "out lse"),
    (MergeStrides * 2, "strides"),
    (Divisor * LEADING, "sizes"),
    (c_int32, "rows vectors lane_bits"),
)


@dataclass(frozen=True, kw_only=True)
class MergeConfig(KernelConfig):
    name = "merge"

    element: torch.dtype
    vector: int  # elements that are moved at once
    threads: int = 128


def decline(m: Merge) -> str | None:
    if m.out_a.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"it takes float16, bfloat16 and float32, and out_a is {m.out_a.dtype}"
    if m.lse_a.ndim > LEADING:
        return f"it takes {LEADING} dimensions before the head size, and these are {m.lse_a.ndim}"
    return None


def plan(m: Merge) -> KernelLaunch:
    rows, dim, vector = m.lse_a.numel(), m.out_a.shape[-1], 16 // m.out_a.element_size()
    aligned = dim % vector == 0 and has_aligned_rows(m.out_a) and has_aligned_rows(m.out_b)
    config = overridden("merge", MergeConfig(element=m.out_a.dtype, vector=vector if aligned else 1))
    vectors = dim // config.vector
    lane_bits = min(max(vectors - 1, 0).bit_length(), 5)
    sides = ((m.out_a, m.lse_a), (m.out_b, m.lse_b))
    params = MergeParams(
        strides=tuple(MergeStrides(out.stride()[-2::-1], lse.stride()[::-1], out.stride(-1)) for out, lse in sides),
        sizes=tuple(map(divisor, (*m.lse_a.shape[::-1], *[1] * LEADING)[:LEADING])),
        rows=rows,
        vectors=vectors,
        lane_bits=lane_bits,
    )
    grid = (ceil_div(rows, config.threads >> lane_bits), 1)
    return KernelLaunch(config, grid, config.threads, tail=bytes(params)[MergeParams.strides.offset :])


def prepare(m: Merge) -> MergeLaunch:
    start, pack = lone_starter(plan(m), m.out_a.device.index), Struct("6Q").pack

    def launch(m: Merge, out: Tensor, lse: Tensor) -> None:
        start(pack(*map(Tensor.data_ptr, (m.out_a, m.lse_a, m.out_b, m.lse_b, out, lse))))

    return launch

"""The kernel of `write_cache`, for every dtype and layout."""

from collections.abc import Callable
from ctypes import c_int32, c_int64, c_void_p
from dataclasses import dataclass
from math import gcd
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from attn_ops._backends.cuda.kernel import KernelConfig, KernelLaunch
from attn_ops._backends.cuda.loader import lone_starter
from attn_ops._backends.cuda.problem import FP8_FEATURES, RowStrides
from attn_ops._backends.cuda.structs import Divisor, IndexLayout, divisor, head_stride, index_layout, struct
from attn_ops._backends.experiments import overridden
from attn_ops._backends.gpu import ceil_div
from attn_ops._calls.writes import CacheWrite, WriteLaunch
from attn_ops._problem import key_strides

FEATURES = FP8_FEATURES

WriteLayout = struct(
    "WriteLayout",
    (RowStrides, "source"),
    (c_int64, "source_dim scale_head page token head chunk dim"),
    (Divisor, "chunk_size"),
    (c_int32, "size"),
)
WriteParams = struct(
    "WriteParams",
    (c_void_p * 3, "k_tensors v_tensors"),
    (c_void_p, "slots"),
    (WriteLayout, "k v"),
    (IndexLayout, "slot_layout"),
    (c_int64, "slot_count page_size"),
    (Divisor, "kv_heads"),
    (c_int32, "rows lane_bits"),
)


@dataclass(frozen=True, kw_only=True)
class WriteConfig(KernelConfig):
    name = "write_cache"

    element: torch.dtype
    stored: torch.dtype
    k_aligned: bool
    v_aligned: bool
    threads: int = 128


def side(
    source: Tensor | None, strides_of: Callable[[Tensor], tuple[int, ...]], cache: Tensor | None, scale: Tensor | None
) -> tuple[Any, bool]:
    """The keys' or the values' layout, and whether both tensors can be reached 8 elements at a time."""
    if source is None or cache is None or not cache.numel():
        return WriteLayout(), True
    (*rows, column), (*strides, chunk_size) = strides_of(source), key_strides(cache)
    aligned = column == strides[-1] == 1 and gcd(*rows, *strides[:-1], chunk_size) % 8 == 0
    aligned &= source.data_ptr() % 16 == cache.data_ptr() % min(16, 8 * cache.element_size()) == 0
    layout = RowStrides(*rows), column, head_stride(scale), *strides, divisor(chunk_size), source.shape[-1]
    return WriteLayout(*layout), aligned


def lanes(k: Any, v: Any) -> tuple[int, int]:
    """For these layouts: log 2 of the threads that share a row, and the CTAs that do."""
    vectors = ceil_div(max(k.size, v.size), 8)
    lane_bits = min((vectors - 1).bit_length(), 5)
    return lane_bits, ceil_div(vectors, 1 << lane_bits)


def plan(w: CacheWrite) -> KernelLaunch:
    k, k_aligned = side(w.k, w.row_strides, w.k_cache, w.k_scale)
    v, v_aligned = side(w.v, w.row_strides, w.v_cache, w.v_scale)
    config = WriteConfig(element=w.k.dtype, stored=w.stored_dtype, k_aligned=k_aligned, v_aligned=v_aligned)
    config = overridden("write_cache", config)
    pages, page_size, kv_heads = w.k_cache.shape[:3]
    rows, (lane_bits, column_ctas) = len(w.slots) * kv_heads, lanes(k, v)
    params = WriteParams(
        k=k,
        v=v,
        slot_layout=index_layout(w.slots),
        slot_count=pages * page_size,
        page_size=page_size,
        kv_heads=divisor(kv_heads),
        rows=rows,
        lane_bits=lane_bits,
    )
    grid = (ceil_div(rows, config.threads >> lane_bits), column_ctas)
    return KernelLaunch(config, grid, config.threads, tail=bytes(params)[WriteParams.k.offset :])


def prepare(w: CacheWrite) -> WriteLaunch:
    start, pack = lone_starter(plan(w), w.k.device.index), Struct("7Q").pack

    def launch(w: CacheWrite) -> None:
        tensors = (w.k, w.k_cache, w.k_scale, w.v, w.v_cache, w.v_scale, w.slots)
        start(pack(*[0 if t is None else t.data_ptr() for t in tensors]))

    return launch

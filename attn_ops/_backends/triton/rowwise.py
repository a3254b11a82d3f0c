"""`write_cache` and `merge`."""

from dataclasses import dataclass
from functools import cache
from math import gcd, prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_ops._backends.triton.arguments import CacheStrides, address, scale_stride
from attn_ops._backends.triton.configs import padded
from attn_ops._backends.triton.runtime import DTYPES, Build, Long, await_predecessor, chip_of, load, pointer
from attn_ops._backends.triton.scores import read_scale
from attn_ops._problem import CacheWrite, Merge, key_strides

ELEMENTS_AT_ONCE = 1024
FP8_FORMATS = {torch.float8_e4m3fn: (3, 7, 448.0), torch.float8_e5m2: (2, 15, 57344.0)}  # mantissa bits, bias, largest


@dataclass(frozen=True, kw_only=True)
class RowConfig(Build):
    dtype: Any
    rows: int
    width: int
    vector: int = 1  # elements that are contiguous and aligned, in every tensor
    mantissa_bits: int = 0  # this and the rest describe an fp8 cache
    bias: int = 0
    largest: float = 0


@cache
def row_config(
    dtype: torch.dtype, width: int, early: bool, vector: int = 1, stored: torch.dtype | None = None
) -> RowConfig:
    mantissa_bits, bias, largest = FP8_FORMATS.get(stored or dtype, (0, 0, 0))
    return RowConfig(
        early=early,
        dtype=DTYPES[dtype],
        rows=max(1, ELEMENTS_AT_ONCE // width),
        width=width,
        vector=vector,
        mantissa_bits=mantissa_bits,
        bias=bias,
        largest=largest,
    )


class Side(NamedTuple):
    """The keys or the values of a cache write."""

    source: Long
    token: Long  # this and the next two are the source's strides
    head: Long
    dim: Long
    size: int  # of a head; 0 for absent values
    scale: Long
    scale_head: Long
    cache: Long
    strides: CacheStrides


class Slots(NamedTuple):
    address: Long
    entry: Long  # a stride, in 32-bit words
    wide: int  # whether entries are int64
    rows: int  # slots x KV heads
    kv_heads: int
    pages: Long
    page_size: Long


@triton.jit
def _encode_fp8(values: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Saturating, to nearest even. Integer arithmetic gives PyTorch's bits on every chip, with or without fp8."""
    dropped: tl.constexpr = 23 - config.mantissa_bits
    magnitude = tl.minimum(tl.abs(values), config.largest)
    bits = magnitude.to(tl.int32, bitcast=True)
    rebased = bits - ((127 - config.bias) << 23)
    normal = (rebased + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    # Adding a number whose last place is fp8's smallest step leaves the rounded count of such steps in the low bits.
    carrier = tl.full((), (128 - config.bias + dropped) << 23, tl.int32)
    subnormal = (magnitude + carrier.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - carrier
    code = tl.where(values != values, 0x7F, tl.where(rebased < (1 << 23), subnormal, normal))
    return (code | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def _load_side(side: Side, token: tl.tensor, head: tl.tensor, real: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """`[rows, width]`, as the cache will hold it."""
    vector: tl.constexpr = config.vector
    dims = tl.arange(0, config.width)
    rows = (token * side.token + head * side.head) // vector * vector
    columns = dims if vector > 1 else dims.to(tl.int64) * side.dim
    pointers = pointer(side.source, config.dtype, vector) + rows[:, None] + columns[None, :]
    values = tl.load(pointers, real[:, None] & (dims < side.size // vector * vector)[None, :], 0)
    if config.mantissa_bits > 0:
        scale = read_scale(side.scale, side.scale_head, head)
        values = _encode_fp8(tl.div_rn(values.to(tl.float32), scale[:, None]), config)
    return values


@triton.jit
def _store_side(
    side: Side,
    values: tl.tensor,
    page: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    config: tl.constexpr,
) -> None:
    vector: tl.constexpr = config.vector
    strides = side.strides
    dims = tl.arange(0, config.width)
    leading = dims // vector * vector
    chunks = leading // strides.chunk_size
    columns = chunks.to(tl.int64) * strides.chunk + (leading - chunks * strides.chunk_size).to(tl.int64) * strides.dim
    rows = (page * strides.page + position * strides.token + head * strides.head) // vector * vector
    pointers = pointer(side.cache, values.dtype, vector) + rows[:, None]
    pointers += (columns // vector * vector + dims % vector)[None, :]
    tl.store(pointers, values, real[:, None] & (dims < side.size // vector * vector)[None, :])


@triton.jit
def write_rows(k: Side, v: Side, slots: Slots, config: tl.constexpr) -> None:
    await_predecessor(config)
    rows = tl.program_id(0) * config.rows + tl.arange(0, config.rows)
    token, head = (rows // slots.kv_heads).to(tl.int64), (rows % slots.kv_heads).to(tl.int64)
    real = rows < slots.rows
    keys, values = _load_side(k, token, head, real, config), _load_side(v, token, head, real, config)

    words = pointer(slots.address, tl.int32) + token * slots.entry
    narrow = tl.load(words, real & (slots.wide == 0), -1).to(tl.int64)
    slot = tl.where(slots.wide != 0, tl.load(words.to(tl.pointer_type(tl.int64)), real & (slots.wide != 0), -1), narrow)
    page = slot // slots.page_size
    position = slot - page * slots.page_size
    real = (slot >= 0) & (page < slots.pages)
    _store_side(k, keys, page, position, head, real, config)
    _store_side(v, values, page, position, head, real, config)


def _side(source: Tensor, cache: Tensor, scale: Tensor | None) -> tuple[Side, bool]:
    """The arguments, and whether both tensors can be accessed 8 elements at a time."""
    token, head, dim = source.stride()
    strides = CacheStrides._make(key_strides(cache))
    at, cache_at = source.data_ptr(), cache.data_ptr()
    lined_up = (
        dim == strides.dim == 1
        and gcd(token, head, strides.chunk_size, *strides[:4]) % 8 == 0
        and at % (8 * source.element_size()) == cache_at % (8 * cache.element_size()) == 0
    )
    fields = (at, token, head, dim, source.shape[2], address(scale), scale_stride(scale), cache_at, strides)
    return Side._make(fields), lined_up


def write_cache(w: CacheWrite) -> None:
    k, k_lined_up = _side(w.k, w.k_cache, w.k_scale)
    v, v_lined_up = k._replace(size=0), True
    if w.v is not None and w.v_cache is not None and w.v_cache.numel():
        v, v_lined_up = _side(w.v, w.v_cache, w.v_scale)
    pages, page_size, kv_heads = w.k_cache.shape[:3]
    words, rows = w.slots.element_size() // 4, w.slots.shape[0] * kv_heads
    slots = Slots._make((w.slots.data_ptr(), w.slots.stride(0) * words, words - 1, rows, kv_heads, pages, page_size))
    device = w.k.device
    vector = 8 if k_lined_up and v_lined_up else 1
    width = padded(max(k.size, v.size), 128)
    config = row_config(w.k.dtype, width, chip_of(device).capability == 90, vector, w.stored_dtype)
    load(write_rows, config, device)(-(-rows // config.rows), k, v, slots)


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


@triton.jit
def merge_rows(out_a: Rows, lse_a: Rows, out_b: Rows, lse_b: Rows, merged: Merged, config: tl.constexpr) -> None:
    await_predecessor(config)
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


def merge(m: Merge, out: Tensor, lse: Tensor) -> None:
    out_a, lse_a, out_b, lse_b = vars(m).values()
    *outer, middle, inner = (1, 1, *lse.shape)
    leading, dim = (prod(outer), middle, inner), out.shape[-1]
    # These are views unless there are more than three leading dimensions.
    inputs = [t.reshape(*leading, size) for t, size in ((out_a, dim), (lse_a, 1), (out_b, dim), (lse_b, 1))]
    merged = Merged._make((out.data_ptr(), lse.data_ptr(), lse.numel(), middle, inner, dim))
    config = row_config(out.dtype, 128, chip_of(out.device).capability == 90)
    arguments = (Rows._make((t.data_ptr(), *t.stride())) for t in inputs)
    load(merge_rows, config, out.device)(-(-merged.rows // config.rows), *arguments, merged)

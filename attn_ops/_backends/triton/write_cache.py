"""`write_cache`: new keys and values go to their slots, in fp8 if the cache is."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_ops._backends.gpu import Gpu, ceil_div
from attn_ops._backends.triton.arguments import CacheStrides, scale_stride
from attn_ops._backends.triton.configs import padded
from attn_ops._backends.triton.paged_kv import read_scale
from attn_ops._backends.triton.runtime import (
    DTYPES,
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
from attn_ops._calls.writes import Append, CacheWrite, WriteLaunch
from attn_ops._problem import key_strides

ELEMENTS_AT_ONCE = 1024
FP8_FORMATS = {torch.float8_e4m3fn: (3, 7, 448.0), torch.float8_e5m2: (2, 15, 57344.0)}  # mantissa bits, bias, largest


@dataclass(frozen=True, kw_only=True)
class WriteConfig(KernelConfig):
    dtype: Any
    rows: int
    width: int
    vector: int  # elements that are contiguous and aligned, in every tensor
    mantissa_bits: int  # this and the rest describe an fp8 cache; 0 for any other
    bias: int
    largest: float


class Side(NamedTuple):
    """The keys or the values of a cache write."""

    source: Long  # three addresses
    cache: Long
    scale: Long
    sequence: Long  # this and the next three are the source's strides
    token: Long
    head: Long
    dim: Long
    size: int  # of a head; 0 for absent values
    scale_head: Long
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
    """Saturating, to nearest even. Integer arithmetic gives PyTorch's bits on every GPU, with or without fp8."""
    dropped: tl.constexpr = 23 - config.mantissa_bits
    magnitude = tl.minimum(tl.abs(values), config.largest)
    bits = magnitude.to(tl.int32, bitcast=True)
    rebased = bits - ((127 - config.bias) << 23)
    normal = (rebased + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    # Adding a number whose last place is fp8's smallest number leaves the rounded count of those in the low bits.
    carrier = tl.full((), (128 - config.bias + dropped) << 23, tl.int32)
    subnormal = (magnitude + carrier.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - carrier
    code = tl.where(values != values, 0x7F, tl.where(rebased < (1 << 23), subnormal, normal))
    return (code | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def source_rows(side: Side, sequence: tl.tensor, token: tl.tensor, head: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """`[rows, 1]` pointers."""
    rows = (sequence * side.sequence + token * side.token + head * side.head) // config.vector * config.vector
    return pointer(side.source, config.dtype, config.vector) + rows[:, None]


@triton.jit
def load_side(side: Side, rows: tl.tensor, real: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """`[rows, width]`."""
    vector: tl.constexpr = config.vector
    dims = tl.arange(0, config.width)
    offsets = dims if vector > 1 else dims.to(tl.int64) * side.dim
    return tl.load(rows + offsets[None, :], real[:, None] & (dims < side.size // vector * vector)[None, :], 0)


@triton.jit
def as_stored(side: Side, values: tl.tensor, head: tl.tensor, config: tl.constexpr) -> tl.tensor:
    if config.mantissa_bits > 0:
        scale = read_scale(side.scale, side.scale_head, head)
        values = _encode_fp8(tl.div_rn(values.to(tl.float32), scale[:, None]), config)
    return values


@triton.jit
def store_side(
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
    offsets = chunks.to(tl.int64) * strides.chunk + (leading - chunks * strides.chunk_size).to(tl.int64) * strides.dim
    rows = (page * strides.page + position * strides.token + head * strides.head) // vector * vector
    pointers = pointer(side.cache, values.dtype, vector) + rows[:, None]
    pointers += (offsets // vector * vector + dims % vector)[None, :]
    tl.store(pointers, values, real[:, None] & (dims < side.size // vector * vector)[None, :])


@kernel
def write_rows(k: Side, v: Side, slots: Slots, config: tl.constexpr) -> None:
    pdl_wait(config)
    rows = tl.program_id(0) * config.rows + tl.arange(0, config.rows)
    token, head = (rows // slots.kv_heads).to(tl.int64), (rows % slots.kv_heads).to(tl.int64)
    real = rows < slots.rows
    keys = as_stored(k, load_side(k, source_rows(k, 0, token, head, config), real, config), head, config)
    values = as_stored(v, load_side(v, source_rows(v, 0, token, head, config), real, config), head, config)

    words = pointer(slots.address, tl.int32) + token * slots.entry
    narrow = tl.load(words, real & (slots.wide == 0), -1).to(tl.int64)
    slot = tl.where(slots.wide != 0, tl.load(words.to(tl.pointer_type(tl.int64)), real & (slots.wide != 0), -1), narrow)
    page = slot // slots.page_size
    position = slot - page * slots.page_size
    real = (slot >= 0) & (page < slots.pages)
    store_side(k, keys, page, position, head, real, config)
    store_side(v, values, page, position, head, real, config)


Sides = list[tuple[Tensor, Tensor, Tensor | None]]  # (source, cache, scale)


def sides_of(w: CacheWrite | Append) -> Sides:
    """The keys, and the values if there are any."""
    keys = (w.k, w.k_cache, w.k_scale)
    return [keys] if w.v is None or w.v_cache is None or not w.v_cache.numel() else [keys, (w.v, w.v_cache, w.v_scale)]


def _lines_up(source: Tensor, cache: Tensor) -> bool:
    """Whether both can be accessed 8 elements at a time. Signatures tell addresses apart only modulo 16 bytes."""
    strides = key_strides(cache)
    return (
        source.stride(-1) == strides.dim == 1
        and gcd(*source.stride()[:-1], strides.chunk_size, *strides[:4]) % 8 == 0
        and all(t.data_ptr() % min(16, 8 * t.element_size()) == 0 for t in (source, cache))
    )


def write_config(w: CacheWrite | Append, gpu: Gpu, *more_sides: tuple[Tensor, Tensor, None]) -> WriteConfig:
    sides = [*sides_of(w), *more_sides]
    width = padded(max(source.shape[-1] for source, _, _ in sides), 128)
    mantissa_bits, bias, largest = FP8_FORMATS.get(w.stored_dtype, (0, 0, 0))
    return WriteConfig(
        pdl=gpu.capability == HOPPER,
        dtype=DTYPES[w.k.dtype],
        rows=max(1, ELEMENTS_AT_ONCE // width),
        width=width,
        vector=8 if all(_lines_up(source, cache) for source, cache, _ in sides) else 1,
        mantissa_bits=mantissa_bits,
        bias=bias,
        largest=largest,
    )


def side_maker(w: CacheWrite | Append, sides: Sides) -> Callable[..., Side]:
    """For the first of `sides`, or for an absent one. It takes a call's source, cache and scale."""
    if not sides:
        absent = Side._make((*[0] * 9, CacheStrides._make((0, 0, 0, 0, 0, 1))))
        return lambda *tensors: absent
    source, cache, scale = sides[0]
    layout = (*w.row_strides(source), source.shape[-1], scale_stride(scale), CacheStrides._make(key_strides(cache)))
    return lambda *tensors: Side._make((*map(address, tensors), *layout))


def prepare_write(w: CacheWrite) -> WriteLaunch:
    keys, values = side_maker(w, sides_of(w)), side_maker(w, sides_of(w)[1:])
    pages, page_size, kv_heads = w.k_cache.shape[:3]
    words, rows = w.slots.element_size() // 4, w.slots.shape[0] * kv_heads
    slot_layout = (w.slots.stride(0) * words, words - 1, rows, kv_heads, pages, page_size)
    config = with_overrides(write_rows, write_config(w, device_gpu(w.k.device)))
    start, programs = load(write_rows, config, w.k.device), ceil_div(rows, config.rows)

    def launch(w: CacheWrite) -> None:
        slots = Slots._make((w.slots.data_ptr(), *slot_layout))
        start(programs, keys(w.k, w.k_cache, w.k_scale), values(w.v, w.v_cache, w.v_scale), slots)

    return launch

"""`append`: rotates q and k, stores k and v, and counts the new lengths."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_ops._backends.gpu import Gpu, ceil_div
from attn_ops._backends.triton.runtime import (
    DTYPES,
    Long,
    address,
    device_gpu,
    kernel,
    load,
    pdl_wait,
    pointer,
    with_overrides,
)
from attn_ops._backends.triton.sequences import read_index
from attn_ops._backends.triton.write_cache import (
    Side,
    WriteConfig,
    as_stored,
    load_side,
    side_maker,
    sides_of,
    source_rows,
    store_side,
    write_config,
)
from attn_ops._calls.writes import Append, AppendLaunch

LENGTHS_AT_ONCE = tl.constexpr(128)
INDEX_TENSORS = ("slots", "positions", "seq_lens", "cu_seqlens", "block_table")


@dataclass(frozen=True, kw_only=True)
class AppendConfig(WriteConfig):
    angle: Any  # the tables' dtype
    interleaved: bool


class Entries(NamedTuple):
    """An int32 or int64 vector, or the rows of a table."""

    address: Long
    entry: Long  # a stride, in 32-bit words
    wide: int


class Indices(NamedTuple):
    slots: Entries
    positions: Entries
    seq_lens: Entries
    cu_seqlens: Entries
    block_table: Entries
    new_lens: Long


class Rotary(NamedTuple):
    cos: Long  # two addresses, then their strides
    sin: Long
    cos_row: Long
    cos_pair: Long
    sin_row: Long
    sin_pair: Long
    rows: Long
    pairs: int


class Sizes(NamedTuple):
    tokens: int
    tokens_each: int  # all of them, if they are packed or have slots
    batch: int
    first_stride: int  # of the search through cu_seqlens; 0 without them
    heads: int
    kv_heads: int
    pages: Long
    page_size: Long
    capacity: Long
    table_row: Long  # in 32-bit words
    length_programs: int
    kv_programs: int


@triton.jit
def _read(entries: Entries, index: tl.tensor, real: tl.tensor, offset: tl.tensor = 0) -> tl.tensor:
    """0 where there is no such vector."""
    words = pointer(entries.address, tl.int32) + index.to(tl.int64) * entries.entry + offset
    return read_index(words, real & (entries.address != 0), entries.wide)


@triton.jit
def _find_tokens(at: Indices, sizes: Sizes, token: tl.tensor, real: tl.tensor) -> tuple:
    """Each token's sequence, its index among that one's new tokens, and whether it has a sequence."""
    sequence = tl.where(at.slots.address != 0, token, token // sizes.tokens_each)
    start = tl.where(at.slots.address != 0, token, sequence * sizes.tokens_each)
    stride = sizes.first_stride
    if stride > 0:
        sequence -= 1
        while stride > 0:  # to the last offset that is at most the token
            ahead = real & (sequence + stride <= sizes.batch)
            offset = _read(at.cu_seqlens, sequence + stride, ahead)
            ahead &= offset <= token
            sequence, start = tl.where(ahead, sequence + stride, sequence), tl.where(ahead, offset, start)
            stride //= 2
        real &= (sequence >= 0) & (sequence < sizes.batch)
    return sequence, tl.where(real, token - start, 0), real


@triton.jit
def _rotated(
    side: Side, rows: tl.tensor, real: tl.tensor, rotary: Rotary, position: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """A position that the tables lack gives NaN."""
    dims = tl.arange(0, config.width).to(tl.int64)[None, :]
    if config.interleaved:
        second, pair, partner = dims % 2 == 1, dims // 2, dims ^ 1
    else:
        second = dims >= rotary.pairs
        pair, partner = tl.where(second, dims - rotary.pairs, dims), dims + tl.where(second, -1, 1) * rotary.pairs
    turns, position = real[:, None] & (dims < 2 * rotary.pairs), position[:, None]
    in_table = turns & (position >= 0) & (position < rotary.rows)
    cos = tl.load(pointer(rotary.cos, config.angle) + position * rotary.cos_row + pair * rotary.cos_pair, in_table, 0)
    sin = tl.load(pointer(rotary.sin, config.angle) + position * rotary.sin_row + pair * rotary.sin_pair, in_table, 0)
    values = load_side(side, rows, real, config)
    along = values.to(tl.float32) * cos.to(tl.float32)
    across = tl.load(rows + partner * side.dim, turns, 0).to(tl.float32) * sin.to(tl.float32)
    turned = tl.where(in_table, tl.where(second, along + across, along - across), float("nan"))
    return tl.where(turns, turned.to(config.dtype), values)


@triton.jit
def _count_lengths(at: Indices, sizes: Sizes) -> None:
    sequence = tl.program_id(0) * LENGTHS_AT_ONCE + tl.arange(0, LENGTHS_AT_ONCE)
    real = sequence < sizes.batch
    packed = _read(at.cu_seqlens, sequence + 1, real) - _read(at.cu_seqlens, sequence, real)
    length = _read(at.seq_lens, sequence, real) + tl.where(at.cu_seqlens.address != 0, packed, sizes.tokens_each)
    tl.store(pointer(at.new_lens, tl.int64) + sequence, length, real & (at.seq_lens.wide != 0))
    tl.store(pointer(at.new_lens, tl.int32) + sequence, length.to(tl.int32), real & (at.seq_lens.wide == 0))


@kernel
def append_rows(q: Side, k: Side, v: Side, at: Indices, rotary: Rotary, sizes: Sizes, config: tl.constexpr) -> None:
    """Programs take the sequences' lengths, then the rows of k and v, then those of q."""
    pdl_wait(config)
    program = tl.program_id(0) - sizes.length_programs
    if program < 0:
        _count_lengths(at, sizes)
    else:
        is_key = program < sizes.kv_programs
        heads = tl.where(is_key, sizes.kv_heads, sizes.heads)
        rows = tl.where(is_key, program, program - sizes.kv_programs) * config.rows + tl.arange(0, config.rows)
        token, head = (rows // heads).to(tl.int64), (rows % heads).to(tl.int64)
        outer, inner, real = token // sizes.tokens_each, token % sizes.tokens_each, token < sizes.tokens
        sequence, index, due = _find_tokens(at, sizes, token, real)
        key = _read(at.seq_lens, sequence, due) + index
        position = tl.where(at.positions.address != 0, _read(at.positions, sequence, due) + index, key)
        if is_key:
            has_slots = at.slots.address != 0
            place = tl.where(has_slots, _read(at.slots, sequence, due), key)
            due &= (place >= 0) & (has_slots | (place < sizes.capacity))
            entry = place // sizes.page_size
            listed = _read(at.block_table, entry, due, sequence * sizes.table_row)
            page = tl.where(has_slots, entry, tl.where(at.block_table.address != 0, listed, sequence))
            in_page, due = place - entry * sizes.page_size, due & (page >= 0) & (page < sizes.pages)
            keys = _rotated(k, source_rows(k, outer, inner, head, config), real, rotary, position, config)
            values = load_side(v, source_rows(v, outer, inner, head, config), real, config)
            store_side(k, as_stored(k, keys, head, config), page, in_page, head, due, config)
            store_side(v, as_stored(v, values, head, config), page, in_page, head, due, config)
        else:
            queries = _rotated(q, source_rows(q, outer, inner, head, config), real, rotary, position, config)
            store_side(q, queries, token, 0, head, real, config)


def _query_sides(a: Append) -> list:
    """The rotated q is written as a cache of one token to a page."""
    if a.q is None or not a.q.numel():
        return []
    return [(a.q, torch.empty(a.tokens, 1, *a.q.shape[-2:], dtype=a.q.dtype, device="meta"), None)]


def append_config(a: Append, gpu: Gpu) -> AppendConfig:
    angle = (DTYPES | {torch.float64: tl.float64})[(a.k if a.cos is None else a.cos).dtype]
    return AppendConfig(**vars(write_config(a, gpu, *_query_sides(a))), angle=angle, interleaved=a.interleaved)


def _entry_layout(t: Tensor | None) -> tuple[int, int]:
    return (0, 0) if t is None else (t.stride(-1) * t.element_size() // 4, t.element_size() // 8)


def prepare_append(a: Append) -> AppendLaunch:
    queries, keys, values = (side_maker(a, sides) for sides in (_query_sides(a), sides_of(a), sides_of(a)[1:]))
    config = with_overrides(append_rows, append_config(a, device_gpu(a.k.device)))
    start, heads, table = load(append_rows, config, a.k.device), 0 if a.q is None else a.q.shape[-2], a.block_table
    index_layouts = [(name, _entry_layout(getattr(a, name))) for name in INDEX_TENSORS]
    angles = (0,) * 6 if a.cos is None or a.sin is None else (*a.cos.stride(), *a.sin.stride(), *a.cos.shape)
    sizes = Sizes(
        tokens=a.tokens,
        tokens_each=a.tokens_each,
        batch=a.batch,
        first_stride=0 if a.cu_seqlens is None else 1 << (a.batch + 1).bit_length() - 1,
        heads=heads,
        kv_heads=a.kv_heads,
        pages=Long(a.k_cache.shape[0]),
        page_size=Long(a.k_cache.shape[1]),
        capacity=Long(a.capacity),
        table_row=Long(0 if table is None else table.stride(0) * table.element_size() // 4),
        length_programs=ceil_div(a.batch, LENGTHS_AT_ONCE.value),
        kv_programs=ceil_div(a.tokens * a.kv_heads, config.rows),
    )
    programs = sizes.length_programs + sizes.kv_programs + ceil_div(a.tokens * heads, config.rows)

    def launch(a: Append, q: Tensor, lengths: Tensor) -> None:
        entries = (Entries._make((address(getattr(a, name)), *layout)) for name, layout in index_layouts)
        sides = queries(a.q, q, None), keys(a.k, a.k_cache, a.k_scale), values(a.v, a.v_cache, a.v_scale)
        rotary = Rotary._make((address(a.cos), address(a.sin), *angles))
        start(programs, *sides, Indices._make((*entries, lengths.data_ptr())), rotary, sizes)

    return launch

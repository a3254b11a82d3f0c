"""The division of work: how a program finds its tile and its split of that tile's keys, from the lengths alone."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attn_ops._backends.gpu import ceil_div
from attn_ops._backends.triton.arguments import Addresses, Call, IndexStrides
from attn_ops._backends.triton.mask import Tile, block_span, keys_seen, live_blocks
from attn_ops._backends.triton.sequences import Sequence, read_offset, read_sequence
from attn_ops._problem import Problem

ANY_ROWS = 1 << 30
MOST_SPLITS = 32  # of one tile, where the host sets their number
CACHED_BYTES = 24 << 20  # of keys and values that running tiles can count on finding in L2
SEARCHED_AT_ONCE = tl.constexpr(32)  # one warp's worth, so an iteration needs no barrier
ENTRIES_AT_ONCE = tl.constexpr(128)
LEAST_RANGE = tl.constexpr(2)  # the least cost of a stream-K range


class Schedule(NamedTuple):
    """How one launch divides its work.

    A place is a tile's number in the grid, or a stream-K range's. Each place starts at most one split tile for each KV
    head, so it has one header for each in the scratch, and room for the tile's first partial. Later ones follow.
    Where there are split places, only those have headers, and each has room for one partial.
    """

    fewest_rows: int  # sequences with other numbers of rows to a KV head belong to another launch
    most_rows: int
    entries: int  # sequences, and when packed one more at each end for the rows outside them all
    places: int
    later_splits: int  # room for each place; 0 where nothing is split
    partial_rows: int  # room for each partial
    tiles_each: int = 0  # places for each entry; 0 where they follow from cu_seqlens_q
    section: int = 1  # KV heads whose tiles run side by side
    split_places: int = 0  # ahead of the others, for `assign_splits` to hand out
    resident_programs: int = 0  # that the whole GPU runs at once


class Split(NamedTuple):
    """One run of a tile's keys."""

    place: tl.tensor  # the one that has room for the tile's first partial
    kv_head: tl.tensor
    number: tl.tensor
    splits: tl.tensor  # in the tile
    header: tl.tensor  # the place that runs this split
    headers: tl.tensor  # this many of the tile's first splits each write one, for a part of its rows


class KernelLaunch(NamedTuple):
    kernel: Any
    config: Any
    programs: int
    schedule: Schedule
    scratch_words: int


def entry_count(p: Problem) -> int:
    return p.batch + 2 * p.packed


def most_rows(p: Problem) -> int:
    return p.max_q_len * p.group


def usual_rows(p: Problem) -> int:
    return ceil_div(p.tokens, p.batch) * p.group


def section_of(p: Problem) -> int:
    """As many KV heads side by side as keep a typical sequence's keys in L2."""
    keys = p.capacity if p.cu_seqlens_k is None else ceil_div(p.capacity, p.batch)
    fitting = CACHED_BYTES // (keys * (p.dim + p.v_dim) * p.k.element_size())
    return next(heads for heads in range(max(1, min(fitting, p.kv_heads)), 0, -1) if p.kv_heads % heads == 0)


@triton.jit
def tile_count(call: Call, schedule: Schedule, sequence: Sequence, config: tl.constexpr) -> tl.tensor:
    rows = sequence.q_len * call.group_size
    ours = (rows >= schedule.fewest_rows) & (rows <= schedule.most_rows)
    return tl.where(ours, (rows + config.tile - 1) // config.tile, 0)


@triton.jit
def find_tile(
    offsets: tl.tensor,
    strides: IndexStrides,
    tokens: tl.tensor,
    rows_each: tl.tensor,
    call: Call,
    schedule: Schedule,
    place: tl.tensor,
    tile: tl.constexpr,
) -> tuple:
    """A place's entry, and its tile within the entry. `offsets` cuts up `tokens`, which have `rows_each` rows.

    A packed entry's places start at `rows before it // tile + entry`. That leaves room for all of its tiles, wastes at
    most one place, and can be searched for with no prefix sum.
    """
    if schedule.tiles_each > 0:
        entry = place // schedule.tiles_each
        first_place = entry * schedule.tiles_each
    else:
        entry, first_place = 0, 0
        span = schedule.entries
        while span > 1:
            span = (span + SEARCHED_AT_ONCE - 1) // SEARCHED_AT_ONCE
            entries = entry + tl.arange(0, SEARCHED_AT_ONCE) * span
            first_places = read_offset(offsets, strides, entries - 1, call, tokens) * rows_each // tile + entries
            reached = (entries < schedule.entries) & (first_places <= place)
            entry, first_place = tl.max(tl.where(reached, entries, 0)), tl.max(tl.where(reached, first_places, 0))
    return entry, place - first_place


@triton.jit
def grid_position(program: tl.tensor, schedule: Schedule, splits: tl.tensor) -> tuple:
    """(place, KV head, split). From the slowest to change: the section, the place, the split, the section's head."""
    order = program // schedule.section
    split, order = order % splits, order // splits
    return order % schedule.places, order // schedule.places * schedule.section + program % schedule.section, split


# Stream-K. A block costs 1, and so does starting a tile. The batch's costs are laid end to end, and cut into ranges.


@triton.jit
def stream_costs(at: Addresses, call: Call, schedule: Schedule, sequence: Sequence, config: tl.constexpr) -> tuple:
    """Of each of an entry's tiles, and of all.

    An entry that this launch leaves alone still costs 1, so that no range has to pass over very many.
    """
    tiles = tile_count(call, schedule, sequence, config)
    if config.key_ranges:  # an estimate, from the first and the last token
        keys = keys_seen(at, call, sequence, 0, config)
        keys = tl.maximum(keys, keys_seen(at, call, sequence, sequence.q_len - 1, config))
        blocks = (keys + config.block - 1) // config.block
    else:
        blocks = live_blocks(sequence, config)[1]
    each = tl.where(tiles > 0, blocks, 0) + 1
    return each, each * tl.maximum(tiles, 1)


@triton.jit
def stream_blocks(
    sequence: Sequence, tile: Tile, start: tl.tensor, stop: tl.tensor, cost: tl.tensor, config: tl.constexpr
) -> tuple:
    """The first block, and the number of blocks, that stand for the part [start, stop) of a tile's cost."""
    if config.key_ranges:  # the cost was an estimate, so the tile's blocks are cut in proportion to it
        first_block, blocks = block_span(tile.first, tile.end, config)
        start, stop = (
            (start.to(tl.int64) * blocks // cost).to(tl.int32),
            (stop.to(tl.int64) * blocks // cost).to(tl.int32),
        )
    else:
        first_block = live_blocks(sequence, config)[0]
    return first_block + start, stop - start


@triton.jit
def _costs_from(at: Addresses, call: Call, schedule: Schedule, start: tl.tensor, config: tl.constexpr) -> tl.tensor:
    entries = start + tl.arange(0, ENTRIES_AT_ONCE)
    costs = stream_costs(at, call, schedule, read_sequence(at, call, entries), config)[1]
    return tl.where(entries < schedule.entries, costs, 0)


@triton.jit
def stream_range(at: Addresses, call: Call, schedule: Schedule, place: tl.tensor, config: tl.constexpr) -> tuple:
    """(start, stop, size), where all ranges but the last have that size."""
    totals = tl.full((ENTRIES_AT_ONCE,), 0, tl.int32)
    for start in range(0, schedule.entries, ENTRIES_AT_ONCE):
        totals += _costs_from(at, call, schedule, start, config)
    total = tl.sum(totals)
    size = tl.maximum((total + schedule.places - 1) // schedule.places, LEAST_RANGE)
    return place * size, tl.minimum(place * size + size, total), size


@triton.jit
def find_in_stream(at: Addresses, call: Call, schedule: Schedule, point: tl.tensor, config: tl.constexpr) -> tuple:
    """The entry that holds a point of the stream, which must exist, and the cost before that entry."""
    entry, before, start = 0, 0, 0
    while entry == start:
        costs = _costs_from(at, call, schedule, start, config)
        passed = before + tl.cumsum(costs, 0) <= point
        entry += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, costs, 0))
        start += ENTRIES_AT_ONCE
    return entry, before

"""Split-KV for large tiles: one small kernel decides, from the lengths, how many splits each entry's tiles get.

Stream-K would leave a sequence's tiles at different keys, so each would read them from memory for itself. Here all
tiles of an entry are split alike, and the programs of one split run side by side and share its keys in L2.

The kernel tries a few limits on the blocks of a split, near a resident program's part of the work, and takes the one
that a rough model finishes first. Entries with tiles of over half that limit get split places, which come first in the
grid. The other tiles keep their own places, and fill the gaps.

The result is the split table, `[entries, TABLE]` at the start of the scratch: (first split place, end, splits).
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from attn_ops._backends.triton.arguments import Addresses, Call
from attn_ops._backends.triton.mask import keys_seen
from attn_ops._backends.triton.runtime import KernelConfig, kernel, pdl_wait, pointer
from attn_ops._backends.triton.scheduler import (
    ENTRIES_AT_ONCE,
    SEARCHED_AT_ONCE,
    KernelLaunch,
    Schedule,
    Split,
    tile_count,
)
from attn_ops._backends.triton.sequences import read_sequence

TABLE = tl.constexpr(4)  # words for each entry, which keeps what follows 16-byte aligned
LIMITS = tl.constexpr(8)
LEAST_LIMIT = tl.constexpr(4.0)  # in blocks, as are all costs here
START_COST = tl.constexpr(3.0)  # of a program: finding its work, its first loads, and its stores


@dataclass(frozen=True, kw_only=True)
class BalanceConfig(KernelConfig):
    tile: int  # these are those of `attend_tiles`
    block: int
    key_ranges: bool


class Load(NamedTuple):
    """Of each of some entries, for one KV head."""

    tiles: tl.tensor
    longest: tl.tensor  # the blocks of its longest tile
    blocks: tl.tensor  # of all its tiles


@triton.jit
def _read_loads(at: Addresses, call: Call, schedule: Schedule, entries: tl.tensor, config: tl.constexpr) -> Load:
    """Estimated from the first and the last token. In float32, since the sums can pass 32 bits."""
    sequence = read_sequence(at, call, entries)
    tiles = tl.where(entries < schedule.entries, tile_count(call, schedule, sequence, config), 0).to(tl.float32)
    first = keys_seen(at, call, sequence, 0, config) / config.block
    last = keys_seen(at, call, sequence, sequence.q_len - 1, config) / config.block
    return Load(tiles, tl.where(tiles > 0, tl.maximum(first, last), 0.0), tiles * (first + last) * 0.5)


@triton.jit
def _splits_under(limit: tl.tensor, longest: tl.tensor) -> tl.tensor:
    """0 for tiles that keep their own places."""
    return tl.where(2 * longest > limit, tl.ceil(longest / limit), 0.0)


@triton.jit
def _finish_times(at: Addresses, call: Call, schedule: Schedule, limits: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The model's time for each limit; infinite where the split places would not suffice."""
    places = tl.full((ENTRIES_AT_ONCE, LIMITS), 0, tl.float32)
    split_cost, whole_cost, split_longest, whole_longest = places, places, places, places
    for start in range(0, schedule.entries, ENTRIES_AT_ONCE):
        load = _read_loads(at, call, schedule, start + tl.arange(0, ENTRIES_AT_ONCE), config)
        tiles, longest = load.tiles[:, None], load.longest[:, None]
        splits = _splits_under(limits[None, :], longest)
        cost = load.blocks[:, None] + tiles * tl.maximum(splits, 1.0) * START_COST
        places += tiles * splits
        split_cost += tl.where(splits > 0, cost, 0.0)
        whole_cost += tl.where(splits > 0, 0.0, cost)
        split_longest = tl.maximum(split_longest, tl.where(splits > 0, longest / splits, 0.0))
        whole_longest = tl.maximum(whole_longest, tl.where(splits > 0, 0.0, longest))

    places, split_cost, whole_longest = tl.sum(places, 0), tl.sum(split_cost, 0), tl.max(whole_longest, 0)
    at_once = schedule.resident_programs / call.kv_heads  # places
    # Splits are of about one size, so they run in whole waves. The other tiles even out, but for the last to start.
    waves = tl.ceil((places - 0.001) / at_once) * split_cost / tl.maximum(places, 1.0)
    evened = (split_cost + tl.sum(whole_cost, 0)) / at_once + whole_longest * 0.5
    times = tl.maximum(tl.maximum(waves, evened), tl.maximum(tl.max(split_longest, 0), whole_longest) + START_COST)
    return tl.where(places <= schedule.split_places, times, float("inf"))


@triton.jit
def _best_limit(at: Addresses, call: Call, schedule: Schedule, config: tl.constexpr) -> tl.tensor:
    blocks = tl.full((ENTRIES_AT_ONCE,), 0, tl.float32)
    for start in range(0, schedule.entries, ENTRIES_AT_ONCE):
        blocks += _read_loads(at, call, schedule, start + tl.arange(0, ENTRIES_AT_ONCE), config).blocks
    part = tl.sum(blocks) * call.kv_heads / schedule.resident_programs
    # From 0.35 to 1.33 parts, each 1.25 times the one before.
    numbers = tl.arange(0, LIMITS)
    limits = tl.maximum(part * 0.35 * tl.exp2(numbers.to(tl.float32) * 0.322), LEAST_LIMIT)
    limits = tl.where(numbers == LIMITS - 1, 1e20, limits)  # splits nothing, so it always fits; it wins a tie
    times = _finish_times(at, call, schedule, limits, config)
    return tl.max(tl.where(times == tl.min(times), limits, 0.0))


@triton.jit
def _table_rows(at: Addresses, entries: tl.tensor) -> tl.tensor:
    return pointer(at.scratch, tl.int32) + entries.to(tl.int64) * TABLE


@kernel
def assign_splits(at: Addresses, call: Call, schedule: Schedule, config: tl.constexpr) -> None:
    """One program."""
    pdl_wait(config)
    limit, before = _best_limit(at, call, schedule, config), 0
    for start in range(0, schedule.entries, ENTRIES_AT_ONCE):
        entries = start + tl.arange(0, ENTRIES_AT_ONCE)
        load = _read_loads(at, call, schedule, entries, config)
        splits = _splits_under(limit, load.longest).to(tl.int32)
        places = load.tiles.to(tl.int32) * splits
        ends = before + tl.cumsum(places, 0)
        rows, real = _table_rows(at, entries), entries < schedule.entries
        tl.store(rows, ends - places, real)
        tl.store(rows + 1, ends, real)
        tl.store(rows + 2, splits, real)
        before += tl.sum(places)


def launch_before(attending: KernelLaunch) -> KernelLaunch:
    theirs = attending.config
    config = BalanceConfig(pdl=theirs.pdl, tile=theirs.tile, block=theirs.block, key_ranges=theirs.key_ranges)
    return attending._replace(kernel=assign_splits, config=config, programs=1)


@triton.jit
def has_split_places(at: Addresses, schedule: Schedule, entry: tl.tensor) -> tl.tensor:
    return tl.load(_table_rows(at, entry) + 2, schedule.split_places > 0, 0) > 0


@triton.jit
def read_table_row(at: Addresses, schedule: Schedule, place: tl.tensor) -> tuple:
    """(entry, first, end, splits) of the entry that was given a split place. If none was, `end <= place`."""
    entry, span = 0, schedule.entries
    while span > 1:
        span = (span + SEARCHED_AT_ONCE - 1) // SEARCHED_AT_ONCE
        entries = entry + tl.arange(0, SEARCHED_AT_ONCE) * span
        firsts = tl.load(_table_rows(at, entries), entries < schedule.entries, place + 1)
        entry = tl.max(tl.where(firsts <= place, entries, 0))
    row = _table_rows(at, tl.cast(entry, tl.int32))
    return entry, tl.load(row), tl.load(row + 1), tl.load(row + 2)


@triton.jit
def split_at(place: tl.tensor, kv_head: tl.tensor, first: tl.tensor, end: tl.tensor, splits: tl.tensor) -> tuple:
    """The tile and the `Split` of a place in [first, end). The tiles of one split are neighbours, last tile first."""
    tiles = (end - first) // splits
    tile = tiles - 1 - (place - first) % tiles
    return tile, Split(first + tile * splits, kv_head, (place - first) // tiles, splits, place, splits)

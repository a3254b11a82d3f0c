"""The kernel with a program for each tile, or for each split of one, and its grids."""

from math import isqrt

import triton.language as tl

from attn_ops._backends.gpu import Gpu, ceil_div
from attn_ops._backends.triton.arguments import Addresses, Call
from attn_ops._backends.triton.configs import Config
from attn_ops._backends.triton.forward.attend import attend_split
from attn_ops._backends.triton.forward.balance import has_split_places, read_table_row, split_at
from attn_ops._backends.triton.forward.combine import clear_header, scratch_words
from attn_ops._backends.triton.forward.tilings import LARGE_TILE, forward_config
from attn_ops._backends.triton.mask import block_span, live_blocks, read_tile
from attn_ops._backends.triton.runtime import kernel, pdl_wait, with_overrides
from attn_ops._backends.triton.scheduler import (
    ANY_ROWS,
    MOST_SPLITS,
    KernelLaunch,
    Schedule,
    Split,
    entry_count,
    find_tile,
    grid_position,
    most_rows,
    section_of,
    tile_count,
)
from attn_ops._backends.triton.sequences import read_sequence
from attn_ops._problem import Problem

SPLIT_WAVES = 3  # of programs at split places, which bounds the scratch
WORTH_SPLITTING = 1024  # keys; below this a large tile's splits cost more to combine than they save


@kernel
def attend_tiles(at: Addresses, call: Call, schedule: Schedule, config: tl.constexpr) -> None:
    """A program for each split of each tile.

    Those at split places follow the split table. At the other places a tile's splits follow from its own sequence
    alone, which `batch_invariant` relies on.
    """
    pdl_wait(config)
    program = tl.program_id(0) - schedule.split_places * call.kv_heads
    if program < 0:
        place, kv_head = tl.program_id(0) // call.kv_heads, tl.program_id(0) % call.kv_heads
        clear_header(at, call, schedule, place, kv_head)
        entry, first, end, splits = read_table_row(at, schedule, place)
        if end <= place:
            return
        index, split = split_at(place, kv_head, first, end, splits)
        sequence = read_sequence(at, call, entry)
    else:
        most_splits = schedule.later_splits + 1
        place, kv_head, number = grid_position(program, schedule, most_splits)
        place = schedule.places - 1 - place  # a causal sequence's last tiles are its longest
        if (most_splits > 1) & (number == 0):
            clear_header(at, call, schedule, place, kv_head)
        entry, index = find_tile(
            at.cu_seqlens_q, call.cu_seqlens_q, call.max_q_len, call.group_size, call, schedule, place, config.tile
        )
        moved = has_split_places(at, schedule, entry)
        sequence = read_sequence(at, call, entry)
        # The square root balances the time of one split against the cost of combining them all.
        splits = tl.sqrt_rn(live_blocks(sequence, config)[1].to(tl.float32)).to(tl.int32)
        splits = tl.maximum(tl.minimum(splits, most_splits), 1)
        if moved | (index >= tile_count(call, schedule, sequence, config)) | (number >= splits):
            return
        split = Split(place, kv_head, number, splits, place, tl.full((), 1, tl.int32))

    tile = read_tile(at, call, sequence, kv_head, index * config.tile, config)
    first_block, blocks = block_span(tile.first, tile.end, config)
    size = (blocks + split.splits - 1) // split.splits
    first_block += split.number * size
    attend_split(at, call, schedule, sequence, tile, first_block, size, split, config)


def _schedule(p: Problem, config: Config, rows: range, splits: int) -> Schedule:
    longest = min(rows[-1], most_rows(p))
    searched = p.packed and rows[-1] == ANY_ROWS
    tiles_each = 0 if searched else ceil_div(longest, config.tile)
    places = longest // config.tile + entry_count(p) if searched else tiles_each * entry_count(p)
    # Short sequences share no keys among tiles, and all heads side by side read whole pages.
    section = section_of(p) if rows[-1] == ANY_ROWS else p.kv_heads
    partial_rows = min(longest, config.tile)
    return Schedule(rows[0], rows[-1], entry_count(p), places, splits - 1, partial_rows, tiles_each, section)


def _launch(p: Problem, config: Config, schedule: Schedule) -> KernelLaunch:
    programs = (schedule.split_places + schedule.places * (1 + schedule.later_splits)) * p.kv_heads
    return KernelLaunch(attend_tiles, config, programs, schedule, scratch_words(schedule, p.kv_heads, config.v_width))


def _may_need_splits(p: Problem, config: Config, resident_programs: int) -> bool:
    """Whether, for all that the shapes tell, one large tile's keys could set the call's time."""
    if p.batch_invariant or p.capacity < WORTH_SPLITTING:
        return False
    programs = ceil_div(most_rows(p), config.tile) * p.kv_heads  # for one sequence; if packed, for all
    if p.op == "prefill" and p.capacity <= p.max_q_len:  # whole prompts, where long keys come with many tiles
        return programs * (1 if p.packed else p.batch) < resident_programs
    return (p.packed and p.batch > 1) or 2 * programs <= SPLIT_WAVES * resident_programs


def long_launch(p: Problem, gpu: Gpu, fewest_rows: int) -> KernelLaunch:
    """Large tiles, with split places where `balance` may find a use for them."""
    config = with_overrides(attend_tiles, forward_config(p, gpu, LARGE_TILE))
    schedule = _schedule(p, config, range(fewest_rows, ANY_ROWS + 1), splits=1)
    if _may_need_splits(p, config, resident := gpu.sms * config.residents):
        schedule = schedule._replace(split_places=SPLIT_WAVES * resident // p.kv_heads, resident_programs=resident)
    return _launch(p, config, schedule)


def short_launch(p: Problem, gpu: Gpu, tile: int, rows: range, split: bool) -> KernelLaunch:
    """Small tiles, with room for all the splits that a sequence's own length could call for."""
    config = with_overrides(attend_tiles, forward_config(p, gpu, tile))
    splits = min(isqrt(ceil_div(p.capacity, config.block)), MOST_SPLITS) if split else 1
    return _launch(p, config, _schedule(p, config, rows, splits))

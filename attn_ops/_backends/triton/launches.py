"""Which kernels serve a call, and on what grids. All of it follows from shapes and the number of multiprocessors.

A sequence is short or long by its number of query rows to a KV head. Short ones are bound by memory, and get small
tiles with their keys split; long ones are bound by arithmetic, and get large tiles. A packed batch may hold both, so
it gets both launches, and each passes over the other's sequences.
"""

from math import isqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_ops._backends.triton.arguments import Addresses, Schedule, address, converts_sinks, describe_call, inputs_of
from attn_ops._backends.triton.configs import LARGE_TILE, MEDIUM_TILE, SMALL_TILE, Config, choose_config, combine_config
from attn_ops._backends.triton.results import combine, scratch_words
from attn_ops._backends.triton.runtime import Build, Chip, chip_of, load
from attn_ops._backends.triton.schedules import LEAST_SHARE, attend_shares, attend_tiles
from attn_ops._problem import Launch, Problem

MOST_PIECES = 32  # of one tile of `attend_tiles`
WORTH_SPLITTING = 1024  # keys; below this a large tile's pieces cost more to join than they save
CACHED_BYTES = 24 << 20  # of keys and values that running tiles can count on finding in L2
COMBINE_PROGRAMS = 4096  # enough to fill any chip
ANY_ROWS = 1 << 30


class Stage(NamedTuple):
    """One kernel launch."""

    kernel: Any
    config: Build
    programs: int
    schedule: Schedule
    scratch_words: int


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _entries(p: Problem) -> int:
    return p.batch + 2 * p.packed


def _most_rows(p: Problem) -> int:
    return p.max_q_len * p.group


def _usual_rows(p: Problem) -> int:
    return _ceil_div(p.tokens, p.batch) * p.group


def _stages(p: Problem, kernel: Any, config: Config, programs: int, schedule: Schedule, words: int) -> list[Stage]:
    """The kernel, and `combine` if it can leave pieces."""
    stages = [Stage(kernel, config, programs, schedule, words)]
    if schedule.later_pieces and (kernel is attend_tiles or schedule.slots > 1):
        headers = schedule.slots * p.kv_heads
        each = min(schedule.piece_rows, _usual_rows(p), _ceil_div(COMBINE_PROGRAMS, headers))
        stages.append(Stage(combine, combine_config(config), headers * each, schedule, words))
    return stages


def section_of(p: Problem) -> int:
    """As many KV heads side by side as keep a typical sequence's keys in L2."""
    keys = p.capacity if p.cu_seqlens_k is None else _ceil_div(p.capacity, p.batch)
    fitting = CACHED_BYTES // (keys * (p.dim + p.v_dim) * p.k.element_size())
    return next(heads for heads in range(max(1, min(fitting, p.kv_heads)), 0, -1) if p.kv_heads % heads == 0)


def _by_tiles(p: Problem, config: Config, rows: range, pieces: int) -> list[Stage]:
    most_rows = min(rows[-1], _most_rows(p))
    searched = p.packed and rows[-1] == ANY_ROWS
    tiles_each = 0 if searched else _ceil_div(most_rows, config.tile)
    slots = most_rows // config.tile + _entries(p) if searched else tiles_each * _entries(p)
    # Short sequences share no keys among tiles, and all heads side by side read whole pages.
    section = section_of(p) if rows[-1] == ANY_ROWS else p.kv_heads
    piece_rows = min(most_rows, config.tile)
    schedule = Schedule(rows[0], rows[-1], _entries(p), slots, pieces - 1, piece_rows, tiles_each, section)
    words = scratch_words(schedule, p.kv_heads, config.v_width)
    return _stages(p, attend_tiles, config, slots * p.kv_heads * pieces, schedule, words)


def _by_shares(p: Problem, chip: Chip, config: Config, rows: range) -> list[Stage]:
    tiles = _entries(p) * _ceil_div(min(rows[-1], _most_rows(p)), config.tile)  # whatever cu_seqlens_q holds
    most_steps = tiles * (_ceil_div(p.capacity, config.block) + 1)
    if most_steps >= 1 << 30:  # too many to count in 32 bits; such a batch fills the chip without splitting
        return _by_tiles(p, config, rows, pieces=1)
    shares = max(1, chip.multiprocessors * config.residents // p.kv_heads)
    schedule = Schedule(rows[0], rows[-1], _entries(p), shares, 1, min(_most_rows(p), config.tile))
    words = scratch_words(schedule, p.kv_heads, config.v_width)
    shares = min(shares, _ceil_div(most_steps, LEAST_SHARE.value))
    return _stages(p, attend_shares, config, shares * p.kv_heads, schedule._replace(slots=shares), words)


def _long(p: Problem, chip: Chip, fewest_rows: int) -> list[Stage]:
    """Keys are split only where there are too few tiles to fill the chip, as for a short chunk on a long prefix."""
    config = choose_config(p, chip, LARGE_TILE)
    tiles = _ceil_div(_most_rows(p), config.tile)
    tiles = tiles + p.batch - 1 if p.packed else tiles * p.batch
    pieces = chip.multiprocessors * config.residents // (tiles * p.kv_heads)
    if p.batch_invariant or p.capacity < WORTH_SPLITTING:
        pieces = 1
    return _by_tiles(p, config, range(fewest_rows, ANY_ROWS + 1), min(max(pieces, 1), MOST_PIECES))


def _plan_invariant(p: Problem, chip: Chip) -> list[Stage]:
    """The tile sizes and the line between short and long depend on the group's size alone."""
    short = range(1, max(SMALL_TILE, p.group) + 1)
    stages = [] if _most_rows(p) in short else _long(p, chip, short.stop)
    if p.packed or not stages:
        config = choose_config(p, chip, SMALL_TILE if p.group <= SMALL_TILE else MEDIUM_TILE)
        stages += _by_tiles(p, config, short, min(isqrt(_ceil_div(p.capacity, config.block)), MOST_PIECES))
    return stages


def plan(p: Problem, chip: Chip) -> list[Stage]:
    if p.batch_invariant:
        return _plan_invariant(p, chip)
    short = range(1, max(MEDIUM_TILE, p.group) + 1)
    usual_rows = _usual_rows(p)
    if usual_rows not in short:
        if p.op == "prefill" or not p.packed:
            return _long(p, chip, 1)
        usual_rows = p.group  # a chunk of prefill, and beside it most likely single tokens
    config = choose_config(p, chip, SMALL_TILE if usual_rows <= SMALL_TILE else MEDIUM_TILE)
    if _most_rows(p) in short or p.tokens <= p.batch:  # the latter is a packed decode step, or else has few rows
        return _by_shares(p, chip, config, range(1, ANY_ROWS + 1))
    return _long(p, chip, short.stop) + _by_shares(p, chip, config, short)


def prepare(p: Problem) -> Launch:
    device, call, convert_sinks = p.q.device, describe_call(p), converts_sinks(p)
    stages = plan(p, chip_of(device))
    starts = [(load(stage.kernel, stage.config, device), stage.programs, stage.schedule) for stage in stages]
    words = max(stage.scratch_words for stage in stages)  # stages run one after another, so they share it

    def launch(p: Problem, out: Tensor, lse: Tensor | None) -> None:
        if convert_sinks and p.sinks is not None:
            p = p.replace(sinks=p.sinks.to(torch.float32, memory_format=torch.contiguous_format))
        scratch = torch.empty(words, dtype=torch.float32, device=device) if words else None
        at = Addresses._make(map(address, (*inputs_of(p), out, lse, scratch)))
        for start, programs, schedule in starts:
            start(programs, at, call, schedule)

    return launch

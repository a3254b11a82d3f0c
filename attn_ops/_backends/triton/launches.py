"""Which kernels serve a call, and on what grids. All of it follows from shapes and the number of SMs.

A sequence is short or long by its number of query rows to a KV head. Short ones are bound by memory, and get small
tiles and stream-K; long ones are bound by arithmetic, and get large tiles, split where `balance` finds that it pays.
A packed batch may hold both, so it gets both launches, and each passes over the other's sequences.
"""

from functools import partial
from math import isqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_ops._backends.gpu import Gpu, ceil_div
from attn_ops._backends.triton.arguments import (
    Call,
    addresses,
    converts_sinks,
    describe_call,
    exact_sizes,
    with_float32_sinks,
)
from attn_ops._backends.triton.balance import BalanceConfig, assign_splits
from attn_ops._backends.triton.classify import prepare_classify
from attn_ops._backends.triton.combine import combine, scratch_words
from attn_ops._backends.triton.configs import LARGE_TILE, MEDIUM_TILE, SMALL_TILE, Config, choose_config, combine_config
from attn_ops._backends.triton.forward import attend_stream_k, attend_tiles
from attn_ops._backends.triton.runtime import KernelConfig, device_gpu, load, with_overrides
from attn_ops._backends.triton.scheduler import LEAST_RANGE, Schedule
from attn_ops._problem import Fit, Problem

MOST_SPLITS = 32  # of one tile, where the host sets their number
SPLIT_WAVES = 3  # of programs at split places, which bounds the scratch
WORTH_SPLITTING = 1024  # keys; below this a large tile's splits cost more to combine than they save
CACHED_BYTES = 24 << 20  # of keys and values that running tiles can count on finding in L2
COMBINE_PROGRAMS = 4096  # enough to fill any GPU
ANY_ROWS = 1 << 30


class KernelLaunch(NamedTuple):
    kernel: Any
    config: KernelConfig
    programs: int
    schedule: Schedule
    scratch_words: int


def _entries(p: Problem) -> int:
    return p.batch + 2 * p.packed


def _most_rows(p: Problem) -> int:
    return p.max_q_len * p.group


def _usual_rows(p: Problem) -> int:
    return ceil_div(p.tokens, p.batch) * p.group


def _launches(
    p: Problem, kernel: Any, config: Config, programs: int, schedule: Schedule, words: int
) -> list[KernelLaunch]:
    """The kernel, after `assign_splits` if it has split places, and before `combine` if it can leave partials."""
    launches = [KernelLaunch(kernel, config, programs, schedule, words)]
    if schedule.split_places:
        balance = BalanceConfig(pdl=config.pdl, tile=config.tile, block=config.block, key_ranges=config.key_ranges)
        launches.insert(0, KernelLaunch(assign_splits, balance, 1, schedule, words))
    if words and (kernel is attend_tiles or schedule.places > 1):
        headers = (schedule.split_places or schedule.places) * p.kv_heads
        rows = schedule.partial_rows if schedule.split_places else min(schedule.partial_rows, _usual_rows(p))
        each = min(rows, ceil_div(COMBINE_PROGRAMS, headers))
        combining = with_overrides(combine, combine_config(config))
        launches.append(KernelLaunch(combine, combining, headers * each, schedule, words))
    return launches


def section_of(p: Problem) -> int:
    """As many KV heads side by side as keep a typical sequence's keys in L2."""
    keys = p.capacity if p.cu_seqlens_k is None else ceil_div(p.capacity, p.batch)
    fitting = CACHED_BYTES // (keys * (p.dim + p.v_dim) * p.k.element_size())
    return next(heads for heads in range(max(1, min(fitting, p.kv_heads)), 0, -1) if p.kv_heads % heads == 0)


def _tile_schedule(p: Problem, config: Config, rows: range, splits: int) -> Schedule:
    most_rows = min(rows[-1], _most_rows(p))
    searched = p.packed and rows[-1] == ANY_ROWS
    tiles_each = 0 if searched else ceil_div(most_rows, config.tile)
    places = most_rows // config.tile + _entries(p) if searched else tiles_each * _entries(p)
    # Short sequences share no keys among tiles, and all heads side by side read whole pages.
    section = section_of(p) if rows[-1] == ANY_ROWS else p.kv_heads
    partial_rows = min(most_rows, config.tile)
    return Schedule(rows[0], rows[-1], _entries(p), places, splits - 1, partial_rows, tiles_each, section)


def _by_tiles(p: Problem, config: Config, schedule: Schedule) -> list[KernelLaunch]:
    programs = (schedule.split_places + schedule.places * (1 + schedule.later_splits)) * p.kv_heads
    return _launches(p, attend_tiles, config, programs, schedule, scratch_words(schedule, p.kv_heads, config.v_width))


def _stream_k(p: Problem, gpu: Gpu, config: Config, rows: range) -> list[KernelLaunch]:
    tiles = _entries(p) * ceil_div(min(rows[-1], _most_rows(p)), config.tile)  # whatever cu_seqlens_q holds
    most_cost = tiles * (ceil_div(p.capacity, config.block) + 1)
    if most_cost >= 1 << 30:  # too many to count in 32 bits; such a batch fills the GPU without splitting
        return _by_tiles(p, config, _tile_schedule(p, config, rows, splits=1))
    ranges = max(1, gpu.sms * config.residents // p.kv_heads)
    schedule = Schedule(rows[0], rows[-1], _entries(p), ranges, 1, min(_most_rows(p), config.tile))
    words = scratch_words(schedule, p.kv_heads, config.v_width)
    ranges = min(ranges, ceil_div(most_cost, LEAST_RANGE.value))
    return _launches(p, attend_stream_k, config, ranges * p.kv_heads, schedule._replace(places=ranges), words)


def _may_need_splits(p: Problem, config: Config, resident_programs: int) -> bool:
    """Whether, for all that the shapes tell, one large tile's keys could set the call's time."""
    if p.batch_invariant or p.capacity < WORTH_SPLITTING:
        return False
    programs = ceil_div(_most_rows(p), config.tile) * p.kv_heads  # for one sequence; if packed, for all
    if p.op == "prefill" and p.capacity <= p.max_q_len:  # whole prompts, where long keys come with many tiles
        return programs * (1 if p.packed else p.batch) < resident_programs
    return (p.packed and p.batch > 1) or 2 * programs <= SPLIT_WAVES * resident_programs


def _long(p: Problem, gpu: Gpu, fewest_rows: int) -> list[KernelLaunch]:
    config = with_overrides(attend_tiles, choose_config(p, gpu, LARGE_TILE))
    schedule = _tile_schedule(p, config, range(fewest_rows, ANY_ROWS + 1), splits=1)
    if _may_need_splits(p, config, resident := gpu.sms * config.residents):
        schedule = schedule._replace(split_places=SPLIT_WAVES * resident // p.kv_heads, resident_programs=resident)
    return _by_tiles(p, config, schedule)


def _plan_invariant(p: Problem, gpu: Gpu) -> list[KernelLaunch]:
    """The tile sizes and the line between short and long depend on the group's size alone."""
    short = range(1, max(SMALL_TILE, p.group) + 1)
    launches = [] if _most_rows(p) in short else _long(p, gpu, short.stop)
    if p.packed or not launches:
        tile = SMALL_TILE if p.group <= SMALL_TILE else MEDIUM_TILE
        config = with_overrides(attend_tiles, choose_config(p, gpu, tile))
        splits = min(isqrt(ceil_div(p.capacity, config.block)), MOST_SPLITS)
        launches += _by_tiles(p, config, _tile_schedule(p, config, short, splits))
    return launches


def plan(p: Problem, gpu: Gpu) -> list[KernelLaunch]:
    if p.batch_invariant:
        return _plan_invariant(p, gpu)
    short = range(1, max(MEDIUM_TILE, p.group) + 1)
    usual_rows = _usual_rows(p)
    if usual_rows not in short:
        if p.op == "prefill" or not p.packed:
            return _long(p, gpu, 1)
        usual_rows = p.group  # a chunk of prefill, and beside it most likely single tokens
    tile = SMALL_TILE if usual_rows <= SMALL_TILE else MEDIUM_TILE
    config = with_overrides(attend_stream_k, choose_config(p, gpu, tile))
    if _most_rows(p) in short or p.tokens <= p.batch:  # the latter is a packed decode step, or else has few rows
        return _stream_k(p, gpu, config, range(1, ANY_ROWS + 1))
    return _long(p, gpu, short.stop) + _stream_k(p, gpu, config, short)


def prepare(p: Problem) -> Fit:
    device, call, convert_sinks = p.q.device, describe_call(p), converts_sinks(p)
    launches, classify = plan(p, device_gpu(device)), prepare_classify(p)
    starts = [(load(each.kernel, each.config, device), each.programs, each.schedule) for each in launches]
    words = max(each.scratch_words for each in launches)  # kernels run one after another, so they share it

    def launch(call: Call, p: Problem, out: Tensor, lse: Tensor | None) -> None:
        if convert_sinks:
            p = with_float32_sinks(p)
        scratch = torch.empty(words, dtype=torch.float32, device=device) if words else None
        cells = classify(p)
        at = addresses(p, out, lse, scratch, cells)
        for start, programs, schedule in starts:
            start(programs, at, call, schedule)

    return lambda p: partial(launch, call._replace(**exact_sizes(p)))

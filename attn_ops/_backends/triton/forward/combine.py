"""Split-KV: the partials that splits leave in the scratch, and the kernel that combines them.

The scratch, in 32-bit words: any split table, headers `[places, Hk, HEADER]`, and partials
`[..., Hk, partial_rows, v_width + STATS]`. A header names some rows of a split tile, for `combine` to finish.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_ops._backends.gpu import ceil_div
from attn_ops._backends.triton.arguments import Addresses, Call
from attn_ops._backends.triton.configs import ResultConfig
from attn_ops._backends.triton.forward.balance import TABLE
from attn_ops._backends.triton.results import store_result
from attn_ops._backends.triton.runtime import kernel, pdl_wait, pointer, with_overrides
from attn_ops._backends.triton.scheduler import KernelLaunch, Schedule, Split, usual_rows
from attn_ops._backends.triton.softmax import Partial, finite_or_zero
from attn_ops._problem import Problem

MOST_PROGRAMS = 4096  # enough to fill any GPU
HEADER = tl.constexpr(8)
STATS = tl.constexpr(4)  # row max, row sum, offset, and a word that keeps rows 16-byte aligned


class Header(NamedTuple):
    end: tl.tensor  # it names the tile's rows in [start, end). With an end of 0 the rest may hold anything
    start: tl.tensor
    place: tl.tensor  # this and the next are as in `Split`
    splits: tl.tensor
    sequence: tl.tensor
    first_row: tl.tensor  # of the tile, among those of its KV head in q


def scratch_words(schedule: Schedule, kv_heads: int, v_width: int) -> int:
    partial = schedule.partial_rows * (v_width + STATS.value)
    if schedule.split_places:
        return schedule.entries * TABLE.value + schedule.split_places * kv_heads * (HEADER.value + partial)
    if schedule.later_splits:
        return schedule.places * kv_heads * (HEADER.value + (1 + schedule.later_splits) * partial)
    return 0


@triton.jit
def _header_places(schedule: Schedule) -> tl.tensor:
    return tl.where(schedule.split_places > 0, schedule.split_places, schedule.places)


@triton.jit
def _header_word(call: Call, schedule: Schedule, place: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    table = tl.where(schedule.split_places > 0, schedule.entries, 0).to(tl.int64) * TABLE
    return table + (place.to(tl.int64) * call.kv_heads + kv_head) * HEADER


@triton.jit
def clear_header(at: Addresses, call: Call, schedule: Schedule, place: tl.tensor, kv_head: tl.tensor) -> None:
    """Scalars are stored by one thread, so this stays ahead of the same program's `store_header`."""
    tl.store(pointer(at.scratch, tl.int32) + _header_word(call, schedule, place, kv_head), 0)


@triton.jit
def store_header(
    at: Addresses,
    call: Call,
    schedule: Schedule,
    split: Split,
    sequence: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
) -> None:
    """A tile with many splits has many headers, so that no program of `combine` is left with many partials."""
    start, end = split.number * rows // split.headers, (split.number + 1) * rows // split.headers
    header = Header(end, start, split.place, split.splits, sequence, first_row)
    words = pointer(at.scratch, tl.int32) + _header_word(call, schedule, split.header, split.kv_head)
    for word in tl.static_range(len(header)):
        tl.store(words + word, header[word])


@triton.jit
def _partial_pointers(
    at: Addresses,
    call: Call,
    schedule: Schedule,
    place: tl.tensor,
    kv_head: tl.tensor,
    number: tl.tensor,
    row: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """To the start of each row. Either the split's `number` or `row` is a vector."""
    place = place.to(tl.int64)
    later = tl.where(schedule.split_places > 0, place, schedule.places + place * schedule.later_splits - 1)
    partial = tl.where(number == 0, place, later + number)
    rows = (partial * call.kv_heads + kv_head) * schedule.partial_rows + row
    first = _header_word(call, schedule, _header_places(schedule), 0)
    return pointer(at.scratch, tl.float32, 4) + (first + rows * (config.v_width + STATS))


@triton.jit
def store_partial(
    at: Addresses, call: Call, schedule: Schedule, partial: Partial, split: Split, real: tl.tensor, config: tl.constexpr
) -> None:
    rows = _partial_pointers(
        at, call, schedule, split.place, split.kv_head, split.number, tl.arange(0, config.tile), config
    )
    tl.store(rows[:, None] + tl.arange(0, config.v_width)[None, :], partial.out, real[:, None])
    tl.store(rows + config.v_width, partial.row_max, real)
    tl.store(rows + config.v_width + 1, partial.row_sum, real)
    tl.store(rows + config.v_width + 2, partial.offset, real)


@triton.jit
def _combine_row(
    at: Addresses,
    call: Call,
    schedule: Schedule,
    place: tl.tensor,
    kv_head: tl.tensor,
    splits: tl.tensor,
    row: tl.tensor,
    config: tl.constexpr,
) -> Partial:
    """One row's partials, many at a time and in a fixed order."""
    at_once: tl.constexpr = 4096 // config.v_width
    row_max = tl.full((1,), float("-inf"), tl.float32)
    row_sum = tl.full((1,), 0, tl.float32)
    out = tl.full((config.v_width,), 0, tl.float32)
    first = _partial_pointers(at, call, schedule, place, kv_head, tl.arange(0, 1), row, config)
    offset = tl.load(first + config.v_width + 2)
    for start in range(0, splits, at_once):
        numbers = start + tl.arange(0, at_once)
        rows = _partial_pointers(at, call, schedule, place, kv_head, numbers, row, config)
        outs = tl.load(rows[:, None] + tl.arange(0, config.v_width)[None, :], (numbers < splits)[:, None], 0.0)
        maxes = tl.load(rows + config.v_width, numbers < splits, float("-inf"))
        sums = tl.load(rows + config.v_width + 1, numbers < splits, 0.0)
        new_max = tl.maximum(row_max, tl.max(maxes))
        shift = finite_or_zero(new_max)
        weights, rescale = tl.exp(maxes - shift), tl.exp(row_max - shift)
        out = out * rescale + tl.sum(outs * weights[:, None], 0)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(sums * weights)
    return Partial(out[None, :], row_max, row_sum, offset)


@kernel
def combine(at: Addresses, call: Call, schedule: Schedule, config: tl.constexpr) -> None:
    """Each header has the same number of programs, which take its rows in turn."""
    pdl_wait(config)
    headers = _header_places(schedule) * call.kv_heads
    place, kv_head = tl.program_id(0) % headers // call.kv_heads, tl.program_id(0) % call.kv_heads
    words = pointer(at.scratch, tl.int32) + _header_word(call, schedule, place, kv_head)
    header = Header(
        tl.load(words),
        tl.load(words + 1),
        tl.load(words + 2),
        tl.load(words + 3),
        tl.load(words + 4),
        tl.load(words + 5),
    )
    start = tl.where(header.end > 0, header.start, 0) + tl.program_id(0) // headers
    for row in range(start, header.end, tl.num_programs(0) // headers):
        partial = _combine_row(at, call, schedule, header.place, kv_head, header.splits, row, config)
        flat = header.first_row + row + tl.arange(0, 1)
        token, head = flat // call.group_size, kv_head * call.group_size + flat % call.group_size
        store_result(at, call, partial, header.sequence, token, head, tl.full((1,), 1, tl.int1), config)


def launch_after(p: Problem, attending: KernelLaunch) -> KernelLaunch:
    schedule, theirs = attending.schedule, attending.config
    config = ResultConfig(pdl=theirs.pdl, dtype=theirs.dtype, v_width=theirs.v_width, row_vector=1)
    headers = (schedule.split_places or schedule.places) * p.kv_heads
    rows = schedule.partial_rows if schedule.split_places else min(schedule.partial_rows, usual_rows(p))
    programs = headers * min(rows, ceil_div(MOST_PROGRAMS, headers))
    return attending._replace(kernel=combine, config=with_overrides(combine, config), programs=programs)

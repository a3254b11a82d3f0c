"""Split-KV: the partials that splits leave in the scratch, and the kernel that combines them.

The scratch, in 32-bit words: headers `[places, Hk, HEADER]`, then partials `[..., Hk, partial_rows, v_width + STATS]`.
A header is (splits, sequence, first row, rows), with 0 splits if its place started no split tile.
"""

import triton
import triton.language as tl

from attn_ops._backends.triton.arguments import Addresses, Call
from attn_ops._backends.triton.results import store_result
from attn_ops._backends.triton.runtime import kernel, pdl_wait, pointer
from attn_ops._backends.triton.scheduler import Schedule, Split
from attn_ops._backends.triton.softmax import Partial, finite_or_zero

HEADER = tl.constexpr(4)
STATS = tl.constexpr(4)  # row max, row sum, offset, and a word that keeps rows 16-byte aligned


def scratch_words(schedule: Schedule, kv_heads: int, v_width: int) -> int:
    if not schedule.later_splits:
        return 0
    partials = (1 + schedule.later_splits) * schedule.partial_rows * (v_width + STATS.value)
    return schedule.places * kv_heads * (HEADER.value + partials)


@triton.jit
def _header(at: Addresses, call: Call, place: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    return pointer(at.scratch, tl.int32) + (place.to(tl.int64) * call.kv_heads + kv_head) * HEADER


@triton.jit
def clear_header(at: Addresses, call: Call, place: tl.tensor, kv_head: tl.tensor) -> None:
    """Scalars are stored by one thread, so this stays ahead of the same program's `store_header`."""
    tl.store(_header(at, call, place, kv_head), 0)


@triton.jit
def store_header(
    at: Addresses, call: Call, split: Split, sequence: tl.tensor, first_row: tl.tensor, rows: tl.tensor
) -> None:
    header = _header(at, call, split.place, split.kv_head)
    tl.store(header, split.splits)
    tl.store(header + 1, sequence)
    tl.store(header + 2, first_row)
    tl.store(header + 3, rows)


@triton.jit
def _partial_pointers(
    at: Addresses, call: Call, schedule: Schedule, split: Split, row: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """To the start of each row. Either `split.number` or `row` is a vector."""
    later = schedule.places + split.place.to(tl.int64) * schedule.later_splits + split.number - 1
    place = tl.where(split.number == 0, split.place.to(tl.int64), later)
    rows = (place * call.kv_heads + split.kv_head) * schedule.partial_rows + row
    headers = tl.cast(schedule.places, tl.int64) * call.kv_heads * HEADER
    return pointer(at.scratch, tl.float32, 4) + (headers + rows * (config.v_width + STATS))


@triton.jit
def store_partial(
    at: Addresses, call: Call, schedule: Schedule, partial: Partial, split: Split, real: tl.tensor, config: tl.constexpr
) -> None:
    rows = _partial_pointers(at, call, schedule, split, tl.arange(0, config.tile), config)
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
    first = _partial_pointers(at, call, schedule, Split(place, kv_head, tl.arange(0, 1), splits), row, config)
    offset = tl.load(first + config.v_width + 2)
    for start in range(0, splits, at_once):
        numbers = start + tl.arange(0, at_once)
        rows = _partial_pointers(at, call, schedule, Split(place, kv_head, numbers, splits), row, config)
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
    """Each header has the same number of programs, which take the rows of its tile in turn."""
    pdl_wait(config)
    headers = schedule.places * call.kv_heads
    place, kv_head = tl.program_id(0) % headers // call.kv_heads, tl.program_id(0) % call.kv_heads
    header = _header(at, call, place, kv_head)
    splits, sequence, first_row, rows = tl.load(header), tl.load(header + 1), tl.load(header + 2), tl.load(header + 3)
    for row in range(tl.program_id(0) // headers, tl.where(splits > 0, rows, 0), tl.num_programs(0) // headers):
        partial = _combine_row(at, call, schedule, place, kv_head, splits, row, config)
        flat = first_row + row + tl.arange(0, 1)
        head = kv_head * call.group_size + flat % call.group_size
        store_result(at, call, partial, sequence, flat // call.group_size, head, tl.full((1,), 1, tl.int1), config)

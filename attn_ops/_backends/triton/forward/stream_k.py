"""The stream-K kernel, for short sequences, and its grid."""

import triton.language as tl

from attn_ops._backends.gpu import Gpu, ceil_div
from attn_ops._backends.triton.arguments import Addresses, Call
from attn_ops._backends.triton.forward.attend import attend_split
from attn_ops._backends.triton.forward.combine import clear_header, scratch_words
from attn_ops._backends.triton.forward.tilings import forward_config
from attn_ops._backends.triton.mask import read_tile
from attn_ops._backends.triton.runtime import kernel, pdl_wait, with_overrides
from attn_ops._backends.triton.scheduler import (
    LEAST_RANGE,
    KernelLaunch,
    Schedule,
    Split,
    entry_count,
    find_in_stream,
    most_rows,
    stream_blocks,
    stream_costs,
    stream_range,
    tile_count,
)
from attn_ops._backends.triton.sequences import read_sequence
from attn_ops._problem import Problem


@kernel
def attend_stream_k(at: Addresses, call: Call, schedule: Schedule, config: tl.constexpr) -> None:
    """A program for each stream-K range and KV head."""
    pdl_wait(config)
    place, kv_head = tl.program_id(0) // call.kv_heads, tl.program_id(0) % call.kv_heads
    clear_header(at, call, schedule, place, kv_head)
    point, stop, size = stream_range(at, call, schedule, place, config)
    if point < stop:
        entry, before = find_in_stream(at, call, schedule, point, config)
        while point < stop:
            sequence = read_sequence(at, call, entry)
            each, cost = stream_costs(at, call, schedule, sequence, config)
            index = (point - before) // each
            tile_start = before + index * each
            split_stop = tl.minimum(tile_start + each, stop)
            if tile_count(call, schedule, sequence, config) > 0:
                first, last = tile_start // size, (tile_start + each - 1) // size
                # The range with the last split may need its header for a later tile.
                split = Split(first, kv_head, place - first, last - first + 1, place, last - first)
                tile = read_tile(at, call, sequence, kv_head, index * config.tile, config)
                block, blocks = stream_blocks(sequence, tile, point - tile_start, split_stop - tile_start, each, config)
                attend_split(at, call, schedule, sequence, tile, block, blocks, split, config)
            point = split_stop
            if point == before + cost:
                entry, before = entry + 1, point


def launch(p: Problem, gpu: Gpu, tile: int, rows: range) -> KernelLaunch | None:
    """None if the batch's cost might not fit 32 bits. Such a batch fills the GPU without splitting."""
    config = with_overrides(attend_stream_k, forward_config(p, gpu, tile))
    tiles = entry_count(p) * ceil_div(min(rows[-1], most_rows(p)), config.tile)  # whatever cu_seqlens_q holds
    most_cost = tiles * (ceil_div(p.capacity, config.block) + 1)
    if most_cost >= 1 << 30:
        return None
    ranges = max(1, gpu.sms * config.residents // p.kv_heads)
    schedule = Schedule(rows[0], rows[-1], entry_count(p), ranges, 1, min(most_rows(p), config.tile))
    words = scratch_words(schedule, p.kv_heads, config.v_width)
    ranges = min(ranges, ceil_div(most_cost, LEAST_RANGE.value))
    return KernelLaunch(attend_stream_k, config, ranges * p.kv_heads, schedule._replace(places=ranges), words)

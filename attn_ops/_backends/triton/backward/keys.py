"""The gradients of k and v: a program for each block of keys, which sums over the queries of all heads in its group.

An iteration takes consecutive tokens of one head, which needs no division for each row. Where there are too few blocks
to fill the GPU, each one's iterations are split among programs, and their partials are summed afterwards.
"""

import triton
import triton.language as tl

from attn_ops._backends.triton.arguments import Addresses, Call
from attn_ops._backends.triton.backward.arguments import GradientAddresses, Layout
from attn_ops._backends.triton.backward.rows import row_words, seen_bounds, statistics, store_rows
from attn_ops._backends.triton.backward.tiles import read_block, recompute_tile, score_gradients
from attn_ops._backends.triton.classify import CELL
from attn_ops._backends.triton.mask import seen_span
from attn_ops._backends.triton.runtime import kernel, pdl_wait
from attn_ops._backends.triton.scheduler import Schedule, find_tile, grid_position
from attn_ops._backends.triton.sequences import Sequence, divide, read_offset, read_sequence
from attn_ops._backends.triton.slices import add_product, inner_products, joined, zero_sums
from attn_ops._backends.triton.softmax import weight_gain
from attn_ops._backends.triton.walk import STRETCH, Walk, plan_walk, read_states, stretches, take_step

SCANNED_AT_ONCE = tl.constexpr(2048)


@triton.jit
def _tokens_that_see(
    bounds: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    first_token: tl.tensor,
    end_token: tl.tensor,
    config: tl.constexpr,
) -> tuple:
    """Narrows a span of tokens to the first and last that see a key in [first, end). `bounds` is token 0's."""
    firsts, ends = tl.full((SCANNED_AT_ONCE,), 0, tl.int32) + end_token, tl.full((SCANNED_AT_ONCE,), 0, tl.int32)
    for start in range(first_token, end_token, SCANNED_AT_ONCE):
        tokens = start + tl.arange(0, SCANNED_AT_ONCE)
        rows, real = bounds + tokens.to(tl.int64) * row_words(config), tokens < end_token
        touches = (tl.load(rows, real, 0) < end) & (tl.load(rows + 1, real, 0) > first)
        firsts, ends = tl.where(touches, tl.minimum(firsts, tokens), firsts), tl.where(touches, tokens + 1, ends)
    # The end stands for rows that must not be read, so it is never negative.
    return tl.maximum(tl.min(firsts), first_token), tl.maximum(tl.minimum(tl.max(ends), end_token), 0)


@triton.jit
def _store(
    address: tl.tensor,
    index: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    splits: tl.tensor,
    config: tl.constexpr,
) -> None:
    if splits == 1:
        store_rows(address, index, size, rows.to(config.dtype), real, config)
    else:
        store_rows(address, index, size, rows, real, config)


@triton.jit
def _differentiate_block(
    at: Addresses,
    grad: GradientAddresses,
    call: Call,
    layout: Layout,
    sequence: Sequence,
    kv_head: tl.tensor,
    start: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    config: tl.constexpr,
) -> None:
    first, end, first_token, end_token = seen_span(sequence, start, config)
    if config.key_ranges:
        bounds = seen_bounds(statistics(at, call, layout, sequence, kv_head * call.group_size, 0, config), config)
        first_token, end_token = _tokens_that_see(bounds, first, end, first_token, end_token, config)
    if config.mods.attn_mask:  # tiles must be made of whole cells
        first_token = first_token // CELL * CELL
    tiles = tl.where(first < end, tl.maximum(end_token - first_token + config.tile - 1, 0) // config.tile, 0)
    each = (tiles * call.group_size + splits - 1) // splits
    first_iteration = split * each
    iterations = tl.minimum(each, tiles * call.group_size - first_iteration)

    block = read_block(at, call, sequence, kv_head, start, first, end, config)
    # Only the weights are lifted. The scores' gradients have no bound, and grow with the loss scale in any case.
    lift: tl.constexpr = 2.0 ** weight_gain(config.operand)
    grad_k = zero_sums(config.block, config.k_width, config.k_slices, config)
    grad_v = zero_sums(config.block, config.v_width, config.v_slices, config)
    for stretch in range(stretches(iterations, config)):
        if config.mods.attn_mask:
            steps = (tl.arange(0, STRETCH) + stretch * STRETCH)[None, :]
            rows = (first_token + divide(first_iteration + steps, call.by_group_size) * config.tile) // CELL
            rows += tl.arange(0, config.tile // CELL)[:, None]
            seen, mixes = read_states(at, call, sequence, kv_head, rows, start, steps < iterations, config)
            walk = plan_walk(first_iteration + stretch * STRETCH, seen, mixes)
        else:
            # If the loop could be skipped, ptxas would serialise its products. A spare iteration changes no live key.
            walk = Walk(first_iteration, tl.maximum(iterations, 1), iterations, iterations)
        unvisited = walk.seen
        for step in tl.range(walk.first, walk.first + walk.count, disable_licm=config.slice > 0):
            iteration, mixed = step, False
            if config.mods.attn_mask:
                iteration, mixed, unvisited = take_step(walk, unvisited)
            number = divide(tl.cast(iteration, tl.int32), call.by_group_size)
            head = kv_head * call.group_size + iteration - number * call.group_size
            token = first_token + number * config.tile
            tile = recompute_tile(at, grad, call, layout, sequence, block, head, token, end_token, mixed, config)
            used = tl.where(tile.keep, tile.weights, 0.0) if config.dropout else tile.weights
            if config.for_k:
                grad_weights = inner_products(block.v, tile.grad_out, config)
            if config.for_v:
                grad_v = add_product(grad_v, used * lift, tile.grad_out, config)
            if config.for_k:
                grad_scores = score_gradients(call, tile, grad_weights, config) * tile.derivative
                grad_k = add_product(grad_k, grad_scores, tile.q, config)

    grad_k, grad_v = joined(grad_k, config.k_width), joined(grad_v, config.v_width)
    keys = block.keys
    live, real = ((keys >= first) & (keys < end))[:, None], keys < sequence.k_len
    first_key = tl.where(at.cu_seqlens_k != 0, sequence.k_start, sequence.number.to(tl.int64) * call.capacity)
    index, offset = (first_key + keys) * call.kv_heads + kv_head, split.to(tl.int64) * layout.partial_words * 4
    if config.for_k:
        _store(grad.k + offset, index, call.dim, tl.where(live, grad_k * call.scale, 0.0), real, splits, config)
    if config.for_v:
        _store(
            grad.v + offset,
            index,
            call.v_dim,
            tl.where(live, grad_v * (call.dropout_gain * (1 / lift)), 0.0),
            real,
            splits,
            config,
        )


@kernel
def differentiate_keys(
    at: Addresses, grad: GradientAddresses, call: Call, layout: Layout, schedule: Schedule, config: tl.constexpr
) -> None:
    pdl_wait(config)
    splits, offsets = schedule.later_splits + 1, at.cu_seqlens_k
    # A causal sequence's first blocks are its longest, so they start first.
    place, kv_head, split = grid_position(tl.program_id(0), schedule, splits)
    entry, block = find_tile(offsets, call.cu_seqlens_k, call.capacity, 1, call, schedule, place, config.block)
    # The entries at both ends hold the packed keys outside every sequence. None of those is live, so they get zeros.
    k_start = tl.where(offsets != 0, read_offset(offsets, call.cu_seqlens_k, entry - 1, call, call.capacity), 0)
    k_len = read_offset(offsets, call.cu_seqlens_k, entry, call, call.capacity) - k_start
    s = read_sequence(at, call, entry)
    sequence = Sequence(s.number, s.q_start, s.q_len, k_start, k_len, s.position, s.first, s.end, s.left, s.right)
    if block * config.block < k_len:
        _differentiate_block(at, grad, call, layout, sequence, kv_head, block * config.block, split, splits, config)

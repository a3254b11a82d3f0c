"""The gradient of q: a program for each tile of rows, with GQA packing as in the forward pass.

With `attn_mask` the weights come from a second online softmax, and not from `lse`. Where a whole row has a bias such as
-1e9, its float32 `lse` has no digits left for the row sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_ops._backends.triton.arguments import Addresses, Call
from attn_ops._backends.triton.backward.arguments import GradientAddresses, Layout
from attn_ops._backends.triton.backward.rows import distances, seen_bounds, statistics, store_rows
from attn_ops._backends.triton.dropout import absorb, kept, read_seed
from attn_ops._backends.triton.mask import Tile, block_span, hides_any, mask_block, read_tile, sees
from attn_ops._backends.triton.paged_kv import head_offsets, load_block
from attn_ops._backends.triton.results import lse_index, read_sinks, row_operand, row_pointers
from attn_ops._backends.triton.runtime import LOG2_E, kernel, pdl_wait, pointer
from attn_ops._backends.triton.scheduler import Schedule, find_tile, grid_position
from attn_ops._backends.triton.score_mod import HeadTerms, modify, read_head_terms, score_factor
from attn_ops._backends.triton.sequences import Sequence, read_sequence
from attn_ops._backends.triton.slices import (
    Operand,
    add_product,
    dim_bound,
    inner_products,
    joined,
    operand_dims,
    rescaled,
    row_products,
    zero_sums,
)
from attn_ops._backends.triton.softmax import Partial, normalise, online_softmax, recompute_weights
from attn_ops._backends.triton.walk import stretches, take_step, walk_blocks

FEW_KEYS = tl.constexpr(128)


class Rows(NamedTuple):
    """A tile's side of every block."""

    q: Operand
    grad_out: Operand
    lse2: tl.tensor
    heads: HeadTerms
    hashes: tl.tensor
    column_state: tl.tensor
    k_head: tl.tensor
    v_head: tl.tensor
    real_k: tl.tensor
    real_v: tl.tensor


@triton.jit
def _sum_over_keys(
    at: Addresses,
    call: Call,
    sequence: Sequence,
    tile: Tile,
    rows: Rows,
    kv_head: tl.tensor,
    delta: tl.tensor,
    goal: tl.constexpr,
    config: tl.constexpr,
) -> tuple:
    """The sums that give the rows' "delta" or "grad_q", and with `attn_mask` their row max and row sum.

    A row sum is 0 if the row sees no key.
    """
    number, first, end = sequence.number, tile.first, tile.end
    first_block, blocks = block_span(first, end, config)
    access: tl.constexpr = config.k_access
    width: tl.constexpr = 1 if goal == "delta" else config.k_width
    sums = zero_sums(config.tile, width, config.k_slices, config)
    row_max, row_sum = tl.full((config.tile,), float("-inf"), tl.float32), tl.full((config.tile,), 0, tl.float32)
    for stretch in range(stretches(blocks, config)):
        walk = walk_blocks(at, call, sequence, kv_head, tile.first_row, first_block, blocks, stretch, config)
        count, unvisited = walk.count, walk.seen
        if goal == "delta" and not config.mods.attn_mask:  # ptxas would serialise a loop that could be skipped
            count = tl.maximum(count, 1)
        for step in tl.range(
            walk.first, walk.first + count, num_stages=1 if goal == "delta" else None, disable_licm=config.slice > 0
        ):
            block = step
            if config.mods.attn_mask:
                block, mixed, unvisited = take_step(walk, unvisited)
            start = block * config.block
            keys = start + tl.arange(0, config.block)
            k = load_block(at.k, rows.k_head, rows.real_k, call.k, call, number, start, first, end, access, config)
            v = load_block(at.v, rows.v_head, rows.real_v, call.v, call, number, start, first, end, access, config)
            products = inner_products(rows.q, k, config)
            grad_weights = inner_products(rows.grad_out, v, config)
            distance = distances(sequence, tile.token[:, None], keys[None, :])
            scores, derivative = modify(products, call.scale, distance, rows.heads, call.mods, config)
            if config.mods.attn_mask:
                scores = mask_block(at, call, sequence, tile, scores, start, mixed, config)
                if hides_any(tile, start, config):
                    scores = tl.where(sees(tile, start, config), scores, float("-inf"))
                weights, rescale, row_max, row_sum = online_softmax(scores, row_max, row_sum, LOG2_E, 0.0)
                sums = rescaled(sums, rescale)
            else:
                weights = recompute_weights(scores, score_factor(call.scale, call.mods, config), rows.lse2[:, None])
                if hides_any(tile, start, config):
                    weights = tl.where(sees(tile, start, config), weights, 0.0)
            if config.dropout:
                keep = kept(call, rows.hashes, absorb(rows.column_state, keys))
                grad_weights = tl.where(keep, grad_weights * call.dropout_gain, 0.0)
            if goal == "delta":
                sums = (sums[0] + tl.sum(weights * grad_weights, 1, keep_dims=True),)
            else:
                grad_scores = weights * (grad_weights - delta[:, None]) * derivative
                sums = add_product(sums, grad_scores, k, config)
    sums = joined(sums, width)
    if config.mods.attn_mask:
        partial = Partial(sums, row_max, row_sum, tl.zeros_like(row_sum))
        sums, row_max, with_sink = normalise(partial, read_sinks(at, call, tile.head, config))
        row_sum = tl.where(row_sum == 0, 0.0, with_sink)
    return sums, row_max, row_sum


@triton.jit
def _differentiate_tile(
    at: Addresses,
    grad: GradientAddresses,
    call: Call,
    layout: Layout,
    sequence: Sequence,
    kv_head: tl.tensor,
    first_row: tl.tensor,
    config: tl.constexpr,
) -> None:
    tile = read_tile(at, call, sequence, kv_head, first_row, config)
    number, token = sequence.number, sequence.q_start + tile.token
    real = first_row + tl.arange(0, config.tile) < sequence.q_len * call.group_size
    sighted = tile.row_first < tile.row_end  # other rows may hold anything
    k_dims, v_dims = operand_dims(config.k_width, config), operand_dims(config.v_width, config)
    access: tl.constexpr = config.k_access
    real_k = dim_bound(k_dims, call.dim // access.dims * access.dims, config)
    real_v = dim_bound(v_dims, call.v_dim // access.dims * access.dims, config)

    # These two must stay in shared memory. Coaxed into registers, they are overwritten in the loop by ptxas 12.8.
    q = row_operand(row_pointers(at.q, call.q, number, token, tile.head, k_dims, config), call.q, real_k, config)
    grad_out = row_operand(
        row_pointers(grad.out, call.out, number, token, tile.head, v_dims, config), call.out, real_v, config
    )
    out = row_operand(
        row_pointers(at.out, call.out, number, token, tile.head, v_dims, config), call.out, real_v, config
    )
    index = lse_index(at, call, number, token, tile.head)
    lse2 = tl.load(pointer(at.lse, tl.float32) + index) * LOG2_E
    delta = row_products(grad_out, out, config)

    k_head = head_offsets(call.k, sequence, kv_head, k_dims, access, config)
    v_head = head_offsets(call.v, sequence, kv_head, v_dims, access, config)
    heads = read_head_terms(at.mods, call.mods, number, tile.head, config)
    hashes, column_state = tile.token, number
    if config.dropout:
        row_state, column_state = read_seed(at, number)
        hashes = absorb(absorb(row_state, tile.head), tile.token)
    rows = Rows(q, grad_out, lse2, heads, hashes, column_state, k_head, v_head, real_k, real_v)

    # Among few keys one often has most of the weight. Its gradient and delta then cancel, and what is left is the
    # rounding of out. So there delta is summed from the weights, in a pass that is cheap for the same reason.
    if config.dtype != tl.float32 and tile.end - tile.first <= FEW_KEYS:
        delta = tl.sum(_sum_over_keys(at, call, sequence, tile, rows, kv_head, delta, "delta", config)[0], 1)
    from_lse = tl.load(pointer(grad.lse, tl.float32) + index, grad.lse != 0, 0.0)
    delta = tl.where(sighted, delta, 0.0) - from_lse
    pairs = statistics(at, call, layout, sequence, tile.head, tile.token, config)
    if not config.mods.attn_mask:
        tl.store(pairs, lse2, real)
        tl.store(pairs + 1, delta, real)
    if config.key_ranges:
        tl.store(seen_bounds(pairs, config), tl.where(sighted, tile.row_first, 0), real)
        tl.store(seen_bounds(pairs, config) + 1, tl.where(sighted, tile.row_end, 0), real)

    grad_q, row_max, row_sum = _sum_over_keys(at, call, sequence, tile, rows, kv_head, delta, "grad_q", config)
    if config.mods.attn_mask:
        tl.store(pairs, tl.log2(row_sum), real)
        tl.store(pairs + 1, tl.where(row_sum != 0, delta, -from_lse), real)
        tl.store(pairs + 2, row_max, real)
        tl.store(pairs + 3, row_sum, real)
    if config.for_q:
        grad_q = tl.where(sighted[:, None], grad_q * call.scale, 0.0)
        store_rows(grad.q, index, call.dim, grad_q.to(config.dtype), real, config)


@kernel
def differentiate_queries(
    at: Addresses, grad: GradientAddresses, call: Call, layout: Layout, schedule: Schedule, config: tl.constexpr
) -> None:
    pdl_wait(config)
    place, kv_head, _ = grid_position(tl.program_id(0), schedule, 1)
    place = schedule.places - 1 - place  # a causal sequence's last tiles are its longest
    entry, tile = find_tile(
        at.cu_seqlens_q, call.cu_seqlens_q, call.max_q_len, call.group_size, call, schedule, place, config.tile
    )
    sequence = read_sequence(at, call, entry)
    if tile * config.tile < sequence.q_len * call.group_size:
        _differentiate_tile(at, grad, call, layout, sequence, kv_head, tile * config.tile, config)

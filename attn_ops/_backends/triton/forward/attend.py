"""One tile of query rows along one split of its keys, with an online softmax: the body of both forward kernels."""

import triton
import triton.language as tl

from attn_ops._backends.triton.arguments import Addresses, Call
from attn_ops._backends.triton.dropout import absorb, kept, read_seed
from attn_ops._backends.triton.forward.combine import store_header, store_partial
from attn_ops._backends.triton.mask import Tile, block_span, hides_any, mask_block, sees
from attn_ops._backends.triton.paged_kv import head_offsets, load_block, read_pages, read_scale
from attn_ops._backends.triton.products import product
from attn_ops._backends.triton.results import row_operand, row_pointers, store_result
from attn_ops._backends.triton.runtime import LOG2_E
from attn_ops._backends.triton.scheduler import (
    Schedule,
    Split,
)
from attn_ops._backends.triton.score_mod import anchor_rows, modify, read_head_terms, score_factor
from attn_ops._backends.triton.sequences import Sequence
from attn_ops._backends.triton.slices import (
    Operand,
    add_product,
    dim_bound,
    inner_products,
    joined,
    operand_dims,
    rescaled,
    zero_sums,
)
from attn_ops._backends.triton.softmax import Partial, online_softmax, weight_gain
from attn_ops._backends.triton.walk import stretches, take_step, walk_blocks


@triton.jit
def _load_queries(
    at: Addresses, call: Call, sequence: Sequence, tile: Tile, dims: tl.tensor, config: tl.constexpr
) -> Operand:
    pointers = row_pointers(at.q, call.q, sequence.number, sequence.q_start + tile.token, tile.head, dims, config)
    return row_operand(
        pointers, call.q, dim_bound(dims, call.dim // config.row_vector * config.row_vector, config), config
    )


@triton.jit
def _accumulate(
    at: Addresses,
    call: Call,
    sequence: Sequence,
    tile: Tile,
    kv_head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    config: tl.constexpr,
) -> Partial:
    """Over the keys in [first, end). They are cut from the tile's keys at the edges of blocks only."""
    first_block, blocks = block_span(first, end, config)
    pages = read_pages(at, call, sequence, first_block * config.block, config)
    scale = call.scale
    if config.fp8 != "":
        scale *= read_scale(at.k_scale, call.k_scale_head, kv_head)
    factor = score_factor(scale, call.mods, config)
    unit = tl.where(factor == 0, 1.0, tl.abs(factor))
    sign = tl.where(factor == 0, 0.0, tl.where(factor < 0, -1.0, 1.0))
    heads = read_head_terms(at.mods, call.mods, sequence.number, tile.head, config)
    anchor, offset = anchor_rows(sequence.position, tile.token, tile.row_first, tile.row_end, heads, config)

    k_access: tl.constexpr = config.k_access
    v_access: tl.constexpr = config.v_access
    # Rounded up, for a padded copy.
    k_dim = (call.dim + (k_access.dims - 1)) // k_access.dims * k_access.dims
    v_dim = (call.v_dim + (v_access.dims - 1)) // v_access.dims * v_access.dims
    k_dims, v_dims = operand_dims(config.k_width, config), operand_dims(config.v_width, config)
    q = _load_queries(at, call, sequence, tile, k_dims, config)
    k_head = head_offsets(call.k, sequence, kv_head, k_dims, k_access, config)
    v_head = head_offsets(call.v, sequence, kv_head, v_dims, v_access, config)
    if config.k_tail > 0:
        tail_dims = config.k_width + tl.arange(0, config.k_tail)
        q_tail = _load_queries(at, call, sequence, tile, tail_dims, config)
        k_tail = head_offsets(call.k, sequence, kv_head, tail_dims, k_access, config)
    if config.dropout:
        row_state, column_state = read_seed(at, sequence.number)
        row_hashes = absorb(absorb(row_state, tile.head), tile.token)

    gain: tl.constexpr = weight_gain(config.operand)
    unit2 = unit * LOG2_E
    row_max = tl.full((config.tile,), float("-inf"), tl.float32)
    row_sum = tl.full((config.tile,), 0, tl.float32)
    out = zero_sums(config.tile, config.v_width, config.v_slices, config)
    for stretch in range(stretches(blocks, config)):
        walk = walk_blocks(at, call, sequence, kv_head, tile.first_row, first_block, blocks, stretch, config)
        unvisited = walk.seen
        for step in tl.range(
            walk.first * config.block,
            (walk.first + walk.count) * config.block,
            config.block,
            disable_licm=config.slice > 0,
        ):
            start = step
            if config.mods.attn_mask:
                block, mixed, unvisited = take_step(walk, unvisited)
                start = block * config.block
            real_k = dim_bound(k_dims, k_dim, config)
            k = load_block(at.k, k_head, real_k, call.k, call, pages, start, first, end, k_access, config)
            products = inner_products(q, k, config)
            if config.k_tail > 0:
                tail = load_block(
                    at.k, k_tail, tail_dims < k_dim, call.k, call, pages, start, first, end, k_access, config
                )
                products = product(q_tail, tail, products, config, transposed=True)
            distance = (start - anchor).to(tl.float32)[:, None] + tl.arange(0, config.block).to(tl.float32)[None, :]
            scores = modify(products, scale, distance, heads, call.mods, config)[0]
            if config.mods.attn_mask:
                scores = mask_block(at, call, sequence, tile, scores, start, mixed, config)
            # The rare scale that is not positive takes the mask's detour.
            if hides_any(tile, start, config) | (sign != 1):
                scores = tl.where(sees(tile, start, config), scores * sign, float("-inf"))

            weights, rescale, row_max, row_sum = online_softmax(scores, row_max, row_sum, unit2, gain)
            if config.dropout:
                column_hashes = absorb(column_state, start + tl.arange(0, config.block))
                weights = tl.where(kept(call, row_hashes, column_hashes), weights, 0.0)

            real_v = dim_bound(v_dims, v_dim, config)
            v = load_block(at.v, v_head, real_v, call.v, call, pages, start, first, end, v_access, config)
            out = add_product(rescaled(out, rescale), weights, v, config)
            # Read an iteration ahead: a table read in the same one would take half of the pipeline's stages.
            pages = read_pages(at, call, sequence, start + config.block, config)

    out, row_sum = joined(out, config.v_width) * 0.5**gain, row_sum * 0.5**gain
    if config.fp8 != "":
        out *= read_scale(at.v_scale, call.v_scale_head, kv_head)
    if config.dropout:
        out *= call.dropout_gain
    return Partial(out, row_max * unit, row_sum, offset)


@triton.jit
def attend_split(
    at: Addresses,
    call: Call,
    schedule: Schedule,
    sequence: Sequence,
    tile: Tile,
    first_block: tl.tensor,
    blocks: tl.tensor,
    split: Split,
    config: tl.constexpr,
) -> None:
    """Stores the tile's result if this is its only split, and otherwise leaves a partial in the scratch."""
    first = tl.maximum(tile.first, first_block * config.block)
    end = tl.minimum(tile.end, (first_block + blocks) * config.block)
    rows = tl.minimum(sequence.q_len * call.group_size - tile.first_row, config.tile)
    if (split.splits > 1) & (split.number < split.headers):
        first_row = sequence.q_start * call.group_size + tile.first_row
        store_header(at, call, schedule, split, sequence.number, first_row, rows)
    partial = _accumulate(at, call, sequence, tile, split.kv_head, first, end, config)

    real = tl.arange(0, config.tile) < rows
    if split.splits == 1:
        store_result(at, call, partial, sequence.number, sequence.q_start + tile.token, tile.head, real, config)
    else:
        store_partial(at, call, schedule, partial, split, real, config)

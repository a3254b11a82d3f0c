"""A block of keys against a tile of one head's tokens, from what `queries` left in the scratch.

Scores lie transposed, `[keys, queries]`, so they feed the products of the keys' gradients straight from registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_ops._backends.triton.arguments import Addresses, Call, RowStrides
from attn_ops._backends.triton.attn_mask import apply_mask, entry_pointers
from attn_ops._backends.triton.backward.arguments import GradientAddresses, Layout
from attn_ops._backends.triton.backward.rows import distances, seen_bounds, statistics
from attn_ops._backends.triton.dropout import absorb, kept, read_seed
from attn_ops._backends.triton.mask import zero_unseen
from attn_ops._backends.triton.paged_kv import byte_offsets, head_offsets, load_block
from attn_ops._backends.triton.runtime import pointer
from attn_ops._backends.triton.score_mod import modify, read_head_terms, score_factor
from attn_ops._backends.triton.sequences import Sequence
from attn_ops._backends.triton.slices import Operand, Unread, dim_bound, inner_products, operand_dims
from attn_ops._backends.triton.softmax import recompute_weights


class Block(NamedTuple):
    """A block's side of every tile."""

    keys: tl.tensor
    first: tl.tensor  # those outside [first, end) are zeros here, and their results may be anything
    end: tl.tensor
    k: Operand
    v: Operand
    real_k: tl.tensor
    real_v: tl.tensor
    hashes: tl.tensor
    row_state: tl.tensor


class Recomputed(NamedTuple):
    q: Operand
    grad_out: Operand
    delta: tl.tensor
    weights: tl.tensor  # before dropout
    keep: tl.tensor
    derivative: tl.tensor


@triton.jit
def read_block(
    at: Addresses,
    call: Call,
    sequence: Sequence,
    kv_head: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    config: tl.constexpr,
) -> Block:
    number, keys = sequence.number, start + tl.arange(0, config.block)
    k_dims, v_dims = operand_dims(config.k_width, config), operand_dims(config.v_width, config)
    access: tl.constexpr = config.k_access
    real_k = dim_bound(k_dims, call.dim // access.dims * access.dims, config)
    real_v = dim_bound(v_dims, call.v_dim // access.dims * access.dims, config)
    k_head = head_offsets(call.k, sequence, kv_head, k_dims, access, config)
    k = load_block(at.k, k_head, real_k, call.k, call, number, start, first, end, access, config)
    v_head = head_offsets(call.v, sequence, kv_head, v_dims, access, config)
    v = load_block(at.v, v_head, real_v, call.v, call, number, start, first, end, access, config)
    hashes, row_state = keys, number
    if config.dropout:
        row_state, column_state = read_seed(at, number)
        hashes = absorb(column_state, keys)
    return Block(keys, first, end, k, v, real_k, real_v, hashes, row_state)


@triton.jit
def _load_rows(
    address: tl.tensor,
    strides: RowStrides,
    sequence: Sequence,
    head: tl.tensor,
    tokens: tl.tensor,
    end: tl.tensor,
    real_dims: tl.tensor,
    config: tl.constexpr,
) -> Operand:
    """Of q or grad_out, `[tile, dims]`, with zeros from token `end` on."""
    vector: tl.constexpr = config.row_vector
    size: tl.constexpr = config.dtype.primitive_bitwidth // 8
    first = sequence.number.to(tl.int64) * strides.sequence + sequence.q_start.to(tl.int64) * strides.token
    rows = pointer(address + (first + head.to(tl.int64) * strides.head) * size, tl.uint8, vector * size)
    rows += byte_offsets(tokens, strides.token // vector * vector, size, config)
    starts = rows.to(tl.pointer_type(config.dtype))[:, None]
    if config.slice:
        loaded = Unread(starts, tokens[:, None] < end, real_dims, 1)
    else:
        pointers = starts + tl.arange(0, real_dims.shape[0])[None, :]
        loaded = tl.load(pointers, tokens[:, None] < tl.where(real_dims, end, 0)[None, :], 0).to(config.operand)
    return loaded


@triton.jit
def _load_pairs(pairs: tl.tensor, real: tl.tensor, config: tl.constexpr) -> tuple:
    """Two neighbouring words of each row in the scratch, `[tile]` each.

    Triton moves a load with fewer elements than threads into the product's layout, where each thread copies all its
    columns for itself, and the addresses spill. So this one is made up to size with elements that are masked off.
    """
    width: tl.constexpr = max(2, config.warps * 32 // config.tile)
    words = tl.arange(0, width)[None, :]
    both = tl.load(pairs[:, None] + words, real[:, None] & (words < 2), 0)
    for _ in tl.static_range(width.bit_length() - 2):
        both = tl.split(tl.permute(tl.reshape(both, (config.tile, 2, both.shape[1] // 2)), (0, 2, 1)))[0]
    return tl.split(both)


@triton.jit
def recompute_tile(
    at: Addresses,
    grad: GradientAddresses,
    call: Call,
    layout: Layout,
    sequence: Sequence,
    block: Block,
    head: tl.tensor,
    token: tl.tensor,
    end_token: tl.tensor,
    mixed: tl.tensor,
    config: tl.constexpr,
) -> Recomputed:
    """For the tokens from `token`. Those from `end_token` on are all zeros, so they add nothing and need no mask."""
    tokens, keys = token + tl.arange(0, config.tile), block.keys[:, None]
    pairs, loaded = statistics(at, call, layout, sequence, head, tokens, config), tokens
    # A row that sees no key may hold anything, so it counts as past the end.
    if config.mods.attn_mask:
        loaded = tl.where(tl.load(pairs + 3, tokens < end_token, 0) != 0, tokens, end_token)
    elif config.key_ranges:
        loaded = tl.where(tl.load(seen_bounds(pairs, config) + 1, tokens < end_token, 0) > 0, tokens, end_token)
    q = _load_rows(at.q, call.q, sequence, head, loaded, end_token, block.real_k, config)
    grad_out = _load_rows(grad.out, call.out, sequence, head, loaded, end_token, block.real_v, config)
    lse2, delta = _load_pairs(pairs, loaded < end_token, config)

    products = inner_products(block.k, q, config)
    heads = read_head_terms(at.mods, call.mods, sequence.number, head, config)
    distance = distances(sequence, tokens[None, :], keys)
    scores, derivative = modify(products, call.scale, distance, heads, call.mods, config)
    if config.mods.attn_mask:
        entries = entry_pointers(at.attn_mask, call.mask, sequence.number, head, tokens[None, :], keys, config)
        real = (keys < call.capacity // config.mask.vector * config.mask.vector) & (tokens < end_token)[None, :]
        row_max = _load_pairs(pairs + 2, loaded < end_token, config)[0]
        scores = apply_mask(scores, entries, real, mixed, config) - row_max[None, :]
    weights = recompute_weights(scores, score_factor(call.scale, call.mods, config), lse2[None, :])
    if config.key_ranges:
        row_first, row_end = _load_pairs(seen_bounds(pairs, config), loaded < end_token, config)
        weights = tl.where((keys >= row_first[None, :]) & (keys < row_end[None, :]), weights, 0.0)
    else:
        weights = zero_unseen(weights, sequence, block.keys, block.first, block.end, token, config)
    keep = kept(call, block.hashes, absorb(absorb(block.row_state, head), tokens)) if config.dropout else True
    return Recomputed(q, grad_out, delta, weights, keep, derivative)


@triton.jit
def score_gradients(call: Call, tile: Recomputed, grad_weights: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Of the true scores. `grad_weights` is `v @ grad_out.T`."""
    if config.dropout:
        grad_weights = tl.where(tile.keep, grad_weights * call.dropout_gain, 0.0)
    return tile.weights * (grad_weights - tile.delta[None, :])

"""The gradients of k and v: a program for each block of keys, which sums over the queries of all heads in its group.

Scores lie transposed, `[keys, queries]`, so they feed both gradients' products straight from registers. An iteration
takes consecutive tokens of one head, which needs no division for each row. Where there are too few blocks to fill the
GPU, each one's iterations are split among programs, and their partials are summed afterwards.
"""

import triton
import triton.language as tl

from attn_ops._backends.triton.arguments import Addresses, Call, RowStrides
from attn_ops._backends.triton.backward.arguments import GradientAddresses, Layout
from attn_ops._backends.triton.backward.rows import distances, seen_bounds, statistics, store_rows
from attn_ops._backends.triton.dropout import absorb, kept, read_seed
from attn_ops._backends.triton.mask import seen_span, zero_unseen
from attn_ops._backends.triton.paged_kv import byte_offsets, head_offsets, load_block
from attn_ops._backends.triton.runtime import kernel, pdl_wait, pointer
from attn_ops._backends.triton.scheduler import Schedule, find_tile, grid_position
from attn_ops._backends.triton.score_mod import modify, read_head_terms, score_factor
from attn_ops._backends.triton.sequences import Sequence, divide, read_offset, read_sequence
from attn_ops._backends.triton.softmax import recompute_weights

SCANNED_AT_ONCE = tl.constexpr(2048)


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
) -> tl.tensor:
    """Of q or grad_out, `[tile, dims]`, with zeros from token `end` on."""
    vector: tl.constexpr = config.row_vector
    size: tl.constexpr = config.dtype.primitive_bitwidth // 8
    first = sequence.number.to(tl.int64) * strides.sequence + sequence.q_start.to(tl.int64) * strides.token
    rows = pointer(address + (first + head.to(tl.int64) * strides.head) * size, tl.uint8, vector * size)
    rows += byte_offsets(tokens, strides.token // vector * vector, size, config)
    pointers = rows.to(tl.pointer_type(config.dtype))[:, None] + tl.arange(0, real_dims.shape[0])[None, :]
    return tl.load(pointers, tokens[:, None] < tl.where(real_dims, end, 0)[None, :], 0).to(config.operand)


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
def _tokens_that_see(
    bounds: tl.tensor, first: tl.tensor, end: tl.tensor, first_token: tl.tensor, end_token: tl.tensor
) -> tuple:
    """Narrows a span of tokens to the first and last that see a key in [first, end). `bounds` is token 0's."""
    firsts, ends = tl.full((SCANNED_AT_ONCE,), 0, tl.int32) + end_token, tl.full((SCANNED_AT_ONCE,), 0, tl.int32)
    for start in range(first_token, end_token, SCANNED_AT_ONCE):
        tokens = start + tl.arange(0, SCANNED_AT_ONCE)
        rows, real = bounds + tokens.to(tl.int64) * 4, tokens < end_token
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
        bounds = seen_bounds(statistics(at, call, layout, sequence, kv_head * call.group_size, 0, config))
        first_token, end_token = _tokens_that_see(bounds, first, end, first_token, end_token)
    tiles = tl.where(first < end, tl.maximum(end_token - first_token + config.tile - 1, 0) // config.tile, 0)
    each = (tiles * call.group_size + splits - 1) // splits
    first_iteration = split * each
    iterations = tl.minimum(each, tiles * call.group_size - first_iteration)

    number, keys = sequence.number, start + tl.arange(0, config.block)
    k_dims, v_dims = tl.arange(0, config.k_width), tl.arange(0, config.v_width)
    access: tl.constexpr = config.k_access
    real_k, real_v = k_dims < call.dim // access.dims * access.dims, v_dims < call.v_dim // access.dims * access.dims
    k_head = head_offsets(call.k, sequence, kv_head, k_dims, access, config)
    k = load_block(at.k, k_head, real_k, call.k, call, number, start, first, end, access, config)
    if config.for_k:
        v_head = head_offsets(call.v, sequence, kv_head, v_dims, access, config)
        v = load_block(at.v, v_head, real_v, call.v, call, number, start, first, end, access, config)
    if config.dropout:
        row_state, column_state = read_seed(at, number)
        column_hashes = absorb(column_state, keys)

    grad_k = tl.full((config.block, config.k_width), 0, tl.float32)
    grad_v = tl.full((config.block, config.v_width), 0, tl.float32)
    # If the loop could be skipped, ptxas would serialise its matrix products. A spare iteration changes no live key.
    for iteration in range(first_iteration, first_iteration + tl.maximum(iterations, 1)):
        tile = divide(tl.cast(iteration, tl.int32), call.by_group_size)
        head, token = kv_head * call.group_size + iteration - tile * call.group_size, first_token + tile * config.tile
        tokens = token + tl.arange(0, config.tile)
        pairs, loaded = statistics(at, call, layout, sequence, head, tokens, config), tokens
        if config.key_ranges:  # a row that sees no key may hold anything, so it counts as past the end
            loaded = tl.where(tl.load(seen_bounds(pairs) + 1, tokens < end_token, 0) > 0, tokens, end_token)
        # Rows past the end are all zeros, so their weights add nothing and need no mask.
        q = _load_rows(at.q, call.q, sequence, head, loaded, end_token, real_k, config)
        grad_out = _load_rows(grad.out, call.out, sequence, head, loaded, end_token, real_v, config)
        lse2, delta = _load_pairs(pairs, loaded < end_token, config)

        products = tl.dot(k, tl.trans(q), input_precision=config.precision)
        heads = read_head_terms(at.mods, call.mods, number, head, config)
        distance = distances(sequence, tokens[None, :], keys[:, None])
        scores, derivative = modify(products, call.scale, distance, heads, call.mods, config)
        weights = recompute_weights(scores, score_factor(call.scale, call.mods, config), lse2[None, :])
        if config.key_ranges:
            row_first, row_end = _load_pairs(seen_bounds(pairs), loaded < end_token, config)
            weights = tl.where((keys[:, None] >= row_first[None, :]) & (keys[:, None] < row_end[None, :]), weights, 0.0)
        else:
            weights = zero_unseen(weights, sequence, keys, first, end, token, config)
        used = weights
        if config.dropout:
            keep = kept(call, column_hashes, absorb(absorb(row_state, head), tokens))
            used = tl.where(keep, weights, 0.0)
        if config.for_k:
            grad_weights = tl.dot(v, tl.trans(grad_out), input_precision=config.precision)
        if config.for_v:
            grad_v = tl.dot(used.to(config.operand), grad_out, grad_v, input_precision=config.precision)
        if config.for_k:
            if config.dropout:
                grad_weights = tl.where(keep, grad_weights * call.dropout_gain, 0.0)
            grad_scores = weights * (grad_weights - delta[None, :]) * derivative
            grad_k = tl.dot(grad_scores.to(config.operand), q, grad_k, input_precision=config.precision)

    live, real = ((keys >= first) & (keys < end))[:, None], keys < sequence.k_len
    first_key = tl.where(at.cu_seqlens_k != 0, sequence.k_start, number.to(tl.int64) * call.capacity)
    index, offset = (first_key + keys) * call.kv_heads + kv_head, split.to(tl.int64) * layout.partial_words * 4
    if config.for_k:
        _store(grad.k + offset, index, call.dim, tl.where(live, grad_k * call.scale, 0.0), real, splits, config)
    if config.for_v:
        _store(
            grad.v + offset, index, call.v_dim, tl.where(live, grad_v * call.dropout_gain, 0.0), real, splits, config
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

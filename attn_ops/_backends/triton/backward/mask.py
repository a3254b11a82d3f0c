"""The gradient of an additive `attn_mask`: the scores' gradients, summed over its dimensions of size 1.

One program sums each block of the result in a fixed order, so nothing of size `[B, H, Sq, Sk]` is stored unless the
mask has that size. Where the blocks are too few to fill the GPU, each one's terms are split among programs.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attn_ops._backends.gpu import ceil_div
from attn_ops._backends.triton.arguments import Addresses, Call, addresses, describe_call
from attn_ops._backends.triton.backward.arguments import GradientAddresses, Layout
from attn_ops._backends.triton.backward.configs import mask_config, query_config
from attn_ops._backends.triton.backward.launches import new_statistics, query_launch, readable_problem, readable_results
from attn_ops._backends.triton.backward.tiles import read_block, recompute_tile, score_gradients
from attn_ops._backends.triton.classify import CELL, prepare_classify
from attn_ops._backends.triton.mask import seen_span
from attn_ops._backends.triton.runtime import Long, address, device_gpu, kernel, load, pdl_wait, pointer, with_overrides
from attn_ops._backends.triton.sequences import read_sequence
from attn_ops._backends.triton.slices import inner_products
from attn_ops._backends.triton.walk import read_states
from attn_ops._calls.backward import Results
from attn_ops._problem import Problem

LEAST_SPLIT = 4  # terms


class Counts(NamedTuple):
    sequences: int
    heads: int
    tiles: int
    blocks: int


class Reduction(NamedTuple):
    """Along each dimension, one of `kept` and `summed` is 1."""

    kept: Counts
    summed: Counts
    tokens: int  # of the result
    keys: int
    terms: Long  # for each split
    result: Long  # the address of `[splits, ...]`, in float32 if there are several


@triton.jit
def _coordinates(number: tl.tensor, counts: Counts) -> tuple:
    """Those of a `Counts`, and then what is left of the number."""
    block, number = number % counts.blocks, number // counts.blocks
    tile, number = number % counts.tiles, number // counts.tiles
    head, number = number % counts.heads, number // counts.heads
    sequence, number = number % counts.sequences, number // counts.sequences
    return Counts(sequence.to(tl.int32), head.to(tl.int32), tile.to(tl.int32), block.to(tl.int32)), number


@kernel
def differentiate_mask(
    at: Addresses, grad: GradientAddresses, call: Call, layout: Layout, plan: Reduction, config: tl.constexpr
) -> None:
    pdl_wait(config)
    own, split = _coordinates(tl.program_id(0), plan.kept)
    terms = tl.cast(plan.summed.sequences, tl.int64) * plan.summed.heads * plan.summed.tiles * plan.summed.blocks
    total = tl.full((config.block, config.tile), 0, tl.float32)
    for term in range(split * plan.terms, tl.minimum((split + 1) * plan.terms, terms)):
        other = _coordinates(tl.cast(term, tl.int64), plan.summed)[0]
        sequence = read_sequence(at, call, own.sequences + other.sequences)
        head, token = own.heads + other.heads, (own.tiles + other.tiles) * config.tile
        kv_head, start = head // call.group_size, (own.blocks + other.blocks) * config.block
        first, end, first_token, end_token = seen_span(sequence, start, config)
        rows = token // CELL + tl.arange(0, config.tile // CELL)
        in_reach = (first < end) & (token < end_token) & (token + config.tile > first_token)
        seen, mixed = read_states(at, call, sequence, kv_head, rows, start, in_reach, config)
        if tl.max(seen.to(tl.int32)) > 0:
            block = read_block(at, call, sequence, kv_head, start, first, end, config)
            any_mixed = tl.max(mixed.to(tl.int32)) > 0
            tile = recompute_tile(at, grad, call, layout, sequence, block, head, token, end_token, any_mixed, config)
            grad_weights = inner_products(block.v, tile.grad_out, config)
            live = ((block.keys >= first) & (block.keys < end))[:, None]
            total += tl.where(live, score_gradients(call, tile, grad_weights, config), 0.0)

    # A sum is broadcast over the block again, and only its first copy is in the result's bounds.
    if plan.tokens == 1:
        total = tl.broadcast_to(tl.sum(total, 1, keep_dims=True), total.shape)
    if plan.keys == 1:
        total = tl.broadcast_to(tl.sum(total, 0, keep_dims=True), total.shape)
    tokens = (own.tiles * config.tile + tl.arange(0, config.tile))[None, :]
    keys = (own.blocks * config.block + tl.arange(0, config.block))[:, None]
    matrix = (tl.program_id(0) // (plan.kept.tiles * plan.kept.blocks)).to(tl.int64)
    index, real = (matrix * plan.tokens + tokens) * plan.keys + keys, (tokens < plan.tokens) & (keys < plan.keys)
    if plan.terms >= terms:
        tl.store(pointer(plan.result, config.mask.dtype) + index, total.to(config.mask.dtype), real)
    else:
        tl.store(pointer(plan.result, tl.float32) + index, total, real)


def prepare_mask_backward(p: Problem) -> Callable[[Problem, Results], Tensor]:
    assert p.attn_mask is not None
    shape, dtype, device, readable = p.attn_mask.shape, p.attn_mask.dtype, p.q.device, readable_problem(p)
    p, gpu = readable(p), device_gpu(device)
    config = with_overrides(differentiate_mask, mask_config(p, gpu))
    sizes = (1, 1, 1, 1, *shape)[-4:]
    whole = (p.batch, p.heads, ceil_div(p.max_q_len, config.tile), ceil_div(p.capacity, config.block))
    kept = Counts._make(1 if size == 1 else count for size, count in zip(sizes, whole, strict=True))
    summed = Counts._make(count if size == 1 else 1 for size, count in zip(sizes, whole, strict=True))
    most_splits = 1 if p.batch_invariant else max(1, 4 * gpu.sms // prod(kept))
    terms = max(LEAST_SPLIT, ceil_div(prod(summed), most_splits))
    splits = ceil_div(prod(summed), terms)

    call, layout, classify = describe_call(p), Layout(p.tokens, Long(0)), prepare_classify(p)
    rows = query_launch(p, query_config(p, gpu, for_q=False))
    start_rows, start = load(rows.kernel, rows.config, device), load(differentiate_mask, config, device)

    def launch(p: Problem, results: Results) -> Tensor:
        p, (grad_out, grad_lse, out, lse) = readable(p), readable_results(results)
        scratch, cells = new_statistics(p, lse), classify(p)
        result = lse.new_empty(splits, *shape) if splits > 1 else torch.empty(shape, dtype=dtype, device=device)
        at = addresses(p, out, lse, scratch, cells)
        grad = GradientAddresses._make(map(address, (grad_out, grad_lse, None, None, None)))
        start_rows(rows.programs, at, grad, call, layout, rows.schedule)
        plan = Reduction(kept, summed, sizes[2], sizes[3], Long(terms), Long(address(result)))
        start(prod(kept) * splits, at, grad, call, layout, plan)
        return result.sum(0).to(dtype) if splits > 1 else result

    return launch

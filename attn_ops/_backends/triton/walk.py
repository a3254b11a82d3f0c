"""A kernel's main loop under `attn_mask`: it visits only the steps that the cells show to have a visible key.

A step is a block of keys, or for the keys' gradients a tile of queries. They are taken in stretches of 64, each with a
bit in two words. The next step then follows from a register, so Triton can still pipeline the loop's loads. Without a
mask there is one stretch, of all steps, and nothing is left of this in the kernel.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_ops._backends.triton.arguments import Addresses, Call
from attn_ops._backends.triton.classify import CELL, MIXED, SEEN
from attn_ops._backends.triton.runtime import pointer
from attn_ops._backends.triton.sequences import Sequence, divide

STRETCH = tl.constexpr(64)


class Walk(NamedTuple):
    """Through one stretch."""

    first: tl.tensor  # the step of bit 0
    count: tl.tensor  # of steps to visit
    seen: tl.tensor  # those steps
    mixed: tl.tensor  # the steps that need the mask's entries


@triton.jit
def stretches(steps: tl.tensor, config: tl.constexpr) -> tl.tensor:
    return (steps + STRETCH - 1) // STRETCH if config.mods.attn_mask else 1


@triton.jit
def read_states(
    at: Addresses,
    call: Call,
    sequence: Sequence,
    kv_head: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    real: tl.tensor,
    config: tl.constexpr,
) -> tuple:
    """(seen, mixed) for rows of cells, and blocks from `start`, that broadcast against each other."""
    word: tl.constexpr = tl.core.get_int_dtype(config.block // CELL * 8, False)
    each_byte: tl.constexpr = ((1 << word.primitive_bitwidth) - 1) // 255
    offsets = sequence.number.to(tl.int64) * call.cells.sequence + kv_head.to(tl.int64) * call.cells.kv_head
    offsets += rows.to(tl.int64) * call.cells.row + start // CELL * call.cells.column
    cells = (pointer(at.cells, tl.uint8) + offsets).to(tl.pointer_type(word))
    states = tl.load(cells, real & (rows * CELL < sequence.q_len), 0)
    return (states & SEEN * each_byte) != 0, (states & MIXED * each_byte) != 0


@triton.jit
def plan_walk(first: tl.tensor, seen: tl.tensor, mixed: tl.tensor) -> Walk:
    """From the states of a stretch's steps, `[rows of cells, STRETCH]`."""
    seen, mixed = tl.max(seen.to(tl.int32), 0), tl.max(mixed.to(tl.int32), 0)
    bits = tl.arange(0, STRETCH).to(tl.uint64)
    return Walk(first, tl.sum(seen), tl.sum(seen.to(tl.uint64) << bits), tl.sum(mixed.to(tl.uint64) << bits))


@triton.jit
def walk_blocks(
    at: Addresses,
    call: Call,
    sequence: Sequence,
    kv_head: tl.tensor,
    first_row: tl.tensor,
    first_block: tl.tensor,
    blocks: tl.tensor,
    stretch: tl.tensor,
    config: tl.constexpr,
) -> Walk:
    """One stretch of a tile's blocks. With GQA packing, each 16 of the tile's rows lie in one row of cells."""
    if config.mods.attn_mask:
        rows = divide(first_row // CELL + tl.arange(0, config.tile // CELL), call.by_group_size)[:, None]
        steps = (tl.arange(0, STRETCH) + stretch * STRETCH)[None, :]
        starts = (first_block + steps) * config.block
        seen, mixed = read_states(at, call, sequence, kv_head, rows, starts, steps < blocks, config)
        walk = plan_walk(first_block + stretch * STRETCH, seen, mixed)
    else:
        walk = Walk(first_block, blocks, blocks, blocks)
    return walk


@triton.jit
def take_step(walk: Walk, unvisited: tl.tensor) -> tuple:
    """The lowest of the `unvisited` steps, whether it is mixed, and the others."""
    others = unvisited & (unvisited - 1)
    bit = unvisited ^ others
    exponent = bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23
    return walk.first + (exponent - 127), (walk.mixed & bit) != 0, others

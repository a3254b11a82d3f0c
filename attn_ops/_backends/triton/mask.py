"""Which keys a row sees: causality, windows, padding, key ranges and draft masks.

A row is one query head of one token. With GQA packing a KV head's rows are numbered `token * group_size + head`, and
a tile is a run of them, so the heads of a group share each block of keys, whatever the group's size.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_ops._backends.triton.arguments import Addresses, Call
from attn_ops._backends.triton.attn_mask import apply_mask, entry_pointers
from attn_ops._backends.triton.runtime import pointer
from attn_ops._backends.triton.sequences import Sequence, divide, read_key_range


class Tile(NamedTuple):
    first_row: tl.tensor
    token: tl.tensor  # [tile], within the sequence; padding rows repeat the last real one
    head: tl.tensor  # [tile]
    row_first: tl.tensor  # [tile]: a row sees no key outside [row_first, row_end)
    row_end: tl.tensor
    first: tl.tensor  # some row may see the keys in [first, end), and all of those are live
    end: tl.tensor
    clear_first: tl.tensor  # every row sees the keys in [clear_first, clear_end)
    clear_end: tl.tensor
    draft_start: tl.tensor  # the first key that `draft_bits` decides on
    draft_bits: tl.tensor  # [tile]


@triton.jit
def block_span(first: tl.tensor, end: tl.tensor, config: tl.constexpr) -> tuple:
    """The first block that holds any of these keys, and the number of such blocks."""
    first_block = first // config.block
    return first_block, tl.where(first < end, (end - 1) // config.block + 1 - first_block, 0)


@triton.jit
def live_blocks(sequence: Sequence, config: tl.constexpr) -> tuple:
    """As `block_span`, for all of a sequence's rows. A draft row's depth can be -1."""
    first = tl.maximum(sequence.first, sequence.left - (1 if config.draft else 0))
    return block_span(first, tl.minimum(sequence.end, sequence.right + sequence.q_len - 1), config)


@triton.jit
def keys_seen(at: Addresses, call: Call, sequence: Sequence, token: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """How many keys a token sees, draft masks aside."""
    first, end = tl.maximum(sequence.first, sequence.left + token), tl.minimum(sequence.end, sequence.right + token)
    if config.key_ranges:
        range_first, range_end = read_key_range(at, call, sequence, token)
        first, end = tl.maximum(first, range_first), tl.minimum(end, range_end)
    return tl.where(first < end, end - first, 0)


@triton.jit
def _load_by_rows(pointers: tl.tensor, real: tl.tensor) -> tl.tensor:
    """A 2-D load whose threads lie along the rows. Left to choose, Triton 3.8 gives each thread 32 rows, and spills."""
    pointers, real = tl.broadcast(pointers, real)
    flat = tl.load(tl.ravel(tl.trans(pointers)), tl.ravel(tl.trans(real)), 0)
    return tl.trans(tl.reshape(flat, (pointers.shape[1], pointers.shape[0])))


@triton.jit
def read_tile(
    at: Addresses, call: Call, sequence: Sequence, kv_head: tl.tensor, first_row: tl.tensor, config: tl.constexpr
) -> Tile:
    last_row = tl.minimum(first_row + config.tile, sequence.q_len * call.group_size) - 1
    rows = tl.minimum(first_row + tl.arange(0, config.tile), last_row)
    token = divide(rows, call.by_group_size)
    first_token, last_token = divide(first_row, call.by_group_size), divide(last_row, call.by_group_size)
    head = kv_head * call.group_size + rows - token * call.group_size
    row_first = tl.maximum(sequence.first, sequence.left + token)
    row_end = tl.minimum(sequence.end, sequence.right + token)
    first = tl.maximum(sequence.first, sequence.left + first_token)
    end = tl.minimum(sequence.end, sequence.right + last_token)
    clear_first = tl.maximum(sequence.first, sequence.left + last_token)
    clear_end = tl.minimum(sequence.end, sequence.right + first_token)
    draft_start, draft_bits = sequence.k_len, tl.full((config.tile,), 0, tl.int64)

    if config.draft:
        drafted = sequence.q_len <= call.draft_width
        entries = tl.arange(0, 64)[None, :]
        masks = pointer(at.draft_mask, tl.uint8) + sequence.number.to(tl.int64) * call.draft_sequence
        masks += (sequence.q_start + token).to(tl.int64)[:, None] * call.draft_token
        seen = _load_by_rows(masks + entries.to(tl.int64) * call.draft_entry, drafted & (entries < sequence.q_len)) != 0
        draft_bits = tl.sum(seen.to(tl.int64) << entries.to(tl.int64), 1)
        draft_start = tl.where(drafted, sequence.k_len - sequence.q_len, draft_start)
        depth = tl.sum(seen.to(tl.int32), 1) - 1
        # The window hides earlier keys only; the bits alone decide on draft keys.
        window_first = tl.maximum(sequence.first, tl.minimum(sequence.left + depth, draft_start))
        row_first = tl.where(drafted, window_first, row_first)
        row_end = tl.where(drafted, sequence.end, row_end)
        first, clear_first = tl.min(row_first), tl.max(row_first)
        end = tl.where(drafted, sequence.end, end)
        clear_end = tl.minimum(clear_end, draft_start)

    if config.key_ranges:
        range_first, range_end = read_key_range(at, call, sequence, token)
        row_first, row_end = tl.maximum(row_first, range_first), tl.minimum(row_end, range_end)
        sighted = row_first < row_end
        # Bounded by a bare reduction, loads would be neither wide nor pipelined in Triton 3.8.
        first = tl.maximum(first, tl.min(tl.where(sighted, row_first, sequence.k_len)))
        end = tl.minimum(end, tl.max(tl.where(sighted, row_end, 0)))
        clear_first, clear_end = tl.max(row_first), tl.minimum(clear_end, tl.min(row_end))
    return Tile(first_row, token, head, row_first, row_end, first, end, clear_first, clear_end, draft_start, draft_bits)


@triton.jit
def _split_columns(start: tl.tensor, width: tl.constexpr) -> tuple:
    """Two `[1, width]` terms that sum to the columns from `start`.

    In a matrix product's layout, bits 1 and 2 of a column come from the thread and the rest are constants. Compared
    whole, each of a thread's columns would take a register for the length of the loop.
    """
    columns = tl.arange(0, width)[None, :]
    return columns & ~6, start + (columns & 6)


@triton.jit
def _within(first: tl.tensor, end: tl.tensor, start: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Whether each of the columns from `start` is in each row's [first, end), `[rows, width]`."""
    fixed, base = _split_columns(start, width)
    return (fixed >= first[:, None] - base) & (fixed < end[:, None] - base)


@triton.jit
def _low_bits(count: tl.tensor) -> tl.tensor:
    """A 64-bit word with that many of its lowest bits set, for any count."""
    ones = tl.full((), -1, tl.int64)
    return tl.where(count < 64, ~(ones << tl.minimum(tl.maximum(count, 0), 63).to(tl.int64)), ones)


@triton.jit
def _seen_bits(tile: Tile, start: tl.tensor) -> tl.tensor:
    """For each row, one bit for each of the 64 keys from `start`."""
    lead = tile.draft_start - start
    shift = tl.minimum(tl.abs(lead), 63).to(tl.int64)
    drafts = tl.where(lead < 0, tile.draft_bits >> shift, tile.draft_bits << shift) | _low_bits(lead)
    return drafts & _low_bits(tile.row_end - start) & ~_low_bits(tile.row_first - start)


@triton.jit
def sees(tile: Tile, start: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Whether each row sees each key of the block from `start`, `[tile, block]`."""
    if config.draft:
        # A draft mask is read in a layout of its own. As one word a row, it needs little shared memory to leave that.
        tl.static_assert(config.block <= 64)
        fixed, base = _split_columns(0, config.block)
        visible = ((_seen_bits(tile, start)[:, None] >> base.to(tl.int64) >> fixed.to(tl.int64)) & 1) != 0
    else:
        visible = _within(tile.row_first, tile.row_end, start, config.block)
    return visible


@triton.jit
def mask_block(
    at: Addresses,
    call: Call,
    sequence: Sequence,
    tile: Tile,
    scores: tl.tensor,
    start: tl.tensor,
    mixed: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Applies `attn_mask` to the true scores of the block from `start`."""
    keys = (start + tl.arange(0, config.block))[None, :]
    head, token = tile.head[:, None], tile.token[:, None]
    entries = entry_pointers(at.attn_mask, call.mask, sequence.number, head, token, keys, config)
    return apply_mask(scores, entries, keys < call.capacity // config.mask.vector * config.mask.vector, mixed, config)


@triton.jit
def hides_any(tile: Tile, start: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Whether the block from `start` needs `sees`. Only those at an edge do."""
    return (start < tile.clear_first) | (start + config.block > tile.clear_end)


# The same mask from the keys' side, for their gradients. A tile there is a run of one head's tokens.


@triton.jit
def seen_span(sequence: Sequence, start: tl.tensor, config: tl.constexpr) -> tuple:
    """(first, end, first_token, end_token): each of these keys of the block is seen by one of these tokens."""
    first = tl.maximum(tl.maximum(sequence.first, sequence.left), start)
    end = tl.minimum(tl.minimum(sequence.end, sequence.right + sequence.q_len - 1), start + config.block)
    return first, end, tl.maximum(first - sequence.right + 1, 0), tl.minimum(end - sequence.left, sequence.q_len)


@triton.jit
def zero_unseen(
    weights: tl.tensor,
    sequence: Sequence,
    keys: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    token: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """`weights` is `[block, tile]`, for the tokens from `token`. Keys outside [first, end) are left as they are."""
    if (sequence.right + token < end) | (sequence.left + token + config.tile - 1 > first):
        seen = _within(keys - sequence.right + 1, keys - sequence.left + 1, token, config.tile)
        weights = tl.where(seen, weights, 0.0)
    return weights

"""What both kernels know about rows: their statistics, their positions, and how to store them."""

import triton
import triton.language as tl

from attn_ops._backends.triton.arguments import Addresses, Call
from attn_ops._backends.triton.backward.arguments import Layout
from attn_ops._backends.triton.runtime import pointer
from attn_ops._backends.triton.sequences import Sequence


@triton.jit
def row_words(config: tl.constexpr) -> tl.tensor:
    return 2 + 2 * config.mods.attn_mask + 2 * config.key_ranges


@triton.jit
def statistics(
    at: Addresses,
    call: Call,
    layout: Layout,
    sequence: Sequence,
    head: tl.tensor,
    token: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Pointers to each row's pair of lse in base 2 and delta."""
    first = tl.where(at.cu_seqlens_q != 0, sequence.q_start, sequence.number * call.max_q_len)
    row = (head * layout.tokens + first + token).to(tl.int64)
    return pointer(at.scratch, tl.float32) + row * row_words(config)


@triton.jit
def seen_bounds(pairs: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """From `statistics`, pointers to each row's pair of first and end. Only calls with `key_ranges` have them."""
    return (pairs + (row_words(config) - 2)).to(tl.pointer_type(tl.int32))


@triton.jit
def store_rows(
    address: tl.tensor, index: tl.tensor, size: tl.tensor, rows: tl.tensor, real: tl.tensor, config: tl.constexpr
) -> None:
    """Into a contiguous tensor of their dtype, whose rows have `size` elements."""
    dims, size = tl.arange(0, rows.shape[1])[None, :], size // config.row_vector * config.row_vector
    starts = pointer(address, rows.dtype, 128 // rows.dtype.primitive_bitwidth) + index.to(tl.int64) * size
    tl.store(starts[:, None] + dims, rows, real[:, None] & (dims < size))


@triton.jit
def distances(sequence: Sequence, token: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Each key's position less its query's, for queries and keys that broadcast against each other."""
    return key.to(tl.float32) - (token.to(tl.float32) + sequence.position.to(tl.float32))

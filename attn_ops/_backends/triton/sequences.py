"""Where a sequence's queries and keys are, read from the index tensors."""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_ops._backends.triton.arguments import Addresses, Call, Divisor, IndexStrides
from attn_ops._backends.triton.runtime import pointer


class Sequence(NamedTuple):
    """Token i sees the keys in [first, end) that are also in [left + i, right + i). Bad values are already clamped."""

    number: tl.tensor
    q_start: tl.tensor  # in packed q; 0 otherwise
    q_len: tl.tensor
    k_start: tl.tensor  # in packed k; 0 otherwise
    k_len: tl.tensor
    position: tl.tensor  # of the first query, in 64 bits
    first: tl.tensor
    end: tl.tensor
    left: tl.tensor
    right: tl.tensor


@triton.jit
def divide(n: tl.tensor, by: Divisor) -> tl.tensor:
    product = n.to(tl.uint32).to(tl.uint64) * tl.cast(by.multiplier, tl.uint32).to(tl.uint64)
    return (product >> tl.cast(by.shift, tl.uint64)).to(tl.int32)


@triton.jit
def read_offset(address: tl.tensor, strides: IndexStrides, index: tl.tensor, call: Call, total: tl.tensor) -> tl.tensor:
    """Entry `index` of a cu_seqlens tensor that is continued with 0 before its start and `total` after its end."""
    entries = pointer(address, tl.int32) + index.to(tl.int64) * strides.entry
    offset = tl.load(entries, (address != 0) & (index >= 0) & (index <= call.batch), tl.where(index < 0, 0, total))
    return tl.minimum(tl.maximum(offset, 0), total)


@triton.jit
def read_index(words: tl.tensor, real: tl.tensor, wide: tl.tensor) -> tl.tensor:
    """Entries of an int32 or int64 tensor, in 64 bits; 0 where they are not real."""
    low = tl.load(words, real, 0).to(tl.int64)
    high = tl.load(words + 1, real & (wide != 0), 0).to(tl.int64)
    return tl.where(wide != 0, (high << 32) | (low & ((tl.full((), 1, tl.int64) << 32) - 1)), low)


@triton.jit
def _read_option(address: tl.tensor, strides: IndexStrides, number: tl.tensor, default: tl.tensor) -> tl.tensor:
    """An entry of an optional `[B]` tensor, in 64 bits."""
    words = pointer(address, tl.int32) + number.to(tl.int64) * strides.entry
    return tl.where(address != 0, read_index(words, address != 0, strides.wide), default.to(tl.int64))


@triton.jit
def _clamped_sum(a: tl.tensor, b: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """a + b within [low, high], for any two 64-bit numbers: their halves cannot overflow."""
    half = tl.minimum(tl.maximum((a >> 1) + (b >> 1), -(1 << 30)), 1 << 30)
    return tl.minimum(tl.maximum(2 * half + (a & 1) + (b & 1), low), high).to(tl.int32)


@triton.jit
def read_sequence(at: Addresses, call: Call, entry: tl.tensor) -> Sequence:
    """`entry` is a scalar or a vector. Packed rows before and after all sequences are two entries with no keys."""
    packed = at.cu_seqlens_q != 0
    index = entry - tl.where(packed, 1, 0)
    number = tl.minimum(tl.maximum(index, 0), call.batch - 1)
    q_start = tl.where(packed, read_offset(at.cu_seqlens_q, call.cu_seqlens_q, index, call, call.max_q_len), 0)
    q_len = tl.maximum(read_offset(at.cu_seqlens_q, call.cu_seqlens_q, index + 1, call, call.max_q_len) - q_start, 0)

    k_start = read_offset(at.cu_seqlens_k, call.cu_seqlens_k, number, call, call.capacity)
    k_start = tl.where(at.cu_seqlens_k != 0, k_start, 0)
    k_len = read_offset(at.cu_seqlens_k, call.cu_seqlens_k, number + 1, call, call.capacity) - k_start
    k_len = _read_option(at.seq_lens, call.seq_lens, number, k_len)
    k_len = tl.where(index == number, tl.minimum(tl.maximum(k_len, 0), call.capacity).to(tl.int32), 0)

    first = _read_option(at.seq_starts, call.seq_starts, number, tl.full((), 0, tl.int32))
    first = tl.minimum(tl.maximum(first, 0), k_len).to(tl.int32)
    end = tl.minimum(tl.maximum(_read_option(at.seq_ends, call.seq_ends, number, k_len), 0), k_len).to(tl.int32)
    position = _read_option(at.q_positions, call.q_positions, number, k_len - q_len)
    left = _clamped_sum(position, -tl.cast(call.window_left, tl.int64), -q_len, k_len)
    right = _clamped_sum(position, tl.cast(call.reach_right, tl.int64), -q_len, k_len - 1) + 1
    left = tl.where(call.window_left < 0, -q_len, left)
    right = tl.where(call.reach_right < 0, k_len, right)
    return Sequence(number, q_start, q_len, k_start, k_len, position, first, end, left, right)


@triton.jit
def read_key_range(at: Addresses, call: Call, sequence: Sequence, token: tl.tensor) -> tuple:
    """A token's (first, end) of `key_ranges`, within the sequence's keys. A sequence with no tokens reads none."""
    strides, real = call.key_ranges, sequence.q_len > 0
    words = pointer(at.key_ranges, tl.int32) + sequence.number.to(tl.int64) * strides.sequence
    words += (sequence.q_start + token).to(tl.int64) * strides.token
    first = tl.maximum(read_index(words, real, strides.wide), 0)
    end = tl.maximum(read_index(words + strides.bound, real, strides.wide), 0)
    return tl.minimum(first, sequence.k_len).to(tl.int32), tl.minimum(end, sequence.k_len).to(tl.int32)

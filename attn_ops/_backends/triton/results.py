"""Addressing rows of q, out and lse, and storing results."""

import triton
import triton.language as tl

from attn_ops._backends.triton.arguments import Addresses, Call, RowStrides
from attn_ops._backends.triton.runtime import pointer
from attn_ops._backends.triton.slices import Operand, Unread
from attn_ops._backends.triton.softmax import Partial, normalise


@triton.jit
def row_pointers(
    address: tl.tensor,
    strides: RowStrides,
    sequence: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    dims: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Into q or out, `[rows, dims]`."""
    vector: tl.constexpr = config.row_vector
    rows = token.to(tl.uint32).to(tl.int64) * (strides.token // vector * vector)
    rows += head.to(tl.uint32).to(tl.int64) * (strides.head // vector * vector)
    rows += sequence.to(tl.int64) * (strides.sequence // vector * vector)
    offsets = dims if vector > 1 else dims.to(tl.int64) * strides.dim
    return pointer(address, config.dtype, vector) + rows[:, None] + offsets[None, :]


@triton.jit
def row_operand(pointers: tl.tensor, strides: RowStrides, real_dims: tl.tensor, config: tl.constexpr) -> Operand:
    """From `row_pointers` and a `dim_bound`."""
    if config.slice:
        rows = Unread(pointers, tl.full((1, 1), 1, tl.int1), real_dims, 1 if config.row_vector > 1 else strides.dim)
    else:
        rows = tl.load(pointers, real_dims[None, :], 0).to(config.operand)
    return rows


@triton.jit
def lse_index(at: Addresses, call: Call, sequence: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    tokens_before = tl.where(at.cu_seqlens_q != 0, 0, sequence) * call.max_q_len + token
    return tokens_before * call.kv_heads * call.group_size + head


@triton.jit
def read_sinks(at: Addresses, call: Call, head: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """-inf if there are none."""
    entry = head.to(tl.int64) * call.sink_head
    narrow = (at.sinks != 0) & (call.sinks_are_float32 == 0)
    sink = tl.load(pointer(at.sinks, tl.float32) + entry, call.sinks_are_float32 != 0, float("-inf"))
    return tl.where(narrow, tl.load(pointer(at.sinks, config.dtype) + entry, narrow, 0).to(tl.float32), sink)


@triton.jit
def store_result(
    at: Addresses,
    call: Call,
    partial: Partial,
    sequence: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Adds the sinks, normalises, and writes out and lse. `partial` covers all of the rows' keys."""
    out, row_max, row_sum = normalise(partial, read_sinks(at, call, head, config))

    dims = tl.arange(0, config.v_width)
    real_dims = dims < call.v_dim // config.row_vector * config.row_vector
    pointers = row_pointers(at.out, call.out, sequence, token, head, dims, config)
    tl.store(pointers, out.to(config.dtype), real[:, None] & real_dims[None, :])
    if at.lse != 0:
        index = lse_index(at, call, sequence, token, head)
        tl.store(pointer(at.lse, tl.float32) + index, row_max + tl.log(row_sum), real)

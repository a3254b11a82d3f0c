"""Loading blocks of keys and values: paged addressing, layouts and fp8.

Triton widens a load, and pipelines it, only if it can prove alignment from the arithmetic. That is the purpose of each
`n // vector * vector` here: the host has checked that it changes nothing.
"""

import triton
import triton.language as tl

from attn_ops._backends.triton.arguments import Addresses, CacheStrides, Call
from attn_ops._backends.triton.runtime import pointer
from attn_ops._backends.triton.sequences import Sequence, divide
from attn_ops._backends.triton.slices import Operand, Unread


@triton.jit
def byte_offsets(index: tl.tensor, stride: tl.tensor, size: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    """index * stride * size. Where loads are wide the stride has 32 bits, and this is a single instruction."""
    stride = stride.to(tl.int64) * size
    if config.k_access.dims * config.k_access.tokens > 1:
        stride = stride.to(tl.uint32).to(tl.int64)
    return index.to(tl.uint32).to(tl.int64) * stride


@triton.jit
def _run_starts(start: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The first key of each key's page run, `[block]`. A thread's keys in one run then share their arithmetic."""
    return start + tl.arange(0, config.block) // config.page_run * config.page_run


@triton.jit
def read_pages(at: Addresses, call: Call, sequence: Sequence, start: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The page id of each key of a block, `[block]`, as the table has it. Keys past the table repeat its last entry."""
    if config.paged:
        keys = tl.minimum(_run_starts(start, config), call.capacity - 1)
        table = pointer(at.block_table, tl.uint8) + sequence.number.to(tl.int64) * call.table_sequence * 4
        entries = table + byte_offsets(divide(keys, call.by_page_size), call.table_entry, 4, config)
        pages = tl.load(entries.to(tl.pointer_type(tl.uint32)))
    else:
        pages = sequence.number
    return pages


@triton.jit
def head_offsets(
    strides: CacheStrides,
    sequence: Sequence,
    kv_head: tl.tensor,
    dims: tl.tensor,
    access: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """Of a head's key in page 0, or where keys are not paged of the sequence's first key.

    In elements, `[1, dims]`. Each is that of the first dimension in the same load.
    """
    vector: tl.constexpr = access.dims * access.tokens
    start = kv_head.to(tl.int64) * strides.head
    if not config.paged:
        start += sequence.number.to(tl.int64) * strides.page + sequence.k_start.to(tl.int64) * strides.token
    leading = dims // access.dims * access.dims
    chunks = leading // strides.chunk_size
    offsets = chunks.to(tl.int64) * strides.chunk + (leading - chunks * strides.chunk_size).to(tl.int64) * strides.dim
    return ((start + offsets) // vector * vector)[None, :]


@triton.jit
def read_scale(address: tl.tensor, stride: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    return tl.load(pointer(address, tl.float32) + kv_head.to(tl.int64) * stride, address != 0, 1.0)


@triton.jit
def _decode_fp8(stored: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Both formats fit float16 and bfloat16 exactly."""
    if config.fp8 == "e5m2":
        values = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif config.converts_e4m3:
        values = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = stored.to(tl.uint16)
        magnitude = bits & 0x7F
        shifted = tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7) | ((bits & 0x80) << 8)
        values = shifted.to(tl.uint16).to(tl.float16, bitcast=True) * 256  # the exponent biases differ by 8
    return values


@triton.jit
def load_block(
    address: tl.tensor,
    offsets: tl.tensor,
    real_dims: tl.tensor,
    strides: CacheStrides,
    call: Call,
    pages: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    access: tl.constexpr,
    config: tl.constexpr,
) -> Operand:
    """The keys (or values) from `start`, `[block, dims]`, with zeros outside [first, end) and the `dim_bound`."""
    vector: tl.constexpr = access.dims * access.tokens
    size: tl.constexpr = config.stored.primitive_bitwidth // 8
    keys = start + tl.arange(0, config.block)
    # What no block changes is summed first, so each further term is one multiply-add.
    pointers = pointer(address, tl.uint8, vector * size) + offsets * size
    tokens = keys
    if config.paged:
        entries = divide(_run_starts(start, config), call.by_page_size)
        tokens -= entries * (call.page_size // access.tokens * access.tokens)
        pages = tl.minimum(pages, tl.cast(call.pages - 1, tl.uint32))  # unsigned, so negative ids are clamped too
        pointers += byte_offsets(pages, strides.page // vector * vector, size, config)[:, None]
    if access.tokens > 1:
        pointers = pointers.to(tl.pointer_type(config.stored)) + tokens[:, None]
    else:
        pointers += byte_offsets(tokens, strides.token // vector * vector, size, config)[:, None]
        pointers = pointers.to(tl.pointer_type(config.stored)) + (tl.arange(0, offsets.shape[1]) % access.dims)[None, :]

    if config.slice:
        block = Unread(pointers, ((keys >= first) & (keys < end))[:, None], real_dims, 1)  # type: Operand
    elif access.tokens > 1:  # a load brings several keys at once, and some may be dead
        leading = keys // access.tokens * access.tokens
        touched = (leading // access.tokens >= first // access.tokens) & (leading < end)
        block = tl.load(pointers, touched[:, None] & real_dims[None, :], 0)
        block = tl.where(((keys >= first) & (keys < end))[:, None], block, 0)
    else:
        # One unsigned comparison tests all three bounds.
        live = tl.where(real_dims, tl.maximum(end - first, 0), 0).to(tl.uint32)
        block = tl.load(pointers, (keys - first).to(tl.uint32)[:, None] < live[None, :], 0)
    if config.fp8 != "":
        block = _decode_fp8(block, config)
    return block if config.slice else block.to(config.operand)

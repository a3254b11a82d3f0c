"""An attention call as the kernels receive it: the structs of csrc/common/problem.cuh."""

from collections.abc import Callable
from ctypes import c_float, c_int32, c_int64, c_uint32
from operator import attrgetter
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from attn_ops._backends.cuda import score_mod
from attn_ops._backends.cuda.layouts import key_layout, value_layout
from attn_ops._backends.cuda.structs import Divisor, IndexLayout, divisor, head_stride, index_layout, struct
from attn_ops._dropout import threshold
from attn_ops._outline import FEW_QUERIES
from attn_ops._problem import Problem, key_strides

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2)
WIDEST_WINDOW = 2**62 - 2  # added to a position, it stays within 64 bits

# What a kernel gains from each shared header, for its list of features.
MASK_FEATURES = {"causal", "window_left", "window_right", "seq_starts", "seq_ends", "q_positions", "draft_mask"}
FP8_FEATURES = {"fp8", "cache_dtype", "k_scale", "v_scale"}

INDEX_VECTORS = ("cu_seqlens_q", "cu_seqlens_k", "seq_lens", "seq_starts", "seq_ends", "q_positions")
_INPUTS = (
    "q",
    "k",
    "v",
    "block_table",
    *INDEX_VECTORS,
    "sinks",
    "k_scale",
    "v_scale",
    "draft_mask",
    "key_ranges",
    "attn_mask",
    "dropout_seed",
    *score_mod.TENSORS,
)
TENSOR_FIELDS = (*_INPUTS, "out", "lse", "scratch")

RowStrides = struct("RowStrides", (c_int64, "seq token head"))
KeyStrides = struct("KeyStrides", (c_int64, "page head"), (c_uint32, "token inner"))
Layout = struct(
    "Layout",
    (RowStrides, "q out lse draft_mask"),
    (KeyStrides, "k v"),
    (IndexLayout, " ".join(INDEX_VECTORS)),
    (c_int64, "table_row_bytes table_entry_bytes sinks_stride k_scale_stride v_scale_stride window_left window_right"),
    (score_mod.ScoreModLayout, "score_mod"),
    (Divisor, "page_size"),
    (c_int32, "has_bounds plain_indices batch max_q_len capacity pages kv_heads group_size draft_width sinks_dtype"),
    (RowStrides, "key_ranges attn_mask"),
    (c_int32, "wide_key_ranges additive_mask"),
    (c_uint32, "dropout_threshold"),
    (c_float, "dropout_scale"),
)


def sequences_of(p: Problem) -> range:
    """Packed q has two more: the rows before the first offset, and those after the last."""
    return range(-1, p.batch + 1) if p.packed else range(p.batch)


def inputs_of(p: Problem) -> tuple[str, ...]:
    """The tensors that the kernels read, in the struct's order. A seed may be drawn only at the launch."""
    return tuple(name for name in _INPUTS if (p.dropout_p if name == "dropout_seed" else getattr(p, name) is not None))


def address_packer(inputs: tuple[str, ...]) -> Callable[..., bytes]:
    """Takes their addresses, and then those of out, lse and scratch. Absent inputs are left as zeros."""
    return Struct("".join("Q" if name in inputs else "8x" for name in _INPUTS) + "3Q").pack


def tensor_packer(p: Problem) -> Callable[[Problem, int, int, int], bytes]:
    """The same, from a call of this signature."""
    inputs = inputs_of(p)
    pack, present = address_packer(inputs), attrgetter(*inputs)
    return lambda p, out, lse, scratch: pack(*map(Tensor.data_ptr, present(p)), out, lse, scratch)


def _key_strides(keys: Tensor, inner: int) -> Any:
    strides = key_strides(keys)
    return KeyStrides(*(n * keys.element_size() for n in (strides.page, strides.head, strides.token, inner)))


def _set_rows(layout: Any, p: Problem) -> None:
    tokens, heads, v_dim = 0 if p.packed else p.max_q_len, p.heads, p.v_dim
    layout.q, layout.lse = p.token_strides(p.q)[:3], (tokens * heads, heads, 1)
    layout.out = (tokens * heads * v_dim, heads * v_dim, v_dim) if p.out is None else p.token_strides(p.out)[:3]
    layout.max_q_len = p.max_q_len


def exact_layout(outline_layout: Any, p: Problem) -> bytes:
    """With the fields in which the calls of one outline differ."""
    layout, table = Layout.from_buffer_copy(outline_layout), p.block_table
    if layout.max_q_len > FEW_QUERIES:
        _set_rows(layout, p)
    if table is not None:
        layout.capacity, layout.table_row_bytes = p.capacity, table.stride(0) * table.element_size()
        return bytes(layout)
    layout.capacity = page_size = p.page_size
    layout.page_size = divisor(page_size)
    for field, keys in ((layout.k, p.k), (layout.v, p.v)):
        strides, size = keys.stride(), keys.itemsize
        field.page, field.head = (0, strides[1] * size) if len(strides) == 3 else (strides[0] * size, strides[2] * size)
    return bytes(layout)


def has_bounds(p: Problem) -> bool:
    """Whether anything but causality and the masks hides keys."""
    vectors = (p.seq_starts, p.seq_ends, p.q_positions)
    return p.window_left >= 0 or p.reach_right > 0 or any(t is not None for t in vectors)


def describe_layout(p: Problem) -> Any:
    extents = (p.cu_seqlens_q, p.cu_seqlens_k, p.seq_lens)
    layout = Layout(
        k=_key_strides(p.k, p.k.stride(3) if key_layout(p.k) == "x-packed" else 0),
        v=_key_strides(p.v, p.v.stride(3) if value_layout(p.v) == "transposed" else 0),
        k_scale_stride=head_stride(p.k_scale),
        v_scale_stride=head_stride(p.v_scale),
        window_left=min(p.window_left, WIDEST_WINDOW),
        window_right=min(p.reach_right, WIDEST_WINDOW),
        page_size=divisor(p.page_size),
        has_bounds=has_bounds(p),
        plain_indices=all(t is None or (t.dtype == torch.int32 and t.is_contiguous()) for t in extents),
        batch=p.batch,
        capacity=p.capacity,
        pages=p.pages,
        kv_heads=p.kv_heads,
        group_size=p.group,
        score_mod=score_mod.layout(p),
    )
    _set_rows(layout, p)
    for name in INDEX_VECTORS:
        if (t := getattr(p, name)) is not None:
            setattr(layout, name, index_layout(t))
    if (table := p.block_table) is not None:
        layout.table_row_bytes, layout.table_entry_bytes = (n * table.element_size() for n in table.stride())
    if p.sinks is not None:
        layout.sinks_stride, layout.sinks_dtype = p.sinks.stride(0), DTYPES.index(p.sinks.dtype)
    if p.draft_mask is not None:
        layout.draft_mask, layout.draft_width = RowStrides(*p.token_strides(p.draft_mask)), p.draft_mask.shape[-1]
    if (ranges := p.key_ranges) is not None:
        layout.key_ranges = RowStrides(*(n * ranges.element_size() for n in p.token_strides(ranges)))
        layout.wide_key_ranges = ranges.dtype == torch.int64
    if p.attn_mask is not None:
        mask = p.broadcast_mask
        layout.additive_mask = mask.dtype != torch.bool
        layout.attn_mask = RowStrides(*(mask.stride(d) * mask.element_size() * (mask.shape[d] > 1) for d in (0, 2, 1)))
    if p.dropout_p:
        layout.dropout_threshold, layout.dropout_scale = threshold(p.dropout_p), 1 / (1 - p.dropout_p)
    return layout

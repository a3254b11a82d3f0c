"""The kernels' parameter structs, field for field as csrc/ declares them."""

import ctypes
import struct
from collections.abc import Callable
from ctypes import c_float, c_int32, c_int64, c_uint32
from math import e, log2
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from attn_ops._backends.cuda.layouts import key_layout, value_layout
from attn_ops._problem import Problem, key_strides

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2)
COUNTER_BYTES, JOIN_BYTES = 128, 48
WIDEST_WINDOW = 2**62 - 2  # added to a position, it stays within 64 bits


def piece_row_bytes(v_dim: int) -> int:
    return 4 * v_dim + 32


def _struct(name: str, *groups: tuple[Any, str]) -> Any:
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


RowStrides = _struct("RowStrides", (c_int64, "seq token head"))
KeyStrides = _struct("KeyStrides", (c_int64, "page head"), (c_uint32, "token inner"))
IndexLayout = _struct("IndexLayout", (c_int64, "stride wide"))
Divisor = _struct("Divisor", (c_int32, "value"), (c_uint32, "magic shift"))
Range = _struct("Range", (c_int32, "first end"))

INDEX_VECTORS = ("cu_seqlens_q", "cu_seqlens_k", "seq_lens", "seq_starts", "seq_ends", "q_positions")
Layout = _struct(
    "Layout",
    (RowStrides, "q out lse alibi_slopes draft_mask"),
    (KeyStrides, "k v"),
    (IndexLayout, " ".join(INDEX_VECTORS)),
    (c_int64, "table_row_bytes table_entry_bytes sinks_stride k_scale_stride v_scale_stride window_left window_right"),
    (Divisor, "page_size"),
    (c_int32, "has_bounds batch max_q_len capacity pages kv_heads group draft_width sinks_dtype"),
    (c_float, "scale cap"),
)
PrefillSchedule = _struct(
    "Schedule",
    (Divisor, "pack"),
    (c_int32, "tile_tokens head_tiles min_q_len k_page_groups v_page_groups keys_in_l2"),
    (c_int32, "use_counter follows_decode first_job first_row"),
)
DecodeSchedule = _struct(
    "Schedule",
    (Range, "sequences"),
    (c_int32, "max_q_len"),
    (Divisor, "pack tile_tokens head_tiles columns"),
    (c_int32, "ranges first_job first_row rows_per_partial split_q_len split_passes max_splits precedes_prefill"),
)

_INPUTS = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "block_table", "seq_lens", "seq_starts", "seq_ends")
_INPUTS += ("q_positions", "alibi_slopes", "sinks", "k_scale", "v_scale", "draft_mask")  # type: ignore[assignment]
TENSOR_FIELDS = (*_INPUTS, "out", "lse", "scratch")


def tensor_packer(p: Problem) -> Callable[[Problem, int, int, int], bytes]:
    """For calls of this signature, with the addresses of out, lse and scratch. Absent inputs are left as zeros."""
    pack = struct.Struct("".join("8x" if getattr(p, name) is None else "Q" for name in _INPUTS) + "3Q").pack
    present = attrgetter(*(name for name in _INPUTS if getattr(p, name) is not None))
    return lambda p, out, lse, scratch: pack(*map(Tensor.data_ptr, present(p)), out, lse, scratch)


def divisor(value: int) -> Any:
    shift = 31 + (value - 1).bit_length()
    return Divisor(value, -(-(1 << shift) // value), shift)


def _key_strides(keys: Tensor, inner: int) -> Any:
    strides = key_strides(keys)
    return KeyStrides(*(n * keys.element_size() for n in (strides.page, strides.head, strides.token, inner)))


def _head_stride(scale: Tensor | None) -> int:
    return 0 if scale is None or scale.numel() == 1 else scale.squeeze().stride(0)


def _contiguous_rows(p: Problem, row_size: int) -> Any:
    token = p.heads * row_size
    return RowStrides(0 if p.packed else p.max_q_len * token, token, row_size)


def describe_layout(p: Problem) -> Any:
    bounds = (p.seq_starts, p.seq_ends, p.q_positions)
    layout = Layout(
        q=RowStrides(*p.token_strides(p.q)[:3]),
        out=_contiguous_rows(p, p.v_dim) if p.out is None else RowStrides(*p.token_strides(p.out)[:3]),
        lse=_contiguous_rows(p, 1),
        k=_key_strides(p.k, p.k.stride(3) if key_layout(p.k) == "x-packed" else 0),
        v=_key_strides(p.v, p.v.stride(3) if value_layout(p.v) == "transposed" else 0),
        k_scale_stride=_head_stride(p.k_scale),
        v_scale_stride=_head_stride(p.v_scale),
        window_left=min(p.window_left, WIDEST_WINDOW),
        window_right=min(p.reach_right, WIDEST_WINDOW),
        page_size=divisor(p.page_size),
        has_bounds=p.window_left >= 0 or p.reach_right > 0 or any(t is not None for t in bounds),
        batch=p.batch,
        max_q_len=p.max_q_len,
        capacity=p.capacity,
        pages=p.pages,
        kv_heads=p.kv_heads,
        group=p.group,
        scale=p.score_scale / p.softcap if p.softcap else p.score_scale * log2(e),
        cap=p.softcap * log2(e),
    )
    for name in INDEX_VECTORS:
        if (t := getattr(p, name)) is not None:
            setattr(layout, name, IndexLayout(t.stride(0) * t.element_size(), t.dtype == torch.int64))
    if (table := p.block_table) is not None:
        layout.table_row_bytes, layout.table_entry_bytes = (n * table.element_size() for n in table.stride())
    if p.alibi_slopes is not None:
        seq, head = (0, *p.alibi_slopes.stride())[-2:]
        layout.alibi_slopes = RowStrides(seq, 0, head)
    if p.sinks is not None:
        layout.sinks_stride, layout.sinks_dtype = p.sinks.stride(0), DTYPES.index(p.sinks.dtype)
    if p.draft_mask is not None:
        layout.draft_mask, layout.draft_width = RowStrides(*p.token_strides(p.draft_mask)), p.draft_mask.shape[-1]
    return layout

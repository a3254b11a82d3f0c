"""The run-time arguments of the attention kernels. All but `Addresses` are worked out once for each signature."""

from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from attn_ops._backends.gpu import ceil_div
from attn_ops._backends.triton.attn_mask import MaskLayout, mask_layout
from attn_ops._backends.triton.classify import CellLayout, cell_layout
from attn_ops._backends.triton.runtime import Long, address
from attn_ops._backends.triton.score_mod import ScoreAddresses, ScoreArguments, score_addresses, score_arguments
from attn_ops._dropout import threshold
from attn_ops._problem import Problem, key_strides


class Addresses(NamedTuple):
    """0 stands for None."""

    q: Long
    k: Long
    v: Long
    cu_seqlens_q: Long
    cu_seqlens_k: Long
    block_table: Long
    seq_lens: Long
    seq_starts: Long
    seq_ends: Long
    q_positions: Long
    sinks: Long
    k_scale: Long
    v_scale: Long
    draft_mask: Long
    key_ranges: Long
    attn_mask: Long
    dropout_seed: Long
    mods: ScoreAddresses
    out: Long
    lse: Long
    scratch: Long
    cells: Long


_inputs_of = attrgetter(*Addresses._fields[: Addresses._fields.index("mods")])


def addresses(p: Problem, out: Tensor, lse: Tensor | None, scratch: Tensor | None, cells: Tensor | None) -> Addresses:
    others = map(address, (out, lse, scratch, cells))
    return Addresses._make((*map(address, _inputs_of(p)), score_addresses(p), *others))


class RowStrides(NamedTuple):
    """Of q or out, in elements."""

    sequence: Long
    token: Long
    head: Long
    dim: Long


class CacheStrides(NamedTuple):
    """As `KeyStrides`."""

    page: Long
    token: Long
    head: Long
    chunk: Long
    dim: Long
    chunk_size: int


class IndexStrides(NamedTuple):
    """Index tensors are read as 32-bit words, so that int32 and int64 share a build."""

    entry: Long  # in words
    wide: int  # whether the next word is the entry's high half


class RangeStrides(NamedTuple):
    """Of key_ranges, in words."""

    sequence: Long
    token: Long
    bound: Long  # from a row's first to its end
    wide: int


class Divisor(NamedTuple):
    """n // divisor is n * multiplier >> shift, for n below 2**31. A GPU has no instruction for division."""

    multiplier: Long
    shift: int


class Call(NamedTuple):
    batch: int
    max_q_len: int
    kv_heads: int
    group_size: int  # query heads to a KV head
    dim: int
    v_dim: int
    pages: int
    page_size: int
    capacity: int
    by_group_size: Divisor
    by_page_size: Divisor
    scale: float
    mods: ScoreArguments
    window_left: Long
    reach_right: Long
    draft_width: int
    sinks_are_float32: int  # or else in q's dtype
    q: RowStrides
    out: RowStrides
    k: CacheStrides
    v: CacheStrides
    cu_seqlens_q: IndexStrides
    cu_seqlens_k: IndexStrides
    seq_lens: IndexStrides
    seq_starts: IndexStrides
    seq_ends: IndexStrides
    q_positions: IndexStrides
    key_ranges: RangeStrides
    mask: MaskLayout
    cells: CellLayout
    table_sequence: Long  # the rest are strides; the table's are in words
    table_entry: Long
    draft_sequence: Long
    draft_token: Long
    draft_entry: Long
    sink_head: Long
    k_scale_head: Long
    v_scale_head: Long
    dropout_threshold: Long
    dropout_gain: float  # 1 / (1 - p)


def scale_stride(scale: Tensor | None) -> int:
    """From one KV head's scale to the next, in a tensor of any shape with 1 or Hk elements."""
    return 0 if scale is None or scale.numel() == 1 else scale.stride(scale.shape.index(scale.numel()))


def _divisor(divisor: int) -> Divisor:
    shift = 31 + (divisor - 1).bit_length()
    return Divisor(Long(ceil_div(1 << shift, divisor)), shift)


def _index_strides(t: Tensor | None, axis: int = 0) -> IndexStrides:
    if t is None:
        return IndexStrides(Long(0), 0)
    words = t.element_size() // 4
    return IndexStrides(Long(t.stride(axis) * words), words - 1)


def _range_strides(p: Problem) -> RangeStrides:
    if p.key_ranges is None:
        return RangeStrides._make((0, 0, 0, 0))
    words = p.key_ranges.element_size() // 4
    return RangeStrides._make((*(stride * words for stride in p.token_strides(p.key_ranges)), words - 1))


def converts_sinks(p: Problem) -> bool:
    """Whether the sinks are in a dtype that the kernels do not read."""
    return p.sinks is not None and p.sinks.dtype not in (torch.float32, p.q.dtype)


def with_float32_sinks(p: Problem) -> Problem:
    assert p.sinks is not None
    return p.replace(sinks=p.sinks.to(torch.float32, memory_format=torch.contiguous_format))


def exact_sizes(p: Problem) -> dict:
    """The fields of `Call` in which the calls of one outline differ."""
    max_q_len, page_size, token = p.max_q_len, p.page_size, p.heads * p.v_dim
    new_out = (0 if p.packed else max_q_len * token, token, p.v_dim, 1)
    return {
        "max_q_len": max_q_len,
        "page_size": page_size,
        "capacity": p.capacity,
        "by_page_size": _divisor(page_size),
        "q": RowStrides._make(p.token_strides(p.q)),
        "out": RowStrides._make(new_out if p.out is None else p.token_strides(p.out)),
        "k": CacheStrides._make(key_strides(p.k)),
        "v": CacheStrides._make(key_strides(p.v)),
        "table_sequence": _index_strides(p.block_table, 0).entry,
    }


def describe_call(p: Problem) -> Call:
    draft = (0, 0, 0) if p.draft_mask is None else p.token_strides(p.draft_mask)
    fields: dict = {
        "batch": p.batch,
        "kv_heads": p.kv_heads,
        "group_size": p.group,
        "dim": p.dim,
        "v_dim": p.v_dim,
        "pages": p.pages,
        "by_group_size": _divisor(p.group),
        "scale": float(p.score_scale),
        "mods": score_arguments(p),
        "window_left": p.window_left,
        "reach_right": p.reach_right,
        "draft_width": 0 if p.draft_mask is None else p.draft_mask.shape[-1],
        "sinks_are_float32": int(p.sinks is not None and (p.sinks.dtype == torch.float32 or converts_sinks(p))),
        "key_ranges": _range_strides(p),
        "mask": mask_layout(p),
        "cells": cell_layout(p),
        "table_entry": _index_strides(p.block_table, 1).entry,
        "draft_sequence": draft[0],
        "draft_token": draft[1],
        "draft_entry": draft[2],
        "sink_head": 1 if p.sinks is None or converts_sinks(p) else p.sinks.stride(0),
        "k_scale_head": scale_stride(p.k_scale),
        "v_scale_head": scale_stride(p.v_scale),
        "dropout_threshold": threshold(p.dropout_p),
        "dropout_gain": 1 / (1 - p.dropout_p),
    }
    for name in ("cu_seqlens_q", "cu_seqlens_k", "seq_lens", "seq_starts", "seq_ends", "q_positions"):
        fields[name] = _index_strides(getattr(p, name))
    return Call(**fields, **exact_sizes(p))

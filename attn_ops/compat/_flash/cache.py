"""The caches of `flash_attn_with_kvcache`: their table and lengths, and the append."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import attn_ops
from attn_ops._ops.checks import check_rotary_tables
from attn_ops._ops.values import refuse_first
from attn_ops._tokens import tokens_of
from attn_ops.compat._checks import is_readable, need_dimensions
from attn_ops.compat._flash.rotary import Rotary, rotate_queries
from attn_ops.compat._indices import slots_of, spread


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    table: Tensor | None  # [B, width]; without one, sequence b has row b
    table_name: str  # the caller's word for it

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])


def open_cache(k: Tensor, v: Tensor, batch: int, table: Tensor | None, table_name: str, rows: Tensor | None) -> Cache:
    """`rows` is `cache_batch_idx`."""
    need_dimensions("k_cache", k, "rows or NB", "capacity or BS", "Hk", "D")
    if rows is not None:
        if table is not None:
            raise ValueError(f"cache_batch_idx was given with {table_name}, but cannot be combined with it")
        need_dimensions("cache_batch_idx", rows, batch)
        return Cache(k, v, rows[:, None], "cache_batch_idx")  # each row of the cache is one page
    if table is not None:
        need_dimensions(table_name, table, batch, "width")
    elif k.shape[0] < batch:
        raise ValueError(f"k_cache has {k.shape[0]} rows, but must have one for each of {batch} sequences")
    return Cache(k, v, table, table_name)


def lengths_of(cache: Cache, cache_seqlens: int | Tensor | None, batch: int) -> Tensor:
    """None means the whole cache."""
    if isinstance(cache_seqlens, Tensor):
        need_dimensions("cache_seqlens", cache_seqlens, batch)
        return cache_seqlens
    length = cache.capacity if cache_seqlens is None else cache_seqlens
    if not 0 <= length <= cache.capacity:
        raise ValueError(f"cache_seqlens is {length}, but must be from 0 to the capacity, {cache.capacity}")
    return cache.k.new_full((batch,), length, dtype=torch.int32)


def _check_room(cache: Cache, given: int | Tensor, lengths: Tensor, k: Tensor, offsets: Tensor | None) -> None:
    """By whatever the host knows without waiting for the GPU, and in the caller's words."""
    needed = f"such that the new tokens fit in the capacity, {cache.capacity}"
    if offsets is None:
        if k.shape[1] > cache.capacity:
            raise ValueError(f"k has {k.shape[1]} tokens for each sequence, but the capacity is {cache.capacity}")
        if not isinstance(given, Tensor) and given + k.shape[1] > cache.capacity:
            raise ValueError(f"cache_seqlens is {given}, but must be {needed}")
    if is_readable(lengths):
        after = lengths + (k.shape[1] if offsets is None else offsets.diff())
        refuse_first("cache_seqlens", lengths, (after < 0) | (after > cache.capacity), needed)
        if cache.table is not None:
            sequences, indices = tokens_of(k, offsets)
            slots_of(cache.table_name, cache.table, cache.k.shape[1], sequences, spread(lengths, k, offsets) + indices)


def append(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache: Cache,
    cache_seqlens: int | Tensor | None,
    rotary: Rotary | None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Store k and v, if given, behind each sequence. Returns the rotated q, and the lengths with the new tokens."""
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together")
    lengths = lengths_of(cache, cache_seqlens, batch)
    if k is None or v is None:
        if rotary is not None or cu_seqlens_k is not None:
            raise ValueError(f"{'rotary_cos' if rotary else 'cu_seqlens_k_new'} was given, but needs new k and v too")
        return q, lengths
    if cache_seqlens is None:
        raise ValueError("cache_seqlens is None, but must say where in the cache k and v go")
    if cu_seqlens_k is not None:
        need_dimensions("cu_seqlens_k_new", cu_seqlens_k, batch + 1)
    need_dimensions("k", k, *((batch, "new tokens") if cu_seqlens_k is None else ("T",)), "Hk", "D")
    need_dimensions("v", v, *k.shape[:-1], "D")
    _check_room(cache, cache_seqlens, lengths, k, cu_seqlens_k)
    places: dict[str, Any] = {"seq_lens": lengths, "block_table": cache.table, "cu_seqlens": cu_seqlens_k}
    if rotary is None:
        return q, attn_ops.append(None, k, v, cache.k, cache.v, **places)[1]

    check_rotary_tables("rotary_", rotary.cos, rotary.sin, q.shape[-1])
    if rotary.starts is not None:
        need_dimensions("rotary_seqlens", rotary.starts, batch)
    places |= {"positions": rotary.starts, "interleaved": bool(rotary.interleaved)}
    same_tokens = cu_seqlens_q is cu_seqlens_k and q.shape[:-2] == k.shape[:-2] and q.dtype == k.dtype
    if same_tokens and (rotary.ordered or (cu_seqlens_q is None and q.shape[1] == 1)):
        return attn_ops.append(q, k, v, cache.k, cache.v, rotary.cos, rotary.sin, **places)
    q = rotate_queries(q, rotary, lengths if rotary.starts is None else rotary.starts, cu_seqlens_q)
    return q, attn_ops.append(None, k, v, cache.k, cache.v, rotary.cos, rotary.sin, **places)[1]

"""Checks of shapes, dtypes, devices and options. Real and fake kernels share them, so they read no tensor's values."""

from math import prod

import torch
from torch import Tensor

from attn_ops._calls.backward import Backward, MaskBackward
from attn_ops._calls.merge import Merge
from attn_ops._calls.writes import Append, CacheWrite, Write
from attn_ops._options import index_per_sequence, options_of
from attn_ops._problem import Problem, key_dim, lse_dtype
from attn_ops._require import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    INDEX_DTYPES,
    need_count,
    need_dtype,
    need_no_overlap,
    need_one_device,
    need_shape,
    wrong_shape,
)

MAX_DIM, MAX_V_DIM = 576, 512


def _check_options(op: str, call: Problem | Write) -> None:
    for name, option in options_of(op).items():
        if option.check and (value := getattr(call, name)) is not None:
            option.check(name, value, call)


def _check_cache_shapes(k_cache: Tensor, v_cache: Tensor | None, lead: str) -> None:
    if k_cache.ndim not in (4, 5):
        raise wrong_shape("k_cache", k_cache, f"[{lead}, Hk, D] or [{lead}, Hk, D/x, x]")
    if v_cache is not None and (v_cache.ndim != 4 or v_cache.shape[:3] != k_cache.shape[:3]):
        raise wrong_shape("v_cache", v_cache, f"[{lead}, Hk, Dv], starting as k_cache does: {list(k_cache.shape[:3])}")


def _check_cache_dtypes(call: Problem | Write, dtype: torch.dtype, k_cache: Tensor, v_cache: Tensor | None) -> None:
    need_dtype("k_cache", k_cache, (dtype, *FP8_DTYPES, torch.uint8))
    if v_cache is not None:
        need_dtype("v_cache", v_cache, (k_cache.dtype,), ", as k_cache is")
    if k_cache.dtype == torch.uint8:
        if call.cache_dtype not in FP8_DTYPES:
            raise TypeError(f"cache_dtype is {call.cache_dtype}, but a uint8 cache needs one of {FP8_DTYPES}")
    elif call.cache_dtype not in (None, k_cache.dtype):
        raise TypeError(f"cache_dtype is {call.cache_dtype}, but k_cache is {k_cache.dtype}; it is for uint8 caches")


def _check_offsets(name: str, offsets: Tensor) -> None:
    need_dtype(name, offsets, INDEX_DTYPES)
    if offsets.ndim != 1 or offsets.shape[0] < 1:
        raise wrong_shape(name, offsets, "[B + 1]")


def _check_table(table: Tensor, batch: int) -> None:
    need_dtype("block_table", table, INDEX_DTYPES)
    if table.ndim != 2 or table.shape[0] != batch:
        raise wrong_shape("block_table", table, f"[B, width] with B = {batch}")


def _check_queries(p: Problem) -> None:
    need_dtype("q", p.q, FLOAT_DTYPES)
    if p.cu_seqlens_q is not None:
        _check_offsets("cu_seqlens_q", p.cu_seqlens_q)
        if p.q.ndim != 3:
            raise wrong_shape("q", p.q, "[T, H, D] when cu_seqlens_q is given")
    elif p.cu_seqlens_k is not None:
        raise ValueError("cu_seqlens_k was given, but needs cu_seqlens_q too")
    elif p.op == "prefill" and p.q.ndim != 4:
        raise wrong_shape("q", p.q, "[B, Sq, H, D], or [T, H, D] with cu_seqlens_q")
    elif p.q.ndim not in (3, 4):
        raise wrong_shape("q", p.q, "[B, H, D] or [B, Sq, H, D]")


def _check_prefill_keys(p: Problem) -> None:
    need_dtype("k", p.k, (p.q.dtype,), ", as q is")
    need_dtype("v", p.v, (p.q.dtype,), ", as q is")
    if p.cu_seqlens_k is not None:
        _check_offsets("cu_seqlens_k", p.cu_seqlens_k)
        need_shape("cu_seqlens_k", p.cu_seqlens_k, "[B + 1]", (p.batch + 1,))
        if p.k.ndim != 3:
            raise wrong_shape("k", p.k, "[Tk, Hk, D] when cu_seqlens_q is given")
    elif p.k.ndim != 4 or p.k.shape[0] != p.batch:
        raise wrong_shape("k", p.k, f"[B, Sk, Hk, D] with q's B = {p.batch}")
    if p.v.ndim != p.k.ndim or p.v.shape[:-1] != p.k.shape[:-1]:
        raise wrong_shape("v", p.v, f"k's shape, {list(p.k.shape)}, in all but the head size")


def _check_cached_keys(p: Problem) -> None:
    for name in ("block_table", "seq_lens") if p.op == "paged" else ("seq_lens",):
        if getattr(p, name) is None:  # which the dispatcher takes for any tensor
            raise TypeError(f"{name} is None, but must be a tensor")
    _check_cache_shapes(p.k, p.v, "B, capacity" if p.op == "decode" else "pages, page_size")
    _check_cache_dtypes(p, p.q.dtype, p.k, p.v)
    if p.block_table is None:
        if p.pages != p.batch:
            raise wrong_shape("k_cache", p.k, f"[B, capacity, Hk, D] with q's B = {p.batch}")
        return
    _check_table(p.block_table, p.batch)
    if p.page_size < 1:
        raise wrong_shape("k_cache", p.k, "[pages, page_size, Hk, D] with a positive page size")


def _check_heads(p: Problem) -> None:
    k_name, v_name = ("k", "v") if p.op == "prefill" else ("k_cache", "v_cache")
    if p.kv_heads < 1 or p.heads < 1 or p.heads % p.kv_heads != 0:
        raise ValueError(f"q has {p.heads} heads, but must have a positive multiple of {k_name}'s {p.kv_heads}")
    if key_dim(p.k) != p.dim:
        raise ValueError(f"{k_name} has head size {key_dim(p.k)}, but must have q's, {p.dim}")
    for name, size, limit in (("q", p.dim, MAX_DIM), (v_name, p.v_dim, MAX_V_DIM)):
        if not 1 <= size <= limit:
            raise ValueError(f"{name} has head size {size}, but must have one from 1 to {limit}")


def _check_out(p: Problem, out: Tensor) -> None:
    need_dtype("out", out, (p.q.dtype,), ", as q is")
    need_shape("out", out, "q.shape[:-1] + (Dv,)", p.out_shape)
    need_no_overlap("out", out)


def check_attention(p: Problem) -> None:
    names = {} if p.op == "prefill" else {"k": "k_cache", "v": "v_cache"}
    need_one_device({names.get(name, name): t for name, t in p.tensors().items()})
    _check_queries(p)
    (_check_prefill_keys if p.op == "prefill" else _check_cached_keys)(p)
    _check_heads(p)
    if p.seq_lens is not None:
        index_per_sequence("seq_lens", p.seq_lens, p)
    _check_options(p.op, p)
    if p.out is not None:
        _check_out(p, p.out)
    need_count("the number of query rows in q (tokens x heads)", p.tokens * p.heads)
    need_count("the number of sequences", p.batch)
    need_count("the number of pages in k_cache", p.pages)
    need_count("the number of keys that a sequence has room for", p.capacity)


def check_backward(call: Backward) -> None:
    p, results = call.problem, call.results
    check_attention(p)
    need_one_device({"q": p.q} | results._asdict())
    for name, t in results._asdict().items():
        if t is not None:
            is_out = name.endswith("out")
            need_dtype(name, t, (p.q.dtype if is_out else lse_dtype(p.q.dtype),))
            need_shape(name, t, "the forward pass's", p.out_shape if is_out else p.out_shape[:-1])
    if p.dropout_p and p.dropout_seed is None:
        raise ValueError("dropout_seed is None, but must be the forward pass's seed")
    if isinstance(call, MaskBackward) and (p.attn_mask is None or p.attn_mask.dtype == torch.bool):
        raise ValueError("attn_mask is None or bool, but only an additive one has a gradient")


def _need_together(**pair: Tensor | None) -> None:
    given, missing = sorted(pair, key=lambda name: pair[name] is None)
    if pair[missing] is None and pair[given] is not None:
        raise ValueError(f"{missing} is None and {given} is not, but they must be given or left out together")


def _check_write(w: Write, ndim: int, rows: str) -> None:
    """k has `ndim` dimensions, and `rows` names those before its heads."""
    need_one_device(vars(w))
    _need_together(v=w.v, v_cache=w.v_cache)
    need_dtype("k", w.k, FLOAT_DTYPES)
    _check_cache_shapes(w.k_cache, w.v_cache, "pages, page_size")
    _check_cache_dtypes(w, w.k.dtype, w.k_cache, w.v_cache)
    _check_options("write_cache", w)
    if w.k.ndim != ndim:
        raise wrong_shape("k", w.k, f"[{rows}, Hk, D]")
    heads = (*w.k.shape[:-2], w.kv_heads)
    need_shape("k", w.k, f"[{rows}, k_cache's Hk, k_cache's D]", (*heads, key_dim(w.k_cache)))
    need_no_overlap("k_cache", w.k_cache)
    if w.v is not None and w.v_cache is not None:
        need_dtype("v", w.v, (w.k.dtype,), ", as k is")
        need_shape("v", w.v, f"[k's {rows}, v_cache's Hk, v_cache's Dv]", (*heads, w.v_cache.shape[3]))
        need_no_overlap("v_cache", w.v_cache)
    need_count("the number of rows in k (tokens x heads)", prod(heads))


def check_cache_write(w: CacheWrite) -> None:
    _check_write(w, 3, "T")
    need_dtype("slots", w.slots, INDEX_DTYPES)
    if w.slots.ndim != 1 or w.slots.shape[0] > w.k.shape[0]:
        raise wrong_shape("slots", w.slots, f"[n] with n <= k's T = {w.k.shape[0]}")


def _refuse_without(a: Append, needed: str, *names: str) -> None:
    for name in names:
        if getattr(a, needed) is None and getattr(a, name) is not None:
            raise ValueError(f"{name} was given, but needs {needed} too")


def _check_destinations(a: Append) -> None:
    _refuse_without(a, "seq_lens", "block_table", "cu_seqlens")
    count = a.k.shape[0]
    if a.cu_seqlens is not None:
        _check_offsets("cu_seqlens", a.cu_seqlens)
        count = a.cu_seqlens.shape[0] - 1
    for name in ("slots", "seq_lens", "positions"):
        if (t := getattr(a, name)) is not None:
            need_dtype(name, t, INDEX_DTYPES)
            need_shape(name, t, "[B]" if a.slots is None else "[T]", (count,))
    if a.block_table is not None:
        _check_table(a.block_table, count)
    elif a.slots is None and a.k_cache.shape[0] < count:
        raise wrong_shape("k_cache", a.k_cache, f"[B, capacity, Hk, D] with B >= {count}, as there is no block_table")
    if a.slots is None:
        need_count("the number of sequences", count)
        need_count("the number of keys that a sequence has room for", a.capacity)


def check_rotary_tables(prefix: str, cos: Tensor, sin: Tensor, dim: int) -> None:
    need_dtype(f"{prefix}cos", cos, FLOAT_DTYPES)
    need_dtype(f"{prefix}sin", sin, (cos.dtype,), f", as {prefix}cos is")
    if cos.ndim != 2 or cos.shape[0] < 1:
        raise wrong_shape(f"{prefix}cos", cos, "[positions, rotary_dim / 2], with at least one position")
    need_shape(f"{prefix}sin", sin, f"{prefix}cos.shape", cos.shape)
    if 2 * cos.shape[1] > dim:
        raise ValueError(f"{prefix}cos rotates {2 * cos.shape[1]} elements, but the head size is {dim}")


def check_append(a: Append) -> None:
    if (a.slots is None) == (a.seq_lens is None):
        raise ValueError(f"slots and seq_lens are both {'None' if a.slots is None else 'given'}, but one must be given")
    _check_write(a, *((3, "T") if not a.is_dense else (3, "B") if a.k.ndim == 3 else (4, "B, S")))
    _check_destinations(a)
    _need_together(cos=a.cos, sin=a.sin)
    _refuse_without(a, "cos", "q", "positions")
    if a.cos is not None and a.sin is not None:
        _refuse_without(a, "positions", "slots")
        check_rotary_tables("", a.cos, a.sin, a.k.shape[-1])
    elif a.interleaved:
        raise ValueError("interleaved was given, but needs cos too")
    if a.q is not None:
        need_dtype("q", a.q, (a.k.dtype,), ", as k is")
        if a.q.ndim != a.k.ndim or a.q.shape[:-2] != a.k.shape[:-2] or a.q.shape[-1] != a.k.shape[-1]:
            raise wrong_shape("q", a.q, f"k's shape, {list(a.k.shape)}, in all but the number of heads")
        need_count("the number of query rows in q (tokens x heads)", a.tokens * a.q.shape[-2])


def check_merge(m: Merge) -> None:
    need_one_device(vars(m))
    out_a, lse_a, out_b, lse_b = vars(m).values()
    need_dtype("out_a", out_a, FLOAT_DTYPES)
    need_dtype("out_b", out_b, (out_a.dtype,), ", as out_a is")
    if out_a.ndim < 1:
        raise wrong_shape("out_a", out_a, "[..., Dv]")
    need_shape("out_b", out_b, "out_a.shape", out_a.shape)
    for name, lse in (("lse_a", lse_a), ("lse_b", lse_b)):
        need_dtype(name, lse, (lse_dtype(out_a.dtype),), f" for {out_a.dtype} outputs")
        need_shape(name, lse, "out_a.shape[:-1]", out_a.shape[:-1])
    need_count("the number of rows in out_a", lse_a.numel())

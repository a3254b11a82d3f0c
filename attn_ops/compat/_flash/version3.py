"""The call behind FlashAttention-3's interface and vLLM's: fp8 inputs, `qv`, `seqused_q` and `out`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn_ops._tokens import tokens_of
from attn_ops.compat._checks import need_dimensions, need_like
from attn_ops.compat._flash.attend import Results, attend_cached, attend_given, used_keys
from attn_ops.compat._flash.descales import Descales, check_descales, descaled, widened
from attn_ops.compat._indices import spread


def _latent_keys(k_cache: Tensor, v_cache: Tensor) -> Tensor:
    """MLA's keys, when each row of one buffer holds a value and then the rotary part."""
    adjacent = (
        k_cache.untyped_storage().data_ptr() == v_cache.untyped_storage().data_ptr()
        and (k_cache.shape[:-1], k_cache.stride()) == (v_cache.shape[:-1], v_cache.stride())
        and k_cache.storage_offset() == v_cache.storage_offset() + v_cache.shape[-1] * v_cache.stride(-1)
    )
    if not adjacent:
        raise NotImplementedError(
            "qv with a cache needs the value cache to be buffer[..., :Dv] and the key cache buffer[..., Dv:]"
        )
    return v_cache.as_strided((*v_cache.shape[:-1], v_cache.shape[-1] + k_cache.shape[-1]), v_cache.stride())


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    descales: Descales,
    *,
    cached: bool,
    with_lse: bool,
    qv: Tensor | None = None,
    out: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    table: Tensor | None = None,
    append: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None,
    **options: Any,
) -> Results:
    """If `cached`, k and v are caches, which are not copied, and `seqused_k` gives their lengths.

    `append` runs once the arguments are checked. It takes q, and returns it rotated and `seqused_k`.
    """
    need_dimensions("q", q, *(("B", "Sq") if cu_seqlens_q is None else ("T",)), "H", "D")
    need_dimensions("k", k, *(("B or NB", "Sk or BS") if cu_seqlens_k is None else ("Tk",)), "Hk", "D")
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    descales = check_descales(descales, (q, k, v), batch)
    q = widened(q)
    if out is not None:
        need_like("out", out, (*q.shape[:-1], v.shape[-1]), q.dtype)
    if qv is not None:  # q.k + qv.v is the score of one longer query and key
        need_like("qv", qv, (*q.shape[:-1], v.shape[-1]), q.dtype)
        if v.itemsize == 1:
            raise NotImplementedError(f"qv was given with {v.dtype} values, but is not supported for fp8")
        k = _latent_keys(k, v) if cached else torch.cat([v, k], -1)
    if append is not None:
        q, seqused_k = append(q)
    if qv is not None:
        q = torch.cat([qv, q], -1)
    if seqused_q is not None:
        need_dimensions("seqused_q", seqused_q, batch)
        unused = (tokens_of(q, cu_seqlens_q)[1] >= spread(seqused_q, q, cu_seqlens_q))[..., None, None]
        q = q.masked_fill(unused, 0)  # they may hold NaN, which would reach the keys' gradients
        if seqused_k is None:
            seqused_k = seqused_q.new_full((batch,), k.shape[1]) if cu_seqlens_k is None else cu_seqlens_k.diff()

    if cached and seqused_k is not None:
        need_dimensions("seqused_k", seqused_k, batch)
        descales, scales = descales.for_cache()
        if seqused_q is not None:
            options["q_positions"] = seqused_k - seqused_q
        q = descaled(q, cu_seqlens_q, descales.q, descales.k)
        into = out if descales.v is None and seqused_q is None else None
        result, lse = attend_cached(q, k, v, table, seqused_k, cu_seqlens_q, with_lse, into, **scales, **options)
    else:
        q = descaled(q, cu_seqlens_q, descales.q, descales.k)
        k, v = (widened(t, q.dtype) for t in (k, v))
        options |= used_keys(q, cu_seqlens_q, seqused_k, seqused_q)
        result, lse = attend_given(q, k, v, with_lse, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **options)
    result = descaled(result, cu_seqlens_q, descales.v)
    if seqused_q is not None:
        result, lse = result.masked_fill(unused, 0), lse.masked_fill(unused[..., 0], -torch.inf) if with_lse else None
    return result if out is None or out is result else out.copy_(result), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *hints: Any,
    **named_hints: Any,
) -> Tensor:
    """A plan with no entries: the kernels divide their work on the device."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)

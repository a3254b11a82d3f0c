"""FlashAttention-3's `flash_attn_interface`. Nothing is causal by default, and a causal mask is aligned bottom-right.

lse is `[B, H, Sq]`, or `[H, T]` when packed, and -inf for a row that sees no key. fp8 queries give bfloat16 results.
`pack_gqa`, `sm_margin`, `scheduler_metadata` and `num_splits` tune the original's kernels, and are not needed.
"""

from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

import attn_ops
from attn_ops.compat._checks import need_dimensions, need_like, refuse_given, unpack
from attn_ops.compat._flash.cache import append, open_cache
from attn_ops.compat._flash.conventions import Window, heads_first, score_options
from attn_ops.compat._flash.descales import Descales, widened
from attn_ops.compat._flash.gradients import differentiate
from attn_ops.compat._flash.rotary import rotary_of
from attn_ops.compat._flash.version3 import attend, get_scheduler_metadata

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def _options(scale: float | None, causal: bool, window: Window, attention_chunk: int, softcap: float) -> dict[str, Any]:
    refuse_given("is not supported", attention_chunk=attention_chunk)
    return score_options(scale, causal, window, softcap, None)


def _with_partials(out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    """The original also returns split-KV's partial results, which are empty when it did not split."""
    return out, heads_first(lse), lse.new_empty(0), lse.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q is `[B, Sq, H, D]`, and k and v are `[B, Sk, Hk, D]`. `return_attn_probs` gives `(out, lse)`."""
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    descales = Descales(q_descale, k_descale, v_descale)
    out, lse = attend(q, k, v, descales, cached=False, with_lse=return_attn_probs, qv=qv, **options)
    return (out, heads_first(lse)) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is `[B, S, 3, H, D]`, or `[B, S, H + 2 * Hk, D]` with `num_heads_q`."""
    if qkv.ndim != 4:
        q, k, v = unpack("qkv", qkv, "B", "S", 3, "H", "D")
    elif num_heads_q is None or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
        raise ValueError(f"num_heads_q is {num_heads_q}, but must be H, as qkv has H + 2 * Hk = {qkv.shape[2]} heads")
    else:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, dim=2)
    options = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(q, k, v, *options, return_attn_probs=return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Packed, or dense if both offsets are None. Only a sequence's first `seqused_q` and `seqused_k` tokens count."""
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    options |= dict(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k)
    descales = Descales(q_descale, k_descale, v_descale)
    out, lse = attend(q, k, v, descales, cached=False, with_lse=return_attn_probs, qv=qv, **options)
    return (out, heads_first(lse)) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As version 2's, but q and the new tokens may be packed, and `rotary_seqlens` may move their rotary positions.

    `return_softmax_lse` gives out, lse and two empty tensors. `num_splits=1` gives `batch_invariant` results.
    """
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap)
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    cache = open_cache(k_cache, v_cache, batch, page_table, "page_table", cache_batch_idx)
    rotary = rotary_of(options, rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    if k is not None and v is not None:
        if k.dtype != k_cache.dtype or v.dtype != v_cache.dtype:
            raise TypeError(f"k is {k.dtype} and v {v.dtype}, but they must have the caches' dtype, {k_cache.dtype}")
        k, v = widened(k), widened(v)
    out, lse = attend(
        q,
        k_cache,
        v_cache,
        Descales(q_descale, k_descale, v_descale),
        cached=True,
        with_lse=return_softmax_lse,
        qv=qv,
        cu_seqlens_q=cu_seqlens_q,
        table=cache.table,
        append=lambda q: append(q, k, v, cache, cache_seqlens, rotary, cu_seqlens_q, cu_seqlens_k_new),
        seq_starts=cache_leftpad,
        batch_invariant=num_splits == 1,
        **options,
    )
    return _with_partials(out, lse) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merge the splits of `[splits, B, S, H, D]` and `[splits, B, S, H]`. Returns out and lse `[B, S, H]`."""
    need_dimensions("out_partial", out_partial, "splits", "B", "S", "H", "D")
    need_dimensions("lse_partial", lse_partial, *out_partial.shape[:-1])
    dtype = out_dtype or out_partial.dtype
    if out is not None:
        need_like("out", out, out_partial.shape[1:], dtype)
    empty = out_partial.new_zeros(out_partial.shape[1:]), lse_partial.new_full(lse_partial.shape[1:], -torch.inf)
    splits = zip(out_partial.unbind(), lse_partial.unbind(), strict=True)
    merged, lse = reduce(lambda so_far, split: attn_ops.merge(*so_far, *split), splits, empty)
    return merged.to(dtype) if out is None else out.copy_(merged), lse


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, ...]:
    """The forward pass that ring attention imports. Returns out, lse and two empty tensors."""
    refuse_given(
        "is supported only by flash_attn_with_kvcache",
        k_new=k_new,
        v_new=v_new,
        cu_seqlens_k_new=cu_seqlens_k_new,
        page_table=page_table,
        kv_batch_idx=kv_batch_idx,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        seqlens_rotary=seqlens_rotary,
    )
    options = _options(softmax_scale, causal, (window_size_left, window_size_right), attention_chunk, softcap)
    options |= dict(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k)
    options |= dict(qv=qv, out=out_, seq_starts=leftpad_k)
    descales = Descales(q_descale, k_descale, v_descale)
    return _with_partials(*attend(q, k, v, descales, cached=False, with_lse=True, **options))


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # the original's spelling
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Fills dq, dk and dv. Returns each row's dout.out, in lse's shape."""
    options = _options(softmax_scale, is_causal, (window_size_left, window_size_right), 0, softcap)
    options |= dict(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_q=sequed_q, seqused_k=sequed_k)
    forward = partial(attend, descales=Descales(None, None, None), cached=False, with_lse=True, **options)
    return differentiate(forward, dout, (q, k, v), out, softmax_lse, (dq, dk, dv)).contiguous()

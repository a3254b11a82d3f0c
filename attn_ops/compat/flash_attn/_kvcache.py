"""Append to a cache, then attend to it."""

from typing import Any

from torch import Tensor

from attn_ops.compat._checks import need_dimensions
from attn_ops.compat._flash.attend import attend_cached
from attn_ops.compat._flash.cache import append, open_cache
from attn_ops.compat._flash.conventions import Window, score_options, their_lse
from attn_ops.compat._flash.rotary import rotary_of


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Store k and v in the caches, in place, and attend to the caches. q is `[B, Sq, H, D]`.

    Caches are `[rows, capacity, Hk, D]`, or `[NB, BS, Hk, D]` with `block_table`. `cache_seqlens` is each length before
    k and v are added, `cache_leftpad` included; None means the whole cache. New keys are rotated from there upward,
    and so are causal or windowed queries. Other queries are all rotated by `cache_seqlens`.
    """
    need_dimensions("q", q, "B", "Sq", "H", "D")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes) | {"seq_starts": cache_leftpad}
    cache = open_cache(k_cache, v_cache, q.shape[0], block_table, "block_table", cache_batch_idx)
    q, lengths = append(q, k, v, cache, cache_seqlens, rotary_of(options, rotary_cos, rotary_sin, rotary_interleaved))
    out, lse = attend_cached(q, k_cache, v_cache, cache.table, lengths, None, return_softmax_lse, **options)
    return (out, their_lse(lse)) if return_softmax_lse else out

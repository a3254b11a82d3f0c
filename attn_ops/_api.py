"""Each op as a typed function. B sequences, T packed tokens, H query heads, Hk KV heads, head sizes D and Dv."""

from collections.abc import Sequence
from typing import TypedDict, Unpack

import torch
from torch import Tensor

from attn_ops._arguments import call, check_type
from attn_ops._dropout import kept
from attn_ops._options import one_int64, probability


class Options(TypedDict, total=False):
    """Query i of a sequence with Sq queries and Sk keys stands at p = i + Sk - Sq. Keys are numbered j from 0."""

    scale: float | None  # the score is scale * q.k; D ** -0.5 by default
    causal: bool  # hide j > p; True by default
    window_left: int  # hide j < p - window_left; -1 for no bound
    window_right: int  # hide j > p + window_right; -1 for no bound
    softcap: float  # the score becomes c * tanh(score / c); 0 for no cap
    alibi_slopes: Tensor | None  # float32 [H] or [B, H]: after the cap, adds -slope * abs(p - j)
    sinks: Tensor | None  # [H]: adds exp(sink) to the denominator
    seq_starts: Tensor | None  # [B]: hide j < start
    q_positions: Tensor | None  # [B]: p = i + q_positions[b]
    key_ranges: Tensor | None  # q.shape[:-2] + (2,): each row's (first, end); hide j < first and j >= end
    batch_invariant: bool  # a sequence's bits don't depend on the rest of the batch
    backend: str  # "auto", "cuda", "triton", "torch" or "flash"


class PrefillOptions(Options, total=False):
    seq_ends: Tensor | None  # [B]: hide j >= end
    dropout_p: float  # the share of weights to drop; the rest are scaled by 1 / (1 - p)
    dropout_seed: Tensor | None  # one int64; drawn from PyTorch's generator by default
    attn_mask: Tensor | None  # broadcasts to [B, H, Sq, Sk]: bool, true if seen, or added to the score. Dense only


class CacheOptions(Options, total=False):
    k_scale: Tensor | None  # float32, 1 or Hk elements: an fp8 key's true value is stored * scale
    v_scale: Tensor | None
    cache_dtype: torch.dtype | None  # the fp8 dtype that a uint8 cache holds
    draft_mask: Tensor | None  # bool q.shape[:-2] + (N,): entry n decides if the row sees key Sk - Sq + n


def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    **options: Unpack[PrefillOptions],
) -> Tensor:
    """Attend to keys that come with the call. Causal unless `causal=False`.

    Dense: q is `[B, Sq, H, D]`, k `[B, Sk, Hk, D]` and v `[B, Sk, Hk, Dv]`. Packed: q is `[T, H, D]` and k
    `[Tk, Hk, D]`, cut into sequences at the `[B + 1]` offsets; `cu_seqlens_k` defaults to `cu_seqlens_q`.
    Returns `q.shape[:-1] + (Dv,)`.
    """
    return call("prefill", (q, k, v, cu_seqlens_q, cu_seqlens_k), options)


def prefill_with_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    **options: Unpack[PrefillOptions],
) -> tuple[Tensor, Tensor]:
    """`prefill`, and each row's log-sum-exp of scores: `q.shape[:-1]`, float32, natural log."""
    return call("prefill_with_lse", (q, k, v, cu_seqlens_q, cu_seqlens_k), options)


def dropout_mask(seed: Tensor, dropout_p: float, shape: Sequence[int]) -> Tensor:
    """The weights that `prefill` keeps with this `dropout_seed`: bool `[B, H, Sq, Sk]`, on the seed's device.

    An entry does not depend on `shape`, so for packed input pass the longest lengths and cut each sequence's corner.
    """
    check_type("seed", seed, "Tensor")
    check_type("dropout_p", dropout_p, "float")
    one_int64("seed", seed)
    probability("dropout_p", dropout_p)
    if not hasattr(shape, "__len__"):
        raise TypeError(f"shape is {shape!r}, but must be [B, H, Sq, Sk]")
    for size in shape:
        check_type("a size in shape", size, "SymInt")
    if len(shape) != 4 or any(size < 0 for size in shape):
        raise ValueError(f"shape is {list(shape)}, but must be [B, H, Sq, Sk]")
    b, h, i, j = (torch.arange(size, device=seed.device) for size in shape)
    return kept(seed, dropout_p, b[:, None, None, None], h[:, None, None], i[:, None], j)


def decode(q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, **options: Unpack[CacheOptions]) -> Tensor:
    """Attend to a contiguous cache, `[B, capacity, Hk, D]`.

    q is `[B, H, D]` or `[B, Sq, H, D]`. `seq_lens` `[B]` counts each sequence's keys, those of the current queries
    included. Returns `q.shape[:-1] + (Dv,)`.
    """
    return call("decode", (q, k_cache, v_cache, seq_lens), options)


def decode_with_lse(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, **options: Unpack[CacheOptions]
) -> tuple[Tensor, Tensor]:
    """`decode`, and each row's log-sum-exp of scores: `q.shape[:-1]`, float32, natural log."""
    return call("decode_with_lse", (q, k_cache, v_cache, seq_lens), options)


def paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    **options: Unpack[CacheOptions],
) -> Tensor:
    """Attend to a paged cache, `[pages, page_size, Hk, D]`: decode, drafts, chunked prefill, or a mix of them.

    q is `[B, H, D]`, `[B, Sq, H, D]`, or `[T, H, D]` with `cu_seqlens_q`. `block_table` `[B, width]` lists each
    sequence's pages, and `seq_lens` `[B]` counts its keys, those of the current queries included.
    Returns `q.shape[:-1] + (Dv,)`.
    """
    return call("paged", (q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q), options)


def paged_with_lse(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    **options: Unpack[CacheOptions],
) -> tuple[Tensor, Tensor]:
    """`paged`, and each row's log-sum-exp of scores: `q.shape[:-1]`, float32, natural log."""
    return call("paged_with_lse", (q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q), options)


def paged_into(
    out: Tensor,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    **options: Unpack[CacheOptions],
) -> None:
    """`paged`, into `out`: `q.shape[:-1] + (Dv,)` in q's dtype, with any strides."""
    call("paged_into", (out, q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q), options)


def write_cache(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    cache_dtype: torch.dtype | None = None,
) -> None:
    """Store row t of k `[T, Hk, D]` and v at page `slots[t] // page_size`, position `slots[t] % page_size`.

    Negative slots are skipped, and so are rows past the end of `slots`. An fp8 cache stores `value / scale`,
    saturating. `v` and `v_cache` may both be None.
    """
    call("write_cache", (k, v, k_cache, v_cache, slots, k_scale, v_scale, cache_dtype), {})


def append(
    q: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    slots: Tensor | None = None,
    positions: Tensor | None = None,
    seq_lens: Tensor | None = None,
    block_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    interleaved: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    cache_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate q and k by the tables `cos` and `sin`, `[positions, rotary_dim / 2]`, and store k and v, in one kernel.

    Tokens go to `slots` `[T]`, as in `write_cache`, and stand at `positions` `[T]`. Or they go behind sequences that so
    far hold `seq_lens` `[B]` keys, and q, k and v are shaped as `paged`'s q. Returns the rotated q and the new lengths,
    each of which is empty if its input is None.
    """
    rest = cos, sin, slots, positions, seq_lens, block_table, cu_seqlens, interleaved, k_scale, v_scale, cache_dtype
    return call("append", (q, k, v, k_cache, v_cache, *rest), {})


def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Combine the `(out, lse)` results over two disjoint sets of keys. Only one side should have had `sinks`."""
    return call("merge", (out_a, lse_a, out_b, lse_b), {})

"""flash-attn's functions. They are not causal by default, and a causal mask is aligned bottom-right.

`return_attn_probs` gives `(out, lse, S_dmask)`. lse is `[B, H, Sq]`, or `[H, T]` when packed, and +inf for a row that
sees no key. `S_dmask` is empty without dropout, and only its shape depends on the maximum lengths. Gradients are
always deterministic.
"""

from typing import Any

import torch
from torch import Tensor

import attn_ops
from attn_ops.compat._checks import unpack
from attn_ops.compat._flash.conventions import Window, score_options, their_lse
from attn_ops.compat.flash_attn._kvcache import flash_attn_with_kvcache
from attn_ops.compat.flash_attn._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
)
from attn_ops.compat.flash_attn._prefill import prefill

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

USE_TRITON_ROCM = False  # the original's switch to its kernels for AMD, whose conventions differ

_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def maybe_contiguous(x: Tensor | None) -> Tensor | None:
    """With a stride of 1 in the last dimension."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def round_multiple(x: int, m: int) -> int:
    return x + -x % m


def _get_block_size_n(device: torch.device, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys in a row of `S_dmask` share one scaling: here, all. flash-attn's tests import this to undo it."""
    return 2**30


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is `[B, Sq, H, D]`, and k and v are `[B, Sk, Hk, D]`."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return prefill(q, k, v, options, dropout_p, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is `[B, Sk, 2, Hk, D]`."""
    k, v = unpack("kv", kv, "B", "Sk", 2, "Hk", "D")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return prefill(q, k, v, options, dropout_p, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is `[B, S, 3, H, D]`."""
    q, k, v = unpack("qkv", qkv, "B", "S", 3, "H", "D")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return prefill(q, k, v, options, dropout_p, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q is `[T, H, D]`. k and v are `[Tk, Hk, D]`, or `[NB, BS, Hk, D]` with `block_table`."""
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if block_table is None:
        offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
        return prefill(q, k, v, options, dropout_p, return_attn_probs, offsets, longest)
    if dropout_p:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but there is no dropout with a block_table")
    arguments = q, k, v, block_table, cu_seqlens_k.diff(), cu_seqlens_q
    if not return_attn_probs:
        return attn_ops.paged(*arguments, **options)
    out, lse = attn_ops.paged_with_lse(*arguments, **options)
    return out, their_lse(lse), out.new_empty(0)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is `[Tk, 2, Hk, D]`."""
    k, v = unpack("kv", kv, "Tk", 2, "Hk", "D")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    return prefill(q, k, v, options, dropout_p, return_attn_probs, offsets, longest)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is `[T, 3, H, D]`."""
    q, k, v = unpack("qkv", qkv, "T", 3, "H", "D")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return prefill(q, k, v, options, dropout_p, return_attn_probs, (cu_seqlens, cu_seqlens), (max_seqlen, max_seqlen))

"""The forward and backward passes as functions of their own, which ring attention and others import.

`rng_state` is int64 `[2]`, and its first entry is the dropout seed.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import attn_ops
from attn_ops._tokens import tokens_of
from attn_ops.compat._checks import need_dimensions, refuse_given
from attn_ops.compat._flash.attend import attend_cached, used_keys
from attn_ops.compat._flash.conventions import score_options, their_lse
from attn_ops.compat._flash.gradients import differentiate
from attn_ops.compat.flash_attn._prefill import prefill_with_seed
from attn_ops.compat.flash_attn._weights import ROUNDING

Forward = tuple[Tensor, Tensor, Tensor, Tensor]  # out, lse, S_dmask and rng_state


def _with_rng_state(out: Tensor, lse: Tensor, weights: Tensor, seed: Tensor | None) -> Forward:
    return out, lse, weights, out.new_zeros(2, dtype=torch.int64) if seed is None else pad(seed, (0, 1))


def _dropout(dropout_p: float, rng_state: Tensor | None) -> dict[str, Any]:
    if not dropout_p:
        return {}
    if rng_state is None:
        raise ValueError(f"rng_state is None, but dropout_p = {dropout_p} needs the one that the forward pass returned")
    need_dimensions("rng_state", rng_state, 2)
    return {"dropout_p": dropout_p, "dropout_seed": rng_state[:1]}


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Forward:
    """Dense. Returns out, lse `[B, H, Sq]`, `S_dmask` and `rng_state`."""
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    return _with_rng_state(*prefill_with_seed(q, k, v, options, dropout_p, return_softmax))


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> Forward:
    """Packed, with lse `[H, T]`. A sequence's keys run from `leftpad_k` to `seqused_k`. Outputs are always filled."""
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    if block_table is not None:
        refuse_given("is not supported with a block_table", dropout_p=dropout_p)
        lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
        out, lse = attend_cached(q, k, v, block_table, lengths, cu_seqlens_q, True, seq_starts=leftpad_k, **options)
        return _with_rng_state(out, their_lse(lse), out.new_empty(0), None)
    if return_softmax and dropout_p:
        refuse_given("is not supported with return_softmax", leftpad_k=leftpad_k, seqused_k=seqused_k)
    else:
        options |= used_keys(q, cu_seqlens_q, seqused_k) | {"seq_starts": leftpad_k}
    offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    return _with_rng_state(*prefill_with_seed(q, k, v, options, dropout_p, return_softmax, offsets, longest))


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fills dq, dk and dv. Returns (1 - dropout_p) * dout.out, as `[B, H, Sq rounded up to 128]`."""
    need_dimensions("q", q, "B", "Sq", "H", "D")
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    attend = partial(attn_ops.prefill_with_lse, **options, **_dropout(dropout_p, rng_state))
    delta = differentiate(attend, dout, (q, k, v), out, softmax_lse, (dq, dk, dv))
    return pad(delta * (1 - dropout_p), (0, -q.shape[1] % ROUNDING)).contiguous()


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """Fills dq, dk and dv. Returns (1 - dropout_p) * dout.out, as `[H, T + 128 * B]`, with 128 zeros a sequence."""
    need_dimensions("q", q, "T", "H", "D")
    options = score_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k} | _dropout(dropout_p, rng_state)
    delta = differentiate(
        partial(attn_ops.prefill_with_lse, **options), dout, (q, k, v), out, softmax_lse, (dq, dk, dv)
    )
    (tokens, heads, _), batch = q.shape, cu_seqlens_q.shape[0] - 1
    columns = torch.arange(tokens, device=q.device) + ROUNDING * tokens_of(q, cu_seqlens_q)[0]
    return delta.new_zeros(heads, tokens + ROUNDING * batch).index_copy_(1, columns, delta * (1 - dropout_p))

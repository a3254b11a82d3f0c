"""One attention call, from the ways in which these interfaces say where a sequence's keys are."""

from typing import Any

import torch
from torch import Tensor

import attn_ops
from attn_ops.compat._checks import need_dimensions

Results = tuple[Tensor, Any]  # out, and our lse if it was asked for


def attend_cached(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor | None,
    lengths: Tensor,
    cu_seqlens_q: Tensor | None,
    with_lse: bool,
    out: Tensor | None = None,
    **options: Any,
) -> Results:
    """Without a table, sequence b has row b of the caches. The result lies in `out` only if that costs no copy."""
    batch = lengths.shape[0]
    if table is None and cu_seqlens_q is None:
        dense = q, k_cache[:batch], v_cache[:batch], lengths
        return attn_ops.decode_with_lse(*dense, **options) if with_lse else (attn_ops.decode(*dense, **options), None)
    if table is None:
        table = torch.arange(batch, device=q.device)[:, None]
    arguments = q, k_cache, v_cache, table, lengths, cu_seqlens_q
    if with_lse:
        return attn_ops.paged_with_lse(*arguments, **options)
    if out is None:
        return attn_ops.paged(*arguments, **options), None
    attn_ops.paged_into(out, *arguments, **options)
    return out, None


def used_keys(
    q: Tensor, cu_seqlens_q: Tensor | None, seqused_k: Tensor | None, seqused_q: Tensor | None = None
) -> dict[str, Any]:
    """`prefill`'s options for sequences that end at `seqused_k`. The last query in use stands at the last such key."""
    if seqused_k is None:
        return {}
    need_dimensions("seqused_k", seqused_k, q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1)
    queries = seqused_q if seqused_q is not None else q.shape[1] if cu_seqlens_q is None else cu_seqlens_q.diff()
    return {"seq_ends": seqused_k, "q_positions": seqused_k - queries}


def attend_given(q: Tensor, k: Tensor, v: Tensor, with_lse: bool, **options: Any) -> Results:
    """To keys that come with the call."""
    return attn_ops.prefill_with_lse(q, k, v, **options) if with_lse else (attn_ops.prefill(q, k, v, **options), None)

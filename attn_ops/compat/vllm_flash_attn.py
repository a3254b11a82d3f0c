"""`vllm.vllm_flash_attn`, vLLM's fork of flash-attn, as of vLLM 0.35."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attn_ops.compat._checks import refuse_given
from attn_ops.compat._flash.conventions import heads_first, score_options, their_lse
from attn_ops.compat._flash.descales import Descales
from attn_ops.compat._flash.version3 import attend, get_scheduler_metadata

__all__ = [
    "fa_version_unsupported_reason",
    "flash_attn_varlen_func",
    "get_scheduler_metadata",
    "is_fa_version_supported",
]


def is_fa_version_supported(fa_version: int) -> bool:
    return fa_version in (2, 3)


def fa_version_unsupported_reason(fa_version: int) -> str | None:
    return None if is_fa_version_supported(fa_version) else f"fa_version is {fa_version}, but must be 2 or 3"


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: Tensor | None = None,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
) -> Any:
    """q is `[T, H, D]`. k and v are packed at `cu_seqlens_k`, or are caches whose lengths are `seqused_k`.

    Caches are `[NB, BS, Hk, D]` with `block_table`, and otherwise `[B, capacity, Hk, D]`. `s_aux` are the sinks.
    lse is `[H, T]`, and for a row that sees no key +inf with `fa_version=2` and -inf with 3.
    """
    if reason := fa_version_unsupported_reason(fa_version):
        raise NotImplementedError(reason)
    refuse_given(
        "is not supported",
        return_attn_probs=return_attn_probs,
        output_scale=output_scale,
        dynamic_causal=dynamic_causal,
        cp_world_size=cp_world_size != 1,
        cp_rank=cp_rank,
        cp_tot_seqused_k=cp_tot_seqused_k,
        mask_mod=mask_mod,
        aux_tensors=aux_tensors,
        aux_tensor_leading_dims=aux_tensor_leading_dims,
        block_sparse_tensors=block_sparse_tensors,
        gather_kv_indices=gather_kv_indices,
        gather_kv_valid_length=gather_kv_valid_length,
    )
    if (cu_seqlens_k is None) == (seqused_k is None):
        raise ValueError("exactly one of cu_seqlens_k and seqused_k must be given")
    if block_table is not None and seqused_k is None:
        raise ValueError("block_table was given with cu_seqlens_k, but needs seqused_k")
    scale = q.shape[-1] ** -0.5 if softmax_scale is None and q_v is not None else softmax_scale
    options = score_options(scale, causal, (-1, -1) if window_size is None else window_size, softcap, alibi_slopes)
    if seqused_k is None:
        options["dropout_p"] = dropout_p
    else:
        refuse_given("is not supported with a cache", dropout_p=dropout_p)
    out, lse = attend(
        q,
        k,
        v,
        Descales(q_descale, k_descale, v_descale),
        cached=seqused_k is not None,
        with_lse=return_softmax_lse,
        qv=q_v,
        out=out,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_k=seqused_k,
        table=block_table,
        sinks=s_aux,
        batch_invariant=num_splits == 1,  # that is how vLLM asks for it
        **options,
    )
    return (out, (their_lse if fa_version == 2 else heads_first)(lse)) if return_softmax_lse else out

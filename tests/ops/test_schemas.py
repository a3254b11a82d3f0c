"""Exported programs record these schemas, the private ones too. Each may only gain arguments with defaults."""

import pytest
import torch

import attn_ops  # noqa: F401

SCHEMAS = {
    "decode": (
        "attn::decode(Tensor q, Tensor k_cache, Tensor v_cache, Tensor seq_lens, *, float? scale=None, "
        "bool causal=True, SymInt window_left=-1, SymInt window_right=-1, float softcap=0., "
        "Tensor? alibi_slopes=None, Tensor? sinks=None, Tensor? seq_starts=None, Tensor? q_positions=None, "
        "Tensor? k_scale=None, Tensor? v_scale=None, ScalarType? cache_dtype=None, Tensor? draft_mask=None, "
        'bool batch_invariant=False, str backend="auto") -> Tensor'
    ),
    "decode_with_lse": (
        "attn::decode_with_lse(Tensor q, Tensor k_cache, Tensor v_cache, Tensor seq_lens, *, float? scale=None, "
        "bool causal=True, SymInt window_left=-1, SymInt window_right=-1, float softcap=0., "
        "Tensor? alibi_slopes=None, Tensor? sinks=None, Tensor? seq_starts=None, Tensor? q_positions=None, "
        "Tensor? k_scale=None, Tensor? v_scale=None, ScalarType? cache_dtype=None, Tensor? draft_mask=None, "
        'bool batch_invariant=False, str backend="auto") -> (Tensor, Tensor)'
    ),
    "merge": ("attn::merge(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b) -> (Tensor, Tensor)"),
    "paged": (
        "attn::paged(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor seq_lens, "
        "Tensor? cu_seqlens_q=None, *, float? scale=None, bool causal=True, SymInt window_left=-1, "
        "SymInt window_right=-1, float softcap=0., Tensor? alibi_slopes=None, Tensor? sinks=None, "
        "Tensor? seq_starts=None, Tensor? q_positions=None, Tensor? k_scale=None, Tensor? v_scale=None, "
        "ScalarType? cache_dtype=None, Tensor? draft_mask=None, bool batch_invariant=False, "
        'str backend="auto") -> Tensor'
    ),
    "paged_into": (
        "attn::paged_into(Tensor(a!) out, Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, "
        "Tensor seq_lens, Tensor? cu_seqlens_q=None, *, float? scale=None, bool causal=True, SymInt window_left=-1, "
        "SymInt window_right=-1, float softcap=0., Tensor? alibi_slopes=None, Tensor? sinks=None, "
        "Tensor? seq_starts=None, Tensor? q_positions=None, Tensor? k_scale=None, Tensor? v_scale=None, "
        'ScalarType? cache_dtype=None, Tensor? draft_mask=None, bool batch_invariant=False, str backend="auto") -> ()'
    ),
    "paged_with_lse": (
        "attn::paged_with_lse(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor seq_lens, "
        "Tensor? cu_seqlens_q=None, *, float? scale=None, bool causal=True, SymInt window_left=-1, "
        "SymInt window_right=-1, float softcap=0., Tensor? alibi_slopes=None, Tensor? sinks=None, "
        "Tensor? seq_starts=None, Tensor? q_positions=None, Tensor? k_scale=None, Tensor? v_scale=None, "
        "ScalarType? cache_dtype=None, Tensor? draft_mask=None, bool batch_invariant=False, "
        'str backend="auto") -> (Tensor, Tensor)'
    ),
    "prefill": (
        "attn::prefill(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, *, "
        "float? scale=None, bool causal=True, SymInt window_left=-1, SymInt window_right=-1, float softcap=0., "
        "Tensor? alibi_slopes=None, Tensor? sinks=None, Tensor? seq_starts=None, Tensor? q_positions=None, "
        "Tensor? seq_ends=None, float dropout_p=0., Tensor? dropout_seed=None, bool batch_invariant=False, "
        'str backend="auto") -> Tensor'
    ),
    "prefill_with_lse": (
        "attn::prefill_with_lse(Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, "
        "*, float? scale=None, bool causal=True, SymInt window_left=-1, SymInt window_right=-1, float softcap=0., "
        "Tensor? alibi_slopes=None, Tensor? sinks=None, Tensor? seq_starts=None, Tensor? q_positions=None, "
        "Tensor? seq_ends=None, float dropout_p=0., Tensor? dropout_seed=None, bool batch_invariant=False, "
        'str backend="auto") -> (Tensor, Tensor)'
    ),
    "write_cache": (
        "attn::write_cache(Tensor k, Tensor? v, Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor slots, "
        "Tensor? k_scale=None, Tensor? v_scale=None, ScalarType? cache_dtype=None) -> ()"
    ),
    "_check_writable": ("attn::_check_writable(Tensor cache) -> ()"),
    "_dropout_seed": ("attn::_dropout_seed(Tensor fresh) -> Tensor"),
    "_merge_backward": (
        "attn::_merge_backward(Tensor grad_out, Tensor grad_lse, Tensor out_a, Tensor lse_a, Tensor out_b, Tensor "
        "lse_b) -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    "_prefill_backward": (
        "attn::_prefill_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, Tensor q, Tensor k, "
        "Tensor v, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, *, float? scale=None, bool causal=True, "
        "SymInt window_left=-1, SymInt window_right=-1, float softcap=0., Tensor? alibi_slopes=None, Tensor? "
        "sinks=None, Tensor? seq_starts=None, Tensor? q_positions=None, Tensor? seq_ends=None, float dropout_p=0., "
        'Tensor? dropout_seed=None, bool batch_invariant=False, str backend="auto") -> (Tensor, Tensor, Tensor, '
        "Tensor)"
    ),
    "_paged_into_placed": (
        "attn::_paged_into_placed(Tensor(a!) out_base, SymInt[] out_placement, Tensor q, Tensor k_cache, "
        "Tensor v_cache, Tensor block_table, Tensor seq_lens, Tensor? cu_seqlens_q=None, *, float? scale=None, "
        "bool causal=True, SymInt window_left=-1, SymInt window_right=-1, float softcap=0., "
        "Tensor? alibi_slopes=None, Tensor? sinks=None, Tensor? seq_starts=None, Tensor? q_positions=None, "
        "Tensor? k_scale=None, Tensor? v_scale=None, ScalarType? cache_dtype=None, Tensor? draft_mask=None, "
        'bool batch_invariant=False, str backend="auto") -> ()'
    ),
    "_refuse_backward": ("attn::_refuse_backward(Tensor grad, Tensor like, str reason) -> Tensor"),
    "_write_cache_placed": (
        "attn::_write_cache_placed(Tensor k, Tensor? v, Tensor(a!) k_base, SymInt[] k_placement, Tensor(b!)? v_base, "
        "SymInt[] v_placement, Tensor[] after, Tensor slots, Tensor? k_scale=None, Tensor? v_scale=None, "
        "ScalarType? cache_dtype=None) -> ()"
    ),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_schema_is_unchanged(name):
    op = getattr(torch.ops.attn, name)
    assert op.overloads() == ["default"]
    assert str(op.default._schema) == SCHEMAS[name]


def test_every_op_is_pinned():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("attn::")}
    assert registered == {f"attn::{name}" for name in SCHEMAS}

"""compat.flash_attn_interface, FlashAttention-3's calling conventions."""

import pytest
import torch
from support.compat import (
    DIM,
    KV_HEADS,
    Maker,
    assert_equal,
    assert_near,
    assert_near_in_bfloat16,
    attend_each,
    eager,
    gradients_of,
    paged_rows,
    rotated,
    traced,
)

from attn_ops.compat import flash_attn_interface as fa3


def test_dense_with_the_originals_argument_order_and_lse(device):
    m = Maker(device)
    q, (k, v) = m.normal(2, 7, 4, DIM), m.normal(2, 2, 5, KV_HEADS, DIM)
    out, lse = fa3.flash_attn_func(q, k, v, 0.2, True, None, None, None, None, (3, -1), 0, 3.0, return_attn_probs=True)
    wanted, wanted_lse = attend_each(q, k, v, scale=0.2, window_left=3, softcap=3.0)
    assert_near(out, wanted.view(q.shape))
    assert_near(lse, wanted_lse.view(2, 7, 4).mT)
    assert lse[..., :2].isneginf().all() and lse.is_contiguous()
    assert_near(fa3.flash_attn_func(q, k, v), attend_each(q, k, v, causal=False)[0].view(q.shape))


def test_both_forms_of_packed_qkv(device):
    m = Maker(device)
    q, (k, v) = m.normal(2, 5, 4, DIM), m.normal(2, 2, 5, KV_HEADS, DIM)
    out = fa3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), causal=True, num_heads_q=4)
    assert_near(out, attend_each(q, k, v)[0].view(q.shape))
    out = fa3.flash_attn_qkvpacked_func(torch.stack([k, k, v], 2), causal=True)
    assert_near(out, attend_each(k, k, v)[0].view(k.shape))
    with pytest.raises(ValueError, match="num_heads_q is 3"):
        fa3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), num_heads_q=3)


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(("used_q", "used_k"), [([4, 2], [5, 9]), ([4, 2], None), (None, [7, 9])], ids=str)
def test_unused_tokens_reach_no_result_and_no_gradient(device, dense, used_q, used_k):
    m = Maker(device)
    (q, dout), (k, v) = m.normal(2, 2, 6, 4, DIM), m.normal(2, 2, 10, KV_HEADS, DIM)
    counts = used_q or [6, 6], used_k or [10, 10], used_k or [10, 10]

    def reference(*inputs):
        used = ([rows[:n] for rows, n in zip(t, ns, strict=True)] for t, ns in zip(inputs, counts, strict=True))
        outs = attend_each(*used)[0].split(counts[0])
        return torch.stack([torch.cat([out, out.new_zeros(6 - len(out), 4, DIM)]) for out in outs])

    wanted = [reference(q, k, v), *gradients_of(reference, (q, k, v), dout)]
    for t, ns in zip((q, k, v), counts, strict=True):
        t[0, ns[0] :] = t[1, ns[1] :] = torch.nan
    q, k, v, dout = (t if dense else t.flatten(0, 1) for t in (q, k, v, dout))
    lengths = [None, None] if dense else [m.offsets([6, 6]), m.offsets([10, 10])]
    used = [None if ns is None else m.ints(ns) for ns in (used_q, used_k)]
    leaves = [t.clone().requires_grad_() for t in (q, k, v)]
    out, lse = fa3.flash_attn_varlen_func(*leaves, *lengths, 6, 10, *used, causal=True, return_attn_probs=True)
    by_hand = [torch.empty_like(t) for t in leaves]
    fa3._flash_attn_backward(dout, q, k, v, out.detach(), lse.detach(), *lengths, *used, 6, 10, *by_hand, None, True)
    for got, expected in zip(
        [out, *torch.autograd.grad(out, leaves, dout), *by_hand], wanted + wanted[1:], strict=True
    ):
        assert_near(got.view(expected.shape), expected)


def test_the_private_forward_pass_fills_out(device):
    m = Maker(device)
    q, k, v, buffer = m.normal(4, 2, 6, KV_HEADS, DIM)
    out, lse, *partials = fa3._flash_attn_forward(q, k, v, out_=buffer, leftpad_k=m.ints([0, 2]), window_size_right=1)
    wanted, wanted_lse = attend_each(q, k, v, causal=False, window_right=1, start=[0, 2])
    assert out is buffer and [t.numel() for t in partials] == [0, 0]
    assert_near(out, wanted.view(q.shape))
    assert_near(lse, wanted_lse.view(2, 6, KV_HEADS).mT)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_fp8_with_descales(device, cached, shared):
    m = Maker(device)
    (q, q_descale, true_q), (k, k_descale, true_k), (v, v_descale, true_v) = (
        m.fp8(2, tokens, heads, shared) for tokens, heads in ((3, 4), (16, KV_HEADS), (16, KV_HEADS))
    )
    function = fa3.flash_attn_with_kvcache if cached else fa3.flash_attn_func
    out = function(q, k, v, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, causal=True)
    assert_near_in_bfloat16(out, attend_each(true_q, true_k, true_v)[0].view(q.shape))


def test_an_fp8_append_stores_the_given_bytes(device):
    m = Maker(device)
    (q, _, _), (new, descale, true_new) = m.fp8(2, 1, 4, True), m.fp8(2, 3, KV_HEADS, True)
    caches = torch.zeros(2, 2, 16, KV_HEADS, DIM, dtype=new.dtype, device=device)
    out = fa3.flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=0, k_descale=descale, v_descale=descale)
    assert_equal(caches[1, :, :3].float(), new.float())
    assert_near_in_bfloat16(out, attend_each(q.float(), true_new, true_new)[0].view(q.shape))
    with pytest.raises(TypeError, match="must have the caches' dtype"):
        fa3.flash_attn_with_kvcache(q, *caches, new.bfloat16(), new.bfloat16(), cache_seqlens=0)


@pytest.mark.parametrize("paged", [False, True])
def test_a_packed_append_with_its_own_rotary_positions(device, paged, run=eager):
    m, before, new, starts = Maker(device), [5, 0, 15], [2, 0, 3], [9, 4, 1]
    q, (k, v), angles = m.normal(5, 4, DIM), m.normal(2, 5, KV_HEADS, DIM), m.normal(12, 8).cpu().double()
    old_k, old_v = ([m.normal(length, KV_HEADS, DIM) for length in before] for _ in "kv")
    final_q, final_k = (
        [rotated(rows, angles[at : at + len(rows)], True) for rows, at in zip(t.split(new), starts, strict=True)]
        for t in (q, k)
    )
    all_k, all_v = (list(map(torch.cat, zip(*p, strict=True))) for p in ((old_k, final_k), (old_v, v.split(new))))
    layout = (*m.table([7, 0, 18], 16), 16) if paged else ([[0], [1], [2]], 3, 32)
    k_cache, v_cache = (paged_rows(old, *layout).to(device) for old in (old_k, old_v))

    options = dict(cache_seqlens=m.ints(before), page_table=m.ints(layout[0]) if paged else None, causal=True)
    options |= dict(rotary_cos=angles.cos().to(q), rotary_sin=angles.sin().to(q), rotary_seqlens=m.ints(starts))
    options |= dict(cu_seqlens_q=m.offsets(new), cu_seqlens_k_new=m.offsets(new), max_seqlen_q=3)
    options["scheduler_metadata"] = fa3.get_scheduler_metadata(3, 3, 32, 4, 2, DIM, m.ints(before), causal=True)
    out, lse, *_ = run(fa3.flash_attn_with_kvcache)(q, k_cache, v_cache, k, v, return_softmax_lse=True, **options)

    wanted, wanted_lse = attend_each(final_q, all_k, all_v)
    assert_near(out, wanted)
    assert_near(lse, wanted_lse.T)
    assert_near(k_cache, paged_rows(all_k, *layout))
    assert_equal(v_cache, paged_rows(all_v, *layout))


@traced
def test_traced(run, device):
    test_a_packed_append_with_its_own_rotary_positions(device, True, run)


def test_qv_is_the_part_of_the_query_that_meets_the_values(device):
    m = Maker(device)
    whole_q, buffer = m.normal(2, 2, 4, 192), m.normal(2, 16, 1, 192)
    (qv, q), (v, k) = whole_q.split([128, 64], -1), buffer.split([128, 64], -1)
    wanted = attend_each(whole_q, buffer, v)[0].view(qv.shape)
    assert_near(fa3.flash_attn_func(q, k.clone(), v.clone(), causal=True, qv=qv), wanted)
    assert_near(fa3.flash_attn_with_kvcache(q, k, v, causal=True, qv=qv), wanted)
    with pytest.raises(NotImplementedError, match="qv with a cache needs"):
        fa3.flash_attn_with_kvcache(q, k.clone(), v, qv=qv)


def test_combine(device):
    q, k, v = Maker(device).normal(3, 1, 9, KV_HEADS, DIM)
    splits = [attend_each(q, k[:, a:b], v[:, a:b], causal=False) for a, b in ((0, 4), (4, 4), (4, 9))]
    partials = (torch.stack(parts)[:, None].to(device, torch.float32) for parts in zip(*splits, strict=True))
    out, lse = fa3.flash_attn_combine(*partials, out_dtype=q.dtype)
    assert out.dtype == q.dtype
    for got, wanted in zip((out, lse), attend_each(q, k, v, causal=False), strict=True):
        assert_near(got[0], wanted)


def test_what_cannot_be_honoured_raises():
    m = Maker("cpu")
    t = m.normal(1, 2, KV_HEADS, DIM)
    for function in (fa3.flash_attn_func, fa3.flash_attn_with_kvcache, fa3._flash_attn_forward):
        with pytest.raises(NotImplementedError, match="attention_chunk was given"):
            function(t, t, t, attention_chunk=4)
        with pytest.raises(ValueError, match=r"k_descale\[0, 0\] is 2.0, but must be 1"):
            function(t, t, t, k_descale=torch.full((1, KV_HEADS), 2.0))
    with pytest.raises(NotImplementedError, match="page_table was given"):
        fa3._flash_attn_forward(t, t, t, page_table=m.ints([[0]]))
    with pytest.raises(ValueError, match="rotary_seqlens was given"):
        fa3.flash_attn_with_kvcache(t, t, t, rotary_seqlens=m.ints([0]))
    with pytest.raises(ValueError, match="cu_seqlens_k_new was given"):
        fa3.flash_attn_with_kvcache(t, t, t, cu_seqlens_k_new=m.ints([0, 0]))

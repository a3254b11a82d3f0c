"""compat.flash_attn's functions whose keys come with the queries, and its padding helpers."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.compat import (
    DIM,
    KV_HEADS,
    Maker,
    assert_equal,
    assert_near,
    attend_each,
    compiled,
    eager,
    groups,
    length_pairs,
    page_sizes,
    paged_rows,
    traced,
)
from support.oracle import visible
from support.strategies import examples

from attn_ops.compat import flash_attn, flash_attn_interface, vllm_flash_attn
from attn_ops.compat.flash_attn import bert_padding

masks = st.fixed_dictionaries({"causal": st.booleans(), "window_size": st.tuples(*[st.integers(-2, 12)] * 2)})
packings = st.sampled_from(["", "kvpacked_", "qkvpacked_"])


def check(run, device, pairs, group, mask, biased, *, packing="", dense=False, page_size=None):
    m = Maker(device)
    if packing == "qkvpacked_":
        pairs, group = [(q_len, q_len) for q_len, _ in pairs], 1
    q_lens, k_lens = zip(*([pairs[0]] * len(pairs) if dense else pairs), strict=True)
    heads = group * KV_HEADS
    q, k, v = m.normal(sum(q_lens), heads, DIM), *m.normal(2, sum(k_lens), KV_HEADS, DIM)
    scale, softcap, slopes = (0.2, 3.0, m.slopes(len(pairs), heads)) if biased else (None, 0.0, None)
    options = dict(mask, softmax_scale=scale, softcap=softcap, alibi_slopes=slopes, return_attn_probs=True)
    left, right = mask["window_size"]
    rules = dict(scale=scale, softcap=softcap, causal=mask["causal"], window_left=left, window_right=right)
    wanted, wanted_lse = attend_each(q.split(q_lens), k.split(k_lens), v.split(k_lens), slopes, **rules)

    if page_size:
        table, pages = m.table(k_lens, page_size)
        k, v = (paged_rows(t.split(k_lens), table, pages, page_size).to(device) for t in (k, v))
        options["block_table"] = m.ints(table)
    if dense:
        q, wanted, wanted_lse = (t.unflatten(0, (len(pairs), q_lens[0])) for t in (q, wanted, wanted_lse))
        k, v = (t.unflatten(0, (len(pairs), k_lens[0])) for t in (k, v))
    arguments = [q, k, v] if not packing else [q, torch.stack([k, v], -3)]
    lengths = [m.offsets(q_lens), m.offsets(k_lens), max(q_lens), max(k_lens)]
    if packing == "qkvpacked_":
        arguments, lengths = [torch.stack([q, k, v], -3)], lengths[::2]
    function = getattr(flash_attn, f"flash_attn_{'' if dense else 'varlen_'}{packing}func")
    out, lse, probabilities = run(function)(*arguments, *([] if dense else lengths), **options)

    assert_near(out, wanted)
    assert_near(lse, wanted_lse.nan_to_num(neginf=torch.inf).transpose(-1, -2))
    assert lse.is_contiguous() and probabilities.numel() == 0
    if run is eager:
        assert_equal(function(*arguments, *([] if dense else lengths), **options | {"return_attn_probs": False}), out)


@pytest.mark.parametrize("biased", [False, True])
@examples(gpu=60, cpu=60)
@given(length_pairs(50, 70), groups, masks, packings, st.booleans())
def test_six_functions(device, biased, pairs, group, mask, packing, dense):
    check(eager, device, pairs, group, mask, biased, packing=packing, dense=dense)


@examples(gpu=25, cpu=25)
@given(length_pairs(50, 70), groups, masks, page_sizes)
def test_varlen_with_a_block_table(device, pairs, group, mask, page_size):
    check(eager, device, pairs, group, mask, False, page_size=page_size)


@traced
@pytest.mark.parametrize("form", [{"packing": "kvpacked_", "dense": True}, {"page_size": 16}], ids=["dense", "table"])
def test_traced(run, device, form):
    check(run, device, [(45, 40), (0, 3), (20, 70)], 2, {"causal": True, "window_size": (9, -1)}, False, **form)


def test_the_default_is_not_causal_and_a_window_may_be_a_tensor(device):
    q, k, v = Maker(device).normal(3, 1, 6, KV_HEADS, DIM)
    assert_near(flash_attn.flash_attn_func(q, k, v)[0], attend_each(q, k, v, causal=False)[0])
    out = flash_attn.flash_attn_func(q, k, v, window_size=torch.tensor([2, 1]))
    assert_near(out[0], attend_each(q, k, v, causal=False, window_left=2, window_right=1)[0])


@pytest.mark.parametrize(
    ("name", "value"), [("window_size", None), ("window_size", 4), ("window_size", (None, 0)), ("softcap", None)]
)
def test_an_option_of_the_wrong_type_is_named(name, value):
    with pytest.raises(TypeError, match=f"^{name} is "):
        flash_attn.flash_attn_func(*torch.zeros(3, 1, 6, KV_HEADS, DIM), **{name: value})


def test_a_negative_softcap_is_no_cap(device):
    m = Maker(device)
    (q, k, v), offsets = 2 * m.normal(3, 1, 6, KV_HEADS, DIM), m.offsets([6])
    calls = [
        partial(flash_attn.flash_attn_func, q, k, v),
        partial(flash_attn.flash_attn_qkvpacked_func, torch.stack([q, k, v], 2)),
        partial(flash_attn.flash_attn_varlen_func, q[0], k[0], v[0], offsets, offsets, 6, 6),
        partial(flash_attn.flash_attn_with_kvcache, q, k, v),
        partial(flash_attn_interface.flash_attn_func, q, k, v),
        partial(vllm_flash_attn.flash_attn_varlen_func, q[0], k[0], v[0], 6, offsets, 6, offsets),
    ]
    for call in calls:
        assert_near(call(softcap=-1.0).view(q.shape[1:]), attend_each(q, k, v, causal=False)[0])


@pytest.mark.parametrize(("run", "dense"), [(eager, True), (eager, False), (compiled, False)])
def test_s_dmask_says_what_dropout_did_to_the_output_and_gradient(run, device, dense):
    m, (q_lens, k_lens) = Maker(device), ((40, 40), (130, 130)) if dense else ((40, 25), (130, 20))
    q, kv = m.normal(sum(q_lens), 4, DIM), m.normal(sum(k_lens), 2, KV_HEADS, DIM).requires_grad_(run is eager)
    options = dict(dropout_p=0.25, causal=True, window_size=(100, -1), return_attn_probs=True)
    if dense:
        out, _, signed = run(flash_attn.flash_attn_kvpacked_func)(
            q.unflatten(0, (2, -1)), kv.unflatten(0, (2, -1)), **options
        )
    else:
        lengths = m.offsets(q_lens), m.offsets(k_lens), 40, 130
        out, _, signed = run(flash_attn.flash_attn_varlen_kvpacked_func)(q, kv, *lengths, **options)
    assert (signed.shape, signed.dtype) == ((2, 4, 128, 256), q.dtype)

    exact_kv, wanted = kv.detach().cpu().double().requires_grad_(), []
    for own, own_q, own_kv in zip(signed.cpu(), q.cpu().double().split(q_lens), exact_kv.split(k_lens), strict=True):
        k, v = own_kv.repeat_interleave(2, dim=2).unbind(1)
        seen = visible(len(own_q), len(k), window_left=100)
        scores = torch.einsum("ihd,jhd->hij", own_q, k) * DIM**-0.5
        weights = scores.exp() * seen
        own = own[:, : len(own_q), : len(k)]
        assert_near(own.abs(), weights / weights.amax(-1, keepdim=True).clamp(min=1e-30))
        assert 0.2 < (own < 0).sum() / (4 * seen.sum()) < 0.3
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)
        wanted.append(torch.einsum("hij,jhd->ihd", weights * (own >= 0) / 0.75, v))
    assert_near(out.flatten(0, -3), torch.cat(wanted))
    if kv.requires_grad:
        out.backward(q.view_as(out))
        torch.cat(wanted).backward(q.cpu().double())
        assert_near(kv.grad, exact_kv.grad)


def test_asking_for_s_dmask_does_not_change_the_dropout(device):
    qkv = Maker(device).normal(2, 40, 3, KV_HEADS, DIM)
    torch.manual_seed(0)
    out = flash_attn.flash_attn_qkvpacked_func(qkv, 0.25)
    torch.manual_seed(0)
    assert_near(flash_attn.flash_attn_qkvpacked_func(qkv, 0.25, return_attn_probs=True)[0], out)


def test_refusals(device):
    m = Maker(device)
    q, cache, offsets = m.normal(3, 2, DIM), m.normal(1, 16, 2, DIM), m.offsets([3])
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn.flash_attn_varlen_func(q, cache, cache, offsets, offsets, 3, 3, 0.1, block_table=m.ints([[0]]))
    with pytest.raises(ValueError, match=r"qkv has shape .* must be \[B, S, 3, H, D\]"):
        flash_attn.flash_attn_qkvpacked_func(m.normal(1, 3, 2, 2, DIM))


def test_unpad_and_pad(device):
    hidden = Maker(device).normal(3, 4, 2, 8).requires_grad_()
    mask = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]], device=device)
    packed, indices, offsets, longest, used = bert_padding.unpad_input(hidden, mask)
    assert_equal(packed, hidden[mask.bool()])
    assert (indices.tolist(), offsets.tolist(), longest, used.tolist()) == (
        [1, 2, 8, 9, 11],
        [0, 2, 2, 5],
        3,
        [2, 0, 3],
    )
    assert offsets.dtype == used.dtype == torch.int32

    padded = bert_padding.pad_input(packed, indices, 3, 4)
    assert_equal(padded, hidden * mask[..., None, None])
    padded.backward(hidden)
    assert_equal(hidden.grad, padded)

    _, _, offsets, longest, used = bert_padding.unpad_input(hidden, mask, unused_mask=1 - mask)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 4, 8, 12], 4, [2, 0, 3])


def test_unpad_rows_of_several_sequences(device):
    hidden, lengths = Maker(device).normal(2, 4, 8), torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]], device=device)
    packed, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(hidden, lengths)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4)
    assert_equal(packed, torch.cat([hidden[0, :3], hidden[1]]))

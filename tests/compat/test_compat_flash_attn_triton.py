"""compat.flash_attn_triton."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.compat import DIM, KV_HEADS, Maker, assert_near, attend_each, eager, groups, length_pairs, traced
from support.strategies import examples

from attn_ops.compat import flash_attn_triton as theirs

PACKINGS = ["", "kvpacked_", "qkvpacked_"]
scales = st.sampled_from([None, 0.0, 0.2])


def pack(packing, q, k, v, dim):
    if packing == "qkvpacked_":
        return [torch.stack([q, k, v], dim)]
    return [q, torch.stack([k, v], dim)] if packing else [q, k, v]


def check_dense(run, device, packing, q_len, k_len, group, scale, causal):
    m = Maker(device)
    if packing == "qkvpacked_":
        k_len, group = q_len, 1
    q, (k, v) = m.normal(2, group * KV_HEADS, q_len, DIM), m.normal(2, 2, KV_HEADS, k_len, DIM)
    out = run(getattr(theirs, f"flash_attn_{packing}func"))(*pack(packing, q, k, v, 2), 0.0, scale, causal)
    # SDPA has the same layout, and the same top-left alignment.
    exact = (t.cpu().double() for t in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    assert_near(out, attend(*exact, is_causal=causal, scale=scale or None, enable_gqa=True))
    assert out.is_contiguous()


def check_varlen(run, device, packing, pairs, scale, causal, padding_input):
    m, (q_lens, k_lens) = Maker(device), zip(*pairs, strict=True)
    lengths = [m.offsets(q_lens), m.offsets(k_lens), max(q_lens), max(k_lens)]
    if packing == "qkvpacked_":
        k_lens, lengths = q_lens, lengths[::2]
    q, k, v = (m.normal(sum(lens), KV_HEADS, DIM) for lens in (q_lens, k_lens, k_lens))
    function = run(getattr(theirs, f"flash_attn_varlen_{packing}func"))
    out = function(*pack(packing, q, k, v, 1), *lengths, 0.0, scale, causal, False, padding_input)
    wanted, _ = attend_each(q.split(q_lens), k.split(k_lens), v.split(k_lens), scale=scale or None, causal=causal)
    assert_near(out, wanted)


@examples(gpu=40, cpu=40)
@given(st.sampled_from(PACKINGS), st.integers(1, 50), st.integers(1, 50), groups, scales, st.booleans())
def test_dense(device, packing, q_len, k_len, group, scale, causal):
    check_dense(eager, device, packing, q_len, k_len, group, scale, causal)


@examples(gpu=40, cpu=40)
@given(st.sampled_from(PACKINGS), length_pairs(50, 50), scales, st.booleans(), st.booleans())
def test_varlen(device, packing, pairs, scale, causal, padding_input):
    check_varlen(eager, device, packing, pairs, scale, causal, padding_input)


@traced
def test_traced(run, device):
    check_dense(run, device, "kvpacked_", 40, 25, 2, 0.0, True)
    check_varlen(run, device, "kvpacked_", [(40, 25), (0, 0), (30, 45)], 0.2, True, True)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("varlen", [False, True])
def test_dropout_applies(device, packing, varlen):
    """With one key of value 1, a row is dropped whole or scaled whole."""
    ones = torch.ones_like(Maker(device).normal(100, KV_HEADS, DIM))
    if varlen:
        offsets = Maker(device).offsets([1] * 100)
        lengths = (offsets, 1) if packing == "qkvpacked_" else (offsets, offsets, 1, 1)
        out = getattr(theirs, f"flash_attn_varlen_{packing}func")(*pack(packing, ones, ones, ones, 1), *lengths, 0.5)
    else:
        out = getattr(theirs, f"flash_attn_{packing}func")(*pack(packing, *[ones[:, :, None]] * 3, 2), 0.5)
    assert out.unique().tolist() == pytest.approx([0, 2], abs=0.01)


def test_varlen_refuses_return_attn_probs():
    m = Maker("cpu")
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        theirs.flash_attn_varlen_qkvpacked_func(m.normal(2, 3, 1, DIM), m.offsets([2]), 2, return_attn_probs=True)

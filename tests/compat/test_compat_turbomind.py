"""compat.turbomind."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.compat import DIM, KV_HEADS, Maker, assert_near, attend_each, groups, length_pairs
from support.strategies import examples

from attn_ops.compat.turbomind import AttentionLayout, FlashAttentionOp, Params

SEQ_LEN, KEY_LEN = 40, 50


def lay_out(m, sequences, longest, form):
    """(tensor, layout) for `[length, heads, D]` sequences, with NaN in all else."""
    heads = sequences[0].shape[1]
    if form == "packed":
        return torch.cat(sequences), AttentionLayout(longest * heads * DIM, heads * DIM, DIM, use_seqlens=True)
    padded = m.nans(len(sequences) + 1, longest, heads, DIM)[1:]  # at an offset in its storage
    for b, rows in enumerate(sequences):
        padded[b, : len(rows)] = rows
    if form == "default":
        return padded, None
    by_head, layout = padded.transpose(1, 2).contiguous(), AttentionLayout(longest * heads * DIM, DIM, longest * DIM)
    if form == "by_head":
        return by_head, layout
    buffers = [torch.cat([m.nans(128), rows.flatten()]) for rows in by_head]
    return None, replace(layout, batch_seqs_offset=128, batch_seqs=buffers)


query_forms = st.sampled_from(["by_head", "packed", "default"])


@examples(gpu=60, cpu=80)
@given(length_pairs(SEQ_LEN, KEY_LEN), groups, query_forms, query_forms, st.just("batch_seqs") | query_forms)
def test_layouts(device, pairs, group, q_form, out_form, k_form):
    m, (q_lens, k_lens), heads = Maker(device), zip(*pairs, strict=True), group * KV_HEADS
    qs = m.normal(sum(q_lens), heads, DIM).split(q_lens)
    ks, vs = (t.split(k_lens) for t in m.normal(2, sum(k_lens), KV_HEADS, DIM))
    q, layout_q = lay_out(m, qs, SEQ_LEN, q_form)
    out, layout_o = lay_out(m, [rows * torch.nan for rows in qs], SEQ_LEN, out_form)
    (k, layout_k), (v, layout_v) = (lay_out(m, rows, KEY_LEN, k_form) for rows in (ks, vs))
    lengths = {"actual_seqlen_k": m.ints(k_lens)}
    if k_form == "packed":  # cu_seqlens_k sets the rows by itself
        lengths, layout_k = {"cu_seqlens_k": m.offsets(k_lens)}, replace(layout_k, use_seqlens=False)
    layouts = dict(layout_q=layout_q, layout_k=layout_k, layout_v=layout_v, layout_o=layout_o)
    params = Params(out, q, k, v, cu_seqlens_q=m.offsets(q_lens), group_size=group, **lengths, **layouts)

    FlashAttentionOp(len(pairs), heads, KEY_LEN, SEQ_LEN, DIM)(params)

    wanted, _ = attend_each(qs, ks, vs, q_position=[max(k_len - q_len, 0) for q_len, k_len in pairs])
    assert_near(out, lay_out(m, wanted.to(out).split(q_lens), SEQ_LEN, out_form)[0])


def test_lengths_default_to_the_constructors(device):
    m = Maker(device)
    q, (k, v), out = m.normal(2, 3, KV_HEADS, DIM), m.normal(2, 2, 7, KV_HEADS, DIM), m.nans(2, 3, KV_HEADS, DIM)
    op = FlashAttentionOp(batch_size=2, head_num=KV_HEADS, key_len=7, seq_len=3, size_per_head=DIM)
    op(Params(out, q, k, v, mask=m.nans(2, 3, 7)))
    assert_near(out.flatten(0, 1), attend_each(q, k, v)[0])
    assert op.get_workspace_size() == 0


def test_actual_lengths_outrank_offsets_and_move_no_address(device):
    m = Maker(device)
    (q, k, v), out, offsets = m.normal(3, 10, KV_HEADS, DIM), m.nans(10, KV_HEADS, DIM), m.offsets([6, 4])
    packed = AttentionLayout(0, KV_HEADS * DIM, DIM, use_seqlens=True)
    params = Params(out, q, k, v, None, None, offsets, offsets, m.ints([2, 3]), m.ints([5, 4]), 1, *[packed] * 4)
    FlashAttentionOp(2, KV_HEADS, 6, 6, DIM)(params)
    wanted = torch.full(out.shape, torch.nan, dtype=torch.float64)
    wanted[[0, 1, 6, 7, 8]] = attend_each([q[:2], q[6:9]], [k[:5], k[6:]], [v[:5], v[6:]])[0]
    assert_near(out, wanted)


def test_cu_seqlens_k_sets_the_first_row_in_a_sequences_own_buffer(device):
    m = Maker(device)
    q, (k, v), out = m.normal(2, 1, KV_HEADS, DIM), m.normal(2, 2, 7, KV_HEADS, DIM), m.nans(2, 1, KV_HEADS, DIM)
    layout_k, layout_v = (AttentionLayout(0, KV_HEADS * DIM, DIM, batch_seqs=list(t)) for t in (k, v))
    params = Params(out, q, None, None, cu_seqlens_k=m.offsets([3, 4]), layout_k=layout_k, layout_v=layout_v)
    FlashAttentionOp(2, KV_HEADS, 4, 1, DIM)(params)
    assert_near(out.flatten(0, 1), attend_each(q, [k[0, :3], k[1, 3:]], [v[0, :3], v[1, 3:]])[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group_size": 3}, "group_size is 3"),
        ({"key": None}, "key is None"),
        ({"actual_seqlen_k": torch.tensor([5, 1])}, "lengths of k"),
        ({"cu_seqlens_q": torch.tensor([0, 4])}, "cu_seqlens_q has shape"),
        ({"layout_o": AttentionLayout(512, 128, 64, use_seqlens=True)}, "needs cu_seqlens_q"),
        ({"layout_q": AttentionLayout(512, 128, 64, batch_seqs=[])}, "for key and val"),
        ({"layout_o": AttentionLayout(576, 128, 64)}, "attn_out's layout reaches"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        FlashAttentionOp(2, 2, 4, 4, 64)(replace(Params(*torch.zeros(4, 2, 4, 2, 64)), **changes))

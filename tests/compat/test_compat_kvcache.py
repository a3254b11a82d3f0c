"""compat.flash_attn.flash_attn_with_kvcache."""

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
    eager,
    lengths,
    page_sizes,
    paged_rows,
    rotated,
    traced,
)
from support.strategies import examples

from attn_ops.compat import flash_attn_interface
from attn_ops.compat.flash_attn import flash_attn_with_kvcache
from attn_ops.compat.flash_attn.layers.rotary import apply_rotary_emb

CAPACITY = 48


def check(run, device, *, form, before, q_len, new, page_size, pairs, interleaved, causal, window, padded, biased):
    m, batch = Maker(device), len(before)
    q, (k, v) = m.normal(batch, q_len, 4, DIM), m.normal(2, batch, new, KV_HEADS, DIM)
    old_k, old_v = ([m.normal(length, KV_HEADS, DIM) for length in before] for _ in "kv")
    starts = [length // 2 if padded else 0 for length in before]
    scale, softcap, slopes = (0.2, 3.0, m.slopes(4)) if biased else (None, 0.0, None)
    options = dict(causal=causal, window_size=window, softmax_scale=scale, softcap=softcap, alibi_slopes=slopes)
    options |= dict(cache_seqlens=m.ints(before), cache_leftpad=m.ints(starts) if padded else None)

    final_q, final_k = q, k
    if new:
        options |= dict(k=k, v=v)
    if new and pairs:
        angles = m.normal(CAPACITY, pairs).cpu().double()
        options |= dict(rotary_cos=angles.cos().to(q), rotary_sin=angles.sin().to(q), rotary_interleaved=interleaved)
        q_steps = q_len if causal or window != (-1, -1) else 1
        final_q = [rotated(q[b], angles[at : at + q_steps], interleaved) for b, at in enumerate(before)]
        final_k = [rotated(k[b], angles[at : at + new], interleaved) for b, at in enumerate(before)]
    all_k, all_v = (list(map(torch.cat, zip(*parts, strict=True))) for parts in ((old_k, final_k), (old_v, v)))

    if form == "block_table":
        table, pages = m.table([length + new for length in before], page_size)
        options["block_table"] = m.ints(table)
    else:  # the cache has more rows than there are sequences
        pages, page_size = batch + 2, CAPACITY
        rows = m.shuffled(pages)[:batch] if form == "cache_batch_idx" else range(batch)
        table = [[row] for row in rows]
        options["cache_batch_idx"] = m.ints(rows) if form == "cache_batch_idx" else None
    k_cache, v_cache = (paged_rows(old, table, pages, page_size).to(device) for old in (old_k, old_v))

    out, lse = run(flash_attn_with_kvcache)(q, k_cache, v_cache, return_softmax_lse=True, **options)

    rules = dict(scale=scale, softcap=softcap, causal=causal, window_left=window[0], window_right=window[1])
    wanted, wanted_lse = attend_each(final_q, all_k, all_v, slopes, start=starts, **rules)
    assert_near(out, wanted.view(q.shape))
    assert_near(lse, wanted_lse.nan_to_num(neginf=torch.inf).view(q.shape[:3]).transpose(1, 2))
    assert_near(k_cache, paged_rows(all_k, table, pages, page_size))
    assert_equal(v_cache, paged_rows(all_v, table, pages, page_size))


cases = st.fixed_dictionaries(
    {
        "before": lengths(0, CAPACITY - 4),
        "q_len": st.integers(1, 4),
        "new": st.sampled_from([2, 1, 4, 0]),
        "page_size": page_sizes,
        "pairs": st.sampled_from([8, DIM // 2, 0]),
        "interleaved": st.booleans(),
        "causal": st.booleans(),
        "window": st.sampled_from([(-1, -1), (5, -1), (-1, 1), (0, 2)]),
        "padded": st.booleans(),
    }
)


@pytest.mark.parametrize(("form", "biased"), [("rows", False), ("cache_batch_idx", True), ("block_table", False)])
@examples(gpu=40, cpu=40)
@given(case=cases)
def test_appends_rotates_and_attends(device, form, biased, case):
    check(eager, device, form=form, biased=biased, **case)


@traced
@pytest.mark.parametrize("form", ["rows", "block_table"])
def test_traced(run, device, form):
    sizes = dict(before=[0, 31, 17], q_len=3, new=2, page_size=16, pairs=8)
    check(run, device, form=form, interleaved=False, causal=True, window=(9, -1), padded=True, biased=False, **sizes)


@pytest.mark.parametrize(("cache_seqlens", "keys"), [(None, CAPACITY), (7, 7)])
def test_lengths_as_an_int_or_left_out(device, cache_seqlens, keys):
    m = Maker(device)
    q, (k, v) = m.normal(2, 2, 4, DIM), m.normal(2, 2, CAPACITY, KV_HEADS, DIM)
    wanted = attend_each(q, k[:, :keys], v[:, :keys], causal=False)[0].view(q.shape)
    assert_near(flash_attn_with_kvcache(q, k, v, cache_seqlens=cache_seqlens), wanted)
    pages = k.view(6, 16, KV_HEADS, DIM), v.view(6, 16, KV_HEADS, DIM)
    table = m.ints([[0, 1, 2], [3, 4, 5]])
    assert_near(flash_attn_with_kvcache(q, *pages, cache_seqlens=cache_seqlens, block_table=table), wanted)


@pytest.mark.parametrize("function", [flash_attn_with_kvcache, flash_attn_interface.flash_attn_with_kvcache])
@pytest.mark.parametrize("form", ["rows", "cache_batch_idx", "table"])
@pytest.mark.parametrize(("before", "new"), [(16, 1), (14, 3), (17, 0), (-1, 1), ([0, 0], 17), ([16, 1], 1)], ids=str)
def test_an_append_past_the_capacity_raises_and_writes_nothing(device, monkeypatch, function, form, before, new):
    if before == [16, 1]:  # the one case that takes the tensor's values to see
        monkeypatch.setenv("ATTN_OPS_CHECK", "1")
    m = Maker(device)
    q, k, caches = m.normal(2, 1, KV_HEADS, DIM), m.normal(2, new, KV_HEADS, DIM), m.nans(2, 2, 16, KV_HEADS, DIM)
    options = {"cache_seqlens": before if isinstance(before, int) else m.ints(before)}
    if form == "table":
        options["block_table" if function is flash_attn_with_kvcache else "page_table"] = m.ints([[1], [0]])
    elif form == "cache_batch_idx":
        options[form] = m.ints([1, 0])
    with pytest.raises(ValueError, match="capacity"):
        function(q, *caches, k, k, **options)
    assert caches.isnan().all()


def test_an_append_to_a_missing_page_raises_and_writes_nothing():
    m = Maker("cpu")
    new, caches = m.normal(2, 1, KV_HEADS, DIM), m.nans(2, 3, 4, KV_HEADS, DIM)
    options = dict(cache_seqlens=m.ints([0, 4]), block_table=m.ints([[0, -1], [1, -1]]))
    with pytest.raises(ValueError, match=r"block_table\[1\] has no block for token 4"):
        flash_attn_with_kvcache(new, *caches, new, new, **options)
    assert caches.isnan().all()


@pytest.mark.gpu
def test_unchecked_a_full_row_does_not_spill_into_the_next(device):
    m = Maker(device)
    new, caches = m.normal(2, 1, KV_HEADS, DIM), m.nans(2, 2, 16, KV_HEADS, DIM)
    out = flash_attn_with_kvcache(new, *caches, new, new, cache_seqlens=m.ints([16, 0]))
    assert (~caches.isnan()).flatten(3).any(3).nonzero().tolist() == [[0, 1, 0], [1, 1, 0]]
    assert_near(out[1], new[1])


@pytest.mark.parametrize("q_len", [1, 2])
def test_a_position_past_the_rotary_tables_raises_and_writes_nothing(q_len):
    m = Maker("cpu")
    new, caches, tables = m.normal(2, 1, KV_HEADS, DIM), m.nans(2, 2, CAPACITY, KV_HEADS, DIM), m.normal(2, 4, 8)
    q, lengths = m.normal(2, q_len, KV_HEADS, DIM), m.ints([5 - q_len, 2])
    with pytest.raises(ValueError, match="a token at position 4"):
        flash_attn_with_kvcache(q, *caches, new, new, *tables, cache_seqlens=lengths, causal=True)
    assert caches.isnan().all()


@pytest.mark.gpu
def test_unchecked_a_position_past_the_rotary_tables_spoils_its_own_sequence(device):
    m = Maker(device)
    new, caches, tables = m.normal(2, 1, KV_HEADS, DIM), m.normal(2, 2, CAPACITY, KV_HEADS, DIM), m.normal(2, 4, 8)
    flash_attn_with_kvcache(new, *caches, new, new, *tables, cache_seqlens=m.ints([4, 3]))
    assert caches[0].isnan().flatten(1).any(1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("given_names", "message"),
    [
        ("k cache_seqlens", "together"),
        ("k v cache_seqlens rotary_cos", "together"),
        ("k v", "cache_seqlens is None"),
        ("rotary_cos rotary_sin", "needs new k and v"),
        ("block_table cache_batch_idx", "cannot be combined"),
    ],
)
def test_refusals(given_names, message):
    m = Maker("cpu")
    t, table = m.normal(1, 1, KV_HEADS, DIM), m.normal(4, 8)
    values = dict(k=t, v=t, rotary_cos=table, rotary_sin=table, cache_seqlens=0)
    values |= dict(block_table=m.ints([[0]]), cache_batch_idx=m.ints([0]))
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(t, t, t, **{name: values[name] for name in given_names.split()})


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("starts", [(3, 3), (0, 7)])
def test_apply_rotary_emb(device, interleaved, starts):
    m = Maker(device)
    x, angles = m.normal(2, 5, 3, DIM), m.normal(12, 8).cpu().double()
    wanted = torch.stack([rotated(x[b], angles[start : start + 5], interleaved) for b, start in enumerate(starts)])
    arguments = x, angles.cos().to(x), angles.sin().to(x), interleaved
    offsets = starts[0] if starts[0] == starts[1] else m.ints(starts)
    assert_near(apply_rotary_emb(*arguments, seqlen_offsets=offsets), wanted)
    assert apply_rotary_emb(*arguments, inplace=True, seqlen_offsets=offsets) is x
    assert_near(x, wanted)
    with pytest.raises(NotImplementedError, match="cu_seqlens"):
        apply_rotary_emb(*arguments, cu_seqlens=m.ints([0, 5]))

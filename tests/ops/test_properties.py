"""What holds for every attention call, on every backend."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.accuracy import assert_same_bits
from support.backends import HAS_GPU, interpreted
from support.cases import Call, poisoned_allocations
from support.layouts import LAYOUTS, lay_out, storage_bytes
from support.strategies import VARIANTS, cases, examples, variant_id, variants

import attn_ops


@pytest.mark.parametrize("variant", VARIANTS, ids=variant_id)
@examples(gpu=16, cpu=5)
@given(data=st.data())
def test_results_match_the_oracle(backend, device, variant, data):
    for _ in range(1 if HAS_GPU or interpreted(backend) else 4):
        Call(data.draw(cases(backend, variant)), device).check(backend)


@pytest.mark.parametrize("variant", variants(6 if HAS_GPU else 3), ids=variant_id)
@examples(gpu=5, cpu=3)
@given(data=st.data())
def test_the_same_call_gives_the_same_bits(backend, device, variant, data):
    call = Call(data.draw(cases(backend, variant)), device)
    first = call.run(backend)
    for _ in range(4 if HAS_GPU else 1):
        assert_same_bits(call.run(backend), first, call.case)


@pytest.mark.parametrize("variant", variants(4 if HAS_GPU else 2, "paged"), ids=variant_id)
@examples(gpu=6, cpu=3)
@given(data=st.data())
def test_page_order_does_not_matter(backend, device, variant, data):
    case = data.draw(cases(backend, variant))
    shuffled = Call(replace(case, page_seed=1), device)
    assert_same_bits(shuffled.run(backend), Call(case, device).run(backend), case)


@pytest.mark.parametrize("variant", variants(3, "paged"), ids=variant_id)
@examples(gpu=6, cpu=3)
@given(data=st.data())
def test_paged_into_fills_its_buffer_and_nothing_else(backend, device, variant, data):
    call = Call(data.draw(cases(backend, variant)), device)
    case = call.case
    layout = data.draw(st.sampled_from(LAYOUTS))
    shape = (*call.leading_shape, case.heads, case.head_sizes[1])
    out = lay_out(torch.full(shape, torch.nan, dtype=case.dtype), layout, device)
    with poisoned_allocations():
        assert attn_ops.paged_into(out, **call.arguments, backend=backend) is None
    call.assert_right(out, note=f"into a {layout} buffer:")
    assert_same_bits(storage_bytes(out), storage_bytes(lay_out(out.cpu(), layout, "cpu")), f"{layout} {case}")


@pytest.mark.parametrize("variant", variants(4), ids=variant_id)
@examples(gpu=6, cpu=3)
@given(data=st.data())
def test_split_keys_merge_to_the_whole(backend, device, variant, data):
    case = replace(data.draw(cases(backend, variant, draft=False)), mask_lowest=False)  # which lse cannot weigh
    call = Call(case, device)
    share = data.draw(st.sampled_from([0.5, 0.1, 0.9, 0, 1]))
    cuts = [int(share * length) for length in case.k_lens]
    starts, ends = case.seq_starts or [0] * call.batch, case.seq_ends or case.k_lens
    common = {"q_positions": call.vector([call.position(b) for b in range(call.batch)])}
    end = "seq_ends" if case.op == "prefill" else "seq_lens"

    def shard(starts, ends, **changes):
        return call.run(backend, seq_starts=call.vector(starts), **{end: call.vector(ends)}, **common, **changes)

    before = shard(starts, list(map(min, cuts, ends)))
    after = shard(list(map(max, cuts, starts)), ends, sinks=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTN_OPS_BACKEND", backend)
        call.assert_right(*attn_ops.merge(*before, *after), note=f"cut at {cuts}:")


def _feed(call, steps, backend, as_decode):
    """Writes each step's keys to an empty cache and attends to it. `steps` are how far each sequence has come."""
    case, arguments = call.case, dict(call.arguments)
    for name in ("k_cache", "v_cache"):
        arguments[name].fill_(torch.nan)
    out = torch.full(call.expected.out.shape, torch.nan, dtype=case.dtype)
    lse = torch.full(call.expected.lse.shape, torch.nan, dtype=torch.promote_types(case.dtype, torch.float32))
    for done, reached in pairwise(steps):
        tokens = torch.cat([call.q_offsets[b] + torch.arange(done[b], reached[b]) for b in range(call.batch)])
        q, k, v = (t[tokens].to(call.device) for t in (call.q, call.k, call.v))
        slots = call.slots[tokens].to(call.device)
        attn_ops.write_cache(k, v, arguments["k_cache"], arguments["v_cache"], slots)
        counts = torch.tensor(reached) - torch.tensor(done)
        if as_decode:  # a finished sequence stays in the batch, with no keys
            rows = (counts > 0).to(call.device)
            q = q.new_zeros(call.batch, *q.shape[1:]).index_put((rows,), q)
            step = {"q": q, "seq_lens": call.vector((torch.tensor(reached) * counts).tolist()), "cu_seqlens_q": None}
        else:
            rows = slice(None)
            offsets = call.vector([0, *counts.cumsum(0).tolist()])
            step = {"q": q, "seq_lens": call.vector(reached), "cu_seqlens_q": offsets}
        out[tokens], lse[tokens] = (t[rows].cpu() for t in call.run(backend, **step))
    return out, lse


@pytest.mark.parametrize("variant", variants(2, "paged"), ids=variant_id)
@examples(gpu=5, cpu=2)
@given(data=st.data())
def test_prefill_equals_chunked_prefill_equals_decode(backend, device, variant, data):
    case = data.draw(cases(backend, variant, draft=False, fp8=False))
    longest = 70 if HAS_GPU else 7
    lengths = (data.draw(st.integers(longest // 2, longest)), *data.draw(st.lists(st.integers(0, longest), max_size=2)))
    starts = case.seq_starts and tuple(length // 4 for length in lengths)
    case = replace(case, q_lens=lengths, k_lens=lengths, q_form="packed", margins=(0, 0), q_layout="contiguous")
    case = replace(case, causal=True, q_positions=None, seq_starts=starts, key_ranges=None)
    chunk = data.draw(st.integers(2, longest // 2))

    def steps(size):
        return [[min(end, length) for length in lengths] for end in range(0, max(lengths) + size, size)]

    whole = replace(case, op="prefill", k_layout="contiguous", v_layout="contiguous")
    Call(whole, device).check(backend)
    call = Call(case, device)  # the same seed, so the same values and the same truth
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTN_OPS_BACKEND", backend)
        call.assert_right(*_feed(call, steps(chunk), backend, as_decode=False), note=f"in chunks of {chunk}:")
        call.assert_right(*_feed(call, steps(1), backend, as_decode=True), note="token by token:")

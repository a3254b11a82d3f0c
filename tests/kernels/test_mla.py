"""The MLA kernel. As in every `Call`, dead keys, padding rows, outputs and scratch start as NaN."""

import math
from dataclasses import replace
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.accuracy import assert_same_bits
from support.backends import HAS_GPU, capture
from support.cases import MLA, Call, poisoned_allocations
from support.layouts import lay_out, storage_bytes
from support.strategies import examples

import attn_ops

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(HAS_GPU and torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"),
]

E4M3 = {"fp8": torch.float8_e4m3fn, "k_scale": "one", "v_scale": "one"}
DECODES = replace(MLA, q_form="single", q_lens=(1,) * 7, k_lens=(3000, 0, 1, 64, 65, 191, 1027))
SHORT = replace(MLA, group=128, q_form="dense", q_lens=(2,) * 4, k_lens=(128, 0, 1, 71))
STEP = replace(MLA, q_lens=(1, 37, 0, 5, 1, 2, 9), k_lens=(2500, 400, 7, 5, 0, 1100, 4), margins=(2, 5))


def drafts(heads, queries):
    return replace(MLA, group=heads, q_form="dense", q_lens=(queries,) * 4, k_lens=(1500, queries, 130, 777))


def crowd(count, q_lens, k_lens):
    random = Random(count)
    return replace(MLA, q_lens=tuple(random.choices(q_lens, k=count)), k_lens=tuple(random.choices(k_lens, k=count)))


CASES = {
    "one key": replace(MLA, q_lens=(1,), k_lens=(1,)),
    **{f"{heads} heads": replace(DECODES, group=heads) for heads in (1, 16, 20, 64, 71, 128)},
    **{f"{n} queries of {heads} heads": drafts(heads, n) for heads, n in ((128, 2), (96, 2), (64, 3), (16, 5))},
    "pairs with different tokens": replace(drafts(64, 4), k_lens=(1473, 4, 130, 777), window_left=600),
    "pairs with different trees": replace(drafts(32, 3), dtype=torch.float16, draft=3, window_left=62, softcap=20.0),
    "a mixed step": STEP,
    "a mixed step of 128 heads": replace(STEP, group=128, sinks=torch.float32),
    "one long decode": replace(MLA, q_lens=(1,), k_lens=(20001,), scores="outliers"),
    **{
        f"{n} splits": replace(MLA, group=20, q_lens=(1,), k_lens=(64 * n - 5,), spare_pages=132)
        for n in (3, 8, 9, 17, 33, 65, 132)
    },
    "short": SHORT,
    "short, in a wide table": replace(SHORT, spare_pages=100),
    "short, under a window": replace(SHORT, window_left=30),
    "short, in fp8": replace(SHORT, **E4M3),
    "short, with uneven queries": replace(SHORT, q_form="packed", q_lens=(1, 0, 6, 1), margins=(1, 2)),
    "low tiles that are split": replace(SHORT, group=71, q_lens=(1,) * 2, k_lens=(500, 200)),
    "equal parts of many tiles": replace(drafts(128, 3), k_lens=(1000,) * 4),
    "equal lengths": replace(MLA, q_lens=(1,) * 40, k_lens=(384,) * 40),
    "many tiles to a CTA": crowd(1500, [0, 1, 1, 1, 2], [0, 1, 3, 9]),
    "a prompt": replace(MLA, q_lens=(700,), k_lens=(700,)),
    "rising scores": replace(MLA, q_lens=(1, 600), k_lens=(3000, 900), scores="rising"),
    "huge rising scores": replace(MLA, q_lens=(1, 600), k_lens=(3000, 900), scores="rising", scale=40.0),
    "a negative scale": replace(STEP, scale=-0.1, causal=False),
    "a window and padding": replace(STEP, window_left=700, seq_starts=(1900, 3, 0, 9, 0, 13, 0)),
    "pages of 8 in wide rows": replace(STEP, page_size=8, k_layout="wide_rows", index_dtype=torch.int64),
    "interleaved pages": replace(STEP, page_size=16, k_layout="interleaved", q_layout="head_major"),
    "pages of 1": replace(STEP, page_size=1, group=128),
    "pages of 5, unaligned queries": replace(STEP, page_size=5, q_layout="odd_rows", vector_layout="every_other"),
    "a contiguous cache": replace(DECODES, op="decode"),
    "a contiguous cache of odd capacity": replace(DECODES, op="decode", page_size=7),
    "trees in float16": replace(STEP, dtype=torch.float16, draft=40, window_left=300, softcap=20.0),
    "a bias": replace(STEP, alibi="batch"),
    "fp8": replace(STEP, **E4M3),
    "fp8 in pages of 1": replace(DECODES, group=128, page_size=1, **E4M3),
    "fp8 with many tiles to a CTA": replace(crowd(700, [0, 1, 2], [0, 1, 70]), **E4M3),
    "invariant": replace(STEP, batch_invariant=True),
    "invariant trees in e5m2": replace(
        STEP, group=71, batch_invariant=True, draft=9, fp8=torch.float8_e5m2, as_uint8=True, v_scale="one"
    ),
}


@pytest.mark.parametrize("name", CASES, ids=lambda name: name.replace(" ", "_"))
def test_results_match_the_oracle_and_repeat(device, name):
    call = Call(CASES[name], device)
    first = call.run("cuda")
    call.assert_right(*first)
    for _ in range(3):
        assert_same_bits(call.run("cuda"), first)


@st.composite
def steps(draw):
    """Batches on both sides of the choice between fixed parts and stream-K."""
    batch, random = (
        draw(st.integers(1, 9) | st.sampled_from([22, 33, 34, 66, 67, 132, 133])),
        draw(st.randoms(use_true_random=True)),
    )
    q_len, k_len = draw(st.integers(1, 4)), draw(st.integers(1, 300) | st.integers(1, 9000 // batch + 130))
    q_form, shortest = draw(st.sampled_from(["dense", "packed"])), draw(st.sampled_from([0, k_len // 2, k_len]))
    fewest = draw(st.sampled_from([0, q_len])) if q_form == "packed" else q_len
    return replace(
        MLA,
        q_form=q_form,
        q_lens=(q_len, *(random.randint(fewest, q_len) for _ in range(batch - 1))),
        k_lens=(k_len, *(random.randint(shortest, k_len) for _ in range(batch - 1))),
        group=draw(st.sampled_from([1, 16, 20, 48, 64, 128])),
        page_size=draw(st.sampled_from([64, 16, 1])),
        spare_pages=draw(st.sampled_from([0, 0, 40])),
        window_left=draw(st.sampled_from([-1, -1, 200])),
        sinks=draw(st.sampled_from([None, torch.float32])),
    )


@examples(gpu=30, cpu=1)
@given(case=steps())
def test_drawn_steps_match_the_oracle(device, case):
    Call(case, device).check("cuda")


def test_page_order_and_size_do_not_matter(device):
    wanted = Call(STEP, device).run("cuda")
    for change in ({"page_seed": 1}, {"page_size": 1}):
        assert_same_bits(Call(replace(STEP, **change), device).run("cuda"), wanted, change)


def test_paged_into_fills_its_buffer_and_nothing_else(device):
    call = Call(STEP, device)
    out = lay_out(torch.full((call.tokens, STEP.heads, 512), torch.nan, dtype=STEP.dtype), "fused", device)
    with poisoned_allocations():
        attn_ops.paged_into(out, **call.arguments, backend="cuda")
    call.assert_right(out)
    assert_same_bits(storage_bytes(out), storage_bytes(lay_out(out.cpu(), "fused", "cpu")))


def test_values_of_their_own_are_not_taken_for_the_keys(device):
    call = Call(DECODES, device)
    negated = (-call.arguments["k_cache"])[..., :512]  # the same shape and strides as the view
    assert attn_ops.explain("paged", **call.arguments).backend == "cuda"
    call.assert_right(*call.run("auto"))
    with pytest.raises(NotImplementedError, match="v_cache must be the view"):
        call.run("cuda", v_cache=negated)


def test_one_graph_serves_any_lengths(device):
    call = Call(replace(MLA, group=128, q_lens=(40, 0, 0), k_lens=(3000, 500, 40)), device)
    offsets, lengths = call.arguments["cu_seqlens_q"].zero_(), call.arguments["seq_lens"].zero_()
    replay = capture(lambda: call.launch("cuda"))
    for q_offsets, k_lens in (([0, 1, 2, 3], [3000, 500, 40]), ([0, 40, 40, 40], [99, 0, 0]), ([0] * 4, [0] * 3)):
        offsets.copy_(torch.tensor(q_offsets))
        lengths.copy_(torch.tensor(k_lens))
        assert_same_bits(replay(), call.run("cuda"), f"offsets {q_offsets}, lengths {k_lens}")


@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (16, 6), (128, 1), (71, 2)])
def test_an_invariant_request_keeps_its_bits(device, heads, queries):
    case = replace(MLA, group=heads, q_form="dense", q_lens=(queries,) * 2, k_lens=(4100, 9000), batch_invariant=True)
    call = Call(case, device)

    def run(members, packed=False):
        changes = {name: call.arguments[name][members] for name in ("q", "block_table", "seq_lens")}
        if packed:
            offsets = call.vector([queries * n for n in range(len(members) + 1)])
            changes |= {"q": changes["q"].flatten(0, 1), "cu_seqlens_q": offsets}
        results = call.run("cuda", **changes)
        return [(t.unflatten(0, (-1, queries)) if packed else t)[members.index(0)] for t in results]

    call.assert_right(*call.run("cuda"))
    for members in ([1, 0], [1] * 9 + [0, 1], [1] * 300 + [0] + [1] * 50):
        assert_same_bits(run(members), run([0]), f"among {len(members)}")
    assert_same_bits(run([1, 0, 1], packed=True), run([0]), "packed")


@pytest.mark.parametrize("batch", [1, 132])
def test_a_long_tail_behind_a_sink_key_counts(device, batch):
    """Key 0 scores 18 above the rest and has value 0, and the rest have 1."""
    keys = torch.zeros(2048, 64, 1, 576, dtype=torch.float8_e4m3fn, device=device)
    keys[..., :512], keys[0, 0, 0, :512], keys[0, 0, 0, 575] = 1, 0, 18
    q = torch.eye(576, dtype=torch.bfloat16, device=device)[575].repeat(batch, 1, 1)
    table = torch.arange(2048, device=device).repeat(batch, 1)
    out = attn_ops.paged(q, keys, keys[..., :512], table, table[:, 0] + 2**17, scale=1.0, backend="cuda").float()
    tail = (2**17 - 1) * math.exp(-18)
    torch.testing.assert_close(out, torch.full_like(out, tail / (1 + tail)), rtol=0.03, atol=0)


@pytest.mark.parametrize("factor", [2.0**100, 2.0**-60])
def test_values_beyond_float16_keep_their_precision(device, factor):
    call = Call(DECODES, device)
    keys = call.arguments["k_cache"] * factor
    out, lse = call.run("cuda", q=call.arguments["q"] / factor, k_cache=keys, v_cache=keys[..., :512])
    call.assert_right(out / factor, lse)

"""The decode kernel's two divisions of a short call: a cluster for each tile, and stream-K."""

from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("cuda.bindings", reason="CPU-only PyTorch comes without NVRTC")

from support.backends import extra_bytes
from support.cases import Call, Case
from support.plans import GPUS, meta, paged_call, prefill_call
from support.strategies import cases, examples, variant_id, variants

from attn_ops._backends.cuda.plan import make_plan
from attn_ops._ops.run import memo_for
from attn_ops.serving._kernels import _shapes

# (sequences, capacity) with 8 KV heads, and the cluster that a tile then has on an H100: (CTAs, teams in each).
SHAPES = {
    (1, 4096): (8, 2),
    (1, 512): (8, 1),
    (3, 2048): (8, 1),
    (1, 200): (4, 1),
    (5, 1024): (4, 1),
    (8, 1024): (2, 2),
    (16, 512): (2, 1),
    (33, 256): (1, 1),
    (1, 64): (1, 1),
}


def cluster_of(call, gpu="H100"):
    (first, *others), scratch_bytes = make_plan(call, GPUS[gpu])
    assert first.config.clustered == (not others) == (not scratch_bytes)
    assert first.cluster == (1 if others else first.grid[0])
    return None if others else (first.cluster, first.threads // 128)


@pytest.mark.parametrize(("batch", "capacity"), SHAPES)
def test_a_short_call_is_one_launch_on_hopper(batch, capacity):
    call = paged_call((batch, 1), capacity=capacity)
    assert cluster_of(call) == SHAPES[batch, capacity]
    assert cluster_of(call, "A100") is cluster_of(call, "RTX 5090") is None


def test_others_take_stream_k():
    for batch, capacity in ((1, 4112), (8, 1040), (34, 64)):
        assert cluster_of(paged_call((batch, 1), capacity=capacity)) is None
    assert cluster_of(prefill_call((1, 1), (1, 10_000))) is None


def test_a_few_clusters_take_only_what_stream_k_would_spread_no_wider():
    shapes = [cluster_of(paged_call((1, 1), capacity=capacity, heads=8, kv_heads=2)) for capacity in (1024, 1040)]
    assert shapes == [(8, 2), None]


def test_a_window_makes_a_wide_table_short_if_it_ends_with_the_keys():
    call = paged_call((4, 1), capacity=2**20, window_left=127)
    assert cluster_of(call) == (4, 1)
    assert cluster_of(call.replace(q_positions=meta(4, dtype=torch.int32))) is None


@pytest.mark.parametrize("kv_heads", [1, 3, 8])
@pytest.mark.parametrize("capacity", [256, 2048, 4096])
def test_compile_kernels_meets_the_builds_of_every_batch_size(kv_heads, capacity):
    def builds(batches):
        calls = (paged_call((batch, 1), capacity=capacity, heads=4 * kv_heads, kv_heads=kv_heads) for batch in batches)
        return {launch.config for call in calls for launch in make_plan(call, GPUS["H100"]).launches}

    for most in (7, 50):
        shapes = _shapes(SimpleNamespace(_max_sequences=most, _max_step_tokens=most))
        assert builds(batch for batch, tokens in shapes if batch == tokens) == builds(range(1, most + 1))


LLAMA = Case("paged", (), (), "single", group=4, kv_heads=8, head_sizes=(128, 128), dtype=torch.bfloat16)
FORMS = {
    "plain": LLAMA,
    "16 rows with sinks": replace(LLAMA, q_form="dense", q_lens=(4,), draft=4, sinks=torch.float32, page_size=8),
    "odd rows in fp8": replace(LLAMA, q_form="dense", q_lens=(3,), group=3, fp8=torch.float8_e4m3fn, v_scale="each"),
    "head size 80": replace(LLAMA, group=7, head_sizes=(80, 80), dtype=torch.float16, scores="rising"),
    "head size 256": replace(LLAMA, group=1, head_sizes=(256, 256), scores="falling"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS, ids=lambda name: name.replace(" ", "_"))
def test_each_cluster_is_right_whichever_of_its_teams_have_keys(device, form):
    case = FORMS[form]
    for batch, capacity in SHAPES:
        for first in (capacity, capacity // 2 + 1, 1):
            k_lens = (first, *Random(first).choices([0, 1, 64, capacity // 3, capacity - 1], k=batch - 1))
            spare_pages = (capacity - max(k_lens)) // case.page_size
            lengths = {"q_lens": (case.q_lens or (1,)) * batch, "k_lens": k_lens, "spare_pages": spare_pages}
            Call(replace(case, **lengths), device).check("cuda")


@pytest.mark.gpu
def test_a_cluster_needs_no_scratch(device):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    call = Call(replace(LLAMA, q_lens=(1,), k_lens=(1000,)), device)
    assert extra_bytes(lambda: call.launch("cuda")) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("most_iterations", [0, 999], ids=["stream-K", "clusters"])
@pytest.mark.parametrize("variant", variants(8, "paged") + variants(3, "decode"), ids=variant_id)
@examples(gpu=10, cpu=1)
@given(data=st.data())
def test_either_division_takes_any_options(device, variant, most_iterations, data):
    case = data.draw(cases("cuda", variant))
    q_lens = (data.draw(st.integers(1, 2)),) * len(case.k_lens)
    case = replace(case, q_form="dense", q_lens=q_lens, group=min(case.group, 4), batch_invariant=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTN_OPS_CONFIG", f"clusters.most_iterations={most_iterations},clusters.least_percent=0")
        memo_for.cache_clear()
        try:
            Call(case, device).check("cuda")
        finally:
            memo_for.cache_clear()

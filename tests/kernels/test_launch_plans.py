"""Which CUDA kernels a call launches on each architecture, and within what limits. No GPU is needed."""

from itertools import product

import pytest
import torch

pytest.importorskip("cuda.bindings", reason="CPU-only PyTorch comes without NVRTC")

from support.plans import GPUS, meta, mla_call, paged_call, prefill_call

from attn_ops._backends.cuda import compiler
from attn_ops._backends.cuda.kernels import classify
from attn_ops._backends.cuda.kernels.decode import HEAD_SIZES, STATIC_BYTES
from attn_ops._backends.cuda.plan import make_plan

SPLIT, DECODE = ["prefill", "combine"], ["decode", "combine"]
ON_HOPPER = {
    "one query each": (paged_call((64, 1)), DECODE),
    "16 rows to a KV head": (paged_call((64, 4)), DECODE),
    "17 rows to a KV head": (paged_call((64, 1), heads=17, kv_heads=1), SPLIT),
    "a packed step": (paged_call(), SPLIT),
    "an fp8 chunk on small pages": (paged_call(stored=torch.float8_e4m3fn, page_size=1), SPLIT),
    "one invariant query": (paged_call((1, 1), batch_invariant=True), SPLIT),
    "a short prompt": (prefill_call((1, 512)), ["prefill"]),
    "long prompts": (prefill_call((4, 4096)), ["clear_counter", "prefill"]),
    "few queries on many keys": (prefill_call((1, 40), (1, 65536)), SPLIT),
    "thousands of tiny prompts": (prefill_call((65536,), batch=16384), SPLIT),
}


def kernels_of(call, gpu):
    return [launch.kernel.removeprefix("attn_ops_") for launch in make_plan(call, GPUS[gpu]).launches]


@pytest.mark.parametrize("gpu", GPUS)
def test_each_call_gets_its_kernels(gpu):
    for name, (call, on_hopper) in ON_HOPPER.items():
        assert kernels_of(call, gpu) == (on_hopper if gpu.startswith("H100") else DECODE), name


@pytest.mark.parametrize(
    ("queries", "kernels"),
    [((1, 2048), ["clear_counter", "prefill"]), ((2048,), ["clear_counter", *SPLIT]), ((1, 800), SPLIT)],
    ids=["dense", "packed, so maybe padded", "half a round over"],
)
def test_a_lone_chunk_keeps_its_tiles_whole_if_they_fill_their_rounds(queries, kernels):
    assert kernels_of(paged_call(queries, batch=1), "H100") == kernels


@pytest.mark.parametrize("name", GPUS)
def test_every_plan_fits_the_gpu_and_64_mib(name):
    gpu, forms = GPUS[name], ((1, 1), (300, 1), (300, 5), (8192,))
    caches = ({}, {"page_size": 1}, {"stored": torch.float8_e5m2, "older_layout": True})
    for (dim, v_dim), queries, cache, invariant in product(HEAD_SIZES, forms, caches, (False, True)):
        call = paged_call(queries, 300, 2**17, dim=dim, v_dim=v_dim, batch_invariant=invariant, **cache)
        launches, scratch_bytes = make_plan(call, gpu)
        assert 0 < scratch_bytes < 64 << 20
        for launch in launches:
            assert launch.shared_bytes <= launch.config.shared_bytes <= gpu.shared_bytes
            assert launch.threads <= 1024 and min(launch.grid) >= 1


def test_a_cluster_has_room_for_its_partial_results_at_every_head_size():
    caches = ({}, {"stored": torch.float8_e5m2}, {"older_layout": True})
    for (dim, v_dim), queries, cache in product(HEAD_SIZES, (1, 2, 4), caches):
        call = paged_call((1, queries if dim <= 128 else 1), capacity=1024, dim=dim, v_dim=v_dim, **cache)
        (launch,), _ = make_plan(call, GPUS["H100"])
        assert launch.shared_bytes <= launch.config.shared_bytes <= GPUS["H100"].shared_bytes - STATIC_BYTES


@pytest.mark.parametrize("heads", [1, 16, 71, 128])
def test_mla_scratch_is_under_128_mib_whatever_the_capacity(heads):
    for queries, invariant in product(((1, 1), (3000, 1), (300, 5), (8192,)), (False, True)):
        capacities = (64, 2**14, 2**21)
        calls = (mla_call(queries, 300, capacity, heads=heads, batch_invariant=invariant) for capacity in capacities)
        one_block, short, long = (make_plan(call, GPUS["H100"]) for call in calls)
        assert [launch.config.name for launch in long.launches] == ["mla", "combine" if invariant else "mla_combine"]
        assert one_block.scratch_bytes <= short.scratch_bytes == long.scratch_bytes < 128 << 20


@pytest.mark.parametrize("queries", [(1, 1), (64, 1), (300, 2), (500,)])
def test_mla_needs_no_combine_if_the_table_holds_few_keys(queries):
    plan = make_plan(mla_call(queries, capacity=128, heads=128), GPUS["H100"])
    assert [launch.config.name for launch in plan.launches] == ["mla"]


@pytest.mark.parametrize(("capability", "target"), [((8, 6), "sm_86"), ((9, 0), "sm_90a"), ((9, 7), "compute_90")])
def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(capability, target):
    assert compiler.target_for(capability) == target


def test_a_config_can_be_overridden(monkeypatch):
    monkeypatch.setenv("ATTN_OPS_CONFIG", "prefill.block_keys=64")
    assert "BLOCK_KEYS = 64;" in make_plan(paged_call(), GPUS["H100"]).launches[0].config.source()
    for misspelt, offered in (("prefill.keys=64", "block_keys"), ("prefil.block_keys=64", "prefill")):
        monkeypatch.setenv("ATTN_OPS_CONFIG", misspelt)
        with pytest.raises(ValueError, match=f" are .*{offered}"):
            make_plan(paged_call(), GPUS["H100"])


@pytest.mark.parametrize("dtype", classify.MASK_DTYPES)
def test_a_mask_fits_at_every_head_size_and_takes_little_scratch(dtype):
    mask = meta(4, 1, 4096, 4096, dtype=dtype)
    for dim, v_dim in product((1, 64, 72, 128, 192, 256), repeat=2):
        launches, scratch_bytes = make_plan(prefill_call(dim=dim, v_dim=v_dim, attn_mask=mask), GPUS["H100"])
        assert [launch.config.name for launch in launches[-2:]] == ["classify", "prefill"]
        assert launches[-1].shared_bytes <= GPUS["H100"].shared_bytes and scratch_bytes < mask.numel() / 1000

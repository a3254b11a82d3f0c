"""A small run of each GPU kernel and layout, with good and bad index values, for compute-sanitizer:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --report-api-errors no \\
        python -m pytest tests/kernels/test_memcheck.py

Without the caching allocator each tensor is an allocation of its own, so a stray access is seen. Inputs are made and
results are judged on the CPU, so nothing else runs on the GPU. API errors are left out because cuda.bindings, as it
loads, asks the driver for entry points that it may not have.
"""

from dataclasses import replace

import pytest
import torch
from support.cases import MLA, Call, Case
from support.gradients import Training
from support.layouts import lay_out

import attn_ops

pytestmark = pytest.mark.gpu

# Sequence 1 has few rows, and sequence 2 has many. The last ends where the tensors do.
PAGED = Case("paged", (0, 1, 70, 2, 9), (5, 300, 201, 0, 33), group=2, kv_heads=2)
SPLIT = replace(PAGED, q_lens=(1, 1, 20), k_lens=(17, 2500, 2100))
OPTIONS = {"window_left": 90, "sinks": torch.float32, "seq_starts": (0, 250, 7, 0, 40), "index_dtype": torch.int64}
LATENT = replace(MLA, q_lens=(0, 1, 7, 2, 9), k_lens=(5, 900, 201, 0, 33), margins=(1, 2))
MASKED = Case("prefill", (201,) * 2, (263,) * 2, "dense", group=3, causal=False, attn_mask="random")
FOR_BOTH = {
    "paged": PAGED,
    "split_keys": SPLIT,
    "packed": replace(PAGED, op="prefill", margins=(3, 0)),
    "older_layout_in_fp8": replace(PAGED, k_layout="x_packed", v_layout="transposed", fp8=torch.float8_e4m3fn),
    "drafts_in_odd_pages": replace(PAGED, page_size=5, draft=9, head_sizes=(80, 80), **OPTIONS),
    "key_ranges": replace(SPLIT, q_lens=(1, 2, 90), key_ranges="wild", index_dtype=torch.int64),
}
FOR_TRITON = {
    "split_chunks": replace(SPLIT, q_lens=(1, 70, 90)),
}
FOR_CUDA = {
    "many_tiles": replace(PAGED, q_lens=(9,) * 140, k_lens=(12,) * 140),
    "many_dense_tiles": replace(PAGED, op="prefill", q_form="dense", q_lens=(9,) * 140, k_lens=(12,) * 140),
    "dense": replace(PAGED, op="prefill", q_form="dense", q_lens=(70,) * 3, k_lens=(131,) * 3, head_sizes=(80, 80)),
    "unaligned": replace(PAGED, op="prefill", q_layout="odd_rows", k_layout="from_element_1", v_layout="every_other"),
    "contiguous_cache": replace(SPLIT, op="decode", q_form="single", q_lens=(1, 1, 1), page_size=1),
    "head_major": replace(PAGED, k_layout="head_major", v_layout="head_major", **OPTIONS),
    "older_layout": replace(PAGED, k_layout="x_packed", v_layout="transposed", page_size=8),
    "fp8": replace(PAGED, fp8=torch.float8_e5m2, as_uint8=True, k_scale="each", v_scale="one"),
    "batch_invariant": replace(SPLIT, batch_invariant=True),
    "pages_of_1": replace(SPLIT, page_size=1, head_sizes=(160, 160)),
    "fp8_by_tma": replace(PAGED, fp8=torch.float8_e4m3fn, head_sizes=(128, 128), **OPTIONS),
    "tiny_prompts": replace(PAGED, op="prefill", head_sizes=(128, 128), q_lens=(4,) * 300, k_lens=(4,) * 300),
    "few_rows": replace(SPLIT, q_form="dense", q_lens=(3, 3, 3), page_size=5, draft=3, fp8=torch.float8_e4m3fn),
    "few_rows_in_ranges": replace(SPLIT, q_form="dense", q_lens=(3, 3, 3), key_ranges="wild"),
    "clusters_of_eight": replace(SPLIT, q_form="dense", q_lens=(7,) * 4, k_lens=(17, 2500, 0, 2100)),
    "clusters_of_one": replace(PAGED, q_form="single", q_lens=(1,) * 5, k_lens=(5, 60, 0, 1, 33), group=7),
    "odd_head_sizes": replace(SPLIT, op="prefill", head_sizes=(100, 33)),
    "aligned_mask": replace(MASKED, k_lens=(272,) * 2),
    "odd_mask": replace(MASKED, mask_dims="bqk", mask_layout="from_element_1", key_ranges="wild"),
    "odd_bias_on_split_keys": replace(MASKED, q_lens=(3,) * 2, k_lens=(2501,) * 2, mask_dtype=torch.bfloat16),
    "mla": LATENT,
    "mla_short": replace(MLA, group=128, q_form="dense", q_lens=(2,) * 4, k_lens=(5, 128, 0, 70)),
    "mla_pages_of_1": replace(LATENT, page_size=1, group=71, **OPTIONS),
    "mla_fp8": replace(LATENT, fp8=torch.float8_e4m3fn, k_scale="one", v_scale="one"),
    "mla_invariant": replace(LATENT, batch_invariant=True),
}
RUNS = [("triton", name) for name in FOR_BOTH | FOR_TRITON] + [("cuda", name) for name in FOR_BOTH | FOR_CUDA]


@pytest.mark.parametrize(("backend", "name"), RUNS)
def test_attention_stays_inside_its_tensors(backend, device, name):
    if name.startswith("mla") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    call = Call((FOR_BOTH | FOR_TRITON | FOR_CUDA)[name], device, oracle_device="cpu")
    for argument in ("seq_lens", "block_table", "cu_seqlens_q", "cu_seqlens_k"):
        if argument not in call.arguments:
            continue
        for value in (-7, 5000, 2**31 - 1):
            bad = call.arguments[argument].to("cpu", copy=True)
            bad[1:3] = value
            result = call.launch(backend, **{argument: bad.to(device)})
            if not argument.startswith("cu_seqlens"):
                call.assert_right(*result, spoiled=(1, 2), note=f"{argument}[1:3] = {value}:")
    call.assert_right(*call.launch(backend))


@pytest.mark.parametrize("queries", [384, 20], ids=["whole", "padded"])
def test_a_lone_chunk_stays_inside_its_tensors(device, queries):
    case = replace(PAGED, q_lens=(queries,), k_lens=(400,), margins=(0, 384 - queries), group=1, kv_heads=196)
    call = Call(case, device, oracle_device="cpu")
    call.assert_right(*call.launch("cuda"))


@pytest.mark.parametrize(
    ("backend", "head_sizes", "dropout_p", "batch_invariant"),
    [
        ("triton", (40, 56), 0.0, True),
        ("triton", (40, 56), 0.3, False),
        ("cuda", (64, 64), 0.0, False),
        ("cuda", (80, 80), 0.0, True),
        ("cuda", (192, 128), 0.0, False),
        ("cuda", (7, 33), 0.3, False),
    ],
)
def test_backward_stays_inside_its_tensors(device, backend, head_sizes, dropout_p, batch_invariant):
    """Without `batch_invariant`, each block of keys is split."""
    case = Case("prefill", (0, 301, 270), (5, 170, 33), margins=(3, 0), group=8, batch_invariant=batch_invariant)
    call = Training(replace(case, causal=False, head_sizes=head_sizes), device, dropout_p, oracle_device="cpu")
    for argument in ("cu_seqlens_q", "cu_seqlens_k"):
        for value in (-7, 2**31 - 1):
            bad = call.arguments[argument].to("cpu", copy=True)
            bad[1:3] = value
            call.differentiate(backend, **{argument: bad.to(device)})
    call.assert_gradients_right(call.differentiate(backend))


@pytest.mark.parametrize(("keys", "dims"), [(131, "bhqk"), (144, "bk")])
@pytest.mark.parametrize("backend", ["triton", "auto"])
def test_a_mask_is_read_inside_its_bounds(device, backend, keys, dims):
    case = Case("prefill", (70, 70), (keys, keys), "dense", group=3, attn_mask="random", mask_dtype=torch.float16)
    call = Training(replace(case, causal=False, mask_dims=dims), device, oracle_device="cpu")
    call.assert_gradients_right(call.differentiate(backend))


ENDS_MID_CHUNK = Case("prefill", (133,) * 2, (141,) * 2, "dense", group=2, causal=False, attn_mask="random")
HIDING = {
    "bool": replace(ENDS_MID_CHUNK, sinks=torch.float32),
    "one_row": replace(ENDS_MID_CHUNK, mask_dims="k", mask_dtype=torch.float16),
    "float32": replace(ENDS_MID_CHUNK, mask_dtype=torch.float32, mask_lowest=True, softcap=2.0),
    "key_ranges": Case("prefill", (0, 301, 270), (5, 170, 330), margins=(3, 0), key_ranges="wild"),
}


@pytest.mark.parametrize("name", HIDING)
def test_backward_kernel_stays_inside_its_masks(device, name):
    call = Training(HIDING[name], device, oracle_device="cpu", to_mask=False)
    out, lse = (t.to(device) for t in Training(HIDING[name], "cpu").launch("torch"))

    def differentiate(**changes):
        return torch.ops.attn._prefill_backward(*call.given, out, lse, **call.arguments | changes, backend="cuda")

    for argument in call.arguments.keys() & {"cu_seqlens_q", "cu_seqlens_k"}:
        for value in (-7, 2**31 - 1):
            bad = call.arguments[argument].to("cpu", copy=True)
            bad[1:3] = value
            differentiate(**{argument: bad.to(device)})
    call.assert_gradients_right((out, *differentiate()[: len(call.names)]))


@pytest.mark.parametrize("older_layout", [False, True])
def test_write_cache_stays_inside_its_tensors(device, older_layout):
    dtype = torch.float8_e4m3fn if older_layout else torch.float16
    blank = torch.zeros(3, 16, 3, 80, dtype=dtype)
    k_cache = lay_out(*((blank.view(3, 16, 3, 5, 16), "x_packed") if older_layout else (blank, "contiguous")), device)
    v_cache = lay_out(blank, "transposed" if older_layout else "contiguous", device)
    rows = torch.ones(7, 3, 80, dtype=torch.float16).to(device)
    attn_ops.write_cache(
        rows, rows, k_cache, v_cache, torch.tensor([0, -1, 48, 2**31 - 1, 2**40, -(2**40), 47]).to(device)
    )
    for cache in (k_cache, v_cache):
        assert cache.cpu().float().reshape(48, -1).mean(1).tolist() == [1] + [0] * 46 + [1]


@pytest.mark.parametrize("dim", [80, 6])
def test_append_stays_inside_its_tensors(device, dim):
    rows, tables = torch.ones(6, 3, dim, dtype=torch.float16).to(device), torch.ones(2, 9, dim // 2).to(device)
    cache, wild = torch.zeros(3, 4, 3, dim, dtype=torch.float16).to(device), [2**31 - 1, 2**40, -(2**63), 2**63 - 1]
    lengths, table = torch.tensor([7, 0, *wild]).to(device), torch.tensor([[0, 2], [3, 0], *[wild[:2]] * 4]).to(device)
    for offsets in (None, torch.tensor([0, 1, 2, *wild]).to(device)):
        attn_ops.append(rows, rows, None, cache, None, *tables, seq_lens=lengths, block_table=table, cu_seqlens=offsets)
        assert cache.cpu().view(12, -1).any(1).tolist() == [False] * 11 + [True]


def test_merge_stays_inside_its_tensors(device):
    out, lse = torch.ones(7, 3, 80, dtype=torch.float16).to(device), torch.zeros(7, 3).to(device)
    assert (attn_ops.merge(out, lse, out, lse)[0].cpu() == 1).all()

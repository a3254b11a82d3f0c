"""Small inputs with known answers, each for a kind of fault that attention libraries have shipped."""

import math

import pytest
import torch
from support.backends import FP8_DTYPES, skip_if_interpreted
from support.cases import Call, Case
from support.probe import DIM, Probe, assert_reads


@pytest.fixture
def probe(backend, device):
    return Probe(backend, device)


@pytest.fixture
def probes(backend, device):
    """Few rows and many, for the cuda backend's two kernels. Triton's tiles differ, but not its code."""
    return [Probe(backend, device, heads) for heads in ((1, 40) if backend == "cuda" else (1,))]


def test_the_causal_diagonal_ends_at_the_last_key(probes):
    for probe in probes:
        assert_reads(probe.run("prefill", probe.queries(1, 2), *probe.dense_keys(5)), [2.5, 3], [4, 5])
        result = probe.run("prefill", probe.queries(1, 5), *probe.dense_keys(2))
        assert_reads(result, [0, 0, 0, 1, 1.5], [0, 0, 0, 1, 2])


def test_zero_q_positions_align_the_diagonal_top_left(probes):
    for probe in probes:
        result = probe.run("prefill", probe.queries(1, 2), *probe.dense_keys(5), q_positions=probe.index([0]))
        assert_reads(result, [1, 1.5], [1, 2])


def test_right_padding_does_not_move_the_diagonal(probes):
    for probe in probes:
        keys = probe.dense_keys(5, capacity=8)
        result = probe.run("prefill", probe.queries(1, 8), *keys, seq_ends=probe.index([5]))
        assert_reads(result, [1, 1.5, 2, 2.5, 3, 3, 3, 3], [1, 2, 3, 4, 5, 5, 5, 5])


def test_a_window_holds_one_key_more_than_window_left(probes):
    for probe in probes:
        result = probe.run("decode", probe.queries(1), *probe.dense_keys(10), probe.index([10]), window_left=3)
        assert_reads(result, [8.5], [4])


def test_garbage_past_the_end_is_ignored(probes):
    for probe in probes:
        table = probe.index([[2, 0, -1, 2147483647]])
        result = probe.run("paged", probe.queries(1), *probe.paged_keys(17, 16, [2, 0]), table, probe.index([17]))
        assert_reads(result, [9], [17])


def test_garbage_behind_the_window_is_ignored(probes):
    for probe in probes:
        k, v = probe.dense_keys(44, capacity=48)
        k[:, :36] = v[:, :36] = torch.nan
        q, lengths = probe.queries(1), probe.index([44])
        assert_reads(probe.run("decode", q, k, v, lengths, window_left=7), [40.5], [8])
        k, v, table = k.view(3, 16, 1, DIM), v.view(3, 16, 1, DIM), probe.index([[-1, 2147483647, 2]])
        assert_reads(probe.run("paged", q, k, v, table, lengths, window_left=7), [40.5], [8])


def test_a_neighbours_nan_stays_with_it(probes):
    for probe in probes:
        q, (k, v) = probe.queries(8), probe.keys(3, 5)
        q[3:] = k[3:] = v[3:] = torch.nan
        out, lse = probe.run("prefill", q, k, v, probe.index([0, 3, 8]), causal=False)
        assert_reads((out[:3], lse[:3]), [2, 2, 2], [3, 3, 3])


@pytest.mark.parametrize("page_size", [1, 16, 48, 256])
def test_page_sizes(probes, page_size):
    length = 2 * page_size + 1
    for probe in probes:
        caches, table = probe.paged_keys(length, page_size, [3, 0, 2]), probe.index([[3, 0, 2]])
        result = probe.run("paged", probe.queries(1), *caches, table, probe.index([length]))
        assert_reads(result, [page_size + 1], [length])
        case = Case("paged", (1,), (length,), "single", group=probe.heads, page_size=page_size)
        Call(case, probe.device).check(probe.backend)


def test_sequences_may_share_pages(probes):
    for probe in probes:
        table = probe.index([[2, 0], [2, 0], [2, 2]])
        result = probe.run(
            "paged", probe.queries(3), *probe.paged_keys(17, 16, [2, 0]), table, probe.index([17, 3, 32])
        )
        assert_reads(result, [9, 2, 8.5], [17, 3, 32])


@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (9, 3), (5, 1), (128, 1)])
def test_head_counts(backend, device, heads, kv_heads):
    Call(Case("paged", (1, 5, 2), (40, 37, 2), group=heads // kv_heads, kv_heads=kv_heads), device).check(backend)


@pytest.mark.parametrize(
    "head_sizes", [(40, 8), (80, 80), (96, 96), (120, 120), (256, 256), (192, 128), (576, 512)], ids=str
)
def test_head_sizes(backend, device, head_sizes):
    call = Call(Case("paged", (1, 20), (40, 37), group=2, kv_heads=2, head_sizes=head_sizes), device)
    if backend != "cuda" or head_sizes != (576, 512):  # where its values are no view of its keys
        call.check(backend)
    else:
        with pytest.raises(NotImplementedError, match="head size"):
            call.run(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("head_sizes", [(1, 1), (7, 33), (40, 40), (72, 72), (100, 100), (72, 256), (250, 8)], ids=str)
def test_prefill_on_cuda_takes_any_head_size(head_sizes):
    whole = Case("prefill", (300, 300), (333, 333), "dense", group=2, head_sizes=head_sizes)
    split = Case("prefill", (1, 70), (9000, 333), group=2, head_sizes=head_sizes, margins=(1, 2))
    for case in (whole, split):
        Call(case, "cuda").check("cuda")


def test_empty_sequences_between_others(probes):
    for probe in probes:
        offsets = probe.index([0, 0, 1, 1, 2]), probe.index([0, 0, 3, 3, 8])
        assert_reads(probe.run("prefill", probe.queries(2), *probe.keys(3, 5), *offsets), [2, 3], [3, 5])


@pytest.mark.parametrize(
    ("op", "q_form"),
    [("prefill", "dense"), ("prefill", "packed"), ("decode", "single"), ("paged", "dense"), ("paged", "packed")],
)
def test_an_empty_batch_gives_an_empty_result(backend, device, op, q_form):
    out, lse = Call(Case(op, (), (), q_form, spare_pages=1), device).run(backend)
    assert out.shape[0] == lse.shape[0] == 0
    assert out.shape[-2:] == (1, DIM)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case("prefill", (), (), margins=(2, 1)), id="no_sequences"),
        pytest.param(Case("prefill", (3, 3), (0, 0), "dense"), id="no_keys"),
        pytest.param(Case("paged", (1, 1), (0, 0), "single"), id="no_table_columns"),
        pytest.param(Case("paged", (0, 0), (5, 0), margins=(2, 40), sinks=torch.float32), id="no_queries"),
        pytest.param(Case("paged", (1, 30), (0, 0), spare_pages=300, sinks=torch.float32), id="zero_lengths"),
    ],
)
def test_rows_without_keys_give_zero_and_the_sink(backend, device, case):
    Call(case, device).check(backend)


@pytest.mark.parametrize("length", [3, 2000])
def test_huge_scores_keep_their_weights(probes, length):
    for probe in probes:
        k, v = probe.dense_keys(length, capacity=4096)
        result = probe.run("decode", probe.queries(1) + 1024, k * -1024, v, probe.index([length]))
        assert_reads(result, [(length + 1) / 2])
        torch.testing.assert_close(result[1], torch.full_like(result[1], -(2.0**23)), rtol=2e-6, atol=0)


@pytest.mark.parametrize(("length", "sink", "wanted"), [(3, 0.0, 1.5), (2000, math.log(2000), 500.25)])
def test_a_sink_is_counted_once(probes, length, sink, wanted):
    for probe in probes:
        sinks = torch.full((probe.heads,), sink, device=probe.device)
        caches = probe.dense_keys(length, capacity=4096)
        result = probe.run("decode", probe.queries(1), *caches, probe.index([length]), sinks=sinks)
        assert_reads(result, [wanted], [length + math.exp(sink)])


@pytest.mark.parametrize("fp8", FP8_DTYPES, ids=str)
def test_each_fp8_scale_goes_with_its_own_cache(probe, fp8):
    _, counts = probe.dense_keys(2, capacity=16)
    k, v = (counts - 1).to(fp8), (2 * counts).to(fp8)
    scales = {"k_scale": probe.index([0.25], torch.float32), "v_scale": probe.index([0.5], torch.float32)}
    assert_reads(probe.run("decode", probe.queries(1) + 1, k, v, probe.index([2]), **scales), [1.8808])


@pytest.mark.parametrize("stored", [torch.float16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("batch_invariant", [False, True], ids=["default", "batch_invariant"])
def test_long_sums_do_not_drift(backend, probes, stored, batch_invariant):
    skip_if_interpreted(backend, "this takes too long")
    for probe in probes:
        cache = probe.full((1, 131072, 1, DIM), 1.125).to(stored)
        lengths = probe.index([131072])
        result = probe.run("decode", probe.queries(1), cache, cache, lengths, batch_invariant=batch_invariant)
        assert_reads(result, [1.125], [131072])
        assert (result[0] == 1.125).all()


def test_int64_lengths_are_not_read_as_int32(probes):
    for probe in probes:
        result = probe.run("decode", probe.queries(2), *probe.dense_keys(3, 5), probe.index([3, 5], torch.int64))
        assert_reads(result, [2, 3], [3, 5])


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_bounds_and_positions_far_outside_the_keys(backend, device, index_dtype):
    far = 2**31 - 1 if index_dtype == torch.int32 else 2**32 + 3
    case = Case(
        "prefill",
        q_lens=(2, 20) * 6,
        k_lens=(30,) * 12,
        seq_starts=(far, far, -far, -far) + (0,) * 8,
        seq_ends=(30,) * 4 + (far, far, -far, -far) + (30,) * 4,
        q_positions=(10,) * 8 + (far, far, -far, -far),
        index_dtype=index_dtype,
    )
    Call(case, device).check(backend)


def test_a_draft_rows_window_starts_from_its_depth(probe):
    # Keys 6 to 8 are a root and its two children; the fourth entry is beyond Sq and must not count.
    tree = probe.index([[[1, 0, 0, 1], [1, 1, 0, 1], [1, 0, 1, 1]]], torch.bool)
    caches, lengths = probe.dense_keys(9), probe.index([9])
    result = probe.run("decode", probe.queries(1, 3), *caches, lengths, draft_mask=tree, window_left=2)
    assert_reads(result, [(5 + 6 + 7) / 3, (6 + 7 + 8) / 3, (6 + 7 + 9) / 3], [3, 3, 3])


@pytest.mark.parametrize("q_len", [3, 40])
def test_a_live_nan_spoils_just_the_rows_that_meet_it(backend, device, q_len):
    q, k, v = torch.ones(3, 1, q_len, 1, 64, dtype=torch.float16, device=device)
    q[0, 1, 0, 5] = torch.nan
    out = torch.ops.attn.prefill(q, k, v, backend=backend)
    assert out.isnan().any(-1).flatten().tolist() == [row == 1 for row in range(q_len)]
    assert torch.ops.attn.prefill(k, q.roll(-1, 1), v, backend=backend).isnan().all()  # as the first key, every row


@pytest.mark.parametrize("q_len", [1, 40])
def test_the_largest_sink_takes_all_the_weight(backend, device, q_len):
    q, k, v = torch.ones(3, 1, q_len, 1, 64, dtype=torch.float16, device=device)
    sinks = torch.tensor([3e38], device=device)
    out, lse = torch.ops.attn.prefill_with_lse(q, k, v, sinks=sinks, backend=backend)
    assert not out.any()
    torch.testing.assert_close(lse, sinks.expand_as(lse))

"""A captured CUDA graph holds addresses, and no lengths."""

import pytest
import torch
from support.accuracy import assert_same_bits
from support.backends import capture, on_gpu_kernels, run_python
from support.cases import Call, Case
from support.probe import DIM, Probe, assert_reads

import attn_ops


def replay_at_other_lengths(backend, device):
    for heads in (1, 40) if backend == "cuda" else (1,):
        probe = Probe(backend, device, heads)
        pages = list(range(256))[::-1]
        arguments = probe.queries(1), *probe.paged_keys(2000, 16, pages), probe.index([pages]), probe.index([0])
        replay = capture(lambda arguments=arguments: attn_ops.paged_with_lse(*arguments, backend=backend))
        for length, wanted in ((2000, 1000.5), (17, 9), (0, 0)):
            arguments[-1].fill_(length)
            assert_reads(replay(), [wanted], [length])


@on_gpu_kernels
def test_the_first_call_ever_may_be_a_capture_at_length_0(backend, tmp_path):
    code = "import sys; from ops import test_graphs; test_graphs.replay_at_other_lengths(sys.argv[1], 'cuda')"
    run_python(code, backend, ATTN_OPS_CACHE_DIR=str(tmp_path / "cuda"), TRITON_CACHE_DIR=str(tmp_path / "triton"))


@on_gpu_kernels
def test_padding_in_a_graphs_batch_is_harmless(backend, device, monkeypatch):
    monkeypatch.setenv("ATTN_OPS_BACKEND", backend)
    probe = Probe(backend, device)
    q, k, v = probe.queries(4), probe.full((4, 1, DIM), 1.0), probe.full((4, 1, DIM), 0.0)
    caches = probe.dense_keys(16, 2, 0, 0, capacity=32)
    lengths, slots = probe.index([0] * 4), probe.index([-1] * 4)

    def step():
        attn_ops.write_cache(k, v, *caches, slots)
        return attn_ops.decode_with_lse(q, *caches, lengths)

    replay = capture(step)
    q[2:] = torch.nan
    v[0], v[1] = 17, 3
    lengths.copy_(probe.index([17, 3, 0, 0]))
    slots.copy_(probe.index([16, 32 + 2, -1, -1]))
    assert_reads(replay(), [9, 2, 0, 0], [17, 3, 0, 0])
    assert_same_bits(caches, probe.dense_keys(17, 3, 0, 0, capacity=32))


@on_gpu_kernels
def test_one_graph_serves_any_mix_of_prefill_and_decode(backend, device):
    model = {"group": 4, "kv_heads": 2, "head_sizes": (128, 128), "dtype": torch.bfloat16}
    call = Call(Case("paged", (300, 0, 0, 0), (3000, 500, 200, 40), **model), device)
    offsets, lengths = call.arguments["cu_seqlens_q"].zero_(), call.arguments["seq_lens"].zero_()
    replay = capture(lambda: call.launch(backend))
    for q_offsets, k_lens in (
        ([0, 1, 2, 3, 4], [3000, 500, 200, 40]),
        ([0, 300, 300, 300, 300], [300, 0, 0, 0]),
        ([0, 20, 21, 221, 225], [2999, 1, 200, 33]),
        ([0, 0, 0, 0, 0], [0, 0, 0, 0]),
    ):
        offsets.copy_(torch.tensor(q_offsets))
        lengths.copy_(torch.tensor(k_lens))
        assert_same_bits(replay(), call.run(backend), f"offsets {q_offsets}, lengths {k_lens}")


@on_gpu_kernels
def test_checking_values_does_not_break_a_capture(backend, device, monkeypatch):
    monkeypatch.setenv("ATTN_OPS_CHECK", "1")
    call = Call(Case("paged", (1,), (17,), "single"), device)
    call.assert_right(*capture(lambda: call.launch(backend))())


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_the_torch_backend_refuses_capture(device):
    call = Call(Case("paged", (1,), (17,), "single"), device)
    with pytest.raises(NotImplementedError, match="CUDA graph"):
        capture(lambda: call.launch("torch"))

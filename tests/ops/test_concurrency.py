"""Streams, threads, graphs and GPUs share nothing."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support.accuracy import assert_same_bits
from support.backends import HAS_GPU, capture, on_gpu_kernels, skip_if_interpreted
from support.cases import Call, Case

import attn_ops

LLAMA = Case("paged", (), (), group=4, kv_heads=2, head_sizes=(128, 128), dtype=torch.bfloat16)
# Each needs scratch of some kind.
CASES = {
    "split_decode": replace(LLAMA, q_lens=(1, 1), k_lens=(3000, 700)),
    "split_chunk": replace(LLAMA, q_lens=(40, 1), k_lens=(3000, 700)),
    "many_tiles": replace(LLAMA, q_lens=(200,) * 30, k_lens=(200,) * 30),
}


class Caller:
    """Repeats one call, and counts the results that differ from the first without waiting for any."""

    def __init__(self, case, backend, device):
        self.call, self.backend = Call(case, device), backend
        self.alone = self.call.launch(backend)[0]
        self.wrong = torch.zeros((), dtype=torch.int64, device=device)
        self.stream = torch.cuda.Stream() if HAS_GPU else None
        self.repeat(1)  # loading a kernel waits for the GPU, so it must not happen later
        if HAS_GPU:
            torch.cuda.synchronize()

    def repeat(self, times):
        if HAS_GPU:
            self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for _ in range(times):
                self.wrong += (self.call.launch(self.backend)[0] != self.alone).any()

    def wrong_results(self):
        if HAS_GPU:
            self.stream.synchronize()
        return self.wrong.item()


def two_callers(case, backend, device):
    return [Caller(replace(case, seed=seed), backend, device) for seed in (0, 1)]


@on_gpu_kernels
@pytest.mark.parametrize("name", CASES)
def test_two_streams_each_get_their_own_result(backend, device, name):
    callers = two_callers(CASES[name], backend, device)
    torch.cuda._sleep(10**8)  # both streams queue up behind this, and then really do run at once
    for _ in range(100):
        for caller in callers:
            caller.repeat(1)
    assert [caller.wrong_results() for caller in callers] == [0, 0]


def test_two_threads_each_get_their_own_result(backend, device):
    skip_if_interpreted(backend, "threads share state")
    case = replace(CASES["split_chunk"], k_lens=(90, 20)) if backend == "torch" else CASES["split_chunk"]
    callers = two_callers(case, backend, device)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda caller: caller.repeat(100), callers))
    assert [caller.wrong_results() for caller in callers] == [0, 0]


@on_gpu_kernels
@pytest.mark.parametrize("name", CASES)
def test_two_graphs_replayed_in_turn(backend, device, name):
    calls = [Call(replace(CASES[name], seed=seed), device) for seed in (0, 1)]
    eager = [call.run(backend) for call in calls]
    replays = [capture(lambda call=call: call.launch(backend)) for call in calls]
    for _ in range(3):
        results = [replay() for replay in replays]
        for result, wanted in zip(results, eager, strict=True):
            assert_same_bits(result, wanted)
            result[0].fill_(torch.nan)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_runs_on_its_tensors_gpu(process_backend):
    for number in (0, 1):
        with torch.cuda.device(1 - number):
            call = Call(CASES["split_chunk"], torch.device("cuda", number))
            caches = [call.arguments[name].fill_(torch.nan) for name in ("k_cache", "v_cache")]
            attn_ops.write_cache(call.k.to(call.device), call.v.to(call.device), *caches, call.slots.to(call.device))
            out, lse = call.run(process_backend)
            call.assert_right(*attn_ops.merge(out, lse, out, torch.full_like(lse, -torch.inf)))
            assert torch.cuda.current_device() == 1 - number

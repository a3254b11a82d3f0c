"""The instruments: GPU time, host time and scratch memory."""

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from statistics import median
from typing import TypeVar

import torch
from torch import Tensor

Call = Callable[[], Tensor]
Key = TypeVar("Key")

REST_SECONDS = 0.03  # before each turn, so that nobody inherits clocks that the one before had throttled
HOST_CALLS = 100  # few enough that the launch queue never fills


@cache
def _hidden_state() -> Tensor:
    return torch.zeros(64 * 1024, device="cuda")


def _spacer() -> None:
    """Stands for the model's other kernels. Back to back, calls would overlap by PDL as they never do in a model."""
    _hidden_state().add_(1)


class GraphTimer:
    """Calls in one CUDA graph, each followed by a small kernel: all the kernels are timed, and none of the Python."""

    def __init__(self, calls: Sequence[Call], repeats: int, spaced: bool = True) -> None:
        spacer = _spacer if spaced else lambda: None
        self.calls = list(calls) * repeats  # holding them holds the tensors that the graph reads
        for call in calls:
            call()
        spacer()
        self.graph = torch.cuda.CUDAGraph()
        gc.disable()  # collecting an older graph in the middle of a capture would break it
        try:
            with torch.cuda.graph(self.graph):
                for call in self.calls[:-1]:  # each output is dropped at once, so the next call reuses its memory
                    call()
                    spacer()
                self.out = self.calls[-1]()
                spacer()
        finally:
            gc.enable()

    def result(self) -> Tensor:
        """The last call's output from a replay, with NaN wherever the replay wrote nothing."""
        self.out.fill_(torch.nan)
        self.graph.replay()
        return self.out

    def microseconds(self) -> float:
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        time.sleep(REST_SECONDS)
        self.graph.replay()  # the timed replay is queued while this one runs
        before.record()
        self.graph.replay()
        after.record()
        after.synchronize()
        return 1000 * before.elapsed_time(after) / len(self.calls)


class HostTimer:
    """The time until an eager call returns, without waiting for its kernels."""

    def __init__(self, call: Call) -> None:
        self.call = call

    @torch.inference_mode()
    def result(self) -> Tensor:
        return self.call()

    @torch.inference_mode()
    def microseconds(self) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            self.call()
        return 1e6 * (time.perf_counter() - start) / HOST_CALLS


def take_turns(
    timers: Mapping[Key, GraphTimer | HostTimer],
    rounds: int,
    watch: Callable[[Key], AbstractContextManager[object]] = nullcontext,
) -> dict[Key, float]:
    """Median microseconds a call. Every timer runs in every round, so drift in the card's speed falls on all alike."""
    samples: dict[Key, list[float]] = {key: [] for key in timers}
    for _ in range(rounds):
        for key, timer in timers.items():
            with watch(key):
                samples[key].append(timer.microseconds())
    return {key: median(times) for key, times in samples.items()}


def scratch_bytes(call: Call) -> int:
    """The most memory that a call holds at once, its output aside, before the allocator's rounding."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - out.nbytes

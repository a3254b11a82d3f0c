"""`write_cache` and `merge`, on the CUDA kernels beside the Triton ones.

Run `python -m benchmarks.small_ops`. It prints GPU microseconds a call as a Markdown table.
"""

import os
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor

import attn_ops
from benchmarks.timing import Call, GraphTimer, take_turns

REPEATS, ROUNDS = 20, 5
PAGES, PAGE_SIZE, HEADS, KV_HEADS, DIM = 1024, 16, 32, 8, 128


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def write(tokens: int, stored: torch.dtype = torch.bfloat16) -> Call:
    k, v = _normal(2, tokens, KV_HEADS, DIM)
    caches = _normal(2, PAGES, PAGE_SIZE, KV_HEADS, DIM, dtype=stored)
    slots = torch.randperm(PAGES * PAGE_SIZE, device="cuda")[:tokens]

    def call() -> Tensor:
        attn_ops.write_cache(k, v, caches[0], caches[1], slots)
        return caches

    return call


def merge(tokens: int) -> Call:
    outs, lses = _normal(2, tokens, HEADS, DIM), _normal(2, tokens, HEADS, dtype=torch.float32)
    return lambda: attn_ops.merge(outs[0], lses[0], outs[1], lses[1])[0]


WORKLOADS: dict[str, Callable[[int], Call]] = {
    "`write_cache`": write,
    "`write_cache`, to fp8": partial(write, stored=torch.float8_e4m3fn),
    "`merge`": merge,
}


def main() -> None:
    print(f"{torch.cuda.get_device_name()}. GPU time of a call and of the small kernel that follows it.\n")
    print("| op | tokens | cuda | triton |\n|---|--:|--:|--:|")
    for name, make in WORKLOADS.items():
        for tokens in (1, 256, 8192):
            timers = {}
            for backend in ("cuda", "triton"):
                torch.manual_seed(0)
                with patch.dict(os.environ, ATTN_OPS_BACKEND=backend):
                    timers[backend] = GraphTimer([make(tokens)], REPEATS)
            cuda, triton = take_turns(timers, ROUNDS).values()
            torch.testing.assert_close(*(timer.out.to(torch.bfloat16) for timer in timers.values()))
            print(f"| {name} | {tokens:,} | {cuda:.1f} µs | {triton:.1f} µs |")


if __name__ == "__main__":
    main()

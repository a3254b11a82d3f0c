"""The most that this card does: a bare read for decode, and a matrix product for prefill."""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.timing import GraphTimer, take_turns
from benchmarks.worker import Watch

BLOCK = 8192
READ_ELEMENTS = 2**28  # 1 GiB of float32
MATRIX_SIZE = 8192


@triton.jit
def _read_kernel(source: tl.tensor, sums: tl.tensor, block: tl.constexpr) -> None:
    program = tl.program_id(0)
    tl.store(sums + program, tl.sum(tl.load(source + program * block + tl.arange(0, block))))


def read(source: Tensor) -> Tensor:
    """The sum of each block: just enough output that no load can be dropped."""
    sums = source.new_empty(len(source) // BLOCK)
    _read_kernel[(len(sums),)](source, sums, BLOCK, num_warps=8)
    return sums


def measure_ceilings(device: str = "cuda", watch: Watch = nullcontext) -> tuple[float, float]:
    """GB/s read, and bf16 TFLOP/s. The data is random, as zeros draw less power and so run faster."""
    source = torch.randn(READ_ELEMENTS, device=device)
    left, right = torch.randn(2, MATRIX_SIZE, MATRIX_SIZE, dtype=torch.bfloat16, device=device)
    timers = {
        "read": GraphTimer([lambda: read(source)], 8, spaced=False),
        "matmul": GraphTimer([lambda: left @ right.T], 4, spaced=False),
    }
    microseconds = take_turns(timers, rounds=7, watch=watch)
    return source.nbytes / microseconds["read"] / 1e3, 2 * MATRIX_SIZE**3 / microseconds["matmul"] / 1e6

"""What each backend takes. Tests ask for nothing else, so any NotImplementedError is a failure."""

import gc
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support.layouts import ALIGNED_LAYOUTS, LAYOUTS

HAS_GPU = torch.cuda.is_available()
HALVES = (torch.float16, torch.bfloat16)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)

TUNED_HEAD_SIZES = ((64, 64), (128, 128), (80, 80), (256, 256), (96, 96), (192, 128), (112, 112), (192, 192))
RARER_HEAD_SIZES = tuple((dim, dim) for dim in (144, 160, 176, 208, 224, 240))
OTHER_HEAD_SIZES = ((576, 512), (1, 1), (120, 120), (7, 33), (40, 8), (320, 320))


class Takes(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    head_sizes: tuple[tuple[int, int], ...]  # (D, Dv); a sample, for a backend that takes them all
    cache_layouts: tuple[str, ...]  # besides x-packed keys and transposed values
    any_packing: bool  # if not, x is 16 bytes, and transposed values need a page size that is a multiple of 8
    largest_float32_head: int = 576
    mask_dtypes: tuple[torch.dtype, ...] = (torch.bool, *HALVES, torch.float32, torch.float64)
    any_mask_strides: bool = True  # if not, a mask's keys are contiguous
    more_for_prefill: tuple[tuple[int, int], ...] = ()  # head sizes

    def takes_mask(self, case):
        contiguous = "k" in case.mask_dims and case.mask_layout not in ("every_other", "reversed")
        return case.mask_dtype in self.mask_dtypes and (self.any_mask_strides or contiguous)


TAKES = {
    "torch": Takes((*HALVES, torch.float32, torch.float64), TUNED_HEAD_SIZES + OTHER_HEAD_SIZES, LAYOUTS, True),
    "triton": Takes((*HALVES, torch.float32), TUNED_HEAD_SIZES + OTHER_HEAD_SIZES, LAYOUTS, True, 256),
    "cuda": Takes(
        HALVES,
        TUNED_HEAD_SIZES,
        ALIGNED_LAYOUTS,
        False,
        mask_dtypes=(torch.bool, *HALVES, torch.float32),
        any_mask_strides=False,
        more_for_prefill=((40, 40), (7, 33), (100, 100), (72, 256), (200, 8)),
    ),
}


def interpreted(backend):
    """Triton's interpreter is slow, and gets bf16 dots and casts down to bf16 or fp8 wrong."""
    return backend == "triton" and not HAS_GPU


def dtypes_of(backend, head_size=64):
    takes = TAKES[backend]
    return tuple(
        dtype
        for dtype in takes.dtypes
        if not (dtype == torch.float32 and head_size > takes.largest_float32_head)
        and not (dtype == torch.bfloat16 and interpreted(backend))
    )


def skip_if_interpreted(backend, why):
    if interpreted(backend):
        pytest.skip(f"needs a CUDA GPU: in Triton's interpreter, {why}")


on_gpu_kernels = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=pytest.mark.gpu) for name in ("triton", "cuda")]
)


def capture(step):
    """Captures `step` in a CUDA graph, with no warm-up. Returns a function that replays it and gives its result."""
    gc.collect()  # freeing an old graph during a capture would break it
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay(inputs=step):  # the graph holds only addresses, so the step must keep its tensors alive
        graph.replay()
        return result

    return replay


def extra_bytes(call):
    """The most memory that the call holds at once, beyond its results. It must keep none."""
    gc.collect()  # or else other tests' garbage might be freed during the call
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = call()
    stats, returned = torch.cuda.memory_stats(), sum(t.nbytes for t in tree_leaves(results))
    assert stats["requested_bytes.all.current"] <= before + returned
    return stats["requested_bytes.all.peak"] - before - returned


def run_python(code, *arguments, **environment):
    """Runs `code` in a new process that can import attn_ops and these tests' modules."""
    tests = Path(__file__).parents[1]
    path = os.pathsep.join(filter(None, [str(tests.parent), str(tests), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | environment
    done = subprocess.run([sys.executable, "-c", code, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

"""Runs a plan. This is the part of the backend that every call pays for."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from attn_ops._backends.cuda import driver, params
from attn_ops._backends.cuda.compiler import load_kernel
from attn_ops._backends.cuda.configs import Gpu
from attn_ops._backends.cuda.layouts import has_aligned_rows
from attn_ops._backends.cuda.plan import make_plan
from attn_ops._problem import Launch, Problem

STRUCT_PADDING = bytes(64)  # the driver reads a struct up to its alignment


@cache
def gpu_of(device: int) -> Gpu:
    card: Any = torch.cuda.get_device_properties(device)
    return Gpu(
        (card.major, card.minor), card.multi_processor_count, card.shared_memory_per_block_optin, card.L2_cache_size
    )


def _prepare_aligned(p: Problem) -> Launch:
    index = p.q.device.index
    gpu = gpu_of(index)
    steps, scratch_bytes = make_plan(p, gpu)
    scratch_elements, pack_tensors = scratch_bytes // p.q.element_size(), params.tensor_packer(p)
    layout, context = bytes(params.describe_layout(p)), driver.primary_context(index)
    starts = []
    for step in steps:
        function = load_kernel(step.build, step.kernel, index, gpu.arch)
        threads, shared_bytes = step.build.threads // step.shrink, step.build.shared_bytes // step.shrink
        start = driver.launcher(function, step.grid, threads, shared_bytes, early=gpu.capability >= (9, 0))
        starts.append((start, step.maps, layout + bytes(step.schedule) + STRUCT_PADDING))

    def launch(p: Problem, out: Tensor, lse: Tensor | None) -> None:
        if driver.current_context() != context:  # another GPU is current, or the thread is new and has no context
            with driver.made_current(index):
                return launch(p, out, lse)
        scratch = p.q.new_empty(scratch_elements) if scratch_elements else None
        tensors = pack_tensors(
            p, out.data_ptr(), 0 if lse is None else lse.data_ptr(), 0 if scratch is None else scratch.data_ptr()
        )
        stream = torch._C._cuda_getCurrentRawStream(index)
        for start, shapes, fixed in starts:
            maps = b"".join(map(driver.tensor_map, shapes, map(Tensor.data_ptr, (p.q, p.k, p.v)))) if shapes else b""
            start(stream, maps + tensors + fixed)

    return launch


def _unreadable(p: Problem) -> list[str]:
    """The tensors that the kernels reach through a copy. A cache is never among them."""
    names = ("q", "k", "v", "out") if p.op == "prefill" else ("q", "out")
    misaligned = [name for name in names if (t := getattr(p, name)) is not None and not has_aligned_rows(t)]
    return misaligned + ["sinks"] * (p.sinks is not None and p.sinks.element_size() == 1)


def _with_copies(p: Problem, names: list[str]) -> Problem:
    def copy(name: str) -> Tensor:
        dtype = torch.float32 if name == "sinks" else p.q.dtype
        return getattr(p, name).to(dtype, memory_format=torch.contiguous_format, copy=True)

    copies: dict[str, Any] = {name: copy(name) for name in names}
    return p.replace(**copies)


def prepare(p: Problem) -> Launch:
    names = _unreadable(p)
    launch = _prepare_aligned(_with_copies(p, names))

    def launch_with_copies(p: Problem, out: Tensor, lse: Tensor | None) -> None:
        p = _with_copies(p, names)
        launch(p, out if p.out is None else p.out, lse)
        if p.out is not None and p.out is not out:
            out.copy_(p.out)

    return launch_with_copies if names else launch

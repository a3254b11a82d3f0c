"""Runs an attention call's plan. This is the part of the backend that every call pays for."""

from functools import partial
from typing import Any

from torch import Tensor

from attn_ops._allocation import allocator
from attn_ops._backends.cuda import driver
from attn_ops._backends.cuda.layouts import has_aligned_rows
from attn_ops._backends.cuda.loader import starter
from attn_ops._backends.cuda.plan import make_plan
from attn_ops._backends.cuda.problem import address_packer, describe_layout, exact_layout, inputs_of
from attn_ops._backends.cuda.tensor_maps import TensorMap
from attn_ops._backends.gpu import gpu_of
from attn_ops._backends.padding import new_aligned_rows
from attn_ops._problem import AddressLaunch, Fit, Launch, Problem
from attn_ops._torch_private import current_raw_stream

NO_MAP = bytes(128)


def _encoded(maps: list[TensorMap | None], addresses: tuple[int, ...]) -> bytes:
    return b"".join([driver.encode(m, addresses["qkv".index(m.tensor)]) if m else NO_MAP for m in maps])


def _prepare_aligned(outline: Problem) -> Fit:
    index = outline.q.device.index
    launches, scratch_bytes = make_plan(outline, gpu_of(index))
    new_scratch = allocator((scratch_bytes // outline.q.itemsize,), outline.q.dtype, outline.q.device)
    kernels = [(starter(each, index), each.maps, each.tail) for each in launches]
    outline_layout, inputs = describe_layout(outline), inputs_of(outline)
    pack = address_packer(inputs)

    def run(kernels: list[tuple], *addresses: int) -> None:
        scratch = new_scratch() if scratch_bytes else None
        tensors, stream = pack(*addresses, 0 if scratch is None else scratch.data_ptr()), current_raw_stream(index)
        for start, maps, fixed in kernels:
            start(stream, _encoded(maps, addresses) + tensors + fixed if maps else tensors + fixed)

    run_here = driver.in_context(index, run)

    def fit(p: Problem) -> Launch:
        layout = exact_layout(outline_layout, p)
        fitted = [(start, maps and [make and make(p) for make in maps], layout + tail) for start, maps, tail in kernels]
        return AddressLaunch(inputs, partial(run_here, fitted))

    return fit


def _unreadable(p: Problem) -> list[str]:
    """The tensors that the kernels reach through a copy. A cache is never among them."""
    names = ("q", "k", "v", "out") if p.op == "prefill" else ("q", "out")
    misaligned = {name for name in names if (t := getattr(p, name)) is not None and not has_aligned_rows(t)}
    if p.v_dim % 8:  # the kernels write whole chunks of 16 bytes
        misaligned.add("out")
    return [*misaligned] + ["sinks"] * (p.sinks is not None and p.sinks.element_size() == 1)


def _with_copies(p: Problem, names: list[str]) -> Problem:
    def copy(name: str) -> Tensor:
        if name == "out":
            return new_aligned_rows(p.q, p.out_shape)
        t = getattr(p, name)
        return t.float() if name == "sinks" else new_aligned_rows(t, t.shape).copy_(t)

    copies: dict[str, Any] = {name: copy(name) for name in names}
    return p.replace(**copies)


def prepare(outline: Problem) -> Fit:
    names = _unreadable(outline)
    fit = _prepare_aligned(_with_copies(outline, names))

    def launch_with_copies(launch: Launch, p: Problem, out: Tensor, lse: Tensor | None) -> None:
        p = _with_copies(p, names)
        launch(p, out if p.out is None else p.out, lse)
        if p.out is not None and p.out is not out:
            out.copy_(p.out)

    return (lambda p: partial(launch_with_copies, fit(_with_copies(p, names)))) if names else fit

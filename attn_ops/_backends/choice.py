"""The choice of backend, for every kind of call.

A backend is a module whose `KERNELS` maps each kind of call that it serves to a `Support`. Each is imported on first
use, so that importing attn_ops needs neither Triton nor CUDA.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import torch

from attn_ops._backends import empty
from attn_ops._backends.support import Support, unsupported
from attn_ops._problem import Call

FASTEST_FIRST = ("cuda", "triton", "torch")


def _kernels(name: str) -> dict[str, Support]:
    return import_module(f"{__package__}.{name}").KERNELS


def _installed(package: str) -> bool:
    parent = package.rpartition(".")[0]
    return (not parent or _installed(parent)) and find_spec(package) is not None


def decline(name: str, call: Call) -> str | None:
    """Why this backend cannot run the call. A feature that it lacks comes first, as that holds on any machine."""
    needed = {"cuda": ("cuda.core", "cuda.bindings"), "triton": ("triton",)}.get(name, ())
    if missing := [package for package in needed if not _installed(package)]:
        return f"{missing[0]} is not installed"
    if (support := _kernels(name).get(call.kind)) is None:
        return f"it has no {call.kind} kernel"
    if reason := unsupported(call, support.features):
        return reason
    if name == "cuda" and not (call.lead.is_cuda and torch.version.cuda):
        return f"it needs tensors on an NVIDIA GPU, and q is on {call.lead.device}"
    return support.decline(call)


def _passed_over(name: str, call: Call) -> str | None:
    """Why `auto` does not take this backend even when it comes first."""
    if name in ("cuda", "triton") and not call.lead.is_cuda:  # said without importing either
        return f"it needs tensors on a GPU, and these are on {call.lead.device}"
    if reason := decline(name, call):
        return reason
    if (reason := _kernels(name)[call.kind].slow_because(call)) and not decline("triton", call):
        return reason
    return None


def choose(call: Call, backend: str) -> str:
    """The backend that runs the call. A named one never falls back for attention.

    For the other kinds it only comes first: they have no `backend` argument, and not every backend has their kernels.
    """
    if backend != "auto":
        if not (reason := decline(backend, call)):
            return backend
        if call.kind == "attention":
            raise NotImplementedError(f"the {backend} backend cannot run this call: {reason}")
    for name in FASTEST_FIRST:
        if not _passed_over(name, call):
            return name
    raise NotImplementedError(f"no backend can run this call: {decline('torch', call)}")


def reasons_against_others(call: Call, chosen: str) -> dict[str, str]:
    reasons = {name: _passed_over(name, call) for name in (*FASTEST_FIRST, "flash") if name != chosen}
    return {name: reason or f"it can run the call, but {chosen} comes first" for name, reason in reasons.items()}


def prepare(call: Call, backend: str) -> Callable:
    """The launch for the call's signature."""
    name = choose(call, backend)
    return empty.LAUNCHES[call.kind] if call.is_empty else _kernels(name)[call.kind].prepare(call)

"""The choice of backend, for every kind of call.

A backend is a module whose `KERNELS` maps each kind of call that it serves to a `Support`. Each is imported on first
use, so that importing attn_ops needs neither Triton nor CUDA. One that *declines* a call was never meant to run it.
One that *fails* was, but could not be imported or could not prepare its launch. Either happens before any write.
"""

import re
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import torch

from attn_ops._backends import empty
from attn_ops._backends.support import Support, unsupported
from attn_ops._calls import Call

FASTEST_FIRST = ("cuda", "triton", "torch")
FAILED = "it failed with "  # how a failure's reason starts
_PACKAGES = {"cuda": "cuda.bindings", "triton": "triton"}

_import_failures: dict[str, str] = {}  # trying again is slow, and a half-imported package fails in new ways
_warned: set[tuple[str, str]] = set()


class Choice(NamedTuple):
    backend: str
    launch: Callable
    passed_over: dict[str, str]  # the reason against each backend that was tried before it


def _kernels(name: str) -> dict[str, Support]:
    return import_module(f"{__package__}.{name}").KERNELS


def _is_nvidia(call: Call) -> bool:
    return call.lead.is_cuda and bool(torch.version.cuda)


def decline(name: str, call: Call) -> str | None:
    """Why this backend cannot run the call. A feature that it lacks comes first, as that holds on any machine."""
    try:
        support = _kernels(name).get(call.kind)
    except ModuleNotFoundError as error:
        if not f"{_PACKAGES.get(name)}.".startswith(f"{error.name}."):
            raise
        return f"{_PACKAGES[name]} is not installed"
    if support is None:
        return f"it has no {call.kind} kernel"
    if reason := unsupported(call, support.features):
        return reason
    if name == "cuda" and not _is_nvidia(call):
        return f"it needs tensors on an NVIDIA GPU, and q is on {call.lead.device}"
    return support.decline(call)


def _launch(name: str, call: Call) -> Callable:
    return empty.LAUNCHES[call.kind] if call.is_empty else _kernels(name)[call.kind].prepare(call)


def _failure(error: Exception, call: Call) -> str:
    """The reason to give. An error that a later try might not meet is raised, as the choice is remembered."""
    capturing = call.lead.is_cuda and torch.cuda.is_current_stream_capturing()
    # PyTorch, the driver and Triton each have their own exception for these, but the same words.
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or re.search(
        "out.of.memory" + "|captur" * capturing, str(error), re.IGNORECASE
    ):
        raise error
    return f"{FAILED}{type(error).__name__}: {error}"


def _wrong_device(name: str, call: Call) -> str | None:
    if name in _PACKAGES and not call.lead.is_cuda:
        return f"it needs tensors on a GPU, and these are on {call.lead.device}"
    return "it needs an NVIDIA GPU" if name == "cuda" and not _is_nvidia(call) else None


def _unfit(name: str, call: Call) -> str | None:
    """Why `auto` cannot take this backend, as far as that is known without compiling."""
    if reason := _wrong_device(name, call) or _import_failures.get(name):
        return reason
    try:
        _kernels(name)
    except Exception as error:
        return _import_failures.setdefault(name, _failure(error, call))
    try:
        return decline(name, call)
    except Exception as error:
        return _failure(error, call)


def _slow_because(name: str, call: Call) -> str | None:
    return _kernels(name)[call.kind].slow_because(call)


def _choose_automatically(call: Call) -> Choice:
    reasons: dict[str, str] = {}
    queue, deferred = list(FASTEST_FIRST), set()
    while queue:
        name = queue.pop(0)
        if reason := _unfit(name, call):
            reasons[name] = reason
            continue
        try:
            if "triton" in queue and name not in deferred and (reason := _slow_because(name, call)):
                reasons[name] = reason
                deferred.add(name)
                queue.insert(queue.index("triton") + 1, name)  # slow, it still beats the torch backend
                continue
            return Choice(name, _launch(name, call), {other: why for other, why in reasons.items() if other != name})
        except Exception as error:
            reasons[name] = _failure(error, call)
    raise NotImplementedError(f"no backend can run this call: {reasons['torch']}")


def choose(call: Call, backend: str) -> Choice:
    """Compiles and loads what the call needs. A named backend raises if it fails, and for attention if it declines.

    The other kinds have no `backend` argument, and not every backend has their kernels. So there `auto` takes over.
    """
    if backend != "auto":
        if not (reason := decline(backend, call)):
            return Choice(backend, _launch(backend, call), {})
        if call.kind == "attention":
            raise NotImplementedError(f"the {backend} backend cannot run this call: {reason}")
    return _choose_automatically(call)


def reasons_against_others(call: Call, choice: Choice) -> dict[str, str]:
    later = f"it can run the call, but {choice.backend} comes first"
    others = (name for name in (*FASTEST_FIRST, "flash") if name != choice.backend)
    return {name: choice.passed_over.get(name) or _unfit(name, call) or later for name in others}


def _is_news(name: str, reason: str) -> bool:
    """Sizes and paths differ from kernel to kernel, so they don't make a cause a new one."""
    cause = name, re.sub(r"\S*[\d/]\S*", "", reason.partition("\n")[0])
    is_new = cause not in _warned
    _warned.add(cause)
    return is_new


def prepare(call: Call, backend: str) -> Callable:
    """What the chosen backend's `Support.prepare` gives."""
    name, launch, passed_over = choose(call, backend)
    failures = [
        f"\n  not {other}: {reason}"
        for other, reason in passed_over.items()
        if reason.startswith(FAILED) and _is_news(other, reason)
    ]
    if failures:
        message = f"attn_ops falls back to the {name} backend for {call.kind}, which may be slower.{''.join(failures)}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return launch

"""Proof that the ops ran."""

from types import SimpleNamespace

import pytest
import torch

from attn_ops._backends import choice
from attn_ops._ops import run
from attn_ops._ops.kernel import NO_REPEAT, RealKernel
from support.plans import GPUS


def look_up_every_call(monkeypatch):
    """Sends even one that repeats the last through `run.launch_for`."""
    monkeypatch.setattr(RealKernel, "repeat", lambda *call: NO_REPEAT)


@pytest.fixture
def problems(monkeypatch):
    """The calls that reach a backend: from compiled code and other threads too, where a dispatch mode sees none.

    They keep their shapes alone, since a CUDA graph's memory pool lets no tensor outlive its step.
    """
    seen, new_results = [], run.new_results

    def record(problem, new_out):
        if not torch._subclasses.fake_tensor.is_fake(problem.q):
            seen.append(problem.replace(**{name: t.to("meta") for name, t in problem.tensors().items()}))
        return new_results(problem, new_out)

    look_up_every_call(monkeypatch)
    monkeypatch.setattr(run, "new_results", record)
    return seen


def record_launches(backend, monkeypatch):
    """Sends attention to that backend on a pretended H100. Gives the list of all that its kernels are started with."""
    started, gpu = [], GPUS["H100"]
    if backend == "cuda":
        launch = pytest.importorskip("attn_ops._backends.cuda.launch")
        driver = SimpleNamespace(in_context=lambda device, function: function, encode=lambda *map: repr(map).encode())
        patches = {"gpu_of": lambda index: gpu, "current_raw_stream": lambda index: 0, "driver": driver}
        patches["starter"] = lambda each, device: lambda stream, params: started.append((*each[:4], params))
    else:
        launch = pytest.importorskip("attn_ops._backends.triton.forward.plan")
        patches = {"device_gpu": lambda device: gpu}
        patches["load"] = lambda kernel, config, device: lambda *arguments: started.append((config, *arguments))
    for name, value in patches.items():
        monkeypatch.setattr(launch, name, value)
    monkeypatch.setattr(choice, "choose", lambda call, named: choice.Choice(backend, choice._launch(backend, call), {}))
    return started

"""Proof that the ops ran."""

import pytest
import torch

from attn_ops._ops import run
from attn_ops._ops.kernel import NO_REPEAT, RealKernel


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

    monkeypatch.setattr(run, "new_results", record)
    return seen

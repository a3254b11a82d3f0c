"""The end-to-end benchmark's checks, on a small model on the CPU."""

import pytest
import torch

from benchmarks.end_to_end import contenders
from benchmarks.end_to_end.measure import measure
from benchmarks.end_to_end.workloads import Workload


class Replayed:
    """Stands in for GraphTimer."""

    def __init__(self, calls, repeats, spaced=True):
        self.call, self.out, self.graph = calls[0], calls[0](), self

    def replay(self):
        self.out = self.call()

    def microseconds(self):
        return 1.0


@pytest.fixture
def model(monkeypatch):
    from llama_model import Config, random_llama  # importing the benchmark puts it on the path

    monkeypatch.setattr(contenders, "GraphTimer", Replayed)
    torch.manual_seed(0)
    return random_llama(Config(layers=5), "cpu", torch.float32)


@pytest.mark.parametrize("case", [([0], [40], 1), ([31, 3, 70, 9, 5], [20, 1, 1, 3, 3], 2)], ids=["prompt", "mixed"])
def test_contenders_agree_and_outlive_one_that_fails(model, case):
    everyone = {"ours": contenders.ours, "broken": lambda work: 1 / 0, "sdpa": contenders.sdpa}
    row = measure(Workload(model, *case), Workload(model, *case), everyone, rounds=2)
    assert list(row.seconds) == ["ours", "sdpa"]
    assert row.differences == [pytest.approx(0, abs=1e-4)]
    assert row.failures == ["broken raised ZeroDivisionError: division by zero"]


def test_wrong_attention_fails_the_run(model, monkeypatch):
    paged = contenders.attn_ops.paged
    monkeypatch.setattr(contenders.attn_ops, "paged", lambda *tensors: paged(*tensors[:4], tensors[4] // 2))
    work = Workload(model, [200], [1], 2)
    row = measure(work, work, {"ours": contenders.ours, "sdpa": contenders.sdpa}, rounds=1)
    assert "the logits of ours and sdpa differ" in row.failures[0]

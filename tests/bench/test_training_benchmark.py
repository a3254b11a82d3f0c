"""The training step's benchmark, on a small model on the CPU."""

import pytest
import torch

from benchmarks.end_to_end import train


def test_contenders_train_the_model_and_a_wrong_gradient_shows(monkeypatch):
    from llama_model import Config, random_llama  # importing the benchmark puts it on the path

    monkeypatch.setattr(train, "REST_SECONDS", 0)
    model, ours = random_llama(Config(layers=1), "cpu", torch.float32), train.CONTENDERS["attn_ops"]
    contenders = {
        "ours": ours,
        "fa2": train.CONTENDERS["fa2"],
        "half of dk": lambda q, k, v: ours(q, (k + k.detach()) / 2, v),
    }
    before = model.lm_head.weight.clone()
    figures = train.measure(model, torch.arange(24), contenders, rounds=1)
    assert [each.difference for each in figures.values()] == pytest.approx([0, 0, 0.5], abs=0.05)
    assert not torch.equal(model.lm_head.weight, before)

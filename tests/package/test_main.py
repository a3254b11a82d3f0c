"""`python -m attn_ops`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attn_ops
from attn_ops.__main__ import main


def statuses(printed, backend):
    return re.findall(rf"^  {backend} +(\w+)", printed, re.MULTILINE)


@pytest.mark.cpu_only
def test_reports_versions_and_each_backend_without_a_gpu():
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    printed = subprocess.check_output([sys.executable, "-m", "attn_ops"], text=True, **options)
    assert torch.__version__ in printed
    assert "finds no GPU" in printed
    assert statuses(printed, "torch") == ["ok"] * 2
    assert statuses(printed, "cuda") == ["unavailable"] * 2


@pytest.mark.gpu
def test_names_the_gpu_and_checks_its_backends(capsys):
    assert main([]) == 0
    printed = capsys.readouterr().out
    assert torch.cuda.get_device_name() in printed
    assert statuses(printed, "cuda") == statuses(printed, "triton") == ["ok"] * 2


@pytest.mark.parametrize(
    ("fault", "status"),
    [(lambda out: out * 1.01, "the error"), (lambda out: out * torch.nan, "the error"), (lambda out: 1 / 0, "ZeroDiv")],
    ids=["wrong", "nan", "raises"],
)
def test_a_faulty_op_fails_the_check_and_the_rest_still_runs(monkeypatch, capsys, fault, status):
    prefill = attn_ops.prefill
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("attn_ops.__main__.BACKEND_NAMES", ["torch"])
    monkeypatch.setattr(attn_ops, "prefill", lambda *arguments, **options: fault(prefill(*arguments, **options)))
    assert main([]) == 1
    assert re.search(f"torch +FAILED: {status}.*torch +ok", capsys.readouterr().out, re.DOTALL)

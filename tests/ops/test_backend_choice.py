"""Which backend runs a call, and what `explain` says about it."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.accuracy import assert_same_bits
from support.backends import HAS_GPU, run_python
from support.cases import Call, Case
from support.strategies import VARIANTS, cases, examples

import attn_ops

PAGED = Case("paged", (1, 20), (70, 45), group=2, kv_heads=2)
PREFILL = replace(PAGED, op="prefill")


def explain(call):
    return attn_ops.explain(call.case.op, **call.arguments)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("cuda", {"dtype": torch.float32}),
        ("cuda", {"head_sizes": (320, 320)}),
        ("cuda", {"k_layout": "every_other"}),
        ("triton", {"dtype": torch.float64}),
        ("triton", {"dtype": torch.float32, "head_sizes": (320, 320)}),
        ("flash", {}),
    ],
    ids=str,
)
def test_a_named_backend_never_falls_back(device, monkeypatch, name, changes):
    call = Call(replace(PAGED, **changes), device)
    assert name in explain(call).declined
    with pytest.raises(NotImplementedError, match=rf"the {name} backend cannot run this call: \w+"):
        call.run(name)
    monkeypatch.setenv("ATTN_OPS_BACKEND", name)
    with pytest.raises(NotImplementedError, match=f"the {name} backend"):
        call.run("auto")


def test_cpu_tensors_go_to_torch():
    call = Call(PAGED, "cpu")
    assert explain(call).backend == "torch"
    call.check("auto")
    with pytest.raises(NotImplementedError, match="q is on cpu"):
        call.run("cuda")


def test_the_environment_names_a_backend_in_place_of_auto(process_backend, device):
    call = Call(PAGED, device)
    assert explain(call).backend == process_backend
    assert_same_bits(call.run("auto"), call.run(process_backend))


def test_the_argument_outranks_the_environment(device, monkeypatch):
    monkeypatch.setenv("ATTN_OPS_BACKEND", "flash")
    Call(PAGED, device).check("torch")


def test_a_misspelt_backend_in_the_environment_is_refused(device, monkeypatch):
    monkeypatch.setenv("ATTN_OPS_BACKEND", "trition")
    with pytest.raises(ValueError, match="ATTN_OPS_BACKEND is 'trition'"):
        Call(PAGED, device).run("auto")


@pytest.mark.parametrize("case", [PAGED, PREFILL], ids=lambda case: case.op)
def test_explain_names_what_auto_runs_and_why_not_the_others(device, case):
    call = Call(case, device)
    explanation = explain(call)
    assert_same_bits(call.run("auto"), call.run(explanation.backend))
    assert sorted([explanation.backend, *explanation.declined]) == ["cuda", "flash", "torch", "triton"]
    assert explanation.backend in str(explanation)
    for reason in explanation.declined.values():
        assert reason and reason in str(explanation)


def test_explain_takes_every_form_of_an_op(device):
    arguments = Call(PAGED, device).arguments
    wanted = attn_ops.explain("paged", **arguments).backend
    assert attn_ops.explain("paged_with_lse", **arguments).backend == wanted
    assert attn_ops.explain("paged_into", torch.empty_like(arguments["q"]), **arguments).backend == wanted


def test_explain_refuses_what_the_op_would(device):
    arguments = Call(PAGED, device).arguments
    with pytest.raises(ValueError, match="op is 'attend'"):
        attn_ops.explain("attend", **arguments)
    with pytest.raises(TypeError, match="seq_ends"):
        attn_ops.explain("paged", **arguments, seq_ends=None)
    with pytest.raises(ValueError, match="softcap"):
        attn_ops.explain("paged", **arguments | {"softcap": -1.0})


@pytest.mark.gpu
@examples(gpu=80, cpu=80)
@given(data=st.data())
def test_on_a_gpu_auto_takes_torch_only_for_wide_floats(device, data):
    """Nothing is compiled."""
    case = data.draw(cases("torch", data.draw(st.sampled_from(VARIANTS))))
    needs_torch = case.dtype == torch.float64 or (case.dtype == torch.float32 and max(case.head_sizes) > 256)
    with patch("attn_ops._backends.choice._launch"):
        explanation = explain(Call(case, device))
    assert (explanation.backend == "torch") == needs_torch, f"{case}\n{explanation}"


@pytest.mark.skipif(not HAS_GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU")
@pytest.mark.parametrize("case", [PAGED, PREFILL], ids=lambda case: case.op)
def test_on_hopper_auto_takes_cuda_for_common_calls(device, case):
    assert explain(Call(case, device)).backend == "cuda"


def test_importing_registers_the_ops_and_leaves_cuda_alone():
    run_python(
        """
import sys, torch, attn_ops
torch.ops.attn.paged.default
assert not torch.cuda.is_initialized()
assert not [name for name in sys.modules if name.startswith(("attn_ops._backends.cuda", "attn_ops._backends.triton"))]
assert "triton" not in sys.modules

from torch.utils.flop_counter import FlopCounterMode  # which our formulas wait for
assert torch.ops.attn.prefill in FlopCounterMode().flop_registry
"""
    )

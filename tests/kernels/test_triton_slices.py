"""Wide float32 heads, which Hopper takes a slice at a time. The interpreter is given Hopper's tilings."""

from dataclasses import replace

import pytest
import torch
from support.backends import skip_if_interpreted
from support.cases import Call, Case
from support.gradients import Training
from support.plans import GPUS, meta

from attn_ops._ops.run import memo_for
from attn_ops._problem import prefill_problem

runtime = pytest.importorskip("attn_ops._backends.triton.runtime")

PACKED = Case("prefill", (70, 0, 3), (90, 5, 66), group=2, head_sizes=(200, 136), dtype=torch.float32, margins=(1, 2))
DENSE = replace(PACKED, q_lens=(333,) * 2, k_lens=(700,) * 2, q_form="dense", kv_heads=2, causal=False)
BIASED = replace(DENSE, attn_mask="blocks", mask_dtype=torch.float32, mask_dims="hqk", head_sizes=(256, 256))
STEP = replace(PACKED, op="paged", q_lens=(1, 200, 20), k_lens=(3000, 2500, 20), page_size=5, head_sizes=(256, 256))

TRAINING = {
    "packed": (PACKED, 0.0),
    "bias": (BIASED, 0.0),
    "narrow bias": (replace(BIASED, head_sizes=(72, 72), k_lens=(701,) * 2, mask_lowest=True), 0.0),
    "padding": (replace(DENSE, attn_mask="padding", mask_dims="bk", head_sizes=(128, 128)), 0.0),
    "odd sizes": (replace(DENSE, head_sizes=(131, 7), q_layout="every_other", scores="outliers"), 0.0),
    "options": (replace(DENSE, head_sizes=(40, 192), key_ranges="random", softcap=20.0, alibi="heads"), 0.2),
}
SERVING = {
    "step": STEP,
    "draft": replace(STEP, q_lens=(20,) * 3, q_form="dense", draft=20, head_sizes=(160, 160), window_left=900),
    "invariant": replace(STEP, batch_invariant=True, head_sizes=(190, 130), sinks=torch.float32),
    # These cannot be sliced.
    "fp8": replace(STEP, fp8=torch.float8_e4m3fn, k_scale="each"),
    "x-packed keys": replace(STEP, page_size=16, k_layout="x_packed"),
    "transposed values": replace(STEP, page_size=16, v_layout="transposed"),
}


@pytest.fixture
def hoppers_tilings(monkeypatch):
    if runtime.INTERPRETED:
        gpu = runtime.INTERPRETER._replace(capability=runtime.HOPPER)
        for module in ("forward.plan", "backward.launches", "backward.mask"):
            monkeypatch.setattr(f"attn_ops._backends.triton.{module}.device_gpu", lambda device: gpu)
        # It has neither bfloat16 products nor PDL.
        monkeypatch.setattr("attn_ops._backends.triton.configs._precision", lambda p, gpu: "ieee")
        for name in ("gdc_wait", "gdc_launch_dependents"):
            monkeypatch.setattr(runtime, name, lambda: None)
    memo_for.cache_clear()
    yield
    memo_for.cache_clear()


@pytest.mark.parametrize("name", TRAINING)
def test_results_and_gradients_are_right(hoppers_tilings, device, name):
    if name != "packed":
        skip_if_interpreted("triton", "this takes too long")
    case, dropout_p = TRAINING[name]
    Training(case, device, dropout_p).check("triton")


def test_tf32_takes_whole_heads():
    """Triton 3.6 fails to compile it in slices."""
    from attn_ops._backends.triton.backward import launches as backward
    from attn_ops._backends.triton.forward import plan as forward

    def slices():
        p, gpu = prefill_problem(*[meta(2, 4096, 8, 256, dtype=torch.float32)] * 3), GPUS["H100"]
        return [each.config.slice for each in forward.plan(p, gpu) + backward.plan(p, gpu)]

    assert all(slices())
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        assert not any(slices())
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SERVING)
def test_a_cache_is_read_right(device, name):
    Call(SERVING[name], device).check("triton")

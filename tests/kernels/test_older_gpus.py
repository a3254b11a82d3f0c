"""Code for GPUs before Hopper, run on whichever is here: the driver compiles the older GPU's PTX for it."""

from dataclasses import replace

import pytest
import torch
from support.cases import Call, Case
from support.plans import GPUS

from attn_ops._ops.run import memo_for

pytestmark = pytest.mark.gpu

STEP = Case("paged", (1, 40, 0, 3), (5000, 300, 9, 3), group=4, kv_heads=2, head_sizes=(128, 128), margins=(1, 2))
OLDER_LAYOUT = {"k_layout": "x_packed", "v_layout": "transposed"}
CASES = {
    "mixed": STEP,
    "e4m3": replace(STEP, dtype=torch.bfloat16, fp8=torch.float8_e4m3fn, k_scale="each", draft=8, **OLDER_LAYOUT),
    "wide": replace(STEP, head_sizes=(256, 256), page_size=5, window_left=700, softcap=20.0, alibi="heads"),
    "invariant_in_parts": replace(
        STEP, q_lens=(2,) * 400, k_lens=(9000,) + (30,) * 398 + (1000,), batch_invariant=True
    ),
}


@pytest.fixture(params=["A100", "L40"])
def older_gpu(request, monkeypatch):
    from attn_ops._backends.cuda import compiler, launch

    gpu = GPUS[request.param]
    monkeypatch.setattr(launch, "gpu_of", lambda index: gpu)
    monkeypatch.setattr(compiler, "target_for", lambda capability: "compute_{}{}".format(*gpu.capability))
    memo_for.cache_clear()
    yield
    memo_for.cache_clear()


@pytest.mark.parametrize("name", CASES)
def test_the_decode_kernel_is_right(older_gpu, device, name):
    Call(CASES[name], device).check("cuda")

"""Autocast, and PyTorch's TF32 setting."""

from dataclasses import replace

import pytest
import torch
from support.accuracy import assert_same_bits
from support.backends import dtypes_of
from support.cases import Call, Case

import attn_ops

PREFILL = Case("prefill", (20, 20), (40, 40), "dense", group=2, kv_heads=2, dtype=torch.float32)


def test_prefill_follows_autocast(backend, device):
    call = Call(replace(PREFILL, alibi="heads"), device)
    dtype = torch.bfloat16 if torch.bfloat16 in dtypes_of(backend) else torch.float16
    cast = {name: call.arguments[name].to(dtype) for name in "qkv"}
    wanted = call.run(backend, **cast)
    with torch.autocast(device.type, dtype):
        assert_same_bits(call.run(backend), wanted)
        assert_same_bits(call.run(backend, v=cast["v"]), wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_picks_the_dtype_that_sdpa_gets(device, dtype):
    for given in (torch.float16, torch.float32, torch.float64):
        x = torch.ones(1, 2, 2, 64, dtype=given, device=device)
        with torch.autocast(device.type, dtype):
            sdpa = torch.nn.functional.scaled_dot_product_attention(x, x, x)
            assert attn_ops.prefill(x, x, x, backend="torch").dtype == sdpa.dtype


@pytest.mark.parametrize("op", ["decode", "paged"])
def test_cached_attention_ignores_autocast(device, op):
    call = Call(replace(PREFILL, op=op), device)
    with torch.autocast(device.type, torch.bfloat16):
        result = call.run("torch")
    call.assert_right(*result)


@pytest.mark.gpu
def test_float32_is_exact_again_once_tf32_is_turned_off(device):
    call = Call(PREFILL, device)
    truth = call.expected.out
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        out, _ = call.run("triton")
    finally:
        torch.set_float32_matmul_precision(before)
    torch.testing.assert_close(out.flatten(0, 1).cpu().double(), truth, rtol=0, atol=2e-2)
    call.check("triton")

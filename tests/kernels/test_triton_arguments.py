"""A Triton kernel's numbers have the types of their annotations, whatever their values, interpreted or compiled."""

from typing import NamedTuple

import pytest
import torch
from support.cases import Call, Case

triton = pytest.importorskip("triton")
tl = triton.language

from attn_ops._backends.triton.runtime import Build, Long, load, pointer  # noqa: E402

EDGES = [2**31 - 1, 2**31, 2**31 + 5, 2**32 - 1, 2**32, 2**63 - 1]


class Numbers(NamedTuple):
    out: Long
    number: Long


@triton.jit
def negate_and_shift(numbers: Numbers, config: tl.constexpr) -> None:
    tl.store(pointer(numbers.out, tl.int64), -numbers.number)
    tl.store(pointer(numbers.out, tl.int64) + 1, (numbers.number >> 4) * 8)
    tl.store(pointer(numbers.out, tl.int64) + 2, (numbers.number & 0xFFFF) << 40)


@pytest.mark.parametrize("number", [-1, 5, *EDGES])
def test_a_long_has_64_signed_bits(device, number):
    out = torch.zeros(3, dtype=torch.int64, device=device)
    load(negate_and_shift, Build(), device)(1, Numbers(out.data_ptr(), number))
    assert out.tolist() == [-number, (number >> 4) * 8, (number & 0xFFFF) << 40]


@pytest.mark.parametrize("side", ["window_left", "window_right"])
@pytest.mark.parametrize("width", EDGES)
def test_a_window_wider_than_the_keys_hides_none(device, side, width):
    call = Call(Case("prefill", (5,), (9,), "dense", causal=False), device)
    call.assert_right(*call.run("triton", **{side: width}))

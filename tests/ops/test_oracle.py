"""The judge itself: the oracle agrees with SDPA, and the bound is tight enough to notice small faults."""

import pytest
import torch
from support import oracle
from support.cases import Call, Case


def test_the_oracle_agrees_with_sdpa():
    random = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(9, heads, 16, dtype=torch.float64, generator=random) for heads in (6, 2, 2))
    heads_first = (t.transpose(0, 1) for t in (q[:5], k, v))
    wanted = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(oracle.attend(q[:5], k, v, q_position=0)[0], wanted.transpose(0, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_bound_notices_one_missing_key_in_hundreds(dtype):
    call = Call(Case("prefill", (320,), (320,), group=2, dtype=dtype), "cpu")
    out, _ = call.run("torch", window_left=299)
    with pytest.raises(AssertionError, match=r"at sequence 0 \(Sq 320, Sk 320\) queries 3\d\d"):
        call.assert_right(out)


@pytest.mark.parametrize("wrong", [torch.nan, 1e-6])
@pytest.mark.parametrize("result", [0, 1], ids=["out", "lse"])
def test_the_bound_allows_nothing_in_a_row_without_keys(result, wrong):
    call = Call(Case("prefill", (4,), (4,), margins=(0, 1)), "cpu")
    results = call.run("torch")
    results[result][4] = wrong
    with pytest.raises(AssertionError, match="tokens 4, outside every sequence"):
        call.assert_right(*results)

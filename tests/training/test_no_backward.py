"""A derivative that the ops lack raises, and is never wrong: a cache op's gradient, or any in forward mode."""

import pytest
import torch
from support.cases import Call, Case
from torch.autograd import forward_ad

import attn_ops

pytestmark = pytest.mark.each_torch


@pytest.mark.parametrize("op", ["decode", "decode_with_lse", "paged", "paged_with_lse"])
@pytest.mark.parametrize("leaf", ["q", "k_cache", "sinks"])
def test_backward_raises(device, op, leaf):
    call = Call(Case(op.removesuffix("_with_lse"), (1, 1), (5, 20), "single", sinks=torch.float32), device)
    call.arguments[leaf].requires_grad_()
    results = getattr(attn_ops, op)(**call.arguments, backend="torch")
    results = results if isinstance(results, tuple) else (results,)
    call.assert_right(*(t.detach() for t in results))
    with pytest.raises(RuntimeError, match=f"{op} has no backward"):
        results[-1].sum().backward()


def test_no_gradient_flows_into_a_cache(device, monkeypatch):
    monkeypatch.setenv("ATTN_OPS_BACKEND", "torch")
    k, cache = torch.ones(1, 1, 64, device=device, requires_grad=True), torch.zeros(1, 16, 1, 64, device=device)
    attn_ops.write_cache(k, None, cache, None, torch.tensor([3], device=device))
    assert cache[0, 3].all()
    assert not cache.requires_grad


LENGTHS, TABLE = torch.tensor([4]), torch.tensor([[0]])
OPS_OF_X = {
    "prefill": lambda x: attn_ops.prefill(x, x, x),
    "prefill_with_lse": lambda x: attn_ops.prefill_with_lse(*torch.ones(3, 1, 4, 2, 8), sinks=x[0, 0, :, 0]),
    "decode": lambda x: attn_ops.decode(x, x, x, LENGTHS),
    "paged_into": lambda x: attn_ops.paged_into(torch.empty(x.shape), x, x, x, TABLE, LENGTHS),
    "merge": lambda x: attn_ops.merge(x, x[..., 0], x, x[..., 1]),
}


@pytest.mark.parametrize("op", OPS_OF_X)
def test_forward_mode_raises(op):
    x, tangent = torch.randn(2, 1, 4, 2, 8)
    with pytest.raises(NotImplementedError, match=f"{op} has no forward-mode"):
        torch.func.jvp(OPS_OF_X[op], (x,), (tangent,))
    with forward_ad.dual_level():
        OPS_OF_X[op](x)  # which has no tangent
        with pytest.raises(NotImplementedError, match=f"{op} has no forward-mode"):
            OPS_OF_X[op](forward_ad.make_dual(x, tangent))

"""What autograd sees of the ops that have no gradient, eager and compiled."""

from contextlib import nullcontext

import pytest
import torch
from support.traced_calls import assert_same, fresh_compiler, make_call  # noqa: F401

import attn_ops

pytestmark = pytest.mark.each_torch

both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def compiled_if(compiled, function):
    return torch.compile(function, fullgraph=True) if compiled else function


@pytest.mark.parametrize("name", ["prefill", "prefill_with_lse", "decode", "decode_with_lse", "paged", "merge"])
def test_forward_compiles_with_inputs_that_require_grad(name, device):
    function, args = getattr(attn_ops, name), make_call(name, device).args
    expected = function(*args)
    args[0].requires_grad_()
    assert_same(torch.compile(function, fullgraph=True)(*args), expected)


@both_ways
@pytest.mark.parametrize("name", ["decode", "paged"])
def test_backward_raises(name, compiled, device):
    q, *rest = make_call(name, device).args
    out = compiled_if(compiled, getattr(attn_ops, name))(q.requires_grad_(), *rest)
    with pytest.raises(NotImplementedError, match=f"attn::{name} has no backward pass"):
        out.sum().backward()


@both_ways
def test_backward_through_the_callers_buffer_raises(compiled, device):
    out, q, *rest = make_call("paged_into", device).args
    expected = attn_ops.paged(q, *rest)
    compiled_if(compiled, attn_ops.paged_into)(out, q.requires_grad_(), *rest)
    assert_same(out, expected)
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        out.sum().backward()


def test_buffer_is_checked_when_inputs_require_grad(device):
    out, q, *rest = make_call("paged_into", device).args
    with pytest.raises(ValueError, match="out has shape"):
        attn_ops.paged_into(torch.stack([out, out]), q.requires_grad_(), *rest)


@both_ways
def test_no_gradient_flows_into_a_cache(compiled, device):
    def write(k, v, buffer, slots):
        attn_ops.write_cache(k, v, buffer[0], buffer[1], slots)
        return k * 2

    k, v, *caches, slots = make_call("write_cache", device).args
    buffer = torch.stack(caches)
    attn_ops.write_cache(k, v, *caches, slots)
    compiled_if(compiled, write)(k.requires_grad_(), v.requires_grad_(), buffer, slots).sum().backward()
    assert_same(buffer, torch.stack(caches))
    assert not buffer.requires_grad
    assert_same((k.grad, v.grad), (torch.full_like(k, 2), None))


@both_ways
@pytest.mark.parametrize(("name", "position"), [("write_cache", 2), ("write_cache", 3), ("paged_into", 0)])
def test_autograd_notices_that_a_saved_tensor_was_overwritten(name, position, compiled, device):
    args = make_call(name, device).args
    loss = (torch.ones((), device=device, requires_grad=True) * args[position]).sum()
    compiled_if(compiled, getattr(attn_ops, name))(*args)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_failed_write_changes_nothing(mode, device):
    with mode():
        k, v, k_cache, v_cache, slots = make_call("write_cache", device).args
        before = k_cache.clone()
        with pytest.raises(ValueError, match="v has shape"):
            attn_ops.write_cache(k, v[..., :32], k_cache, v_cache, slots)
        assert_same(k_cache, before)

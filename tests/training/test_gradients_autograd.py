"""The backward ops as PyTorch sees them: gradcheck, opcheck, Inductor, and what raises."""

import pytest
import torch
from support.traced_calls import assert_same, fresh_compiler, make_call  # noqa: F401
from torch.autograd import gradcheck

import attn_ops

pytestmark = pytest.mark.each_torch


def doubles(device, *shapes):
    return [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]


def trainable(name, device, batch=3):
    """A call whose q, k, v, sinks and mask, or whose two sides, require grad; and those tensors."""
    call = make_call(name, device, batch)
    learned = map(call.options.get, ("sinks", "attn_mask"))
    leaves = [t for t in (*call.args, *learned) if t is not None and t.is_floating_point()]
    return call, [t.requires_grad_() for t in leaves]


def test_gradcheck_with_every_option(device):
    def attend(q, k, v, sinks):
        return attn_ops.prefill_with_lse(q, k, v, *offsets, sinks=sinks, **options)

    offsets = torch.tensor([[1, 3, 6], [0, 4, 6]], device=device)
    options = {"scale": 0.8, "softcap": 2.0, "window_left": 2, "alibi_slopes": torch.rand(2, device=device)}
    options |= {"dropout_p": 0.3, "dropout_seed": torch.tensor(5, device=device), "seq_starts": offsets[0, :2]}
    assert gradcheck(attend, doubles(device, (7, 2, 3), (7, 1, 3), (7, 1, 2), (2,)))


def test_gradcheck_of_merge(device):
    assert gradcheck(attn_ops.merge, doubles(device, (3, 4), (3,), (3, 4), (3,)))


def test_merged_shards_have_the_gradients_of_the_whole(device):
    """The first query sees no key at all, and the next two see none in the second shard."""
    q, k, v, grad_out, grad_lse = doubles(device, (1, 6, 2, 4), (1, 5, 1, 4), (1, 5, 1, 4), (1, 6, 2, 4), (1, 6, 2))
    shards = [
        attn_ops.prefill_with_lse(q, k[:, a:b], v[:, a:b], q_positions=torch.tensor([-1 - a], device=device))
        for a, b in ((0, 2), (2, 5))
    ]
    merged, whole = attn_ops.merge(*shards[0], *shards[1]), attn_ops.prefill_with_lse(q, k, v)
    torch.testing.assert_close(*(torch.autograd.grad(x, (q, k, v), (grad_out, grad_lse)) for x in (merged, whole)))


def test_an_empty_side_of_merge_gets_zeros_whatever_it_holds(device):
    out_a = torch.full((2, 4), torch.nan, device=device, requires_grad=True)
    out_b = torch.ones(2, 4, device=device, requires_grad=True)
    lse_a, lse_b = (torch.tensor([-torch.inf, x], device=device, requires_grad=True) for x in (-torch.inf, 0.0))
    sides = out_a, lse_a, out_b, lse_b
    got = torch.autograd.grad(attn_ops.merge(*sides), sides, (torch.ones_like(out_b), torch.ones_like(lse_b)))
    assert [t.tolist() for t in got] == [[[0] * 4] * 2, [0, 0], [[0] * 4, [1] * 4], [0, 1]]


@pytest.mark.parametrize("name", ["prefill", "prefill_with_lse-options", "merge"])
def test_opcheck_with_gradients(name, device):
    call, _ = trainable(name, device)
    torch.library.opcheck(getattr(torch.ops.attn, call.op).default, call.args, call.options)


def test_opcheck_of_the_backward_ops(device):
    call, sides = make_call("prefill-options", device), make_call("merge", device).args
    out, lse = attn_ops.prefill_with_lse(*call.args, **call.options)
    torch.library.opcheck(torch.ops.attn._prefill_backward.default, (out, lse, out, lse, *call.args), call.options)
    torch.library.opcheck(torch.ops.attn._merge_backward.default, (*sides[:2], *sides))
    call = make_call("prefill-mask", device)
    out, lse = attn_ops.prefill_with_lse(*call.args, **call.options)
    torch.library.opcheck(torch.ops.attn._prefill_mask_backward.default, (out, lse, out, lse, *call.args), call.options)


@pytest.mark.parametrize("name", ["prefill_with_lse-mask", "prefill_with_lse-options", "merge"])
def test_one_dynamic_graph_gives_the_gradients_of_eager(name, device):
    function = getattr(attn_ops, name.partition("-")[0])
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True), torch.fx.experimental._config.patch(use_duck_shape=False):
        for call, leaves in (trainable(name, device, batch) for batch in (3, 5)):
            results = [way(*call.args, **call.options) for way in (function, compiled)]
            given = [torch.randn_like(t) for t in results[0]]
            assert_same(*(torch.autograd.grad(result, leaves, given) for result in results))


@pytest.mark.parametrize("name", ["prefill", "merge"])
def test_a_second_derivative_raises(name, device):
    call, leaves = trainable(name, device)
    (gradient,) = torch.autograd.grad(getattr(attn_ops, name)(*call.args)[0].sum(), leaves[0], create_graph=True)
    with pytest.raises(NotImplementedError, match=f"attn::{name} has no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_wide_heads_raise_only_in_the_backward_pass(compiled, device):
    q, v = doubles(device, (1, 2, 1, 257), (1, 2, 1, 8))
    out = (torch.compile(attn_ops.prefill, fullgraph=True) if compiled else attn_ops.prefill)(q, q * 2, v)
    with pytest.raises(NotImplementedError, match="head sizes up to 256, but q has 257"):
        out.sum().backward()


def test_slopes_that_require_grad_raise(device):
    (x,), slopes = doubles(device, (1, 2, 1, 4)), torch.ones(1, device=device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no gradient for alibi_slopes"):
        attn_ops.prefill(x, x, x, alibi_slopes=slopes).sum().backward()


def test_autograd_notices_that_an_option_was_overwritten(device):
    (x,), starts = doubles(device, (1, 2, 1, 4)), torch.zeros(1, dtype=torch.int32, device=device)
    out = attn_ops.prefill(x, x, x, seq_starts=starts)
    starts += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()

"""Selective activation checkpointing: which op to save, and dropout under any policy."""

from functools import partial

import pytest
import torch
from support.recording import look_up_every_call
from support.traced_calls import assert_same, fresh_compiler  # noqa: F401
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import attn_ops
from attn_ops._ops import run

pytestmark = pytest.mark.each_torch

SAVED = {
    "nothing": lambda op: False,
    "attention": lambda op: op is torch.ops.attn.prefill_with_lse.default,
    "our ops": lambda op: op.namespace == "attn",
    "random ops": lambda op: torch.Tag.nondeterministic_seeded in op.tags,
    "others' random ops": lambda op: op.namespace != "attn" and torch.Tag.nondeterministic_seeded in op.tags,
}


def selective(function, saved, **options):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if SAVED[saved](op) else CheckpointPolicy.MUST_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return lambda *inputs: checkpoint(function, *inputs, use_reentrant=False, context_fn=contexts, **options)


def compiled_if(compiled, function):
    return torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function


def assert_dv_has_the_mask_of_out(device, backend, wrap):
    """With equal scores and one-hot values, out holds the weights."""
    q = torch.zeros(1, 64, 1, 64, dtype=torch.float16, device=device)
    v = torch.eye(64, dtype=q.dtype, device=device)[None, :, None].requires_grad_()
    out = wrap(lambda v: attn_ops.prefill(q, q, v, causal=False, dropout_p=0.5, backend=backend))(v)
    out.sum().backward()
    assert 0 < out.count_nonzero() < out.numel()
    assert torch.equal(v.grad[0, :, 0, 0], out[0, :, 0].sum(0))


@pytest.mark.parametrize("saved", SAVED)
def test_the_backward_pass_has_the_forward_mask(device, backend, saved):
    assert_dv_has_the_mask_of_out(device, backend, partial(selective, saved=saved, preserve_rng_state=False))


@pytest.mark.parametrize("saved", ["nothing", "attention", "our ops"])
def test_so_it_has_when_compiled(device, saved):
    assert_dv_has_the_mask_of_out(
        device, "torch", lambda function: compiled_if(True, selective(function, saved, preserve_rng_state=False))
    )


def outcome(function, passes=1):
    torch.manual_seed(0)
    x = torch.randn(1, 8, 2, 16, requires_grad=True)
    out = function(x)
    return out, [torch.autograd.grad(out, x, out.detach(), retain_graph=True) for _ in range(passes)]


def layers(x):
    frozen = attn_ops.prefill(*[x.detach()] * 3, dropout_p=0.5)  # needs no gradient, but is recomputed
    return attn_ops.prefill(attn_ops.prefill(x * frozen, x, x, dropout_p=0.5), x, x, dropout_p=0.5).sin()


@pytest.mark.parametrize("saved", SAVED)
def test_several_calls_each_keep_their_own_seed(saved):
    assert_same(outcome(selective(layers, saved, preserve_rng_state=False)), outcome(layers))


@pytest.mark.parametrize("saved", SAVED)
def test_other_random_ops_and_ours_leave_each_other_alone(saved):
    def block(x):
        return layers(x * torch.rand_like(x)) * torch.rand_like(x)

    assert_same(outcome(selective(block, saved)), outcome(block))


def test_a_second_backward_pass_and_nested_checkpoints():
    def block(x):  # the last call is not recomputed, as the recomputation stops early
        return layers(x) + attn_ops.prefill(*[x.detach()] * 3, dropout_p=0.5)

    assert_same(outcome(selective(block, "nothing", preserve_rng_state=False), passes=2), outcome(block, passes=2))
    inner = selective(block, "attention", preserve_rng_state=False)
    outer = selective(lambda x: layers(inner(x)), "nothing", preserve_rng_state=False)
    assert_same(outcome(outer), outcome(lambda x: layers(block(x))))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("saved", "runs"), [("attention", 1), ("nothing", 2)])
def test_saving_prefill_with_lse_runs_the_forward_pass_once(monkeypatch, saved, runs, compiled):
    calls, launch_for = [], run.launch_for
    look_up_every_call(monkeypatch)
    monkeypatch.setattr(run, "launch_for", lambda call: calls.append(call.kind) or launch_for(call))
    outcome(compiled_if(compiled, selective(lambda x: attn_ops.prefill(x, x, x).sin(), saved)))
    assert calls == ["attention"] * runs + ["backward"]

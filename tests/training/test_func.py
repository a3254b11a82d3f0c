"""`torch.func`'s transforms, against ordinary autograd on one sample at a time."""

from functools import partial

import pytest
import torch
from support.recording import look_up_every_call
from support.traced_calls import fresh_compiler  # noqa: F401
from torch.func import grad, grad_and_value, jacrev, jvp, vjp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attn_ops
from attn_ops._ops import run

pytestmark = pytest.mark.each_torch

N, B, S, H, HK, D = 3, 2, 5, 4, 2, 8
doubles = partial(torch.randn, dtype=torch.float64)
OPTIONS = {
    "sinks": lambda: doubles(H),
    "alibi_slopes": lambda: torch.rand(H),
    "seq_starts": lambda: torch.randint(2, (B,)),
    "seq_ends": lambda: torch.randint(3, S + 1, (B,)),
    "q_positions": lambda: torch.randint(1, 3, (B,)),
    "key_ranges": lambda: torch.randint(S + 1, (B, S, 2)).sort().values,
    "attn_mask": lambda: doubles(B, 1, S, S),
    "dropout_seed": lambda: torch.randint(99, (1,)),
    "cu_seqlens_q": lambda: torch.tensor([0, torch.randint(3, 7, ()), B * S - 1]),
}


def loss(leaves, others, **options):
    out, lse = attn_ops.prefill_with_lse(**leaves, **others, **options)
    return out.sin().sum() + lse.clamp(min=-9).cos().sum()


def by_autograd(function, leaves, *others):
    leaves = {name: t.clone().requires_grad_() for name, t in leaves.items()}
    value = function(leaves, *others)
    return dict(zip(leaves, torch.autograd.grad(value, list(leaves.values())), strict=True)), value.detach()


def qkv(*lead):
    return {"q": doubles(*lead, H, D), "k": doubles(*lead, HK, D), "v": doubles(*lead, HK, D - 2)}


@pytest.mark.parametrize(
    ("mapped", "shared", "launches"),
    [
        ("q k v", "", 2),
        ("q", "alibi_slopes seq_starts", 2),
        ("v seq_ends q_positions", "", 2),
        ("seq_starts", "", 2),
        ("q key_ranges", "", 2),
        ("attn_mask", "", 3),
        ("q k", "attn_mask", 3),  # as more heads, so that the mask is not copied; its gradient as more sequences
        ("q attn_mask", "sinks", 2 + N),
        ("sinks", "attn_mask", 2 + N),
        ("q k v", "sinks seq_ends", 2),
        ("sinks alibi_slopes", "", 2),
        ("q k v", "cu_seqlens_q sinks", 2),
        ("q seq_ends", "sinks", 1 + N),
        ("q cu_seqlens_q", "", 2 * N),
        ("q k v", "dropout_seed", 2 * N),
        ("dropout_seed", "sinks", 2 * N),
    ],
)
@pytest.mark.parametrize("dim", [0, -1])
def test_per_sample_gradients(monkeypatch, mapped, shared, launches, dim):
    mapped, given = mapped.split(), f"{mapped} {shared}".split()
    lead = (B * S,) if "cu_seqlens_q" in given else (B, S)
    function = partial(loss, window_left=3, dropout_p=0.3 * ("dropout_seed" in given))
    drawn = [qkv(*lead) | {name: make() for name, make in OPTIONS.items() if name in given} for _ in range(N)]
    samples = [drawn[0] | {name: sample[name] for name in mapped} for sample in drawn]
    stacked = drawn[0] | {name: torch.stack([sample[name] for sample in samples], dim) for name in mapped}

    def parts(arguments):
        leaves = {name: t for name, t in arguments.items() if name in ("q", "k", "v", "sinks", "attn_mask")}
        return leaves, {name: t for name, t in arguments.items() if name not in leaves}

    wanted = [by_autograd(function, *parts(sample)) for sample in samples]
    calls, launch_for = [], run.launch_for
    look_up_every_call(monkeypatch)
    monkeypatch.setattr(run, "launch_for", lambda call: calls.append(call.kind) or launch_for(call))
    in_dims = parts({name: dim if name in mapped else None for name in stacked})
    gradients, values = vmap(grad_and_value(function), in_dims)(*parts(stacked))
    assert_close([({name: t[i] for name, t in gradients.items()}, values[i]) for i in range(N)], wanted)
    assert len(calls) == launches


def test_per_sample_gradients_on_each_backend(device, backend):
    """k and v are shared, so the kernels get them with a stride of zero between sequences."""
    q, k, v = (torch.randn(n, 20, 2, 64, device=device).half() for n in (N, 1, 1))

    def function(leaves, backend):
        return attn_ops.prefill(**leaves, backend=backend).float().square().sum()

    in_dims = {"q": 0, "k": None, "v": None}
    got = vmap(grad(partial(function, backend=backend)), (in_dims,))({"q": q[:, None], "k": k, "v": v})
    for i in range(N):
        wanted, _ = by_autograd(function, {"q": q[i, None].double(), "k": k.double(), "v": v.double()}, "torch")
        for name, t in wanted.items():
            assert (got[name][i] - t).norm() < 3e-3 * t.norm()


def attend(x, **options):
    return attn_ops.prefill(x, x.cos(), x.sin(), **options)


def in_halves(x):
    halves = (attn_ops.prefill_with_lse(x, part, part, causal=False) for part in x.chunk(2, 1))
    return attn_ops.merge(*next(halves), *next(halves))[0]


@pytest.mark.parametrize("function", [attend, in_halves])
def test_vjp_and_jacrev(function):
    x, cotangent = doubles(2, 1, 3, 2, 2)
    out, pull_back = vjp(function, x)
    assert_close((out, *pull_back(cotangent)), torch.autograd.functional.vjp(function, x, cotangent))
    assert_close(jacrev(function)(x), torch.autograd.functional.jacobian(function, x))


@pytest.mark.parametrize("function", [attend, in_halves])
def test_transforms_nest_in_any_order_and_with_autograd(function):
    def total(x):
        return function(x).square().sum()

    x = doubles(2, N, B, S, H, D, requires_grad=True)
    (wanted,) = torch.autograd.grad(total(x.flatten(0, 2)), x)
    assert_close(vmap(vmap(grad(total)))(x), wanted)
    assert_close(grad(lambda x: vmap(vmap(total))(x).sum())(x), wanted)
    assert_close(vmap(grad(lambda x: vmap(total)(x).sum()))(x), wanted)
    assert_close(torch.autograd.grad(vmap(vmap(total))(x).sum(), x)[0], wanted)
    assert_close(torch.autograd.grad(vmap(vmap(grad_and_value(total)))(x)[1].sum(), x)[0], wanted)


def test_compiled_per_sample_gradients():
    per_sample, x = vmap(grad(lambda x: attend(x).square().sum())), doubles(N, B, S, H, D)
    assert_close(torch.compile(per_sample, fullgraph=True, backend="aot_eager")(x), per_sample(x))


def test_under_autocast():
    x = torch.randn(N, 1, S, H, D)
    with torch.autocast("cpu", torch.bfloat16):
        gradients, outs = vmap(grad(lambda x: ((out := attend(x)).sum(), out), has_aux=True))(x)
        out = attend(x.requires_grad_()[:, 0])
    assert_close((outs[:, 0], gradients), (out, *torch.autograd.grad(out.sum(), x)))


def dropped_weights(v):
    """With equal scores and one-hot values, out holds the weights, and dv their column sums."""
    q = torch.zeros(1, 16, 1, 16)
    out = attn_ops.prefill(q, q, v, causal=False, dropout_p=0.5)
    return out.sum(), out[0, :, 0]


ONE_HOT = torch.eye(16)[None, :, None]


@pytest.mark.parametrize("randomness", ["different", "same"])
def test_dropout_follows_randomness(randomness):
    mapped, v = partial(vmap, randomness=randomness), ONE_HOT.expand(2, 2, -1, -1, -1, -1)
    dv, weights = mapped(mapped(grad(dropped_weights, has_aux=True)))(v)
    assert torch.equal(dv[:, :, 0, :, 0, 0], weights.sum(2))
    forward_only = mapped(mapped(dropped_weights))(v)[1]
    nothing_mapped = mapped(lambda _: dropped_weights(ONE_HOT)[1])(torch.empty(4))
    for masks in (weights, forward_only, nothing_mapped):
        assert len(masks.reshape(4, -1).unique(dim=0)) == (4 if randomness == "different" else 1)


def test_compiled_dropout_differs_between_samples():
    per_sample = vmap(grad(dropped_weights, has_aux=True), randomness="different")
    dv, weights = torch.compile(per_sample, fullgraph=True, backend="aot_eager")(ONE_HOT.repeat(N, 1, 1, 1, 1))
    assert torch.equal(dv[:, 0, :, 0, 0], weights.sum(1))
    assert len(weights.unique(dim=0)) == N


def test_dropout_needs_a_choice_of_randomness():
    for function in (dropped_weights, grad(dropped_weights, has_aux=True)):
        with pytest.raises(RuntimeError, match="needs vmap's randomness"):
            vmap(function)(ONE_HOT[None])


def test_a_selective_checkpoint_keeps_each_samples_seed():
    v = ONE_HOT.repeat(N, 1, 1, 1, 1).requires_grad_()
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.attn.prefill_with_lse.default])
    options = {"use_reentrant": False, "preserve_rng_state": False, "context_fn": contexts}
    totals, weights = checkpoint(vmap(dropped_weights, randomness="different"), v, **options)
    totals.sum().backward()
    assert torch.equal(v.grad[:, 0, :, 0, 0], weights.sum(1))


def test_a_derivative_that_is_lacking_raises():
    x, gradient = doubles(1, 3, 2, 2), grad(lambda x: attend(x).sum())
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grad(lambda x: gradient(x).sum())(x)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grad(lambda bias: grad(lambda bias: attend(x, attn_mask=bias).sum())(bias).sum())(doubles(3, 3))
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        jvp(gradient, (x,), (x,))
    with pytest.raises(NotImplementedError, match="decode has no backward"):
        grad(lambda x: attn_ops.decode(x, x, x, torch.tensor([3])).sum())(x)
    with pytest.raises(NotImplementedError, match="no gradient for alibi_slopes"):
        grad(lambda slopes: attend(x, alibi_slopes=slopes).sum())(torch.ones(2))


def test_an_error_gives_the_shapes_of_one_sample():
    with pytest.raises(ValueError, match=r"q has shape \[5, 4, 8\]"):
        vmap(attend)(doubles(N, S, H, D))

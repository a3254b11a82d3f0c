"""The dropout mask, and where its seed comes from."""

import re
from contextlib import nullcontext

import pytest
import torch
from support.accuracy import assert_same_bits
from support.backends import capture
from support.gradients import SEED
from support.traced_calls import assert_same, fresh_compiler, make_call  # noqa: F401
from torch.utils.checkpoint import checkpoint

import attn_ops

pytestmark = pytest.mark.each_torch

every_mode = pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])


def twice(q, k, v):
    return attn_ops.prefill(q, k, v, dropout_p=0.5), attn_ops.prefill(q, k, v, dropout_p=0.5)


def leaves(device):
    return [t.requires_grad_() for t in make_call("prefill", device).args]


def from_seed(seed, function, *args):
    torch.manual_seed(seed)
    return function(*args)


def test_the_kernels_apply_exactly_the_mask(backend, device):
    """Equal scores and one-hot values put each weight in an element of out."""
    lens, seed = (70, 0, 9), torch.tensor([SEED], device=device)
    q = torch.zeros(sum(lens), 4, 64, dtype=torch.float16, device=device)
    v = torch.eye(64, dtype=q.dtype, device=device).repeat(3, 1)[:, None].repeat(1, 2, 1)
    offsets = torch.tensor([[0, 70, 70, 79], [0, 64, 128, 192]], device=device)
    options = {"causal": False, "backend": backend}
    out, lse = attn_ops.prefill_with_lse(q, v, v, *offsets, dropout_p=0.75, dropout_seed=seed, **options)
    mask = attn_ops.dropout_mask(seed, 0.75, (3, 4, 70, 64))
    assert mask.device == seed.device
    wanted = torch.cat([mask[b, :, :length].transpose(0, 1) for b, length in enumerate(lens)]).half() * 4 / 64
    assert_same_bits(out, wanted)
    torch.testing.assert_close(lse, torch.full_like(lse, 64).log())


def test_a_seed_stands_for_the_same_mask_in_every_release():
    mask = attn_ops.dropout_mask(torch.tensor(SEED), 0.5, (2, 2, 2, 6)).flatten().tolist()
    assert "".join(str(int(bit)) for bit in mask) == "010110001001101101000001011100101111111101101011"


def test_a_mask_maps_over_seeds():
    def mask(seed):
        return attn_ops.dropout_mask(seed, 0.5, (2, 1, 3, 6))

    seeds = torch.arange(3)[None]
    assert torch.equal(torch.vmap(mask, 1)(seeds), torch.stack([*map(mask, seeds.T)]))


@pytest.mark.parametrize("dropout_p", [0.01, 0.5, 0.9])
def test_the_mask_is_independent_along_every_axis(dropout_p):
    seeds = (0, 1, 2**32, -1)
    masks = torch.stack([attn_ops.dropout_mask(torch.tensor(seed), dropout_p, (4, 4, 128, 128)) for seed in seeds])
    z = (masks.double() - (1 - dropout_p)) / (dropout_p * (1 - dropout_p)) ** 0.5  # mean 0 and variance 1
    samples = [z, z[..., 1:, 1:] * z[..., 1:, :-1] * z[..., :-1, 1:] * z[..., :-1, :-1]]
    samples += [z.movedim(axis, 0)[lag:] * z.movedim(axis, 0)[:-lag] for axis in range(5) for lag in (1, 2)]
    samples += [(z * z.mT)[..., torch.ones(128, 128, dtype=torch.bool).triu(1)]]
    for sample in samples:
        assert abs(sample.mean()) * sample.numel() ** 0.5 < 4.5
    for axis in (-1, -2):  # no row or column is more even, or less, than chance
        assert (z.sum(axis) / 128**0.5).var().item() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(
    ("seed", "dropout_p", "shape", "error", "message"),
    [
        (torch.tensor(1.0), 0.1, (1, 1, 1, 1), TypeError, "seed has dtype torch.float32"),
        (torch.tensor([1, 2]), 0.1, (1, 1, 1, 1), ValueError, "seed has shape [2]"),
        (torch.tensor(1), 1.0, (1, 1, 1, 1), ValueError, "dropout_p is 1.0"),
        (torch.tensor(1), 0.1, (1, 1, 1), ValueError, "shape is [1, 1, 1]"),
    ],
)
def test_dropout_mask_checks_its_arguments(seed, dropout_p, shape, error, message):
    with pytest.raises(error, match=re.escape(message)):
        attn_ops.dropout_mask(seed, dropout_p, shape)


@every_mode
def test_calls_differ_and_follow_manual_seed(mode, device):
    inputs = leaves(device)
    wanted = from_seed(1, twice, *inputs)
    with mode():
        first, second = from_seed(1, twice, *inputs)
        assert_same((first, second), wanted)
        assert not torch.equal(first, second)
        assert not torch.equal(first, from_seed(2, twice, *inputs)[0])


@every_mode
def test_compiled_calls_are_not_merged_and_equal_eager(mode, device):
    inputs, compiled = leaves(device), torch.compile(twice, fullgraph=True)
    with mode():
        got, wanted = from_seed(1, compiled, *inputs), from_seed(1, twice, *inputs)
        assert_same(got, wanted)
        assert not torch.equal(compiled(*inputs)[0], got[0])
    if mode is nullcontext:
        assert_same(*(torch.autograd.grad(outs[0], inputs, outs[1].detach()) for outs in (got, wanted)))


def test_a_traced_graph_without_gradients_draws_a_seed_for_each_call(device):
    """So no later pass can take the two calls for one."""

    class Twice(torch.nn.Module):
        forward = staticmethod(twice)

    graph = torch.export.export(Twice(), make_call("prefill", device).args).run_decompositions().graph
    assert sum(node.target is torch.ops.attn._dropout_seed.default for node in graph.nodes) == 2


@pytest.mark.parametrize("way", ["eager", "reentrant", "compiled"])
def test_checkpointing_draws_the_same_mask_again(way, device):
    def attend(q, k, v):
        return attn_ops.prefill(attn_ops.prefill(q, k, v, dropout_p=0.5), k, v, dropout_p=0.5)

    def checkpointed(*inputs):
        return checkpoint(attend, *inputs, use_reentrant=way == "reentrant")

    def outcome(function):
        inputs = from_seed(0, leaves, device)
        out = from_seed(1, function, *inputs)
        torch.rand(3, device=device)  # the generator moves on before the backward pass
        out.backward(out.detach())
        return out, [t.grad for t in inputs]

    function = torch.compile(checkpointed, fullgraph=True) if way == "compiled" else checkpointed
    assert_same(outcome(function), outcome(attend))


def test_compiled_checkpointing_keeps_the_seed_and_draws_no_other():
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    graphs = []
    record = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph.code) or graph,
        partition_fn=min_cut_rematerialization_partition,
    )

    def attend(*inputs):
        return checkpoint(lambda *qkv: attn_ops.prefill(*qkv, dropout_p=0.5), *inputs, use_reentrant=False)

    torch.compile(attend, backend=record, fullgraph=True)(*leaves("cpu")).sum().backward()
    forward, backward = graphs
    assert "attn._dropout_seed" in forward and "rng_state" not in forward
    assert "attn._dropout_seed" not in backward


def test_a_given_seed_or_no_dropout_leaves_the_generator_alone():
    inputs = leaves("cpu")
    before = torch.get_rng_state()
    attn_ops.prefill(*inputs, dropout_p=0.5, dropout_seed=torch.tensor(1))
    attn_ops.prefill(*inputs, dropout_p=0.0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.gpu
def test_graph_replays_differ_and_follow_manual_seed(device):
    inputs = make_call("prefill", device).args
    replay = capture(lambda: twice(*inputs)[0])
    first = from_seed(1, replay).clone()
    assert not torch.equal(replay(), first)
    assert_same(from_seed(1, replay), first)

"""Ring attention on four gloo processes, and on smaller groups of them, against `prefill` on the whole sequence."""

from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from support.ranks import HAS_GLOO, Checks, assert_checks_pass
from support.snippets import run_snippets
from torch.utils.checkpoint import checkpoint

import attn_ops

if not HAS_GLOO:
    pytest.skip("PyTorch was built without gloo", allow_module_level=True)

from attn_ops.integrations.ring import ring_attention, shard_positions

pytestmark = pytest.mark.cpu_only

B, H, HK, D, DV = 2, 4, 2, 8, 6
CHECKS = Checks()
check = CHECKS.add
GROUPS = {"4": None, "2": [[0, 2], [1, 3]], "3 and 1": [[0, 1, 3], [2]]}


@cache
def group_of(name):
    return GROUPS[name] and dist.new_subgroups_by_enumeration(GROUPS[name])[0]


def qkv(length, dtype=torch.float64):
    """Every rank draws the same."""
    return [torch.randn(B, length, *shape).to(dtype) for shape in ((H, D), (HK, D), (HK, DV))]


def outcome(attend, inputs, grad_out, **options):
    leaves = [t.detach().requires_grad_() for t in inputs]
    out = attend(*leaves[:3], sinks=leaves[3] if leaves[3:] else None, **options)
    return [out, *torch.autograd.grad(out, leaves, grad_out.to(out.dtype))]


def compare(length, group=None, mine=None, attend=ring_attention, sinks=None, **options):
    whole, grad_out, shared = qkv(length), torch.randn(B, length, H, DV), [] if sinks is None else [sinks]
    mine = shard_positions(length, group) if mine is None else mine
    got = outcome(attend, [t[:, mine] for t in whole] + shared, grad_out[:, mine], group=group, **options)
    wanted = outcome(attn_ops.prefill, whole + shared, grad_out, **options)
    for term in got[4:]:
        dist.all_reduce(term, group=group)
    torch.testing.assert_close(got, [t[:, mine] for t in wanted[:4]] + wanted[4:])


@check(*GROUPS)
def any_length(groups):
    for length in (16, 13, 3, 0):  # the last two leave ranks with no token
        compare(length, group_of(groups))


@check("4", "2")
def options(groups):
    run = partial(compare, 19, group_of(groups))
    run(causal=False, scale=0.7)
    run(window_left=3, softcap=2.0, sinks=torch.randn(H, dtype=torch.float64))
    run(causal=False, window_left=1, window_right=4, alibi_slopes=torch.rand(B, H))
    run(seq_starts=torch.tensor([7, 0]), seq_ends=torch.tensor([19, 11], dtype=torch.int32))


@check()
def shards_of_any_sizes():
    compare(12, mine=[[0, 1, 2, 3, 9, 10, 11], [], [4], [5, 6, 7, 8]][dist.get_rank()])


@check()
def under_a_checkpoint():
    compare(16, attend=partial(checkpoint, ring_attention, use_reentrant=False))


@check()
def autocast_is_as_accurate_as_in_one_process():
    whole, grad_out, mine = qkv(64, torch.float32), torch.randn(B, 64, H, DV), shard_positions(64)
    exact = outcome(attn_ops.prefill, whole, grad_out)
    with torch.autocast("cpu", torch.bfloat16):
        single = outcome(attn_ops.prefill, whole, grad_out)
        got = outcome(ring_attention, [t[:, mine] for t in whole], grad_out[:, mine])
    for ours, theirs, truth in zip(got, single, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - truth[:, mine]).norm() < 2 * (theirs - truth)[:, mine].norm()


@check()
def work_is_balanced_and_only_own_keys_are_saved():
    inputs, saved = [t[:, shard_positions(32)].requires_grad_() for t in qkv(32)], []
    with (
        patch.object(attn_ops, "prefill_with_lse", wraps=attn_ops.prefill_with_lse) as attend,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        out = ring_attention(*inputs)
    assert [(q.shape[1], k.shape[1]) for (q, k, _), _ in attend.call_args_list] == [(4, 4)] * 9  # of 16 blocks
    assert sum(t.numel() for t in saved) == sum(t.numel() for t in (*inputs, out, out[..., 0]))


@check()
def one_ranks_mistake_is_refused_on_all():
    q, k, v = good = qkv(4)
    mistakes = {
        "k has shape": lambda: ring_attention(q, k[:, :3], v[:, :3]),
        "v is of type NoneType": lambda: ring_attention(q, k, None),
        "v has dtype": lambda: ring_attention(q, k, v.float()),
        "no option 'dropout_p'": lambda: ring_attention(*good, dropout_p=0.1),
        "no gradient for alibi_slopes": lambda: ring_attention(*good, alibi_slopes=torch.ones(H, requires_grad=True)),
        r"B is \[2, 1, 2, 2\]": lambda: ring_attention(q[:1], k[:1], v[:1]),
        "dtype is": lambda: ring_attention(q.float(), k.float(), v.float()),
        "causal is": lambda: ring_attention(*good, causal=False),
        "has no option 'attn_mask'": lambda: ring_attention(q, k, v, attn_mask=torch.zeros(1)),
        "the need for gradients is": lambda: ring_attention(q.clone().requires_grad_(), k, v),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
            mistake() if dist.get_rank() == 1 else ring_attention(*good)


@check()
def a_process_outside_the_group_is_refused():
    group = dist.new_group([0])
    if dist.get_rank():
        with pytest.raises(ValueError, match="group does not have this process"):
            ring_attention(*qkv(4), group)


@check()
def a_head_too_wide_for_gradients_raises_on_all():
    x = torch.ones(1, len(shard_positions(1)), 1, 257, requires_grad=True)
    with pytest.raises(NotImplementedError, match="head sizes up to 256"):
        ring_attention(x, x, x).sum().backward()
    compare(8)


@check()
def guide():
    run_snippets("docs/ring.md")


def test_checks_pass_on_four_ranks(tmp_path):
    assert_checks_pass(__file__, 4, tmp_path)

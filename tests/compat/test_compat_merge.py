"""`merge` on flash-attn 2's results, which mark a row that sees no key with lse = +inf."""

import pytest
import torch

import attn_ops
from attn_ops.compat.flash_attn import flash_attn_func


def test_merging_two_results_of_the_drop_in(process_backend, device):
    q = torch.zeros(1, 3, 1, 64, dtype=torch.float16, device=device)
    v = q + torch.arange(1, 4, device=device).view(3, 1, 1)
    sides = []
    for keys, causal in ((slice(2), False), (slice(2, 3), True)):
        out, lse, _ = flash_attn_func(q, q[:, keys], v[:, keys], causal=causal, return_attn_probs=True)
        sides.append((out, lse.transpose(1, 2)))
    assert sides[1][1].flatten().tolist() == [torch.inf, torch.inf, 0]
    for a, b in (sides, sides[::-1]):
        out, lse = attn_ops.merge(*a, *b)
        assert out[0, :, 0, 0].tolist() == pytest.approx([1.5, 1.5, 2], abs=2e-3)
        assert lse.exp().flatten().tolist() == pytest.approx([2, 2, 3], abs=1e-3)


def test_both_marks_give_the_same_results_and_gradients(process_backend, device):
    """Rows: one side empty, the other, both, and neither. An empty side holds NaN."""
    torch.manual_seed(0)
    empty = torch.tensor([[1, 0, 1, 0], [0, 1, 1, 0]], dtype=torch.bool, device=device)[..., None]
    outs = torch.randn(2, 4, 1, 64, dtype=torch.float16, device=device).masked_fill(empty[..., None], torch.nan)
    lses, grads = torch.randn(2, 4, 1, device=device), (torch.randn_like(outs[0]), torch.randn(4, 1, device=device))

    def run(mark_a, mark_b):
        sides = outs[0], lses[0].masked_fill(empty[0], mark_a), outs[1], lses[1].masked_fill(empty[1], mark_b)
        sides = [t.clone().requires_grad_() for t in sides]
        merged = attn_ops.merge(*sides)
        return *merged, *torch.autograd.grad(merged, sides, grads)

    wanted = run(-torch.inf, -torch.inf)
    for marks in ((torch.inf, torch.inf), (torch.inf, -torch.inf), (-torch.inf, torch.inf)):
        torch.testing.assert_close(run(*marks), wanted, rtol=0, atol=0)


def test_the_largest_sink_and_a_nan_are_not_taken_for_marks(process_backend, device):
    ones = torch.ones(2, 1, 64, dtype=torch.float16, device=device)
    largest = torch.finfo(torch.float32).max
    lse = torch.tensor([[largest], [torch.nan]], device=device)
    out, lse = attn_ops.merge(0 * ones, lse, ones, torch.zeros_like(lse))
    assert not out[0].any() and lse[0].item() == largest
    assert out[1].isnan().all() and lse[1].isnan().all()

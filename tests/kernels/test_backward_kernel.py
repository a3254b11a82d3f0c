"""The CUDA backward kernel, where its tiles, its order of jobs and its ordered additions show."""

from dataclasses import replace

import pytest
import torch
from support.cases import Case, poisoned_allocations
from support.gradients import Training

import attn_ops
from attn_ops._backends.choice import decline
from attn_ops._problem import Backward, Results, prefill_problem

pytestmark = pytest.mark.gpu

# Each sequence has several blocks or tiles, or none, and the third has rows that see no key.
RAGGED = Case("prefill", (300, 0, 421, 65, 7), (530, 9, 257, 0, 7), margins=(3, 70), group=2, kv_heads=2)
DENSE = Case("prefill", (333, 333), (700, 700), "dense", group=3, causal=False)
MASKS = {
    "ragged": RAGGED,
    "unsplit": replace(RAGGED, batch_invariant=True),
    "full": replace(RAGGED, causal=False, sinks=torch.float32),
    "window": replace(DENSE, window_left=150, window_right=70, seq_starts=(400, 0), seq_ends=(700, 390)),
    "window of one": replace(DENSE, causal=True, window_left=0, q_positions=(-100, 500), scale=-0.1),
    "several bands": Case("prefill", (2300, 1100), (2300, 1100), kv_heads=3),
    "many sequences": Case("prefill", (130, 1, 0, 70) * 20, (130, 200, 3, 70) * 20, group=2, kv_heads=2),
    "strides": replace(DENSE, q_layout="odd_rows", k_layout="head_major", v_layout="from_element_1"),
}
BUILDS = {
    "40": {"head_sizes": (40, 40)},
    "72": {"head_sizes": (72, 72), "dtype": torch.bfloat16},
    "96-alibi": {"head_sizes": (96, 96), "alibi": "batch"},
    "136": {"head_sizes": (136, 136), "alibi": "heads"},
    "192-128": {"head_sizes": (192, 128), "softcap": 2.0, "dtype": torch.bfloat16},
    "64-softcap": {"softcap": 2.0},
    "128-both": {"head_sizes": (128, 128), "softcap": 2.0, "alibi": "heads", "dtype": torch.bfloat16},
}


def gradients_of(q, k, v, grad_out, *offsets, **options):
    """Only the backward kernel is built: the forward pass is the torch backend's."""
    out, lse = attn_ops.prefill_with_lse(q, k, v, *offsets, **options, backend="torch")
    arguments = grad_out, None, out, lse, q, k, v, *offsets
    return lambda: torch.ops.attn._prefill_backward(*arguments, **options, backend="cuda")[:3]


def check(case, device):
    call = Training(case, device)
    out, lse = attn_ops.prefill_with_lse(**call.arguments, backend="torch")
    assert decline("cuda", Backward(prefill_problem(**call.arguments), Results(*call.given, out, lse))) is None
    with poisoned_allocations():
        gradients = torch.ops.attn._prefill_backward(*call.given, out, lse, **call.arguments, backend="cuda")
    call.assert_gradients_right((out, *gradients[: len(call.names)]))


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("name", MASKS)
def test_masks_and_lengths(device, name, head_size):
    check(replace(MASKS[name], head_sizes=(head_size, head_size)), device)


@pytest.mark.parametrize("name", BUILDS)
def test_head_sizes_and_score_modifications(device, name):
    for mask in ("unsplit", "window"):
        check(replace(MASKS[mask], **BUILDS[name]), device)


def test_keys_outside_every_sequence_get_zeros(device):
    q, k, v, grad_out = torch.randn(4, 600, 2, 64, device=device).half()
    k[:200] = k[330:] = v[:200] = v[330:] = torch.nan
    whole = gradients_of(q, k, v, grad_out, torch.tensor([200, 330], device=device))
    alone = gradients_of(*(t[None, 200:330] for t in (q, k, v, grad_out)))
    with poisoned_allocations():
        for got, wanted in zip(whole(), alone(), strict=True):
            assert torch.equal(got, torch.nn.functional.pad(wanted[0], (0, 0, 0, 0, 200, 270)))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_100_repeats_give_the_same_bits_while_two_streams_share_the_gpu(device, head_size, causal):
    """A kernel that needed all its CTAs to run at once could hang here."""
    q, k, v, grad_out = (torch.randn(2, 2500, h, head_size, device=device).half() for h in (8, 4, 4, 8))
    gradients = gradients_of(q, k, v, grad_out, causal=causal)
    first, streams = gradients(), [torch.cuda.Stream(priority=priority) for priority in (0, -1)]
    for _ in range(10):
        repeats = []
        torch.cuda.synchronize()
        for stream in streams * 5:
            with torch.cuda.stream(stream):
                repeats.append(gradients())
        torch.cuda.synchronize()
        for repeat in repeats:
            assert all(map(torch.equal, repeat, first))

"""Weights and values near the ends of their dtype's range."""

import math

import pytest
import torch
from support.backends import HAS_GPU, dtypes_of, interpreted
from support.cases import Call, Case

import attn_ops

DIM, PAGE, LEAD = 64, 16, 18.0
STORAGE = {
    "float16": (torch.float16, torch.float16),
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "float16_on_fp8": (torch.float16, torch.float8_e4m3fn),
    "bfloat16_on_fp8": (torch.bfloat16, torch.float8_e4m3fn),
}
# (sequences, queries). A crowd leaves the keys unsplit, so the whole tail is weighed against the sink key.
STEPS = {"decode": (1, 1), "chunk": (1, 130)} | ({"crowd": (600, 1), "drafts": (300, 40)} if HAS_GPU else {})


def sink_and_tail(backend, device, stored):
    """k, v and the right result. Key 0 scores LEAD above the rest and has value 0; the rest have one value."""
    keys, value = (256, 256.0) if interpreted(backend) else (131072, 1.0)
    k, v = torch.zeros(keys, 1, DIM, device=device), torch.full((keys, 1, DIM), value, device=device)
    k[0, 0, 0], v[0] = LEAD, 0
    tail = (keys - 1) * math.exp(-LEAD)
    return k.to(stored), v.to(stored), value * tail / (1 + tail)


def unit_queries(batch, queries, dtype, device):
    return torch.eye(1, DIM, dtype=dtype, device=device).repeat(batch, queries, 1, 1)


def assert_within_3_percent(out, right):
    torch.testing.assert_close(out.float(), torch.full_like(out, right, dtype=torch.float32), rtol=0.03, atol=0)


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("step", STEPS)
def test_a_long_tail_behind_a_sink_key_counts_in_a_cache(backend, device, step, storage):
    (batch, queries), (dtype, stored) = STEPS[step], STORAGE[storage]
    k, v, right = sink_and_tail(backend, device, stored)
    caches = (t.view(-1, PAGE, 1, DIM) for t in (k, v))
    table = torch.arange(len(k) // PAGE, dtype=torch.int32, device=device).repeat(batch, 1)
    lengths = torch.full((batch,), len(k), dtype=torch.int32, device=device)
    q = unit_queries(batch, queries, dtype, device)
    assert_within_3_percent(attn_ops.paged(q, *caches, table, lengths, scale=1.0, causal=False, backend=backend), right)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("queries", [1, 130])
def test_a_long_tail_behind_a_sink_key_counts_in_prefill(backend, device, queries, batch_invariant):
    k, v, right = sink_and_tail(backend, device, torch.float16)
    q, options = unit_queries(1, queries, k.dtype, device), {"batch_invariant": batch_invariant, "backend": backend}
    assert_within_3_percent(attn_ops.prefill(q, k[None], v[None], scale=1.0, causal=False, **options), right)


@pytest.mark.parametrize("dim", [DIM, 2 * DIM])
def test_the_tails_values_get_their_gradient(backend, device, dim):
    """A loss scale makes it large enough for float16, but does nothing for the weights that it is made of."""
    k, v = (t[None, :256] for t in sink_and_tail(backend, device, torch.float16)[:2])
    queries, loss_scale = 64, 1024.0
    q, k, v = (torch.nn.functional.pad(t, (0, dim - DIM)) for t in (unit_queries(1, queries, k.dtype, device), k, v))
    out = attn_ops.prefill(q, k, v.requires_grad_(), scale=1.0, causal=False, backend=backend)
    (grad_v,) = torch.autograd.grad(out, v, torch.full_like(out, loss_scale))
    assert_within_3_percent(grad_v[:, 1:], queries * loss_scale * math.exp(-LEAD))


@pytest.mark.parametrize("factor", [2.0**100, 2.0**-60], ids=["huge", "tiny"])
@pytest.mark.parametrize("scores", ["normal", "rising"])
@pytest.mark.parametrize("op", ["prefill", "paged"])
def test_values_of_any_magnitude_scale_the_result(backend, device, op, scores, factor):
    dtype = torch.bfloat16 if torch.bfloat16 in dtypes_of(backend) else torch.float32
    q_lens, k_lens = ((300, 1), (3000, 5000)) if HAS_GPU else ((20, 1), (70, 70))
    call = Call(Case(op, q_lens, k_lens, dtype=dtype, scores=scores), device)
    name = "v" if op == "prefill" else "v_cache"
    out, lse = call.run(backend, **{name: call.arguments[name] * factor})
    call.assert_right(out / factor, lse)

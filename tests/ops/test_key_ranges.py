"""`key_ranges`, beyond what the properties draw."""

from dataclasses import replace

import pytest
import torch
from conftest import needs_triton
from support.accuracy import assert_same_bits
from support.backends import HAS_GPU
from support.cases import Call, Case
from support.gradients import Training

import attn_ops

LONG = 9000 if HAS_GPU else 500
MIXED = Case("paged", (1, 20, 0, 3), (LONG, LONG, 5, 70), group=4, spare_pages=40, margins=(1, 2))
FORWARD = {
    "documents_in_a_mixed_step": replace(MIXED, key_ranges="documents", sinks=torch.float32),
    "wild_int64_under_a_bias": replace(MIXED, key_ranges="wild", index_dtype=torch.int64, alibi="heads"),
    "drafts": Case("decode", (5, 5), (LONG, 9), "dense", draft=5, key_ranges="random", vector_layout="reversed"),
    "invariant": Case("decode", (1, 1), (LONG, 9), "single", key_ranges="random", batch_invariant=True),
}
RAGGED = Case("prefill", (70, 0, 9, 3), (140, 3, 2, 0), margins=(3, 1), group=2, causal=False)
BACKWARD = {
    "documents": Case("prefill", (LONG // 3,) * 2, (LONG // 3,) * 2, "dense", key_ranges="documents"),
    "wild": replace(RAGGED, key_ranges="wild", index_dtype=torch.int64),
    "random_in_a_window": replace(RAGGED, key_ranges="random", window_left=30, window_right=9, sinks=torch.float32),
}


@pytest.mark.parametrize("name", FORWARD)
def test_results_match_the_oracle(backend, device, name):
    Call(FORWARD[name], device).check(backend)


@pytest.mark.parametrize("name", BACKWARD)
def test_gradients_match_the_oracle(backend, device, name):
    Training(BACKWARD[name], device).check(backend)


@needs_triton
def test_blocks_outside_the_ranges_are_not_read(device):
    """Reading a block of the other document would bring in its NaN, even at a weight of 0."""
    size = 128  # no tile or block is larger
    inputs = torch.randn(4, 1, 2 * size, 1, 64, dtype=torch.float16, device=device)
    first = torch.arange(2 * size, device=device)[None] // size * size
    ranges = torch.stack([first, first + size], -1)

    def run(spoiled):
        *leaves, grad_out = (t.index_fill(1, spoiled, torch.nan).requires_grad_() for t in inputs)
        out = attn_ops.prefill(*leaves, causal=False, key_ranges=ranges, backend="triton")
        return out.detach(), *torch.autograd.grad(out, leaves, grad_out)

    documents = torch.arange(2 * size, device=device).view(2, size)
    clean = run(documents[0, :0])
    for kept, spoiled in (documents, documents.flip(0)):
        assert_same_bits([t[:, kept] for t in run(spoiled)], [t[:, kept] for t in clean])

"""In the default mode, scratch is small and does not depend on how many keys there are, or could be."""

import pytest
import torch
from support.backends import extra_bytes, on_gpu_kernels

import attn_ops

HEADS, KV_HEADS, DIM, PAGE = 8, 2, 128, 16


def zeros(device, *shape):
    return torch.zeros(shape, dtype=torch.bfloat16, device=device)


@on_gpu_kernels
@pytest.mark.parametrize("q_lens", [[1], [1] * 64, [100], [2048, 1, 1]], ids=["decode", "decodes", "chunk", "mixed"])
def test_paged_scratch_does_not_grow_with_context_or_table_width(backend, device, q_lens):
    q = zeros(device, sum(q_lens), HEADS, DIM)
    offsets = torch.tensor([0, *q_lens]).cumsum(0).to(device, torch.int32)

    def scratch(length, capacity):
        cache = zeros(device, length // PAGE, PAGE, KV_HEADS, DIM)
        table = torch.arange(capacity // PAGE, dtype=torch.int32, device=device).repeat(len(q_lens), 1)
        lengths = torch.full((len(q_lens),), length, dtype=torch.int32, device=device)
        return extra_bytes(lambda: attn_ops.paged_with_lse(q, cache, cache, table, lengths, offsets, backend=backend))

    base = scratch(2**15, 2**15)
    assert base < 64 * 2**20
    assert scratch(2**18, 2**18) <= base
    assert scratch(2**15, 2**21) <= base


@on_gpu_kernels
def test_prefill_scratch_does_not_grow_with_context(backend, device):
    q = zeros(device, 1, 512, HEADS, DIM)

    def scratch(length):
        k = zeros(device, 1, length, KV_HEADS, DIM)
        return extra_bytes(lambda: attn_ops.prefill_with_lse(q, k, k, backend=backend))

    assert scratch(2**18) <= scratch(2**15) < 64 * 2**20


@on_gpu_kernels
def test_a_cache_in_another_layout_is_not_copied(backend, device):
    q, pages = zeros(device, 1, HEADS, DIM), 2**14
    k_cache = zeros(device, pages, KV_HEADS, DIM // 8, PAGE, 8).permute(0, 3, 1, 2, 4)
    v_cache = zeros(device, pages, KV_HEADS, DIM, PAGE).permute(0, 3, 1, 2)
    table = torch.arange(pages, dtype=torch.int32, device=device)[None]
    lengths = torch.tensor([pages * PAGE], dtype=torch.int32, device=device)
    extra = extra_bytes(lambda: attn_ops.paged_with_lse(q, k_cache, v_cache, table, lengths, backend=backend))
    assert extra < v_cache.nbytes // 2

"""Offsets past 32 bits, more sequences than a grid dimension holds, and sizes past the stated limit."""

import pytest
import torch
from support import oracle
from support.backends import on_gpu_kernels, skip_if_interpreted
from support.probe import DIM, Probe, assert_reads

import attn_ops

MANY = 65536


@pytest.mark.gpu
def test_offsets_past_32_bits(process_backend, device):
    # The values of page n lie where the keys of page n + 1 would, so that one 8 GiB buffer serves as both caches.
    buffer = torch.empty(262146, 16, 8, 128, dtype=torch.float16, device=device)
    k_cache, v_cache = buffer[:-1], buffer[1:]
    buffer[:2] = 7
    pages = torch.tensor([65536, 131072, 262144], device=device)
    random = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 48, 8, 128, generator=random).to(device, torch.float16)

    attn_ops.write_cache(
        k, v, k_cache, v_cache, (16 * pages[:, None] + torch.arange(16, device=device)).flatten().int()
    )
    assert torch.equal(k_cache[pages].flatten(0, 1), k)
    assert torch.equal(v_cache[pages].flatten(0, 1), v)
    assert (buffer[:2] == 7).all()

    def index(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def assert_attends(out, q, keys):
        torch.testing.assert_close(out.double(), oracle.attend(q, k[keys], v[keys])[0], rtol=0, atol=1e-2)

    for queries in (q[:1], q[:40]):
        offsets = index(0, len(queries))
        out = attn_ops.paged(queries, k_cache, v_cache, pages[None].int(), index(48), offsets)
        assert_attends(out, queries, slice(48))
        out = attn_ops.prefill(queries, k_cache.flatten(0, 1), v_cache.flatten(0, 1), offsets, index(2**22, 2**22 + 16))
        assert_attends(out, queries, slice(32, 48))

    # Here it is the sequences that lie far apart, in q too.
    far_k, far_v = k_cache[::65536], v_cache[::65536]
    out = attn_ops.decode(far_k, far_k, far_v, index(0, 0, 0, 0, 16))
    assert_attends(out[4], k[32:], slice(32, 48))


@pytest.mark.parametrize("op", ["dense prefill", "packed prefill", "decode", "paged"])
def test_65536_sequences(backend, device, op):
    skip_if_interpreted(backend, "this takes too long")
    numbers = torch.arange(MANY, dtype=torch.int32, device=device)
    lengths = numbers % 3 + 1
    if backend == "torch":  # which takes a sequence at a time, so most are left empty; the last is not
        lengths *= numbers % 257 == 0
    for heads in (1, 40) if backend == "cuda" else (1,):
        probe = Probe(backend, device, heads)
        q, (k, v) = probe.queries(MANY), probe.paged_keys(3, 16, [0])
        dense = [cache[:1, :3].repeat(MANY, 1, 1, 1) for cache in (k, v)]
        if op == "dense prefill":
            result = probe.run("prefill", q[:, None], *dense, seq_ends=lengths)
        elif op == "packed prefill":
            live = torch.arange(3, device=device) < lengths[:, None]
            offsets = (torch.nn.functional.pad(ends, (1, 0)).int() for ends in (numbers + 1, lengths.cumsum(0)))
            result = probe.run("prefill", q, *(t[live] for t in dense), *offsets)
        elif op == "decode":
            result = probe.run("decode", q, *dense, lengths)
        else:
            result = probe.run("paged", q, k, v, torch.zeros_like(numbers)[:, None], lengths)
        assert_reads(result, (lengths + 1) / 2 * (lengths > 0), lengths)


def test_65536_rows_are_written_and_merged(process_backend, device):
    skip_if_interpreted(process_backend, "this takes too long")
    k, v = torch.randn(2, MANY, 1, DIM, dtype=torch.float16, device=device)
    caches = torch.zeros(2, MANY // 16, 16, 1, DIM, dtype=torch.float16, device=device)
    attn_ops.write_cache(k, v, *caches, torch.arange(MANY, dtype=torch.int32, device=device).flip(0))
    assert torch.equal(caches.flatten(1, 2).flip(1), torch.stack([k, v]))

    lse = torch.zeros(MANY, 1, device=device)
    torch.testing.assert_close(attn_ops.merge(k, lse, v, lse)[0], (k + v) / 2)


def _past_the_limit(device):
    """Calls with one count of 2**30 + 1, on expanded views that take no memory."""
    big = 2**30 + 1

    def floats(*shape):
        return torch.zeros(1, dtype=torch.float16, device=device).expand(shape)

    def index(*shape):
        return torch.zeros(1, dtype=torch.int32, device=device).expand(shape)

    q, page = floats(1, 1, DIM), floats(1, 16, 1, DIM)
    lse = torch.zeros(1, device=device).expand(big)
    cache = torch.zeros_like(page, memory_format=torch.contiguous_format)
    return {
        "query rows": lambda: attn_ops.prefill(floats(1, big, 1, DIM), page, page),
        "sequences": lambda: attn_ops.prefill(q, q, q, index(big + 1)),
        "pages": lambda: attn_ops.paged(q, *[floats(big, 16, 1, DIM)] * 2, index(1, 1), index(1)),
        "keys": lambda: attn_ops.paged(q, page, page, index(1, 2**26 + 1), index(1)),
        "rows in k": lambda: attn_ops.write_cache(floats(big, 1, DIM), None, cache, None, index(1)),
        "rows in out_a": lambda: attn_ops.merge(floats(big, DIM), lse, floats(big, DIM), lse),
    }


@pytest.mark.parametrize("count", ["query rows", "sequences", "pages", "keys", "rows in k", "rows in out_a"])
def test_a_count_past_the_limit_is_refused(device, count):
    with pytest.raises(ValueError, match=rf"number of {count}.*limit is 2\*\*30"):
        _past_the_limit(device)[count]()


@on_gpu_kernels
def test_room_for_keys_at_the_limit_is_taken(backend, device):
    for heads in (1, 40) if backend == "cuda" else (1,):
        probe = Probe(backend, device, heads)
        table = probe.index([[0]]).expand(1, 2**26)
        result = probe.run("paged", probe.queries(1), *probe.paged_keys(16, 16, [0]), table, probe.index([4096]))
        assert_reads(result, [8.5], [4096])

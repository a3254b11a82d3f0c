"""Batch size, table width and lengths are never compile-time."""

import pytest
from support.backends import on_gpu_kernels
from support.probe import Probe, assert_reads

A_FEW = 6


@pytest.fixture
def count_builds(backend, monkeypatch):
    """A function that gives the number of kernels built, or loaded from disk, since the test began."""
    if backend == "cuda":
        from attn_ops._backends.cuda.loader import load_kernel

        before = load_kernel.cache_info().currsize
        return lambda: load_kernel.cache_info().currsize - before

    import triton

    builds = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **build: builds.append(build))
    return builds.__len__


@on_gpu_kernels
def test_batch_sizes_and_table_widths_share_a_few_builds(backend, device, count_builds):
    probe = Probe(backend, device, heads=6)
    caches = probe.paged_keys(16, 16, [0])
    for size in range(1, 65):
        for batch, width in ((size, 65 - size), (size, size)):
            table, lengths = probe.index([[0] * width] * batch), probe.index([16 * width] * batch)
            result = probe.run("paged", probe.queries(batch), *caches, table, lengths)
            assert count_builds() <= A_FEW, f"by batch {batch}, width {width}"
        assert_reads(result, [8.5] * batch, [16 * width] * batch)


@on_gpu_kernels
def test_prompt_lengths_share_a_few_builds(backend, device, count_builds):
    probe = Probe(backend, device, heads=6)
    for length in range(2, 41):
        result = probe.run("prefill", probe.queries(1, length), *probe.dense_keys(length))
        assert count_builds() <= A_FEW, f"by length {length}"
        counts = range(1, length + 1)
        assert_reads(result, [(count + 1) / 2 for count in counts], list(counts))

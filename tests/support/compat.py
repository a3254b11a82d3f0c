"""What the tests of attn_ops.compat share. Expected values come from the oracle and from plain loops, never the ops.

Each kind of call has a `check` function. Hypothesis drives it eagerly, and one hard case is compiled and captured.
"""

import sys
from itertools import accumulate

import pytest
import torch
from hypothesis import strategies as st

from attn_ops._ops.run import memo_for
from support import oracle
from support.backends import HAS_GPU, capture

DIM, KV_HEADS = 64, 2
DTYPE = torch.float16 if HAS_GPU else torch.float32
TOLERANCE = 1e-2 if HAS_GPU else 1e-4

# On a GPU, other kinds of page size would cost more kernel builds. The ops' own tests have them.
page_sizes = st.sampled_from([16, 32] if HAS_GPU else [1, 5, 8, 16])
groups = st.integers(1, 2)


def lengths(least, most):
    return st.lists(st.integers(least, most), min_size=1, max_size=4)


def length_pairs(most_queries, most_keys):
    """(Sq, Sk) for each sequence."""
    return st.lists(st.tuples(st.integers(0, most_queries), st.integers(0, most_keys)), min_size=1, max_size=4)


def eager(function):
    return function


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True)


def captured(function):
    return lambda *arguments, **options: capture(lambda: function(*arguments, **options))()


TRACERS = [pytest.param(compiled, marks=pytest.mark.each_torch), pytest.param(captured, marks=pytest.mark.gpu)]
traced = pytest.mark.parametrize("run", TRACERS)


class Maker:
    """Seeded tensors on a device."""

    def __init__(self, device):
        self.device, self.random = device, torch.Generator().manual_seed(0)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.random).to(self.device, DTYPE)

    def fp8(self, batch, tokens, heads, shared):
        """Stored `[B, S, heads, D]`, its `[B, Hk]` descale (one row, expanded, if `shared`) and the true values."""
        stored = self.normal(batch, tokens, heads, DIM).to(torch.float8_e4m3fn)
        descale = (0.3 + 2 * self.slopes(1 if shared else batch, KV_HEADS)).expand(batch, -1)
        return stored, descale, stored.float() * descale.repeat_interleave(heads // KV_HEADS, 1)[:, None, :, None]

    def slopes(self, *shape):
        return (0.3 * torch.rand(shape, generator=self.random)).to(self.device)

    def nans(self, *shape):
        return torch.full(shape, torch.nan, dtype=DTYPE, device=self.device)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, counts):
        return self.ints(list(accumulate(counts, initial=0)))

    def shuffled(self, count):
        return torch.randperm(count, generator=self.random).tolist()

    def table(self, counts, page_size):
        """A block table as lists, with -1 in unused entries, and the number of pages. One page is unused."""
        needed = [-(-count // page_size) for count in counts]
        free = self.shuffled(sum(needed) + 1)
        return [[free.pop() if n < need else -1 for n in range(max(needed) + 1)] for need in needed], sum(needed) + 1


def paged_rows(sequences, table, pages, page_size):
    """A `[pages, page_size, Hk, D]` cache of the sequences' rows, with NaN elsewhere. fp8 rows come back as uint8."""
    is_fp8 = sequences[0].itemsize == 1
    sequences = [(rows.view(torch.uint8) if is_fp8 else rows).cpu() for rows in sequences]
    cache = sequences[0].new_full((pages, page_size, *sequences[0].shape[1:]), 0x7F if is_fp8 else torch.nan)
    for rows, its_pages in zip(sequences, table, strict=True):
        for j, row in enumerate(rows):
            cache[its_pages[j // page_size], j % page_size] = row
    return cache


def x_packed(cache):
    """`[NB, BS, Hk, D]` stored as `[NB, Hk, D/x, BS, x]`."""
    return cache.unflatten(-1, (-1, 16 // cache.itemsize)).permute(0, 2, 3, 1, 4).contiguous()


def rotated(x, angles, interleaved):
    """Each pair of x `[S, heads, D]` as a complex number, turned by angles `[S or 1, pairs]`."""
    pairs = torch.arange(angles.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    exact = x.cpu().double()
    turned = torch.complex(exact[..., real], exact[..., imaginary]) * torch.exp(1j * angles[:, None])
    exact[..., real], exact[..., imaginary] = turned.real, turned.imag
    return exact.to(x)


def attend_each(qs, ks, vs, slopes=None, **options):
    """The oracle's packed `[T, H, D]` out and `[T, H]` lse. A list among the options has a value for each sequence."""
    results = []
    for b, (q, k, v) in enumerate(zip(qs, ks, vs, strict=True)):
        own = {name: value[b] if isinstance(value, list) else value for name, value in options.items()}
        own_slopes = slopes[b] if slopes is not None and slopes.ndim == 2 else slopes
        results.append(oracle.attend(q.cpu(), k.cpu(), v.cpu(), slopes=own_slopes, **own))
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


def gradients_of(reference, inputs, dout):
    """Of `reference(*inputs)`, in float64."""
    leaves = [t.detach().cpu().double().requires_grad_() for t in inputs]
    return torch.autograd.grad(reference(*leaves).view(dout.shape), leaves, dout.cpu().double())


def assert_near(got, wanted):
    __tracebackhide__ = True
    torch.testing.assert_close(
        got.cpu().double(), wanted.cpu().double(), atol=TOLERANCE, rtol=TOLERANCE, equal_nan=True
    )


def assert_near_in_bfloat16(got, wanted):
    __tracebackhide__ = True
    assert got.dtype == torch.bfloat16
    torch.testing.assert_close(got.cpu().double(), wanted, atol=1e-2, rtol=2e-2)


def assert_equal(got, wanted):
    __tracebackhide__ = True
    torch.testing.assert_close(got.cpu(), wanted.cpu(), atol=0, rtol=0, equal_nan=True)


@pytest.fixture
def no_flash_attn():
    """No version of flash-attn can be imported, and whatever the test puts in its place is forgotten afterwards."""
    packages = ("flash_attn", "flash_attn_interface", "flash_attn_config", "fa3_fwd_interface")

    def take_out():
        memo_for.cache_clear()  # a prepared launch holds its library
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}

    real = take_out()
    sys.modules.update(dict.fromkeys(packages))
    yield
    take_out()
    sys.modules.update(real)

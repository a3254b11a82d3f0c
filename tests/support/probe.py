"""The counting probe: q is 0 and value t is t + 1, so n keys from the start give out = (n + 1) / 2 and lse = ln n."""

import torch

import attn_ops
from support.cases import poisoned_allocations

DIM = 64


class Probe:
    """One KV head in float16. With 40 query heads, even a single query is enough rows for a prefill kernel."""

    def __init__(self, backend, device, heads=1):
        self.backend, self.device, self.heads = backend, device, heads

    def full(self, shape, value):
        return torch.full(shape, value, dtype=torch.float16, device=self.device)

    def index(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def queries(self, *leading):
        return self.full((*leading, self.heads, DIM), 0.0)

    def keys(self, *lengths):
        """Packed k and v."""
        counts = torch.cat([torch.arange(1, length + 1) for length in lengths]).to(self.device, torch.float16)
        return self.full((len(counts), 1, DIM), 1.0), counts[:, None, None].repeat(1, 1, DIM)

    def dense_keys(self, *lengths, capacity=None):
        """k and v as [B, capacity, 1, D], with NaN past each length."""
        caches = [self.full((len(lengths), capacity or max(lengths), 1, DIM), torch.nan) for _ in "kv"]
        for b, length in enumerate(lengths):
            caches[0][b, :length], caches[1][b, :length] = self.keys(length)
        return caches

    def paged_keys(self, length, page_size, page_ids):
        """Caches that hold one sequence in the given pages, and NaN everywhere else."""
        caches = [self.full((max(page_ids) + 2, page_size, 1, DIM), torch.nan) for _ in "kv"]
        for cache, dense in zip(caches, self.dense_keys(length, capacity=len(page_ids) * page_size), strict=True):
            cache[page_ids] = dense.reshape(-1, page_size, 1, DIM)
        return caches

    def run(self, op, *arguments, **options):
        with poisoned_allocations():
            return getattr(attn_ops, f"{op}_with_lse")(*arguments, **options, backend=self.backend)


def assert_reads(result, outs, counts=None):
    """Every element of token t is `outs[t]`, and its lse is the log of `counts[t]`."""
    __tracebackhide__ = True
    out, lse = result
    out, lse = out.flatten(0, -3).float(), lse.flatten(0, -2)
    outs = torch.as_tensor(outs, dtype=torch.float32, device=out.device)
    assert len(out) == len(outs)
    torch.testing.assert_close(out, outs[:, None, None].expand_as(out), rtol=1.5e-3, atol=0)
    if counts is not None:
        counts = torch.as_tensor(counts, dtype=torch.float32, device=out.device)
        torch.testing.assert_close(lse, counts.log()[:, None].expand_as(lse), rtol=0, atol=1e-4)

"""`merge` on its own. That it joins real shards is among the properties."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import oracle
from support.accuracy import Expected, faults
from support.backends import dtypes_of
from support.cases import poisoned_allocations
from support.layouts import VECTOR_LAYOUTS, lay_out
from support.strategies import Chooser, examples

import attn_ops


@pytest.mark.parametrize("variant", range(4))
@examples(gpu=8, cpu=8)
@given(data=st.data())
def test_merge_matches_the_oracle(backend, device, variant, data):
    # Both GPU backends merge with the same kernel.
    choose = Chooser(data.draw, "triton" if backend == "cuda" else backend, variant)
    dtype, dim = choose.one("dtype", dtypes_of(choose.backend)), choose.one("dim", [1, 64, 80, 128, 512])
    rows = (data.draw(st.integers(1, 40)), *[(), (3,), (2, 8), (2, 3, 2)][variant])
    random = torch.Generator().manual_seed(data.draw(st.integers(0, 999)))
    level, spread = choose.one("scores", [(0, 1), (0, 60), (-500, 3), (500, 3)])
    parts = []
    for _ in "ab":
        empty = torch.rand(rows, generator=random) < 0.25
        out = torch.randn(*rows, dim, generator=random).masked_fill(empty[..., None], 0)
        lse = (level + spread * torch.randn(rows, generator=random)).masked_fill(empty, -torch.inf)
        parts += [out.to(dtype), lse.to(torch.promote_types(dtype, torch.float32))]
    layouts = [choose.one(f"layout {n}", VECTOR_LAYOUTS) for n in range(4)]

    with pytest.MonkeyPatch.context() as patch, poisoned_allocations():
        patch.setenv("ATTN_OPS_BACKEND", backend)
        out, lse = attn_ops.merge(*map(lay_out, parts, layouts, [device] * 4))
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (parts[0].shape, dtype, rows, parts[1].dtype)
    assert out.is_contiguous() and lse.is_contiguous()

    parts = [t.reshape(-1, 1, *t.shape[len(rows) :]) for t in parts]
    truth = oracle.merge(*parts)
    size = torch.maximum(parts[0].abs(), parts[2].abs()).amax(-1).double()
    score_ulp = torch.finfo(lse.dtype).eps * truth[1].nan_to_num(0, 0, 0).abs()
    lines = faults(out, lse, Expected(*truth, *oracle.merge(*parts, dtype=dtype), size, score_ulp))
    assert not lines, "\n".join([f"{dtype} {[*rows, dim]} {layouts}", *lines])


def test_an_empty_side_changes_nothing(process_backend, device):
    out, lse = torch.randn(5, 1, 64, dtype=torch.float16, device=device), torch.randn(5, 1, device=device)
    empty = torch.zeros_like(out), torch.full_like(lse, -torch.inf)
    torch.testing.assert_close(attn_ops.merge(out, lse, *empty), (out, lse))
    torch.testing.assert_close(attn_ops.merge(*empty, out, lse), (out, lse))
    torch.testing.assert_close(attn_ops.merge(*empty, *empty), empty, rtol=0, atol=0)


def test_no_rows(process_backend, device):
    out, lse = torch.empty(0, 2, 64, device=device), torch.empty(0, 2, device=device)
    assert [t.shape for t in attn_ops.merge(out, lse, out, lse)] == [out.shape, lse.shape]

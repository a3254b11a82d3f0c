"""`write_cache` changes the slots it is given, and no other byte."""

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st
from support import oracle
from support.accuracy import assert_same_bits
from support.backends import FP8_DTYPES, TAKES, dtypes_of, interpreted, skip_if_interpreted
from support.layouts import LAYOUTS, VECTOR_LAYOUTS, lay_out, storage_bytes
from support.strategies import Chooser, examples

import attn_ops


@pytest.mark.parametrize("variant", range(8))
@examples(gpu=8, cpu=8)
@given(data=st.data())
def test_rows_land_in_their_slots(backend, device, variant, data):
    # Both GPU backends write with the same kernel.
    choose = Chooser(data.draw, "triton" if backend == "cuda" else backend, variant)
    dtype = choose.one("dtype", dtypes_of(choose.backend))
    fp8 = FP8_DTYPES[variant // 2 % 2] if variant % 2 and not interpreted(backend) else None
    as_uint8 = fp8 is not None and choose.one("as_uint8", [False, True])
    dims = choose.one("head_sizes", TAKES["triton"].head_sizes)
    kv_heads, page_size = choose.one("kv_heads", [1, 3, 8]), choose.one("page_size", [1, 5, 16, 48])
    index_dtype = choose.one("index_dtype", [torch.int32, torch.int64])
    vector_layout = choose.one("vector_layout", VECTOR_LAYOUTS)

    random = torch.Generator().manual_seed(data.draw(st.integers(0, 999)))
    pages, tokens = 80 // page_size + 1, data.draw(st.integers(0, 70))
    slots = torch.randperm(pages * page_size, generator=random)[: max(tokens - choose.one("margin", [0, 0, 3]), 0)]
    slots[1::5], slots[3::10] = -1, -(2**31)
    kept = (slots >= 0).nonzero().flatten()

    arguments = {"v": None, "v_cache": None, "slots": lay_out(slots.to(index_dtype), vector_layout, device)}
    wanted = {}
    for side, dim in zip("kv" if choose.option("v", [False], True, odds=4) else "k", dims, strict=False):
        rows = (torch.randn(tokens, kv_heads, dim, generator=random) * 200).to(dtype)
        arguments[side] = lay_out(rows, choose.one(f"{side}_layout", LAYOUTS), device)
        scale = None
        if fp8 and (count := choose.one(f"{side}_scale", [0, 1, kv_heads])):
            scale = 2.0 ** torch.randint(-8, 4, (count,), generator=random)  # so that dividing is exact
            arguments[f"{side}_scale"] = lay_out(scale, vector_layout, device)
        before = torch.randn(pages * page_size, kv_heads, dim, generator=random).to(fp8 or dtype)
        if fp8:
            before, rows = before.view(torch.uint8), oracle.quantize(rows, scale, fp8).view(torch.uint8)
        after = before.index_put((slots[kept],), rows[kept])

        layout = choose.one(f"{side}_cache_layout", [*LAYOUTS, *["x_packed" if side == "k" else "transposed"] * 4])
        x = 8 if dim % 8 == 0 else 1
        shape = (pages, page_size, kv_heads, *((dim // x, x) if layout == "x_packed" else (dim,)))
        cache = lay_out(before.view(shape), layout, device)
        arguments[f"{side}_cache"] = cache.view(fp8) if fp8 and not as_uint8 else cache
        wanted[f"{side}_cache"] = lay_out(after.view(shape), layout, "cpu")

    note(", ".join(f"{n}: {t.dtype} {list(t.shape)} by {t.stride()}" for n, t in arguments.items() if t is not None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTN_OPS_BACKEND", backend)
        attn_ops.write_cache(**arguments, cache_dtype=fp8 if as_uint8 else None)
    for name, cache in wanted.items():
        assert_same_bits(arguments[name].cpu().view(cache.dtype), cache, name)
        assert_same_bits(storage_bytes(arguments[name]), storage_bytes(cache), f"the buffer around {name}")


def write_row(values, fp8, device, scale):
    row = values.to(device, torch.float16).view(1, 1, 64)
    cache = torch.zeros(1, 16, 1, 64, dtype=torch.uint8, device=device).view(fp8)
    slots = torch.zeros(1, dtype=torch.int32, device=device)
    attn_ops.write_cache(row, None, cache, None, slots, torch.tensor([scale], device=device))
    return cache.cpu().float()[0, 0, 0]


@pytest.mark.parametrize(("fp8", "scale"), [(torch.float8_e4m3fn, 1.0), (torch.float8_e5m2, 0.01)], ids=str)
def test_fp8_saturates_and_keeps_nan(process_backend, device, fp8, scale):
    skip_if_interpreted(process_backend, "casts to fp8 are wrong")
    stored = write_row(torch.tensor([1000, -1000, torch.inf, torch.nan] * 16), fp8, device, scale)
    largest = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0}[fp8]
    wanted = torch.tensor([largest, -largest, largest, torch.nan] * 16)
    torch.testing.assert_close(stored, wanted, rtol=0, atol=0, equal_nan=True)


def test_fp8_stores_the_nearest_number_to_value_over_scale(process_backend, device):
    skip_if_interpreted(process_backend, "casts to fp8 are wrong")
    values, fp8 = torch.linspace(-9, 11, 64).half(), torch.float8_e4m3fn
    assert torch.equal(write_row(values, fp8, device, 0.37), (values.float() / 0.37).to(fp8).float())

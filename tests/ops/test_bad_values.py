"""Bad values in index tensors: named where they are checked, and contained where they are not."""

import re
from dataclasses import replace

import pytest
import torch
from support.accuracy import assert_same_bits
from support.cases import Call, Case

import attn_ops

# Sequences 1 and 2 are the ones to be spoiled: one for a decode kernel, and one for a prefill kernel.
PAGED = Case("paged", (2, 1, 20, 1, 20), (30, 40, 45, 17, 20), group=2, kv_heads=2)
DECODE = replace(PAGED, op="decode", q_form="single", q_lens=(1,) * 5)
PREFILL = replace(PAGED, op="prefill")


@pytest.fixture
def checked(monkeypatch, device):
    if device.type != "cpu":
        monkeypatch.setenv("ATTN_OPS_CHECK", "1")


@pytest.fixture
def unchecked(monkeypatch, device):
    """As on a GPU by default. On the CPU values are always checked, unless the check is taken away."""
    if device.type == "cpu":
        monkeypatch.setattr("attn_ops._ops.run.values_are_checked", lambda tensor: False)


def wild_values(index_dtype):
    return [2**32 + 1, -(2**62)] if index_dtype == torch.int64 else [-1, 2**31 - 1]


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize(
    ("case", "name", "entry", "value"),
    [
        (PAGED, "seq_lens", [2], 49),
        (PAGED, "seq_lens", [1], -1),
        (DECODE, "seq_lens", [4], 49),
        (replace(DECODE, index_dtype=torch.int64), "seq_lens", [0], 2**32 + 1),
        (PAGED, "block_table", [1, 2], 14),
        (PAGED, "block_table", [3, 0], -1),
        (replace(PAGED, window_left=8), "block_table", [1, 1], -1),
        (PAGED, "cu_seqlens_q", [2], 1),
        (PAGED, "cu_seqlens_q", [0], -1),
        (PAGED, "cu_seqlens_q", [5], 45),
        (PREFILL, "cu_seqlens_k", [3], 69),
        (PREFILL, "cu_seqlens_k", [5], 153),
    ],
    ids=lambda value: value.op if isinstance(value, Case) else str(value),
)
def test_a_bad_entry_is_named(backend, device, case, name, entry, value):
    call = Call(case, device)
    call.arguments[name][tuple(entry)] = value
    with pytest.raises(ValueError, match=re.escape(f"{name}{entry} is {value}, but must be")):
        call.run(backend)


@pytest.mark.usefixtures("checked")
def test_values_are_checked_on_every_call_and_dead_entries_are_not(backend, device):
    call = Call(replace(PAGED, window_left=7), device)
    call.check(backend)
    call.arguments["seq_lens"][0] = 1000
    with pytest.raises(ValueError, match="seq_lens"):
        call.run(backend)


@pytest.mark.usefixtures("checked")
def test_nothing_is_written_when_a_value_is_refused(process_backend, device):
    call = Call(PAGED, device)
    call.arguments["seq_lens"][4] = 1000
    out = torch.ones_like(call.arguments["q"])
    with pytest.raises(ValueError, match="seq_lens"):
        attn_ops.paged_into(out, **call.arguments)
    assert (out == 1).all()

    rows, cache = out.new_ones(2, 1, 64), out.new_zeros(2, 16, 1, 64)
    with pytest.raises(ValueError, match=re.escape("slots[1] is 32")):
        attn_ops.write_cache(rows, None, cache, None, call.vector([0, 32]))
    assert not cache.any()


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    "case",
    [PAGED, DECODE, replace(PAGED, index_dtype=torch.int64, spare_pages=3), replace(PAGED, page_size=5)],
    ids=["paged", "decode", "int64", "odd_pages"],
)
def test_an_unchecked_length_or_page_spoils_only_its_sequence(backend, device, case):
    call = Call(case, device)
    for name in sorted({"seq_lens", "block_table"} & call.arguments.keys()):
        for value in (*wild_values(case.index_dtype), 1000):
            bad = call.arguments[name].clone()
            bad[1:3] = value
            call.assert_right(*call.run(backend, **{name: bad}), spoiled=(1, 2), note=f"{name}[1:3] = {value}:")


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("offsets", [[0, 30, 3, 40, 2, 44], [-9, 2, 3, 23, 24, 60], [2**31 - 1, -(2**31)] * 3], ids=str)
def test_unchecked_offsets_stay_inside_the_tensors(backend, device, offsets):
    call = Call(PAGED, device)
    buffer = call.arguments["q"].new_full((3, *call.arguments["q"].shape), 7)
    attn_ops.paged_into(buffer[1], **call.arguments | {"cu_seqlens_q": call.vector(offsets)}, backend=backend)
    assert (buffer[::2] == 7).all()

    call = Call(PREFILL, device)
    call.run(backend, cu_seqlens_k=call.vector(offsets))
    call.check(backend)  # the GPU is still usable


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_an_unchecked_bad_slot_is_skipped(process_backend, device, index_dtype):
    slots = torch.tensor([5, 32, 47, *wild_values(index_dtype)], dtype=index_dtype, device=device)
    rows = torch.ones(len(slots), 1, 64, dtype=torch.float16, device=device)
    buffer = rows.new_zeros(5, 2, 16, 1, 64)
    wanted = buffer.clone()
    wanted[1::2, 0, 5] = 1
    attn_ops.write_cache(rows, rows, buffer[1], buffer[3], slots)
    assert_same_bits(buffer, wanted)

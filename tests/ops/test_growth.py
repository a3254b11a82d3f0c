"""A call that differs from the last in its number of keys builds no signature, and runs as it would have alone."""

import re

import pytest
import torch
from support.recording import record_launches

import attn_ops
from attn_ops._ops import run

pytestmark = pytest.mark.each_torch

Q, ROOM = torch.zeros(2, 1, 8, 64, dtype=torch.float16), torch.zeros(2, 2**20, dtype=torch.float16)
OFFSETS = torch.tensor([0, 1, 2], dtype=torch.int32)


def head_major(n, v_len=None, shift=0, pad=0):
    """q, k and v as transformers has them, with strides that grow, but always at the same addresses."""
    strides = (2 * (64 * n + pad), 64, 64 * n + pad, 1)
    k, v = (ROOM[at, shift:].as_strided((2, size, 2, 64), strides) for at, size in enumerate((n, v_len or n)))
    return Q, k, v


FORMS = {
    "head major": head_major,
    "one tensor": lambda n: (Q, k := ROOM[0].view(2, -1, 2, 64)[:, :n], k),
    "packed": lambda n: (Q[:, 0], *ROOM.view(2, -1, 2, 64)[:, :n], OFFSETS, OFFSETS),
    "chunk": lambda n: (ROOM[1].view(2, -1, 8, 64)[:, :40], *head_major(n)[1:]),
}


@pytest.fixture(params=["cuda", "triton"])
def observe(request, monkeypatch):
    """Runs `prefill` on CPU tensors as if they were a GPU's. Gives its launches, and whether a signature was built."""
    started, looked_up, launch_for = record_launches(request.param, monkeypatch), [], run.launch_for
    monkeypatch.setattr(run, "launch_for", lambda call: looked_up.append(call) or launch_for(call))
    monkeypatch.setattr(run, "values_are_checked", lambda t: False)
    buffer = torch.empty(2**24, dtype=torch.float16)
    for module in ("attn_ops._ops.run", "attn_ops._backends.cuda.launch"):
        monkeypatch.setattr(f"{module}.allocator", lambda shape, dtype, device: lambda: buffer)

    def observe(args, alone=False, **options):
        if alone:
            run.memo_for.cache_clear()
        started.clear(), looked_up.clear()
        attn_ops.prefill(*args, **options)
        return re.sub(r"scratch=\d+", "", repr(started)), bool(looked_up)

    run.memo_for.cache_clear()
    yield observe
    run.memo_for.cache_clear()


@pytest.mark.parametrize("form", FORMS)
def test_only_an_outlines_first_two_lengths_build_a_signature(form, observe):
    lengths = [1101, 1102, 1103, 1152, 1025, 1153, 1154, 1155, 1024]
    launches, built = zip(*(observe(FORMS[form](n)) for n in lengths), strict=True)
    assert built == (True, True, False, False, False, True, True, False, True)
    assert list(launches) == [observe(FORMS[form](n), alone=True)[0] for n in lengths]
    assert len(set(launches)) == len(lengths)


OTHERS = {
    "as many keys as queries": (head_major(1), {}),
    "an option": (head_major(9), {"window_left": 3}),
    "values in the keys' memory": ((Q, head_major(9)[1], head_major(9)[1]), {}),
    "rows that are not aligned": (head_major(9, pad=4), {}),
    "an address that is not aligned": (head_major(9, shift=4), {}),
    "other rows": (FORMS["one tensor"](9), {}),
    "fewer heads": ((Q, *(t[:, :, :1] for t in head_major(9)[1:])), {}),
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_difference_is_noticed(name, observe):
    args, options = OTHERS[name]
    assert [observe(head_major(n))[1] for n in (5, 6, 7)] == [True, True, False]
    assert observe(args, **options)[1]
    assert observe(head_major(8))[1]


def test_a_change_of_backend_is_noticed(observe, monkeypatch):
    assert [observe(head_major(n))[1] for n in (5, 6, 7)] == [True, True, False]
    monkeypatch.setenv("ATTN_OPS_BACKEND", "torch")
    assert observe(head_major(8))[1]


def test_keys_and_values_must_still_agree(observe):
    assert [observe(head_major(n))[1] for n in (5, 6, 7)] == [True, True, False]
    with pytest.raises(ValueError, match="v has shape"):
        observe(head_major(8, v_len=7))


def test_a_mask_must_still_fit():
    mask = torch.ones(1, 5, dtype=torch.bool)
    for _ in range(3):
        attn_ops.prefill(*head_major(5), attn_mask=mask)
    with pytest.raises(ValueError, match="attn_mask has shape"):
        attn_ops.prefill(*head_major(6), attn_mask=mask)


def test_empty_calls_keep_their_own_shapes():
    for heads in (8, 4):
        for n in (5, 6, 7):
            assert attn_ops.prefill(Q[:, :0, :heads], *head_major(n)[1:]).shape == (2, 0, heads, 64)

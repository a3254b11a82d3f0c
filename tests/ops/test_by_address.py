"""A repeated call that is run from its addresses gives the kernels just what a first call would."""

from functools import cache

import pytest
import torch
from support.recording import record_launches
from support.traced_calls import CALLS, assert_same, make_call

import attn_ops
from attn_ops._ops import by_address, run

pytestmark = pytest.mark.each_torch

PLAIN = [name for name in CALLS if name.partition("-")[0] in ("prefill", "decode", "paged")]


@pytest.fixture
def lowered(monkeypatch):
    """The calls that were not run from their addresses."""
    calls, settings_of = [], run.settings_of
    monkeypatch.setattr(run, "settings_of", lambda call: calls.append(call) or settings_of(call))
    monkeypatch.delenv("ATTN_OPS_BACKEND", raising=False)
    monkeypatch.delenv("ATTN_OPS_CHECK", raising=False)
    run.memo_for.cache_clear()
    yield calls
    run.memo_for.cache_clear()


@pytest.fixture
def observe(monkeypatch, lowered):
    """Runs a call on CPU tensors as if they were a GPU's. Gives its launches, and whether it was lowered."""
    started = record_launches("cuda", monkeypatch)
    buffer = cache(lambda shape, dtype: torch.empty(shape, dtype=dtype))
    for module in ("attn_ops._ops.run", "attn_ops._backends.cuda.launch"):
        monkeypatch.setattr(f"{module}.allocator", lambda shape, dtype, device: lambda: buffer(shape, dtype))
    for module in (run, by_address):
        monkeypatch.setattr(module, "values_are_checked", lambda t: False)

    def observe(op, args, options):
        started.clear(), lowered.clear()
        getattr(attn_ops, op)(*args, **options)
        return list(started), bool(lowered)

    return observe


@pytest.mark.parametrize("name", PLAIN)
def test_other_tensors_are_launched_as_in_a_first_call(name, observe):
    earlier, call = make_call(name, "cpu"), make_call(name, "cpu")
    first, _ = observe(*call)
    assert observe(*earlier)[0] != first
    assert observe(*call) == (first, False)


def test_arguments_that_were_one_tensor_may_become_two(observe):
    op, (q, k, v, offsets), _ = make_call("prefill-options", "cpu")
    starts, ends = offsets[:-1].clone(), offsets[1:].clone()
    call = op, (q, k, v, offsets, offsets.clone()), {"seq_starts": starts, "seq_ends": ends}
    first, _ = observe(*call)
    observe(op, (q, k, v, offsets, offsets), {"seq_starts": starts, "seq_ends": starts})
    assert observe(*call) == (first, False)


@pytest.mark.parametrize("change", ["ATTN_OPS_BACKEND", "ATTN_OPS_CHECK", "values in the keys' memory"])
def test_a_change_of_setting_is_noticed(change, observe, monkeypatch):
    op, (q, k, v), options = call = make_call("prefill", "cpu")
    assert [observe(*call)[1] for _ in range(3)] == [True, True, False]
    if change.isupper():
        monkeypatch.setenv(change, {"ATTN_OPS_BACKEND": "cuda", "ATTN_OPS_CHECK": "1"}[change])
    assert observe(op, (q, k, v if change.isupper() else k[:]), options)[1]


def test_dropout_draws_a_seed_for_each_call(observe):
    op, args, _ = make_call("prefill", "cpu")
    assert all(observe(op, args, {"dropout_p": 0.5})[1] for _ in range(3))


def test_once_layers_repeat_only_the_first_of_each_step_is_lowered(observe):
    op, (q, k, v), options = make_call("prefill", "cpu")
    steps = [[observe(op, (q, k[:, :n], v[:, :n]), options)[1] for _ in range(3)] for n in (9, 10, 11)]
    assert steps == [[True, True, False], [True, False, False], [True, False, False]]


@pytest.mark.gpu
@pytest.mark.parametrize("name", PLAIN)
def test_a_repeated_call_has_the_bits_of_a_first_one(name, lowered):
    earlier, call = make_call(name, "cuda"), make_call(name, "cuda")
    function = getattr(attn_ops, call.op)
    first = call.outcome(function)
    earlier.outcome(function)
    lowered.clear()
    assert_same(call.outcome(function), first)
    assert not lowered

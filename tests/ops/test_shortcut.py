"""A repeated call builds no signature, and the typed functions skip the dispatcher only where it would do nothing."""

from contextlib import nullcontext

import pytest
import torch
from support.traced_calls import CALLS, assert_same, make_call
from torch.autograd import profiler_legacy
from torch.overrides import TorchFunctionMode

import attn_ops
from attn_ops import _arguments
from attn_ops._ops import run
from attn_ops._torch_private import intercepting_ops

pytestmark = pytest.mark.each_torch


@pytest.fixture
def dispatched(monkeypatch):
    ops = []
    for name, op in _arguments._OVERLOADS.items():
        monkeypatch.setitem(_arguments._OVERLOADS, name, lambda *a, op=op, **o: ops.append(op) or op(*a, **o))
    return ops


@pytest.mark.parametrize("name", CALLS)
def test_a_plain_call_gives_the_ops_results(name, device, dispatched):
    call = make_call(name, device)
    assert_same(call.outcome(getattr(attn_ops, call.op)), call.outcome(getattr(torch.ops.attn, call.op)))
    assert not dispatched


class Watching(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


CONTEXTS = {
    "inference": (torch.inference_mode, False),
    "dispatch mode": (lambda: intercepting_ops(lambda op, args, options: op(*args, **options)), True),
    "function mode": (Watching, True),
    "autocast": (lambda: torch.autocast("cpu"), True),
    "profiler": (torch.autograd.profiler.profile, True),
    "legacy profiler": (profiler_legacy.profile, True),
    "new profiler": (lambda: torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]), True),
    "forward mode": (torch.autograd.forward_ad.dual_level, True),
}
Q = torch.randn(1, 3, 2, 8)
STRIDED = torch.complex(Q, Q).imag
ARGUMENTS = {
    "negated": {"v": torch.complex(Q, Q).conj().imag},
    "subclass": {"v": STRIDED.as_subclass(type("Tagged", (torch.Tensor,), {}))},
    "gradient": {"v": STRIDED.detach().requires_grad_()},
    "int for float": {"scale": 1},
    "tensor for int": {"window_left": torch.tensor(1)},
    "int for bool": {"causal": 0},
}


@pytest.mark.parametrize("name", [*CONTEXTS, *ARGUMENTS])
def test_any_other_is_dispatched(name, dispatched):
    """Even when it follows plain ones of the same signature."""
    context, expected = CONTEXTS.get(name, (nullcontext, True))
    plain = {"q": Q, "k": Q, "v": STRIDED, "scale": 1.0, "window_left": 1, "causal": False}
    attn_ops.prefill(**plain), attn_ops.prefill(**plain)
    with context():
        attn_ops.prefill(**plain | ARGUMENTS.get(name, {}))
    assert bool(dispatched) == expected


TRANSFORMS = {
    "vmap": torch.vmap,
    "functionalize": torch.func.functionalize,
    "jit": lambda function: lambda t: torch.jit.trace(function, t, check_trace=False),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_so_is_one_under_a_transform_that_wraps_none_of_its_tensors(name, dispatched):
    attn_ops.prefill(Q, Q, Q), attn_ops.prefill(Q, Q, Q)
    TRANSFORMS[name](lambda t: t + attn_ops.prefill(Q, Q, Q))(torch.zeros(2, 1))
    assert dispatched


ROWS = torch.zeros(2, 9, 4, 16)


@pytest.mark.parametrize("prefill", [attn_ops.prefill, torch.ops.attn.prefill], ids=["function", "op"])
@pytest.mark.parametrize(
    "change",
    [
        {"k": ROWS[:, :8, :, :8], "v": ROWS[:, :8, :, 8:]},
        {"v": ROWS[..., :8]},  # now the keys' own memory
        {"v": ROWS[..., 1:9]},
        {"v": ROWS[..., 8:].contiguous()},
        dict.fromkeys("qkv", ROWS.double()[..., 8:]),
        {"scale": 0.25},
        {"scale": None, "softcap": 0.5},
        {"sinks": torch.zeros(4)},
        {},
    ],
    ids=["sizes", "latent", "alignment", "strides", "dtype", "number", "name", "tensor", "environment"],
)
def test_a_repeated_call_is_not_looked_up_and_any_other_is(prefill, change, monkeypatch):
    call = {"q": ROWS[..., 8:], "k": ROWS[..., :8], "v": ROWS[..., 8:], "scale": 0.5, "sinks": None}
    prefill(**call), prefill(**call)
    looked_up, launch_for = [], run.launch_for
    monkeypatch.setattr(run, "launch_for", lambda p: looked_up.append(p) or launch_for(p))
    prefill(**call | {"q": ROWS.clone()[..., 8:]})
    assert not looked_up
    if not change:
        monkeypatch.setenv("ATTN_OPS_BACKEND", "torch")
    prefill(**call | change)
    assert looked_up

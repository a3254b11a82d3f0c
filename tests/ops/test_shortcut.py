"""The functions of `attn_ops` go past the dispatcher only where it would do nothing."""

from contextlib import nullcontext

import pytest
import torch
from support.traced_calls import CALLS, assert_same, make_call
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import attn_ops
from attn_ops import _arguments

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
    "dispatch mode": (lambda: FlopCounterMode(display=False), True),
    "function mode": (Watching, True),
    "autocast": (lambda: torch.autocast("cpu"), True),
    "profiler": (torch.autograd.profiler.profile, True),
    "forward mode": (torch.autograd.forward_ad.dual_level, True),
}
Q = torch.randn(1, 3, 2, 8)
ARGUMENTS = {
    "negated": {"v": torch.complex(Q, Q).conj().imag},
    "subclass": {"v": Q.as_subclass(type("Tagged", (torch.Tensor,), {}))},
    "gradient": {"v": Q.clone().requires_grad_()},
    "int for float": {"scale": 1},
    "tensor for int": {"window_left": torch.tensor(1)},
    "int for bool": {"causal": 0},
}


@pytest.mark.parametrize("name", [*CONTEXTS, *ARGUMENTS])
def test_any_other_is_dispatched(name, dispatched):
    context, expected = CONTEXTS.get(name, (nullcontext, True))
    with context():
        attn_ops.prefill(**{"q": Q, "k": Q, "v": Q} | ARGUMENTS.get(name, {}))
    assert bool(dispatched) == expected

"""Formulas for `FlopCounterMode`. As for SDPA, they count the matrix products, and masks don't lower the count."""

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attn_ops._problem import LOWERINGS, Problem, paged_problem, prefill_problem
from attn_ops._sequences import read_sequences

_COUNTER = "torch.utils.flop_counter"


def _scores(p: Problem) -> int:
    """Over all heads. Where the lengths cannot be read, each sequence counts as full."""
    lengths = [t for t in p.tensors().values() if not t.is_floating_point()]
    capturing = type(p.q) is Tensor and p.q.is_cuda and torch.cuda.is_current_stream_capturing()
    ragged = p.packed or p.seq_lens is not None
    if ragged and not capturing and all(type(t) is Tensor and not t.is_meta for t in lengths):
        return p.heads * sum(seq.q_len * seq.k_len for seq in read_sequences(p))
    return p.heads * p.tokens * p.capacity


def _forward(p: Problem) -> int:
    """QK and PV."""
    return 2 * _scores(p) * (p.dim + p.v_dim)


def _backward(p: Problem) -> int:
    """QK again, dQ and dK; dP and dV."""
    return 2 * _scores(p) * (3 * p.dim + 2 * p.v_dim)


def _formula(count: Callable[[Problem], int], lower: Callable[..., Problem], skipped: int = 0) -> Callable[..., int]:
    return lambda *args, out_val=None, **options: count(lower(*args[skipped:], **options))


_FORMULAS = {
    **{op + suffix: _formula(_forward, lower) for op, lower in LOWERINGS.items() for suffix in ("", "_with_lse")},
    "paged_into": _formula(_forward, paged_problem, skipped=1),
    "_paged_into_placed": _formula(_forward, paged_problem, skipped=2),
    "_prefill_backward": _formula(_backward, prefill_problem, skipped=4),
    "_prefill_mask_backward": _formula(_forward, prefill_problem, skipped=4),  # QK and dP, once more
}


def _register(counter: ModuleType) -> None:
    for op, formula in _FORMULAS.items():
        counter.register_flop_formula(getattr(torch.ops.attn, op), get_raw=True)(formula)


class _RegisterOnImport(MetaPathFinder):
    """The counter's module imports Triton, which `import attn_ops` must not: that is slow, may fail, and is the moment
    at which Triton reads TRITON_INTERPRET."""

    searching = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != _COUNTER or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.searching = False
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _COUNTER:  # an archive's modules share a loader
                _register(module)

        spec.loader.exec_module = execute_and_register
        return spec


if _COUNTER in sys.modules:
    _register(sys.modules[_COUNTER])
else:
    sys.meta_path.insert(0, _RegisterOnImport())

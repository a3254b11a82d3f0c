"""Launches for calls with nothing to read, so that no kernel meets an empty tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

from attn_ops._backends.torch.rowwise import append
from attn_ops._calls.backward import Gradients, Results
from attn_ops._problem import Problem


def _attend(p: Problem, out: Tensor, lse: Tensor | None) -> None:
    out.zero_()
    if lse is not None:
        lse[...] = -torch.inf if p.sinks is None else p.sinks


def _differentiate(p: Problem, results: Results) -> Gradients:
    delta = torch.zeros_like(results.lse) if results.grad_lse is None else -results.grad_lse
    return Gradients(p.q.new_zeros(p.q.shape), p.k.new_zeros(p.k.shape), p.v.new_zeros(p.v.shape), delta)


LAUNCHES: dict[str, Callable] = {
    "attention": lambda p: _attend,
    "backward": _differentiate,
    "mask_backward": lambda p, results: p.attn_mask.new_zeros(p.attn_mask.shape),
    "write_cache": lambda w: None,
    "append": append,  # which still has results
    "merge": lambda m, out, lse: None,
}

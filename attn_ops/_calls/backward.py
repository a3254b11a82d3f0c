"""The calls of a backward pass."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from attn_ops._calls import describe
from attn_ops._problem import Problem


class Results(NamedTuple):
    """What a prefill call gave, and the gradients that came back for it."""

    grad_out: Tensor
    grad_lse: Tensor | None
    out: Tensor
    lse: Tensor


@dataclass
class Backward:
    """The backward pass of a prefill call."""

    kind = "backward"

    problem: Problem
    results: Results

    def signature(self) -> Hashable:
        return (self.problem.signature(), *describe(self.results))

    def features(self) -> list[str]:
        return self.problem.features()

    @property
    def backend(self) -> str:
        return self.problem.backend

    @property
    def lead(self) -> Tensor:
        return self.problem.q

    @property
    def is_empty(self) -> bool:
        return self.problem.is_empty


class MaskBackward(Backward):
    """The gradient of an additive `attn_mask` alone."""

    kind = "mask_backward"

    def signature(self) -> Hashable:
        return (self.kind, super().signature())


class Gradients(NamedTuple):
    q: Tensor  # these three are new and contiguous
    k: Tensor
    v: Tensor
    delta: Tensor  # shaped as lse: grad_out . out - grad_lse, where the product is 0 for a row that sees no key


BackwardLaunch = Callable[[Problem, Results], Gradients]

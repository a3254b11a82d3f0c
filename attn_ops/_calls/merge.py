"""A call of `merge`."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from torch import Tensor

from attn_ops._calls import describe


@dataclass
class Merge:
    """`merge`'s arguments, in its order."""

    kind = "merge"
    backend = "auto"

    out_a: Tensor
    lse_a: Tensor
    out_b: Tensor
    lse_b: Tensor

    def signature(self) -> Hashable:
        return tuple(describe(self.__dict__.values()))

    def features(self) -> list[str]:
        return []

    @property
    def lead(self) -> Tensor:
        return self.out_a

    @property
    def is_empty(self) -> bool:
        return not self.lse_a.numel()


MergeLaunch = Callable[[Merge, Tensor, Tensor], None]  # (merge, out, lse); both are contiguous

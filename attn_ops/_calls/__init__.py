"""What every kind of call has. Attention's own description is in `_problem.py`, and the others are here."""

from collections.abc import Hashable, Iterable
from types import NoneType
from typing import Any, Protocol

import torch
from torch import Tensor

from attn_ops._options import OPTIONS
from attn_ops._require import FP8_DTYPES

NOT_TENSORS = frozenset({NoneType, bool, int, float, str, torch.dtype})  # `isinstance(x, Tensor)` is slow to say no


def describe(values: Iterable[Any]) -> list[Hashable]:
    """Arguments as they stand in a signature."""
    return [
        t if type(t) in NOT_TENSORS else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16) for t in values
    ]


def features_of(arguments: dict[str, Any], stored_dtype: torch.dtype) -> list[str]:
    used = [name for name, value in arguments.items() if name in OPTIONS and OPTIONS[name].is_used(value)]
    return [name for name in used if name != "backend"] + ["fp8"] * (stored_dtype in FP8_DTYPES)


class Call(Protocol):
    """What the way down from an op needs of any call."""

    @property
    def kind(self) -> str:
        """The key of its kernels in a backend's `KERNELS`."""

    @property
    def backend(self) -> str:
        """The one that it names, or "auto"."""

    @property
    def lead(self) -> Tensor:
        """The tensor that gives its device and dtype."""

    @property
    def is_empty(self) -> bool:
        """Whether it leaves a kernel nothing to read."""

    def signature(self) -> Hashable:
        """All that checks, backend and config may depend on. No tensor's values are part of it."""

    def features(self) -> list[str]:
        """The options that it uses, and "fp8" for such a cache. A kernel must support every one."""

"""What every kernel's module gives: a config, which is compiled, and a launch of it."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple

from attn_ops._backends.cuda.tensor_maps import TensorMap
from attn_ops._problem import Problem


def _literal(value: object) -> str:
    return str(value).lower().replace("torch.bool", "torch.boolean").replace("torch.", "Dtype::")


@dataclass(frozen=True, kw_only=True)
class KernelConfig:
    """All that a kernel is compiled with, as a pure function of a call and a GPU. It holds no length.

    Each field is a constant of the source's `Config`, in capitals.
    """

    name: ClassVar[str]  # the source is csrc/NAME/NAME.cu, and the kernel attn_ops_NAME

    @property
    def shared_bytes(self) -> int:
        """Of dynamic shared memory."""
        return 0

    def source(self) -> str:
        values = {f.name: getattr(self, f.name) for f in fields(self)} | {"shared_bytes": self.shared_bytes}
        constants = "".join(
            f"  static constexpr auto {name.upper()} = {_literal(value)};\n" for name, value in values.items()
        )
        return f'#include "ptx/convert.cuh"\nstruct Config {{\n{constants}}};\n#include "{self.name}/{self.name}.cu"\n'


class KernelLaunch(NamedTuple):
    """A kernel's one struct is its tensor maps, then the call's addresses and layout, then `tail`."""

    config: KernelConfig
    grid: tuple[int, ...]  # of two or three dimensions
    threads: int
    shared_bytes: int = 0
    tail: bytes = b""
    maps: tuple[Callable[[Problem], TensorMap] | None, ...] = ()  # of the exact call; None leaves room for one
    entry: str | None = None  # a kernel of the config's source other than its main one
    cluster: int = 1  # CTAs, along the grid's first dimension, unless the source sets them

    @property
    def kernel(self) -> str:
        return f"attn_ops_{self.entry or self.config.name}"


class Plan(NamedTuple):
    launches: list[KernelLaunch]
    scratch_bytes: int = 0

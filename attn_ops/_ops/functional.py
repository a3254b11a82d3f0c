"""Real and fake kernels of the ops that return new tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_ops._calls import Call
from attn_ops._calls.merge import Merge
from attn_ops._ops import run
from attn_ops._ops.checks import check_attention, check_merge
from attn_ops._ops.kernel import RealKernel
from attn_ops._ops.schemas import LIBRARY
from attn_ops._ops.shortcut import SHORTCUTS
from attn_ops._problem import LOWERINGS, Problem
from attn_ops._torch_private import need_tracing_rules

REAL_KERNELS: dict[str, Callable] = {}


def _attend_fake(lower: Callable[..., Problem], *args: Any, **options: Any) -> Any:
    check_attention(p := lower(*args, **options))
    if p.dropout_p:
        need_tracing_rules()
    return run.new_results(p, lambda: p.q.new_empty(p.out_shape))


def _merge_fake(*sides: Tensor) -> tuple[Tensor, Tensor]:
    check_merge(m := Merge(*sides))
    return run.new_merged(m)


def register_kernels(name: str, real: Callable, fake: Callable) -> None:
    REAL_KERNELS[name] = real
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attn::{name}", fake, lib=LIBRARY)


def register_public(name: str, lower: Callable[..., Call], execute: Callable, fake: Callable) -> None:
    register_kernels(name, RealKernel(lower, execute).run, fake)
    SHORTCUTS[name] = RealKernel(lower, execute)


for _op, _lower in LOWERINGS.items():
    for _name, _form in ((_op, _lower), (f"{_op}_with_lse", partial(_lower, with_lse=True))):
        register_public(_name, _form, run.attend, partial(_attend_fake, _form))
register_public("merge", Merge, run.merge, _merge_fake)

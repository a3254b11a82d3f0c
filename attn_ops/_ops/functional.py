"""Real and fake kernels of the ops that return new tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from attn_ops._ops import run
from attn_ops._ops.checks import check_attention, check_merge
from attn_ops._ops.schemas import LIBRARY
from attn_ops._problem import LOWERINGS, Merge, Problem
from attn_ops._torch_private import need_tracing_rules

REAL_KERNELS: dict[str, Callable] = {}


def _attend_fake(p: Problem) -> tuple[Tensor, Tensor | None]:
    check_attention(p)
    if p.dropout_p:
        need_tracing_rules()
    return run.new_results(p)


def _merge_fake(*sides: Tensor) -> tuple[Tensor, Tensor]:
    check_merge(m := Merge(*sides))
    return run.new_merged(m)


def _kernel(attend: Callable[[Problem], tuple], lower: Callable[..., Problem], with_lse: bool) -> Callable:
    if with_lse:
        return lambda *args, **options: attend(lower(*args, with_lse=True, **options))
    return lambda *args, **options: attend(lower(*args, **options))[0]


def register_kernels(name: str, real: Callable, fake: Callable) -> None:
    REAL_KERNELS[name] = real
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attn::{name}", fake, lib=LIBRARY)


for _op, _lower in LOWERINGS.items():
    for _name, _with_lse in ((_op, False), (f"{_op}_with_lse", True)):
        register_kernels(_name, _kernel(run.attend, _lower, _with_lse), _kernel(_attend_fake, _lower, _with_lse))
register_kernels("merge", lambda *sides: run.merge(Merge(*sides)), _merge_fake)

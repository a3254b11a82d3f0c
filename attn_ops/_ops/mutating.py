"""Real and fake kernels of the ops that write into their arguments, and of their stand-ins in compiled graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from attn_ops._calls import Call
from attn_ops._calls.writes import Append, CacheWrite
from attn_ops._ops import run
from attn_ops._ops.checks import check_append, check_attention, check_cache_write
from attn_ops._ops.functional import REAL_KERNELS, register_kernels, register_public
from attn_ops._ops.placement import view_at
from attn_ops._problem import paged_into_problem
from attn_ops._torch_private import need_tracing_rules


def _write_cache_fake(*args: Any) -> None:
    need_tracing_rules()
    check_cache_write(CacheWrite(*args))


def _append_fake(*args: Any) -> tuple[Tensor, Tensor]:
    need_tracing_rules()
    check_append(a := Append(*args))
    return run.new_appended(a)


def _paged_into_fake(*args: Any, **options: Any) -> None:
    need_tracing_rules()
    check_attention(paged_into_problem(*args, **options))


def _caches_placed(write: Callable, inputs: int) -> Callable:
    """`inputs` arguments, of which v is the last, come before the caches."""

    def kernel(*args: Any) -> Any:
        k_base, k_placement, v_base, v_placement, _, *rest = args[inputs:]
        k_cache, v_cache = view_at("k_cache", k_base, k_placement), None
        if args[inputs - 1] is not None:
            v_cache = view_at("v_cache", k_base if v_base is None else v_base, v_placement)
        return write(*args[:inputs], k_cache, v_cache, *rest)

    return kernel


def _paged_into_placed(paged_into: Callable[..., None]) -> Callable[..., None]:
    def kernel(out_base: Tensor, out_placement: Sequence[int], *args: Any, **options: Any) -> None:
        paged_into(view_at("out", out_base, out_placement), *args, **options)

    return kernel


def _register(name: str, lower: Callable[..., Call], execute: Callable, fake: Callable, placed: Callable) -> None:
    register_public(name, lower, execute, fake)
    register_kernels(f"_{name}_placed", placed(REAL_KERNELS[name]), placed(fake))


_register("write_cache", CacheWrite, run.write_cache, _write_cache_fake, partial(_caches_placed, inputs=2))
_register("append", Append, run.append, _append_fake, partial(_caches_placed, inputs=3))
_register("paged_into", paged_into_problem, run.attend, _paged_into_fake, _paged_into_placed)

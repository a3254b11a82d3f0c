"""Real and fake kernels of the ops that write into their arguments, and of their stand-ins in compiled graphs."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version

from attn_ops._ops import run
from attn_ops._ops.checks import check_append, check_attention, check_cache_write
from attn_ops._ops.functional import register_kernels
from attn_ops._ops.placement import view_at
from attn_ops._problem import Append, CacheWrite, paged_problem
from attn_ops._torch_private import need_tracing_rules


def _write_cache(*args: Any) -> None:
    run.write_cache(w := CacheWrite(*args))
    increment_version((w.k_cache,) if w.v_cache is None else (w.k_cache, w.v_cache))


def _write_cache_fake(*args: Any) -> None:
    need_tracing_rules()
    check_cache_write(CacheWrite(*args))


def _append(*args: Any) -> tuple[Tensor, Tensor]:
    results = run.append(a := Append(*args))
    increment_version((a.k_cache,) if a.v_cache is None else (a.k_cache, a.v_cache))
    return results


def _append_fake(*args: Any) -> tuple[Tensor, Tensor]:
    need_tracing_rules()
    check_append(a := Append(*args))
    return run.new_appended(a)


def _paged_into(out: Tensor, *args: Any, **options: Any) -> None:
    run.attend(paged_problem(*args, out=out, **options))
    increment_version(out)


def _paged_into_fake(out: Tensor, *args: Any, **options: Any) -> None:
    need_tracing_rules()
    check_attention(paged_problem(*args, out=out, **options))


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


register_kernels("write_cache", _write_cache, _write_cache_fake)
register_kernels("append", _append, _append_fake)
register_kernels("paged_into", _paged_into, _paged_into_fake)
register_kernels("_write_cache_placed", _caches_placed(_write_cache, 2), _caches_placed(_write_cache_fake, 2))
register_kernels("_append_placed", _caches_placed(_append, 3), _caches_placed(_append_fake, 3))
register_kernels("_paged_into_placed", _paged_into_placed(_paged_into), _paged_into_placed(_paged_into_fake))

"""Keeps writes in place in compiled graphs. Eager calls never come here.

PyTorch's own way of carrying a mutated view through Inductor copies or corrupts caches that share a buffer. So when
a graph is functionalized, each mutating op is swapped for a private one that mutates the view's base.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attn_ops._calls.writes import Append, CacheWrite
from attn_ops._ops.aliasing import check_not_copied, writable_base
from attn_ops._ops.checks import check_append, check_cache_write
from attn_ops._ops.placement import placement_of
from attn_ops._ops.schemas import LIBRARY
from attn_ops._torch_private import (
    base_of,
    functional_mode,
    is_functional,
    proxy_mode,
    register_mode_rule,
    storage_id,
)


def _readers(base: Tensor) -> list[Tensor]:
    """The results of attending to this traced tensor since it was last written to."""
    return vars(base).setdefault("_attn_readers", [])


def _note_read(mode: Any, op: Any, types: Any, args: tuple, options: dict) -> Tensor:
    """Inductor moves a node down to its first use. If that takes a read past a write, it has to copy the cache.

    So the next write takes this result as an argument. Ops with several results are never moved, and need no note.
    """
    out = mode.__torch_dispatch__(op, types, args, options)
    for cache in args[1:3]:
        _readers(base_of(cache)).append(out)
    return out


def _write_on_bases(w: CacheWrite | Append, k_base: Tensor, v_base: Tensor) -> Any:
    after = list({id(out): out for out in _readers(k_base) + _readers(v_base)}.values())
    _readers(k_base).clear()
    _readers(v_base).clear()
    args, at = list(vars(w).values()), list(vars(w)).index("k_cache")
    return getattr(torch.ops.attn, f"_{w.kind}_placed").default(
        *(*args[:at], k_base, placement_of(w.k_cache, k_base), None if v_base is k_base else v_base),
        [] if w.v_cache is None else placement_of(w.v_cache, v_base),
        *(after, *args[at + 2 :]),
    )


def _swap_write(kind: type[CacheWrite | Append], check: Callable[[Any], None]) -> Callable:
    def rule(mode: Any, op: Any, types: Any, args: tuple, options: dict) -> Any:
        check(w := kind(*args))
        k_base = writable_base("k_cache", w.k_cache)
        v_base = k_base if w.v_cache is None else writable_base("v_cache", w.v_cache)
        # Inductor lets one op mutate only one input of a storage, and an exported program may later get any inputs.
        apart = v_base is not k_base and (torch.compiler.is_exporting() or storage_id(k_base) == storage_id(v_base))
        with mode:
            if not apart or w.v is None or w.v_cache is None:
                return _write_on_bases(w, k_base, v_base)
            keys = replace(w, v=None, v_cache=None, v_scale=None)
            values = replace(keys, k=w.v, k_cache=w.v_cache, k_scale=w.v_scale)
            if isinstance(values, Append):
                values = replace(values, q=None, cos=None, sin=None, positions=None, interleaved=False)
            results = _write_on_bases(keys, k_base, k_base)
            _write_on_bases(values, v_base, v_base)
            return results

    return rule


def _swap_paged_into(mode: Any, op: Any, types: Any, args: tuple, options: dict) -> None:
    out, *rest = args
    base = writable_base("out", out)
    with mode:
        torch.ops.attn._paged_into_placed.default(base, placement_of(out, base), *rest, **options)


def _watch_for_copies(**base_positions: int) -> Callable:
    """A private op is traced bare only by Inductor, once it has decided which bases to copy."""

    def rule(mode: Any, op: Any, types: Any, args: tuple, options: dict) -> Any:
        for name, position in base_positions.items():
            if args[position] is not None:
                check_not_copied(name, args[position], mode)
        return mode.__torch_dispatch__(op, types, args, options)

    return rule


def _check_writable(cache: Tensor) -> None:
    """For a cache that plain PyTorch writes to. It runs while a graph is traced, and leaves nothing in it."""
    if is_functional(cache):
        writable_base("the cache", cache)


register_mode_rule(LIBRARY, "decode", functional_mode, _note_read)
register_mode_rule(LIBRARY, "paged", functional_mode, _note_read)
register_mode_rule(LIBRARY, "write_cache", functional_mode, _swap_write(CacheWrite, check_cache_write))
register_mode_rule(LIBRARY, "append", functional_mode, _swap_write(Append, check_append))
register_mode_rule(LIBRARY, "paged_into", functional_mode, _swap_paged_into)
register_mode_rule(LIBRARY, "_write_cache_placed", proxy_mode, _watch_for_copies(k_cache=2, v_cache=4))
register_mode_rule(LIBRARY, "_append_placed", proxy_mode, _watch_for_copies(k_cache=3, v_cache=5))
register_mode_rule(LIBRARY, "_paged_into_placed", proxy_mode, _watch_for_copies(out=0))
LIBRARY.impl("_check_writable", _check_writable, "CompositeImplicitAutograd")

"""A `prefill` call that differs from the last only in its number of keys, as at each step of a growing cache.

A guard and a few comparisons tell that it has the same outline, so neither signature is built.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from attn_ops._calls import Call
from attn_ops._ops import run
from attn_ops._ops.guard import Guard, are_aligned, make_guard
from attn_ops._outline import bounds_of, round_keys, rows_are_aligned
from attn_ops._problem import Problem


class Growth(NamedTuple):
    guard: Guard
    launch_for: Callable[[Any], run.Prepared | None]  # of a call that passes the guard; None if it has another outline


def growth_from(args: tuple, options: Mapping[str, Any], p: Call, prepared: run.Prepared) -> Growth | None:
    """None unless the outline rounds the keys' length alone."""
    if not isinstance(p, Problem) or p.op != "prefill" or p.is_empty:  # empty outlines share one `fit`
        return None
    settings = run.settings_of(p)
    queries, capacity, rounded = bounds_of(p, settings[0])
    if rounded.keys() != {"k", "v"} or not are_aligned(*args, *options.values()):
        return None
    (axis, _), (_, new_out, fit), itemsize = rounded["k"], prepared, p.k.itemsize

    def launch_for(p: Problem) -> run.Prepared | None:
        k, v = p.k, p.v
        length, k_strides, v_strides = k.shape[axis], k.stride(), v.stride()
        if not queries < length == v.shape[axis] or round_keys(length) != capacity or run.settings_of(p) != settings:
            return None
        if not (memo := run.memo_for((fit, length, k_strides, v_strides))):
            if not (rows_are_aligned(k_strides, itemsize) and rows_are_aligned(v_strides, itemsize)):
                return None
            memo.append(run.Prepared(fit(p), new_out, fit))
        return memo[0]

    # This call must meet the same conditions, or others that do would not have its outline.
    return Growth(make_guard(args, options, (1, 2), axis), launch_for) if launch_for(p) else None

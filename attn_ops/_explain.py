"""Which backend a call gets, and why the others don't get it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from attn_ops._arguments import check_arguments
from attn_ops._backends.choice import choose, reasons_against_others
from attn_ops._calls import Call
from attn_ops._calls.backward import Backward, MaskBackward, Results
from attn_ops._calls.merge import Merge
from attn_ops._calls.writes import Append, CacheWrite
from attn_ops._ops.run import CHECKS, process_backend
from attn_ops._outline import Outline, bounds_of
from attn_ops._problem import LOWERINGS, Problem, lse_dtype, paged_into_problem, prefill_problem


@dataclass(frozen=True)
class Explanation:
    """`backend` is what `auto` would pick, and `declined` maps each other backend to its reason."""

    backend: str
    declined: dict[str, str]

    def __str__(self) -> str:
        return "\n".join([f"backend: {self.backend}", *(f"  not {name}: {why}" for name, why in self.declined.items())])


def _backward(kind: type[Backward], *args: Any, **options: Any) -> Backward:
    """With stand-ins for the results, and for the seed that the forward pass would draw."""
    p = prefill_problem(*args, **options)
    CHECKS[p.kind](p)
    if p.dropout_p and p.dropout_seed is None:
        p = p.replace(dropout_seed=p.q.new_empty(1, dtype=torch.int64))
    out, lse = p.q.new_empty(()).expand(p.out_shape), p.q.new_empty((), dtype=lse_dtype(p.q.dtype))
    return kind(p, Results(out, None, out, lse.expand(p.out_shape[:-1])))


_CALLS: dict[str, Callable[..., Call]] = {
    **{name + suffix: lower for suffix in ("", "_with_lse") for name, lower in LOWERINGS.items()},
    "paged_into": paged_into_problem,
    "prefill_backward": partial(_backward, Backward),
    "prefill_mask_backward": partial(_backward, MaskBackward),
    "write_cache": CacheWrite,
    "append": Append,
    "merge": Merge,
}


def explain(op: str, *args: Any, **options: Any) -> Explanation:
    """Say which backend `auto` would pick for a call, without running it: `explain("paged", q, k_cache, ...)`.

    `op` is the name of any op, or "prefill_backward" or "prefill_mask_backward" with `prefill`'s arguments. It compiles
    the call's kernels, as that is the only way to learn whether they build.
    """
    if op not in _CALLS:
        raise ValueError(f"op is {op!r}, but must be one of {', '.join(_CALLS)}")
    check_arguments(op.removesuffix("_backward").removesuffix("_mask"), args, options)
    try:
        call = _CALLS[op](*args, **options)
    except TypeError as error:  # Python's words for a missing argument would name a private function
        if missing := re.search(r"missing \d+ required positional arguments?: ('\w+')", str(error)):
            raise TypeError(f"{op} is missing a required argument: {missing[1]}") from None
        raise
    CHECKS[call.kind](call)
    backend = process_backend()
    choice = choose(Outline(call, bounds_of(call, backend)) if isinstance(call, Problem) else call, backend)
    return Explanation(choice.backend, reasons_against_others(call, choice))

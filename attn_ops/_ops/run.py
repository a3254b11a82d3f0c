"""The way down from an op: checks, backend, launch. All but the launch is remembered for each signature.

For attention, most of it is remembered for each outline, which nearby lengths share.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attn_ops._backends.choice import prepare
from attn_ops._dropout import draw_seed
from attn_ops._ops.checks import check_append, check_attention, check_backward, check_cache_write, check_merge
from attn_ops._ops.environment import reader
from attn_ops._ops.guard import Guard
from attn_ops._ops.values import check_append_values, check_attention_values, check_slots, values_are_checked
from attn_ops._options import backend_name
from attn_ops._outline import Outline, bounds_of, outline_signature
from attn_ops._problem import Append, Backward, CacheWrite, Call, Gradients, MaskBackward, Merge, Problem, lse_dtype

MAX_BACKWARD_DIM = 256

_named_backend = reader("ATTN_OPS_BACKEND")


@lru_cache(maxsize=4096)
def memo_for(signature: Hashable) -> list:
    """A cell for what was prepared. The call itself cannot be the key: that would keep its tensors alive."""
    return []


def process_backend() -> str:
    """What `auto` stands for in this process."""
    if not (name := _named_backend()):
        return "auto"
    backend_name("ATTN_OPS_BACKEND", name)
    return name


def _check_runnable_backward(call: Backward) -> None:
    """The fake lets a wide head pass, so that the forward pass still compiles."""
    check_backward(call)
    if max(dim := call.problem.dim, v_dim := call.problem.v_dim) > MAX_BACKWARD_DIM:
        raise NotImplementedError(
            f"attn::prefill has a backward pass for head sizes up to {MAX_BACKWARD_DIM}, but q has {dim} and v {v_dim}"
        )


CHECKS: dict[str, Callable[[Any], None]] = {
    Problem.kind: check_attention,
    Backward.kind: _check_runnable_backward,
    MaskBackward.kind: _check_runnable_backward,
    CacheWrite.kind: check_cache_write,
    Append.kind: check_append,
    Merge.kind: check_merge,
}


def _prepare(call: Call, signature: Any, settings: tuple[str, bool]) -> Callable:
    backend, _ = settings
    if not isinstance(call, Problem):
        CHECKS[call.kind](call)
        return prepare(call, backend)
    bounds = bounds_of(call, backend)
    memo = memo_for((outline_signature(call, bounds, signature), settings))
    if not memo:
        check_attention(call)
        memo.append(prepare(Outline(call, bounds), backend))
    return memo[0](call)


def _by_signature(call: Call, settings: tuple[str, bool]) -> Callable:
    memo = memo_for((signature := call.signature(), settings))
    if not memo:
        memo.append(_prepare(call, signature, settings))
    return memo[0]


def _launch_for(call: Call) -> Callable:
    """Each layer of a model repeats the call before it, which a guard tells without building its signature."""
    backend = process_backend() if call.backend == "auto" and _named_backend() else call.backend
    tf32 = call.lead.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if isinstance(call, Backward):  # which holds another call, and not just arguments
        return _by_signature(call, (backend, tf32))
    arguments, one_address = call.__dict__, isinstance(call, Problem) and call.k.data_ptr() == call.v.data_ptr()
    values, latest = (*arguments.values(), one_address, backend, tf32), memo_for((*arguments,))
    last_launch, guard = latest or (None, None)
    if guard and guard.passes(values):
        return last_launch  # type: ignore[return-value]
    launch = _by_signature(call, (backend, tf32))
    latest[:] = launch, Guard(values) if launch is last_launch else None  # only a repeat is worth making one
    return launch


def new_results(p: Problem) -> tuple[Tensor, Tensor | None]:
    *rows, _ = (q := p.q).shape  # sizes are parsed faster one by one than in a tuple
    out = q.new_empty(*rows, p.v.shape[-1]) if p.out is None else p.out
    return out, q.new_empty(*rows, dtype=lse_dtype(q.dtype)) if p.with_lse else None


def attend(p: Problem) -> tuple[Tensor, Tensor | None]:
    launch = _launch_for(p)
    if values_are_checked(p.q):
        check_attention_values(p)
    if p.dropout_p and p.dropout_seed is None:
        p = p.replace(dropout_seed=draw_seed(p.q))
    out, lse = new_results(p)
    launch(p, out, lse)
    return out, lse


def differentiate(call: Backward) -> Gradients:
    return _launch_for(call)(call.problem, call.results)


def differentiate_mask(call: MaskBackward) -> Tensor:
    return _launch_for(call)(call.problem, call.results)


def write_cache(w: CacheWrite) -> None:
    launch = _launch_for(w)
    if values_are_checked(w.k):
        check_slots(w.slots, w.k_cache)
    launch(w)


def new_appended(a: Append) -> tuple[Tensor, Tensor]:
    q = a.k.new_empty(0) if a.q is None else a.q.new_empty(*a.q.shape)
    return q, a.k.new_empty(0, dtype=torch.int32) if a.seq_lens is None else a.seq_lens.new_empty(a.batch)


def append(a: Append) -> tuple[Tensor, Tensor]:
    launch = _launch_for(a)
    if values_are_checked(a.k):
        check_append_values(a)
    q, lengths = new_appended(a)
    launch(a, q, lengths)
    return q, lengths


def new_merged(m: Merge) -> tuple[Tensor, Tensor]:
    return m.out_a.new_empty(m.out_a.shape), m.lse_a.new_empty(m.lse_a.shape)


def merge(m: Merge) -> tuple[Tensor, Tensor]:
    launch = _launch_for(m)
    out, lse = new_merged(m)
    launch(m, out, lse)
    return out, lse

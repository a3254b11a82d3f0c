"""The way down from an op: checks, backend, launch. All but the launch is remembered for each signature.

For attention, most of it is remembered for each outline, which nearby lengths share.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from attn_ops._allocation import allocator
from attn_ops._backends.choice import prepare
from attn_ops._calls import Call
from attn_ops._calls.backward import Backward, Gradients, MaskBackward
from attn_ops._calls.merge import Merge, MergeLaunch
from attn_ops._calls.writes import Append, AppendLaunch, CacheWrite, WriteLaunch
from attn_ops._dropout import draw_seed
from attn_ops._ops.checks import check_append, check_attention, check_backward, check_cache_write, check_merge
from attn_ops._ops.environment import reader
from attn_ops._ops.values import check_append_values, check_attention_values, check_slots, values_are_checked
from attn_ops._options import backend_name
from attn_ops._outline import Outline, bounds_of, outline_signature
from attn_ops._problem import Fit, Launch, Problem, lse_dtype

MAX_BACKWARD_DIM = 256

_named_backend = reader("ATTN_OPS_BACKEND")


class Prepared(NamedTuple):
    """For an attention call's signature."""

    launch: Launch
    new_out: Callable[[], Tensor]
    fit: Fit  # its outline's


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


def settings_of(call: Call) -> tuple[str, bool, bool]:
    """What its launch follows from besides the signature: the backend, TF32, and whether k and v have one address."""
    return (
        process_backend() if call.backend == "auto" and _named_backend() else call.backend,
        call.lead.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        isinstance(call, Problem) and call.k.data_ptr() == call.v.data_ptr(),
    )


def _prepare(call: Call, signature: Any, settings: tuple[str, bool, bool]) -> Any:
    backend = settings[0]
    if not isinstance(call, Problem):
        CHECKS[call.kind](call)
        return prepare(call, backend)
    bounds = bounds_of(call, backend)
    memo = memo_for((outline_signature(call, bounds, signature), settings))
    if not memo:
        check_attention(call)
        memo.append(prepare(Outline(call, bounds), backend))
    return Prepared(memo[0](call), allocator(call.out_shape, call.q.dtype, call.q.device), memo[0])


def launch_for(call: Call) -> Any:
    """For attention, a `Prepared`."""
    memo = memo_for((signature := call.signature(), settings := settings_of(call)))
    if not memo:
        memo.append(_prepare(call, signature, settings))
    return memo[0]


def new_results(p: Problem, new_out: Callable[[], Tensor]) -> Any:
    """The op's: none if it was given `out`."""
    if p.with_lse:
        return new_out(), p.q.new_empty(*p.q.shape[:-1], dtype=lse_dtype(p.q.dtype))
    return new_out() if p.out is None else None


def attend(p: Problem, prepared: Prepared) -> Any:
    launch, new_out, _ = prepared
    if values_are_checked(p.q):
        check_attention_values(p)
    if p.dropout_p and p.dropout_seed is None:
        p = p.replace(dropout_seed=draw_seed(p.q))
    results = new_results(p, new_out)
    if p.with_lse:
        launch(p, *results)
    elif p.out is None:
        launch(p, results, None)
    else:
        launch(p, p.out, None)
        increment_version(p.out)
    return results


def differentiate(call: Backward) -> Gradients:
    return launch_for(call)(call.problem, call.results)


def differentiate_mask(call: MaskBackward) -> Tensor:
    return launch_for(call)(call.problem, call.results)


def write_cache(w: CacheWrite, launch: WriteLaunch) -> None:
    if values_are_checked(w.k):
        check_slots(w.slots, w.k_cache)
    launch(w)
    increment_version(w.caches)


def new_appended(a: Append) -> tuple[Tensor, Tensor]:
    q = a.k.new_empty(0) if a.q is None else a.q.new_empty(*a.q.shape)
    return q, a.k.new_empty(0, dtype=torch.int32) if a.seq_lens is None else a.seq_lens.new_empty(a.batch)


def append(a: Append, launch: AppendLaunch) -> tuple[Tensor, Tensor]:
    if values_are_checked(a.k):
        check_append_values(a)
    q, lengths = new_appended(a)
    launch(a, q, lengths)
    increment_version(a.caches)
    return q, lengths


def new_merged(m: Merge) -> tuple[Tensor, Tensor]:
    return m.out_a.new_empty(m.out_a.shape), m.lse_a.new_empty(m.lse_a.shape)


def merge(m: Merge, launch: MergeLaunch) -> tuple[Tensor, Tensor]:
    out, lse = new_merged(m)
    launch(m, out, lse)
    return out, lse

"""The backward kernels' grids, and the layout they need.

They take only rows that 16-byte loads can read. Anything else is copied first, and odd head sizes are padded with
zeros: that costs little beside seven matrix products, and spares a slow build for each awkward layout.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from attn_ops._backends.gpu import Gpu, ceil_div
from attn_ops._backends.padding import padded_copy, unpadded
from attn_ops._backends.triton.alignment import is_readable, vector_along
from attn_ops._backends.triton.arguments import addresses, converts_sinks, describe_call, with_float32_sinks
from attn_ops._backends.triton.backward.arguments import GradientAddresses, Layout
from attn_ops._backends.triton.backward.configs import KeyConfig, QueryConfig, key_configs, query_config
from attn_ops._backends.triton.backward.keys import differentiate_keys
from attn_ops._backends.triton.backward.queries import differentiate_queries
from attn_ops._backends.triton.classify import prepare_classify
from attn_ops._backends.triton.configs import Config
from attn_ops._backends.triton.runtime import Long, address, device_gpu, load, with_overrides
from attn_ops._backends.triton.scheduler import ANY_ROWS, MOST_SPLITS, KernelLaunch, Schedule, section_of
from attn_ops._calls.backward import BackwardLaunch, Gradients, Results
from attn_ops._problem import Problem

LEAST_SPLIT = 8  # iterations; a shorter split costs more to store and sum than it saves


def _contiguous_rows(t: Tensor) -> Tensor:
    return t if t.is_contiguous() and vector_along(t, -1) > 1 else padded_copy(t)


def _key_section(p: Problem) -> int:
    """Programs start in order of length across a section's heads, so a wide section leaves the shortest tail."""
    return p.kv_heads


def _splits(p: Problem, gpu: Gpu, config: KeyConfig) -> int:
    """Of each block of keys. Two waves of programs let a causal sequence's long and short ones even out."""
    if p.batch_invariant:
        return 1
    blocks = ceil_div(p.capacity, config.block) * p.pages * p.kv_heads
    iterations = p.tokens // p.batch * p.group // config.tile
    return max(1, min(2 * gpu.sms * config.residents // blocks, iterations // LEAST_SPLIT, MOST_SPLITS))


def _launch(p: Problem, kernel: Any, config: Config, count: int, size: int, section: int, splits: int) -> KernelLaunch:
    """For `count` rows or keys, in each sequence or packed, cut into runs of `size`."""
    entries, each = (p.batch + 2, 0) if p.packed else (p.batch, ceil_div(count, size))
    places = each * entries or count // size + entries
    schedule = Schedule(1, ANY_ROWS, entries, places, splits - 1, 0, each, section)
    return KernelLaunch(kernel, config, places * p.kv_heads * splits, schedule, 0)


def query_launch(p: Problem, config: QueryConfig) -> KernelLaunch:
    config = with_overrides(differentiate_queries, config)
    return _launch(p, differentiate_queries, config, p.max_q_len * p.group, config.tile, section_of(p), 1)


def plan(p: Problem, gpu: Gpu) -> list[KernelLaunch]:
    passes = [with_overrides(differentiate_keys, each) for each in key_configs(p, gpu)]
    splits = _splits(p, gpu, passes[0])
    return [
        query_launch(p, query_config(p, gpu)),
        *(_launch(p, differentiate_keys, each, p.capacity, each.block, _key_section(p), splits) for each in passes),
    ]


def readable_problem(p: Problem) -> Callable[[Problem], Problem]:
    """A function that makes the copies that calls with this signature need."""
    copied = [name for name in ("q", "k", "v") if not is_readable(getattr(p, name))]
    convert_sinks = converts_sinks(p) and p.attn_mask is not None  # no other backward pass reads them

    def readable(p: Problem) -> Problem:
        copies: dict = {name: padded_copy(getattr(p, name)) for name in copied}
        p = p.replace(scale=p.score_scale, **copies) if copies else p
        return with_float32_sinks(p) if convert_sinks else p

    return readable


def readable_results(results: Results) -> Results:
    grad_lse = None if results.grad_lse is None else results.grad_lse.contiguous()
    return Results(
        _contiguous_rows(results.grad_out), grad_lse, _contiguous_rows(results.out), results.lse.contiguous()
    )


def new_statistics(p: Problem, lse: Tensor) -> Tensor:
    """The scratch; see `Layout`."""
    return lse.new_empty(p.heads, *lse.shape[:-1], 2 + 2 * (p.attn_mask is not None) + 2 * (p.key_ranges is not None))


def prepare_backward(p: Problem) -> BackwardLaunch:
    readable, sizes = readable_problem(p), (p.dim, p.dim, p.v_dim)
    p = readable(p)
    call, layout = describe_call(p), Layout(p.tokens, Long(p.k.numel() + p.v.numel()))
    launches, classify = plan(p, device_gpu(p.q.device)), prepare_classify(p)
    starts = [(load(each.kernel, each.config, p.q.device), each.programs, each.schedule) for each in launches]
    splits = launches[-1].schedule.later_splits + 1

    def launch(p: Problem, results: Results) -> Gradients:
        p, (grad_out, grad_lse, out, lse) = readable(p), readable_results(results)
        scratch, cells, grad_q = new_statistics(p, lse), classify(p), p.q.new_empty(p.q.shape)
        if splits > 1:
            partials = lse.new_empty(splits, layout.partial_words)
            grad_k, grad_v = partials, partials[0, p.k.numel() :]
        else:
            grad_k, grad_v = p.k.new_empty(p.k.shape), p.v.new_empty(p.v.shape)
        at = addresses(p, out, lse, scratch, cells)
        grad = GradientAddresses._make(map(address, (grad_out, grad_lse, grad_q, grad_k, grad_v)))
        for start, programs, schedule in starts:
            start(programs, at, grad, call, layout, schedule)
        if splits > 1:
            sums = partials.sum(0).split([p.k.numel(), p.v.numel()])
            grad_k, grad_v = (s.view(t.shape).to(t.dtype, copy=True) for s, t in zip(sums, (p.k, p.v), strict=True))
        gradients = map(unpadded, (grad_q, grad_k, grad_v), sizes)
        return Gradients._make((*gradients, scratch[..., 1].movedim(0, -1)))

    return launch

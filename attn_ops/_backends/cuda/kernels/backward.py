"""The backward kernel: the gradients of `prefill` on Hopper's tensor cores, with repeatable bits."""

from ctypes import c_float, c_int32, c_int64, c_void_p
from dataclasses import dataclass
from itertools import accumulate
from operator import is_
from struct import Struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_ops._backends.cuda import driver, score_mod
from attn_ops._backends.cuda.kernel import KernelConfig, KernelLaunch
from attn_ops._backends.cuda.kernels import classify
from attn_ops._backends.cuda.layouts import has_aligned_rows, has_short_strides
from attn_ops._backends.cuda.loader import starter
from attn_ops._backends.cuda.problem import MASK_FEATURES, RowStrides, describe_layout, sequences_of, tensor_packer
from attn_ops._backends.cuda.structs import Divisor, Range, divisor, struct
from attn_ops._backends.cuda.tensor_maps import key_map, query_map
from attn_ops._backends.experiments import overridden
from attn_ops._backends.gpu import Gpu, ceil_div, gpu_of
from attn_ops._backends.padding import padded_copy, unpadded
from attn_ops._calls.backward import Backward, BackwardLaunch, Gradients, Results
from attn_ops._problem import Problem
from attn_ops._torch_private import current_raw_stream

FEATURES = {"sinks", "batch_invariant", "dropout_p", "dropout_seed", "key_ranges", "attn_mask", *score_mod.FEATURES}
FEATURES |= MASK_FEATURES - {"draft_mask"}

THREADS, ROW_THREADS, ROW_LANES = 384, 256, 4  # as in csrc/backward
JOB_COST = 2  # of loading its keys and storing their gradients, in iterations

BackwardTensors = struct(
    "BackwardTensors",
    (c_void_p, "grad_out grad_lse dq dk dv statistics dq_sums partials counters range_bounds shares"),
)
BackwardLayout = struct(
    "BackwardLayout",
    (RowStrides, "grad_out"),
    (c_int64, "dk_elements dv_elements"),
    (classify.BlockStates, "states"),
    (Divisor, "heads group_size max_q_len band"),
    (Range, "sequences"),
    (c_int32, "tokens counters splits causal spacing pool_spacing"),
    (c_float, "scale"),
)


@dataclass(frozen=True, kw_only=True)
class BackwardConfig(KernelConfig, score_mod.ScoreModFlags, classify.MaskFlags):
    name = "backward"

    element: torch.dtype
    dim: int
    v_dim: int
    block_keys: int  # 64 where a warpgroup has registers for only one of dk and dv
    tile_rows: int
    early_dv: bool  # dv's product starts before the scores' gradients are found, which takes more registers
    stages: int = 2
    dropout: bool
    key_ranges: bool
    fp8: bool = False  # for the shared headers

    @property
    def sum_width(self) -> int:
        return 32 * ceil_div(self.dim, 32)

    @property
    def shared_bytes(self) -> int:
        row = 128 * (ceil_div(self.dim, 64) + ceil_div(self.v_dim, 64))  # of k and v, or of q and grad_out
        dq, grad_scores = 4 * self.sum_width, 2 * self.block_keys  # for each row of a tile, like the next two
        narrow, wide = self.stages * row + 2 * dq + 2 * grad_scores, self.stages * max(row, dq) + 3 * grad_scores
        tile = self.tile_rows * ((narrow if self.block_keys == 128 else wide) + 8 * self.stages)
        return 1024 * ceil_div(self.block_keys * row + tile + 768, 1024)  # with the jobs, steps and barriers


@dataclass(frozen=True)
class JobOrder:
    band: int  # blocks of a chain that run together
    lag: float  # iterations by which each should trail the one before it
    pool_lag: float = 2  # the most that is worth mixing sequences for
    least_split: int = 8  # iterations; a shorter split costs more to store and sum than it saves
    waves: float = 2  # of jobs, which let a causal sequence's long and short ones even out


def decline(call: Backward) -> str | None:
    p = call.problem
    if gpu_of(p.q.device.index).capability != (9, 0):
        return "its backward kernel needs a Hopper GPU"
    if p.q.dtype not in (torch.float16, torch.bfloat16):
        return f"it takes float16 and bfloat16, and q is {p.q.dtype}"
    if (p.tokens + p.batch + p.pages * p.capacity) * p.heads >= 2**30:
        return "its backward kernel takes fewer than 2^30 queries and keys, over all heads"
    mask = None if p.attn_mask is None else p.broadcast_mask
    has_long_rows = mask is not None and mask.shape[2] > 1 and mask.stride(2) * mask.itemsize >> 32
    if not (has_short_strides(p.k) and has_short_strides(p.v)) or has_long_rows:
        return "it needs less than 4 GiB from one key to the next, and from one row of attn_mask to the next"
    return classify.decline(p)


def make_config(p: Problem) -> BackwardConfig:
    widest, mask = max(p.dim, p.v_dim), classify.mask_flags(p)
    tall = widest <= 64 and not score_mod.modifies(p) and mask["mask_dtype"].itemsize <= 1 + mask["aligned_mask"]
    config = BackwardConfig(
        element=p.q.dtype,
        dim=p.dim,
        v_dim=p.v_dim,
        block_keys=128 if widest <= 128 else 64,
        stages=3 if 128 < widest <= 192 else 2,
        tile_rows=128 if tall else 64,
        early_dv=not tall,
        dropout=bool(p.dropout_p),
        key_ranges=p.key_ranges is not None,
        **mask,
        **score_mod.flags(p, may_fold=True, may_offset=False),
    )
    return overridden("backward", config)


def _most_blocks(p: Problem, config: BackwardConfig) -> int:
    return (
        p.capacity // config.block_keys + p.batch + 2 if p.packed else p.batch * ceil_div(p.capacity, config.block_keys)
    )


def _tile_slots(p: Problem, config: BackwardConfig) -> int:
    return p.tokens // config.tile_rows + p.batch + 1


def _job_order(p: Problem, config: BackwardConfig) -> JobOrder:
    """The fastest on an H100. Longer bands spare DRAM, and shorter ones spare waits and balance a causal tail."""
    band_keys, lag = 1024 if p.reach_right >= 0 else 2048, 3 if config.block_keys == 128 else 1
    if p.reach_right < 0 and (config.attn_mask or config.key_ranges):  # jobs are shorter than their queries suggest
        band_keys, lag = 16384 if config.attn_mask else band_keys, 3 * lag
    return overridden("jobs", JobOrder(band=band_keys // config.block_keys, lag=lag))


def _splits(p: Problem, config: BackwardConfig, order: JobOrder, gpu: Gpu) -> int:
    jobs = max(p.batch, p.pages * ceil_div(p.capacity, config.block_keys)) * p.kv_heads
    iterations = ceil_div(p.tokens // p.batch, config.tile_rows) * p.group
    most = max(1, min(int(order.waves * gpu.sms) // jobs, iterations // order.least_split))
    if p.reach_right >= 0 or p.packed or config.attn_mask or config.key_ranges:
        return most
    # Equal jobs run in whole waves.
    return min(range(1, most + 1), key=lambda n: ceil_div(jobs * n, gpu.sms) * (ceil_div(iterations, n) + JOB_COST))


def make_layout(p: Problem, grad_out: Tensor, config: BackwardConfig, gpu: Gpu) -> Any:
    order = _job_order(p, config)
    return BackwardLayout(
        grad_out=RowStrides(*p.token_strides(grad_out)[:3]),
        dk_elements=p.k.numel(),
        dv_elements=p.v.numel(),
        heads=divisor(p.heads),
        group_size=divisor(p.group),
        max_q_len=divisor(p.max_q_len),
        sequences=Range(sequences_of(p).start, sequences_of(p).stop),
        tokens=p.tokens,
        counters=1 + _tile_slots(p, config) * p.heads,
        splits=1 if p.batch_invariant else _splits(p, config, order, gpu),
        band=divisor(order.band),
        causal=p.reach_right >= 0,
        spacing=int(order.lag * gpu.sms),
        pool_spacing=int(min(order.lag, order.pool_lag) * gpu.sms),
        scale=p.score_scale,
    )


def plan(p: Problem, config: BackwardConfig, layout: Any, gpu: Gpu) -> list[KernelLaunch]:
    row_ctas = ceil_div(p.tokens * p.heads * ROW_LANES, ROW_THREADS)
    ctas = min(gpu.sms, _most_blocks(p, config) * p.kv_heads * layout.splits)
    begin = KernelLaunch(config, (row_ctas, 1), ROW_THREADS, entry="backward_begin")
    main = KernelLaunch(config, (ctas, 1), THREADS, config.shared_bytes)
    if layout.splits == 1:
        return [begin, main]
    sum_ctas = ceil_div(p.k.numel() + p.v.numel(), 8 * ROW_THREADS)
    return [begin, main, KernelLaunch(config, (sum_ctas, 1), ROW_THREADS, entry="backward_sum_splits")]


class Scratch(NamedTuple):
    """Where its parts begin, in bytes. Those before the mask's states are in the order of BackwardTensors."""

    dq_sums: int
    partials: int
    counters: int
    range_bounds: int
    shares: int
    states: int


def _divide_scratch(p: Problem, config: BackwardConfig, layout: Any) -> Scratch:
    words = (
        p.tokens * p.heads * config.sum_width,
        layout.splits * (p.k.numel() + p.v.numel()) * (layout.splits > 1),
        layout.counters,
        4 * _tile_slots(p, config) * config.key_ranges,
        p.tokens * p.heads * config.mask_dtype.is_floating_point,
    )
    return Scratch._make(accumulate((4 * count for count in words), initial=0))


def _prepare_aligned(p: Problem, grad_out: Tensor) -> BackwardLaunch:
    index, config = p.q.device.index, make_config(p)
    layout = make_layout(p, grad_out, config, gpu_of(index))
    starts = [starter(each, index) for each in plan(p, config, layout, gpu_of(index))]
    q_map, grad_out_map = (query_map(p.replace(q=t), 1, config.tile_rows) for t in (p.q, grad_out))
    maps = (q_map, *(key_map(p, name, config.block_keys, interleaved=False) for name in "kv"), grad_out_map)
    *parts, scratch_bytes = _divide_scratch(p, config, layout)
    start_classify, classify_tail = None, b""
    if config.attn_mask:
        first, layout.states, scratch_bytes = classify.plan(
            p, scratch_bytes, config.tile_rows, p.group, config.block_keys
        )
        start_classify, classify_tail = starter(first, index), first.tail
    pack_tensors, pack_addresses = tensor_packer(p), Struct(f"{len(BackwardTensors._fields_)}Q").pack
    problem_layout, tail = bytes(describe_layout(p)), bytes(layout)

    def launch(p: Problem, results: Results) -> Gradients:
        grad_out, grad_lse, out, lse = results
        dq, dk, dv = (t.new_empty(t.shape) for t in (p.q, p.k, p.v))
        statistics, scratch = lse.new_empty(p.heads, *lse.shape[:-1], 2), lse.new_empty(scratch_bytes // 4)
        addresses = pack_addresses(
            *(0 if t is None else t.data_ptr() for t in (grad_out, grad_lse, dq, dk, dv, statistics)),
            *map(scratch.data_ptr().__add__, parts),
        )
        encoded = map(driver.encode, maps, map(Tensor.data_ptr, (p.q, p.k, p.v, grad_out)))
        problem = pack_tensors(p, out.data_ptr(), lse.data_ptr(), scratch.data_ptr()) + problem_layout
        params, stream = b"".join((*encoded, problem, addresses, tail)), current_raw_stream(index)
        if start_classify:
            start_classify(stream, problem + classify_tail)
        for start in starts:
            start(stream, params)
        return Gradients(dq, dk, dv, statistics[..., 1].movedim(0, -1))

    return driver.in_context(index, launch)


def prepare(call: Backward) -> BackwardLaunch:
    """TMA reads whole rows of 16-byte chunks, aligned. Of the results, only grad_out may have strides of its own."""

    def is_readable(t: Tensor) -> bool:
        return has_aligned_rows(t) and t.shape[-1] % 8 == 0

    inputs = [name for name in "qkv" if not is_readable(getattr(call.problem, name))]
    given, sizes = call.results, (call.problem.dim, call.problem.dim, call.problem.v_dim)
    copy_grad_out, copy_out = (
        not is_readable(given.grad_out),
        not (is_readable(given.out) and given.out.is_contiguous()),
    )

    def readable(p: Problem, results: Results) -> tuple[Problem, Results]:
        copies: dict[str, Any] = {name: padded_copy(getattr(p, name)) for name in inputs}
        grad_out, grad_lse, out, lse = results
        return p.replace(scale=p.score_scale, **copies), Results(
            padded_copy(grad_out) if copy_grad_out else grad_out,
            None if grad_lse is None else grad_lse.contiguous(),
            padded_copy(out) if copy_out else out,
            lse.contiguous(),
        )

    p, results = readable(call.problem, given)
    launch = _prepare_aligned(p, results.grad_out)

    def launch_with_copies(p: Problem, results: Results) -> Gradients:
        *gradients, delta = launch(*readable(p, results))
        return Gradients._make((*map(unpadded, gradients, sizes), delta))

    return launch_with_copies if inputs or not all(map(is_, results, given)) else launch

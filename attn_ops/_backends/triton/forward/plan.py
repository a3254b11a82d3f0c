"""Which kernels serve a call, and on what grids. All of it follows from shapes and the number of SMs.

A sequence is short or long by its number of query rows to a KV head. Short ones are bound by memory, and get small
tiles and stream-K; long ones are bound by arithmetic, and get large tiles, split where `balance` finds that it pays.
A packed batch may hold both, so it gets both launches, and each passes over the other's sequences.
"""

from functools import partial

import torch
from torch import Tensor

from attn_ops._backends.gpu import Gpu
from attn_ops._backends.padding import padded_copy
from attn_ops._backends.triton.alignment import vector_along
from attn_ops._backends.triton.arguments import (
    Call,
    addresses,
    converts_sinks,
    describe_call,
    exact_sizes,
    with_float32_sinks,
)
from attn_ops._backends.triton.classify import prepare_classify
from attn_ops._backends.triton.configs import LEAST_COPY
from attn_ops._backends.triton.forward import balance, combine, stream_k, tiles
from attn_ops._backends.triton.forward.tilings import MEDIUM_TILE, SMALL_TILE
from attn_ops._backends.triton.runtime import device_gpu, load
from attn_ops._backends.triton.scheduler import ANY_ROWS, KernelLaunch, most_rows, usual_rows
from attn_ops._problem import Fit, Launch, Problem


def _invariant_launches(p: Problem, gpu: Gpu) -> list[KernelLaunch]:
    """The tile sizes and the line between short and long depend on the group's size alone."""
    short = range(1, max(SMALL_TILE, p.group) + 1)
    launches = [] if most_rows(p) in short else [tiles.long_launch(p, gpu, short.stop)]
    if p.packed or not launches:
        tile = SMALL_TILE if p.group <= SMALL_TILE else MEDIUM_TILE
        launches.append(tiles.short_launch(p, gpu, tile, short, split=True))
    return launches


def _default_launches(p: Problem, gpu: Gpu) -> list[KernelLaunch]:
    short, usual = range(1, max(MEDIUM_TILE, p.group) + 1), usual_rows(p)
    if usual not in short:
        if p.op == "prefill" or not p.packed:
            return [tiles.long_launch(p, gpu, 1)]
        usual = p.group  # a chunk of prefill, and beside it most likely single tokens
    tile = SMALL_TILE if usual <= SMALL_TILE else MEDIUM_TILE

    def streamed(rows: range) -> KernelLaunch:
        return stream_k.launch(p, gpu, tile, rows) or tiles.short_launch(p, gpu, tile, rows, split=False)

    if most_rows(p) in short or p.tokens <= p.batch:  # the latter is a packed decode step, or else has few rows
        return [streamed(range(1, ANY_ROWS + 1))]
    return [tiles.long_launch(p, gpu, short.stop), streamed(short)]


def plan(p: Problem, gpu: Gpu) -> list[KernelLaunch]:
    launches = []
    for attending in (_invariant_launches if p.batch_invariant else _default_launches)(p, gpu):
        if attending.schedule.split_places:
            launches.append(balance.launch_before(attending))
        launches.append(attending)
        if attending.scratch_words and (attending.kernel is tiles.attend_tiles or attending.schedule.places > 1):
            launches.append(combine.launch_after(p, attending))
    return launches


def _copied(p: Problem) -> list[str]:
    """Those of prefill's k and v that the loop could only read an element at a time. A cache is never copied."""
    if p.op != "prefill":
        return []
    return [name for name in "kv" if vector_along(getattr(p, name), -1, LEAST_COPY) == 1]


def prepare(p: Problem) -> Fit:
    device, convert_sinks, copied = p.q.device, converts_sinks(p), _copied(p)

    def stand_ins(p: Problem) -> dict[str, Tensor]:
        return {name: padded_copy(torch.empty_like(getattr(p, name), device="meta")) for name in copied}

    # The loop may read a copy's padding, but the sizes of q and out stay as they are.
    planned = p.replace(out=p.q.new_empty(p.out_shape, device="meta"), **stand_ins(p)) if copied else p
    launches, classify, call = plan(planned, device_gpu(device)), prepare_classify(p), describe_call(p)
    starts = [(load(each.kernel, each.config, device), each.programs, each.schedule) for each in launches]
    words = max(each.scratch_words for each in launches)  # kernels run one after another, so they share it

    def launch(call: Call, p: Problem, out: Tensor, lse: Tensor | None) -> None:
        if convert_sinks:
            p = with_float32_sinks(p)
        if copied:
            p = p.replace(**{name: padded_copy(getattr(p, name)) for name in copied})
        scratch = torch.empty(words, dtype=torch.float32, device=device) if words else None
        cells = classify(p)
        at = addresses(p, out, lse, scratch, cells)
        for start, programs, schedule in starts:
            start(programs, at, call, schedule)

    def fit(p: Problem) -> Launch:
        views = {name: t[..., : getattr(p, name).shape[-1]] for name, t in stand_ins(p).items()}
        return partial(launch, call._replace(**exact_sizes(p.replace(**views) if copied else p)))

    return fit

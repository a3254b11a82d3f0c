"""Which kernels a signature launches, on what grids, with how much scratch. A pure function, which needs no GPU.

The lengths are on the device, so a packed batch launches both attention kernels, and each takes its own sequences.
"""

from typing import Any, NamedTuple

from torch import Tensor

from attn_ops._backends.cuda import configs, params
from attn_ops._backends.cuda.configs import Build, Gpu, PrefillBuild, ceil_div
from attn_ops._backends.cuda.driver import TensorMapShape
from attn_ops._backends.cuda.params import divisor
from attn_ops._problem import Problem, key_dim, key_strides

DECODE_ROWS = 16  # a sequence with more query rows to a KV head is better off on the tensor cores of the prefill kernel
KEYS_WORTH_CUTTING = 2048  # with less capacity, a prefill tile's keys are never shared among CTAs
INVARIANT_PIECE_KEYS, INVARIANT_PIECES = 256, 64  # as in csrc/decode/schedule.cuh
INVARIANT_SCRATCH_BYTES = 256 << 20  # a larger batch runs in several launches, which does not change its bits


class Step(NamedTuple):
    build: Build
    kernel: str
    grid: tuple[int, int]
    schedule: Any = b""
    maps: tuple[TensorMapShape, ...] = ()  # of q, k and v
    joins: int = 0  # what it needs of scratch, if it may cut keys into pieces
    piece_rows: int = 0
    shrink: int = 1  # the launch has this many times fewer threads and shared bytes than the build allows


class Plan(NamedTuple):
    steps: list[Step]
    scratch_bytes: int


def _merge_step(p: Problem, joins: int, ctas_each: int = 1) -> Step:
    return Step(Build(p.q.dtype, p.v_dim), "attn_ops_combine", (joins, ctas_each))


def _first_row(p: Problem, joins: int) -> int:
    return ceil_div(params.COUNTER_BYTES + joins * params.JOIN_BYTES, params.piece_row_bytes(p.v_dim))


def _decode_q_len(p: Problem) -> int:
    """The most queries for which the decode kernel is the better one. Only it reads draft masks."""
    usual = max(DECODE_ROWS // p.group, p.group <= 2 * DECODE_ROWS)
    return max(usual, 0 if p.draft_mask is None else p.draft_mask.shape[-1])


def _longest_for_decode(p: Problem, gpu: Gpu) -> int:
    """Sequences with up to this many queries go to the decode kernel, and the others to the prefill kernel."""
    if configs.why_no_prefill_kernel(p, gpu):
        return p.max_q_len
    limit = min(_decode_q_len(p), p.max_q_len)
    if limit == p.max_q_len:
        return limit
    # Launches are saved where short sequences cannot be much of the work: alone, or with few keys for the queries.
    negligible = p.batch == 1 or (p.cu_seqlens_k is not None and p.capacity <= 2 * p.tokens)
    return 0 if not p.packed or (negligible and not p.batch_invariant and p.draft_mask is None) else limit


def _prefill_pack(p: Problem, tile_rows: int) -> int:
    """The heads of a group to put in one tile: the divisor that needs the fewest tiles, and of those the largest."""
    q_len = 64 if p.batch_invariant else ceil_div(p.tokens, p.batch)
    packs = (pack for pack in range(min(p.group, tile_rows), 0, -1) if p.group % pack == 0)
    return min(packs, key=lambda pack: ceil_div(q_len, tile_rows // pack) * (p.group // pack))


def _tensor_map_shape(sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> TensorMapShape:
    """Strides are in elements here. That of a dimension of size 1 may be anything, which the driver would refuse."""
    return TensorMapShape(
        sizes, tuple(2 * n if size > 1 else 16 for n, size in zip(strides, sizes[1:], strict=True)), box
    )


def _key_map(p: Problem, keys: Tensor, build: PrefillBuild) -> TensorMapShape:
    dim, strides = key_dim(keys), key_strides(keys)
    if not build.interleaved:
        sizes = (dim, p.page_size, p.kv_heads, p.pages)
        return _tensor_map_shape(sizes, (strides.token, strides.head, strides.page), (64, build.copy_keys, 1, 1))
    groups = (p.pages - 1) * configs.page_groups(keys) + p.page_size // 8
    return _tensor_map_shape(
        (64, 8, dim // 64, groups, p.kv_heads),
        (strides.token, 64, 8 * strides.token, strides.head),
        (64, 8, dim // 64, build.copy_keys // 8, 1),
    )


def _prefill_step(p: Problem, gpu: Gpu, min_q_len: int) -> Step:
    build = configs.prefill_build(p)
    pack = _prefill_pack(p, build.tile_rows)
    tile_tokens, columns = build.tile_rows // pack, p.heads // pack
    fewest = most = ceil_div(p.max_q_len, tile_tokens) * columns * (1 if p.packed else p.batch)
    if p.packed:  # each sequence may end in a partial tile; the decode kernel, if it runs, may take any of them
        most += min(p.batch - 1, p.tokens // min_q_len) * columns
        fewest = 0 if min_q_len > 1 else fewest
    cuts = not p.batch_invariant and p.capacity >= KEYS_WORTH_CUTTING and 2 * fewest <= gpu.processors
    schedule = params.PrefillSchedule(
        pack=divisor(pack),
        tile_tokens=tile_tokens,
        head_tiles=p.group // pack,
        min_q_len=min_q_len,
        k_page_groups=configs.page_groups(p.k),
        v_page_groups=configs.page_groups(p.v),
        keys_in_l2=gpu.l2_bytes // 3 // (2 * (p.dim + p.v_dim)),
        # Two rounds balance as well without the counter, and unless the decode kernel clears it, that takes a launch.
        use_counter=min_q_len > 1 or most > 2 * gpu.processors,
        follows_decode=min_q_len > 1,
    )
    seq, token, head, _ = p.token_strides(p.q)
    q_sizes = (p.dim, p.heads, p.max_q_len, 1 if p.packed else p.batch)
    q_map = _tensor_map_shape(q_sizes, (head, token, seq), (64, pack, tile_tokens, 1))
    maps = (q_map, _key_map(p, p.k, build), _key_map(p, p.v, build))
    if cuts:
        return Step(
            build,
            "attn_ops_prefill",
            (gpu.processors, 1),
            schedule,
            maps,
            gpu.processors,
            gpu.processors * build.tile_rows,
        )
    return Step(build, "attn_ops_prefill", (min(gpu.processors, most), 1), schedule, maps)


def _decode_step(p: Problem, gpu: Gpu, max_q_len: int) -> Step:
    build = configs.decode_build(p, gpu, max_q_len * p.group)
    head_tiles = ceil_div(p.group, build.rows)
    pack, columns = ceil_div(p.group, head_tiles), p.kv_heads * head_tiles
    tile_tokens = build.rows // pack
    ranges = max(1, gpu.processors * build.teams // columns)
    most_steps = ceil_div(p.capacity, 16 * build.team_warps) * p.batch * ceil_div(max_q_len, tile_tokens)
    ranges = min(ranges, most_steps + p.batch + 2 * p.packed - 1)  # opening the next sequence counts as a step
    split_q_len = min(max(_decode_q_len(p), 1), max_q_len)
    schedule = params.DecodeSchedule(
        sequences=params.Range(-1, p.batch + 1) if p.packed else params.Range(0, p.batch),
        max_q_len=max_q_len,
        pack=divisor(pack),
        tile_tokens=divisor(tile_tokens),
        head_tiles=divisor(head_tiles),
        columns=divisor(columns),
        ranges=ranges,
        rows_per_partial=min(tile_tokens, max_q_len) * pack,
        split_q_len=split_q_len,
        split_passes=ceil_div(split_q_len, tile_tokens),
        max_splits=min(INVARIANT_PIECES, ceil_div(p.capacity, INVARIANT_PIECE_KEYS)),
    )
    teams = ranges * columns
    shrink = build.teams if teams <= gpu.processors else 1  # few teams spread out, one to a processor
    grid = (ceil_div(teams * shrink, build.teams), 1)
    return Step(build, "attn_ops_decode", grid, schedule, (), teams, 2 * teams * schedule.rows_per_partial, shrink)


def _invariant_plan(p: Problem, gpu: Gpu, decode: Step) -> Plan:
    """Each sequence has room for all the pieces it could have, so the batch runs in parts that bound the scratch."""
    steps: list[Step] = []
    whole, rows = decode.schedule, 0
    joins_each = whole.split_passes * whole.columns.value
    bytes_per_join = whole.max_splits * whole.rows_per_partial * params.piece_row_bytes(p.v_dim) + params.JOIN_BYTES
    at_once = max(1, (INVARIANT_SCRATCH_BYTES - 4096) // (joins_each * bytes_per_join))
    for first in range(whole.sequences.first, whole.sequences.end, at_once):
        part = params.DecodeSchedule.from_buffer_copy(whole)
        part.sequences = params.Range(first, min(first + at_once, whole.sequences.end))
        part.precedes_prefill = whole.precedes_prefill and not steps
        joins = (part.sequences.end - first) * joins_each
        part.first_row = _first_row(p, joins)
        steps += [decode._replace(schedule=part), _merge_step(p, joins, min(8, ceil_div(2 * gpu.processors, joins)))]
        rows = max(rows, part.first_row + joins * whole.max_splits * whole.rows_per_partial)
    return Plan(steps, rows * params.piece_row_bytes(p.v_dim))


def _balanced_plan(p: Problem, attention: list[Step]) -> Plan:
    """Lays out the kernels' joins and pieces in scratch, and merges them all with one launch."""
    cutting = [step for step in attention if step.joins]
    if not cutting:
        return Plan(attention, 0)
    joins, row = 0, _first_row(p, sum(step.joins for step in cutting))
    for step in cutting:
        step.schedule.first_job, step.schedule.first_row = joins, row
        joins, row = joins + step.joins, row + step.piece_rows
    return Plan([*attention, _merge_step(p, joins)], row * params.piece_row_bytes(p.v_dim))


def make_plan(p: Problem, gpu: Gpu) -> Plan:
    longest = _longest_for_decode(p, gpu)
    prefill = [_prefill_step(p, gpu, min_q_len=longest + 1)] if longest < p.max_q_len else []
    if not longest:
        steps, scratch_bytes = _balanced_plan(p, prefill)
        if not prefill[0].schedule.use_counter:
            return Plan(steps, scratch_bytes)
        clear = Step(Build(p.q.dtype, p.v_dim), "attn_ops_clear_counter", (1, 1))
        return Plan([clear, *steps], max(scratch_bytes, params.COUNTER_BYTES))
    decode = _decode_step(p, gpu, longest)
    decode.schedule.precedes_prefill = bool(prefill)
    if not p.batch_invariant:
        return _balanced_plan(p, [decode, *prefill])
    (first, *rest), scratch_bytes = _invariant_plan(p, gpu, decode)
    return Plan([first, *prefill, *rest], scratch_bytes)

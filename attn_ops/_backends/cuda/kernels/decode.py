"""The decode kernel: attention for few query rows, on sm_80 and later. It takes any number, in several passes."""

from ctypes import c_int32
from dataclasses import dataclass, replace

from attn_ops._backends.cuda import score_mod
from attn_ops._backends.cuda.attention_config import AttentionConfig, common_fields
from attn_ops._backends.cuda.early_keys import EarlyKeys, early_keys
from attn_ops._backends.cuda.kernel import KernelLaunch, Plan
from attn_ops._backends.cuda.kernels import combine
from attn_ops._backends.cuda.problem import FP8_FEATURES, MASK_FEATURES, sequences_of
from attn_ops._backends.cuda.structs import Divisor, StreamK, divisor, stream_k, struct
from attn_ops._backends.experiments import overridden
from attn_ops._backends.gpu import Gpu, ceil_div
from attn_ops._problem import Problem

FEATURES = {
    "sinks",
    "batch_invariant",
    "dropout_seed",
    "key_ranges",
    *score_mod.FEATURES,
    *MASK_FEATURES,
    *FP8_FEATURES,
}
HEAD_SIZES = {(192, 128), *((dim, dim) for dim in range(64, 257, 16))}

STATIC_BYTES = 11 << 10  # of shared memory, beside the stages
INVARIANT_SPLIT_KEYS = 256  # the least, as in csrc/decode/schedule.cuh
CLUSTER_SHAPES = ((8, 2), (8, 1), (4, 1), (2, 2), (2, 1), (1, 1))  # CTAs, and teams in each; 8 is the portable limit

DecodeSchedule = struct(
    "DecodeSchedule",
    (StreamK, "stream_k"),
    (Divisor, "pack tile_tokens head_tiles head_sets"),
    (c_int32, "split_q_len split_passes max_splits"),
    (EarlyKeys, "early_keys"),
)


@dataclass(frozen=True, kw_only=True)
class DecodeConfig(AttentionConfig):
    name = "decode"

    dim: int
    v_dim: int
    whole_blocks: bool  # no 16 keys straddle pages
    rows: int
    clustered: bool = False  # each tile has a cluster, which combines its splits
    team_warps: int = 4
    teams: int = 2
    stages: int = 2

    @property
    def shared_bytes(self) -> int:
        k_bytes, v_bytes = (16 * 128 * ceil_div(dim * self.stored.itemsize, 128) for dim in (self.dim, self.v_dim))
        if self.v_transposed:
            v_bytes = 16 * 32 * ceil_div(self.v_dim, 32) * self.stored.itemsize
        received_bytes = self.clustered * self.rows * combine.partial_row_bytes(self.v_dim)
        return self.teams * (self.team_warps * self.stages * (k_bytes + v_bytes) + received_bytes)


@dataclass(frozen=True)
class ClusterLimits:
    """Clusters save a launch and the line, but don't balance sequences, and may leave SMs idle."""

    most_iterations: int = 4  # of a team, were its sequence as long as it can be
    least_percent: int = 40  # of the teams that the GPU has room for; with fewer, each may have only one iteration
    usable_percent: int = 85  # of the SMs, by clusters of over two CTAs, each of which must fit into one GPC


def decline(p: Problem, gpu: Gpu) -> str | None:
    if (p.dim, p.v_dim) in HEAD_SIZES:
        return None
    return f"its decode kernel takes head sizes of 64 to 256 in steps of 16, or 192/128, and D/Dv is {p.dim}/{p.v_dim}"


def most_rows(p: Problem) -> int:
    """To a KV head, in one pass. 16 wider rows would not fit in registers."""
    return 8 if p.dim > 128 else 16


def takes_many_passes(p: Problem) -> bool:
    if p.batch_invariant:  # then the answer must not depend on the batch
        return p.op == "prefill"
    may_hide_a_chunk = p.packed and (p.tokens - p.batch) * p.group > 1024
    return may_hide_a_chunk or p.tokens * p.group > 32 * p.batch


def make_config(p: Problem, gpu: Gpu) -> DecodeConfig:
    config = DecodeConfig(
        dim=p.dim,
        v_dim=p.v_dim,
        whole_blocks=p.block_table is None or p.page_size % 16 == 0,
        invariant=p.batch_invariant,
        rows=8 if p.max_q_len * p.group <= 8 else most_rows(p),
        **common_fields(p, float16_shift=11, bfloat16_shift=-4),
        **score_mod.flags(p, may_fold=False),
    )
    sizes = (config, replace(config, teams=1), replace(config, teams=1, team_warps=2))
    return overridden("decode", next(size for size in sizes if size.shared_bytes + STATIC_BYTES <= gpu.shared_bytes))


def _most_keys(p: Problem) -> int:
    """That a sequence's queries see between them, counted from the start of a block."""
    has_window_at_end = p.window_left >= 0 and p.q_positions is None
    return min(p.capacity, p.window_left + p.max_q_len + 15) if has_window_at_end else p.capacity


def _cluster_shape(p: Problem, gpu: Gpu, config: DecodeConfig, tiles: int) -> tuple[int, int] | None:
    """(CTAs, teams in each) with the most teams that all run at once, if that leaves each only a few iterations."""
    limits, iterations = overridden("clusters", ClusterLimits()), ceil_div(_most_keys(p), 16 * config.team_warps)
    for ctas, teams in CLUSTER_SHAPES:
        ranges, room = ctas * teams, gpu.sms * config.teams
        usable = room if ctas <= 2 else room * limits.usable_percent // 100
        if teams <= config.teams and tiles * ranges <= usable and ranges < 2 * iterations:
            is_thin = 100 * tiles * ranges < limits.least_percent * room
            most = min(limits.most_iterations, 1) if is_thin else limits.most_iterations
            return (ctas, teams) if iterations <= ranges * most else None
    return None


def _cta_size(config: DecodeConfig, teams: int) -> tuple[int, int]:
    """Its threads and its shared bytes."""
    return 32 * config.team_warps * teams, config.shared_bytes * teams // config.teams


def plan(p: Problem, gpu: Gpu) -> Plan:
    config, sequences = make_config(p, gpu), sequences_of(p)
    head_tiles = ceil_div(p.group, config.rows)
    pack, head_sets = ceil_div(p.group, head_tiles), p.kv_heads * head_tiles
    tile_tokens = config.rows // pack
    tiling = list(map(divisor, (pack, tile_tokens, head_tiles, head_sets)))
    has_even_tiles = not p.packed and p.max_q_len <= tile_tokens
    may_cluster = gpu.capability == (9, 0) and has_even_tiles and not p.batch_invariant
    if may_cluster and (shape := _cluster_shape(p, gpu, config, p.batch * head_sets)):
        (ctas, cta_teams), config = shape, replace(config, clustered=True)
        tail = bytes(DecodeSchedule(StreamK(ranges=divisor(ctas * cta_teams)), *tiling))
        grid = ctas, head_sets, p.batch
        return Plan([KernelLaunch(config, grid, *_cta_size(config, cta_teams), tail, cluster=ctas)])

    most_iterations = ceil_div(p.capacity, 16 * config.team_warps) * p.batch * ceil_div(p.max_q_len, tile_tokens)
    # Opening the next sequence counts as an iteration.
    ranges = min(max(1, gpu.sms * config.teams // head_sets), most_iterations + len(sequences) - 1)
    teams = ranges * head_sets
    cta_teams = 1 if teams <= gpu.sms else config.teams  # few teams spread out, one to an SM
    threads, shared_bytes = _cta_size(config, cta_teams)
    partial_rows, row_bytes = min(tile_tokens, p.max_q_len) * pack, combine.partial_row_bytes(p.v_dim)

    split_q_len = min(max(16 // p.group, 1), p.max_q_len)
    split_passes = ceil_div(split_q_len, tile_tokens)
    max_splits = min(config.invariant_splits, ceil_div(p.capacity, INVARIANT_SPLIT_KEYS))

    def launches(part: range, jobs: int, partials: int, ctas_each: int) -> Plan:
        scratch = combine.Scratch(jobs, partials, partial_rows, row_bytes)
        line = stream_k(part, threads, ranges, scratch.first_row, partial_rows)
        schedule = DecodeSchedule(line, *tiling, split_q_len, split_passes, max_splits, early_keys(p))
        attend = KernelLaunch(config, (ceil_div(teams, cta_teams), 1), threads, shared_bytes, bytes(schedule))
        return Plan([attend, combine.launch(p, jobs, config.weight_shift, ctas_each=ctas_each)], scratch.size)

    if not p.batch_invariant:
        return launches(sequences, teams, 2, 1)

    # Each sequence has room for all the splits that it could have, so the batch runs in parts that bound the scratch.
    jobs_each, job_rows = split_passes * head_sets, max_splits * partial_rows
    at_once = max(1, combine.MOST_SCRATCH_BYTES // (jobs_each * (job_rows * row_bytes + combine.JOB_BYTES)))
    plans = []
    for first in range(0, len(sequences), at_once):
        part = sequences[first : first + at_once]
        jobs = len(part) * jobs_each
        plans.append(launches(part, jobs, max_splits, min(8, ceil_div(2 * gpu.sms, jobs))))
    return Plan([launch for each in plans for launch in each.launches], plans[0].scratch_bytes)

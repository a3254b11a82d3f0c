"""The MLA kernel: one KV head of 576 whose first 512 elements are also the values, on Hopper."""

from ctypes import c_int32
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from attn_ops._backends.cuda import score_mod
from attn_ops._backends.cuda.attention_config import AttentionConfig, common_fields
from attn_ops._backends.cuda.kernel import KernelConfig, KernelLaunch, Plan
from attn_ops._backends.cuda.kernels import combine
from attn_ops._backends.cuda.layouts import key_layout
from attn_ops._backends.cuda.problem import FP8_FEATURES, MASK_FEATURES, has_bounds, sequences_of
from attn_ops._backends.cuda.structs import Divisor, StreamK, divisor, stream_k, struct
from attn_ops._backends.cuda.tensor_maps import key_map, page_octets
from attn_ops._backends.experiments import overridden
from attn_ops._backends.gpu import Gpu, ceil_div
from attn_ops._problem import Problem

FEATURES = {"sinks", "batch_invariant", *score_mod.FEATURES, *MASK_FEATURES, *FP8_FEATURES}
HEAD_SIZES = (576, 512)

TILE_ROWS, BLOCK_KEYS, THREADS = 64, 64, 384  # as in csrc/mla/params.cuh
WIDEST_GANG = 8
EAGER_PARTS = 8  # of a unit, that load their queries before the length is known
LOW_TILE_ROWS = (16, 32)
UNSPLIT_BLOCKS = (5, 8, 6, 5, 4, 3)  # by a unit's gangs: up to this capacity, a combine costs more than splits save
SHORT_KEYS = 1024  # up to this capacity, what two CTAs read they read at about the same time
NARROW_ROW_BYTES = 1152  # as in csrc/mla/partials.cuh
MOST_SCRATCH_BYTES = 120 << 20

MlaCosts = struct("MlaCosts", (c_int32, "tile margin alignment slack unsplit"))
MlaSchedule = struct(
    "MlaSchedule",
    (StreamK, "stream_k"),
    (Divisor, "pack tile_tokens head_tiles gang units parts"),
    (c_int32, "may_fix must_fix"),
    (MlaCosts, "costs"),
    (c_int32, "likely_q_len eager_parts page_octets keys_once queries_once guess_once"),
)


@dataclass(frozen=True, kw_only=True)
class MlaConfig(AttentionConfig):
    name = "mla"

    tma: bool  # runs of 8 keys lie together
    invariant_rows: int  # the most that a tile's later splits have between them
    paired: bool  # clusters of two CTAs have the same keys, and load them together
    handover: int  # the step of a block's scores, of 31, at which the last block's output may start; -1 for at once
    v_dim: int = HEAD_SIZES[1]

    @property
    def shared_bytes(self) -> int:
        return 227 << 10


@dataclass(frozen=True, kw_only=True)
class MlaCombineConfig(KernelConfig):
    name = "mla_combine"

    element: torch.dtype
    weight_shift: int
    v_dim: int = HEAD_SIZES[1]
    threads: int = 1024


@dataclass(frozen=True)
class BlockCosts:
    """The fields of `MlaCosts`, in the time of one block."""

    tile: float = 3
    margin: float = 0.5
    alignment: float = 5
    slack: float = 1
    unsplit: float = 2


def decline(p: Problem, gpu: Gpu) -> str | None:
    if gpu.capability != (9, 0):
        return "its kernel for head sizes 576/512 needs a Hopper GPU"
    if p.op == "prefill" or p.kv_heads != 1 or not p.is_latent or key_layout(p.k) != "rows":
        return "at head sizes 576/512 it needs a cache of one KV head, and v_cache must be the view k_cache[..., :512]"
    return None


def partial_row_bytes(p: Problem) -> int:
    return combine.partial_row_bytes(p.v_dim) if p.batch_invariant else NARROW_ROW_BYTES


def make_config(p: Problem, gpu: Gpu, pairs: bool) -> MlaConfig:
    fp8 = p.stored_dtype != p.q.dtype
    tma = not fp8 and p.page_size % 8 == 0 and page_octets(p.k) > 0
    invariant_rows = combine.invariant_rows(TILE_ROWS, gpu.sms, partial_row_bytes(p), MOST_SCRATCH_BYTES)
    config = MlaConfig(
        tma=tma,
        paired=tma and pairs,
        handover=-1 if fp8 else 28,
        invariant=p.batch_invariant,
        invariant_rows=p.batch_invariant * invariant_rows,
        **common_fields(p, float16_shift=11, bfloat16_shift=-24),
        **score_mod.flags(p, may_fold=True),
    )
    return overridden("mla", config)


def _sure_q_len(p: Problem) -> int:
    """The count of queries that tiles are shaped for."""
    return 1 if p.packed or p.batch_invariant else p.max_q_len


class Tiling(NamedTuple):
    """How a call's rows are cut into tiles, and its CTAs grouped."""

    pack: int  # heads in a tile
    tokens: int  # in a tile
    gang: int
    paired: bool  # adjacent CTAs always have tiles of the same sequence; with `batch_invariant`, of the same tokens
    units: int  # of a sequence with the mean number of queries
    parts: int  # gangs for each of those; 0 if there are too few


def _most_blocks(p: Problem) -> int:
    """A sequence with no keys still runs one."""
    return max(ceil_div(p.capacity, BLOCK_KEYS), 1)


def _tiling(p: Problem, sms: int, rows: int) -> Tiling:
    """With tiles of at most this many rows."""

    def tiles(pack: int, q_len: int) -> int:
        return ceil_div(p.heads, pack) * ceil_div(q_len, rows // pack)

    # For the fewest tiles at the sure count of queries, and then for the fewest at any.
    packs = range(1, min(p.heads, rows) + 1)
    pack = min(packs, key=lambda pack: [tiles(pack, n) for n in (_sure_q_len(p), 1, TILE_ROWS)])

    # One CTA can use keys twice as fast as DRAM brings them, so at least two share them wherever two tiles do.
    usual = tiles(pack, max(1, round(p.tokens / p.batch)))
    if p.packed and p.batch > 1:  # the mean may hide many decodes, which would leave a wider gang idle
        usual = min(usual, max(2, tiles(pack, 1)))
    widths = range(min(usual, 2), min(usual, WIDEST_GANG) + 1)
    gang = min(widths, key=lambda gang: (ceil_div(usual, gang) / (sms // gang), -gang))

    units = ceil_div(tiles(pack, max(1, ceil_div(p.tokens, p.batch))), gang)
    paired = gang % 2 == tiles(pack, _sure_q_len(p)) % 2 == 0
    return Tiling(pack, rows // pack, gang, paired, units, sms // gang // (p.batch * units))


def _divide(p: Problem, sms: int) -> tuple[Tiling, bool]:
    """The tiling, and whether keys may be split. SMs that would be idle take lower tiles, which are stored sooner."""
    tiling, blocks = _tiling(p, sms, TILE_ROWS), _most_blocks(p)
    if p.batch_invariant:
        return tiling, True
    splits = blocks > UNSPLIT_BLOCKS[min(tiling.parts, len(UNSPLIT_BLOCKS) - 1)]
    parts = blocks if splits else min(tiling.parts, 1)
    for rows in LOW_TILE_ROWS if tiling.parts > parts else ():
        if (low := _tiling(p, sms, rows)).parts >= parts:
            return low._replace(parts=parts), splits
    return tiling._replace(parts=min(tiling.parts, parts)), splits


def _combine_launch(attend: MlaConfig, p: Problem, jobs: int, rows: int) -> KernelLaunch:
    if attend.invariant:
        return combine.launch(p, jobs, attend.weight_shift, tall=True, ctas_each=ceil_div(rows, 16))
    config = MlaCombineConfig(element=attend.element, weight_shift=attend.weight_shift)
    return KernelLaunch(config, (jobs, 1), config.threads)


def plan(p: Problem, gpu: Gpu) -> Plan:
    (pack, tile_tokens, gang, paired, units, parts), splits = _divide(p, gpu.sms)
    config = make_config(p, gpu, paired)
    ctas, rows = gpu.sms // gang * gang, min(tile_tokens, p.max_q_len) * pack
    scratch = combine.cta_scratch(config, ctas, TILE_ROWS, rows, partial_row_bytes(p))

    costs = overridden("mla_costs", BlockCosts())
    if not splits:  # a unit then goes whole to the range that holds its middle
        costs = replace(costs, margin=_most_blocks(p))
    may_fix = parts > 0 and not p.batch_invariant
    schedule = MlaSchedule(
        stream_k(sequences_of(p), THREADS, ctas // gang, scratch.first_row, scratch.partial_rows),
        *map(divisor, (pack, tile_tokens, ceil_div(p.heads, pack), gang, units, max(parts, 1))),
        may_fix=may_fix,
        must_fix=may_fix and (not splits or parts >= _most_blocks(p)),
        likely_q_len=p.tokens // p.batch if may_fix and not has_bounds(p) else 0,
        eager_parts=EAGER_PARTS,
        costs=MlaCosts(*(int(BLOCK_KEYS * n) for n in astuple(costs))),
        page_octets=page_octets(p.k),
        keys_once=units == 1 or gang == 1 + config.paired,
        queries_once=p.capacity <= SHORT_KEYS,
        guess_once=may_fix or p.capacity <= SHORT_KEYS,
    )
    maps = (partial(key_map, tensor="k", keys=8, interleaved=True) if config.tma else None,)
    attend = KernelLaunch(config, (ctas, 1), THREADS, config.shared_bytes, bytes(schedule), maps)
    finish = _combine_launch(config, p, ctas, rows)
    return Plan([attend, finish] if splits else [attend], scratch.size)

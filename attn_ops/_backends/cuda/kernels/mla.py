"""The MLA kernel: one KV head of 576 whose first 512 elements are also the values, on Hopper."""

from ctypes import c_int32
from dataclasses import astuple, dataclass
from functools import partial

import torch

from attn_ops._backends.cuda import score_mod
from attn_ops._backends.cuda.attention_config import AttentionConfig, common_fields
from attn_ops._backends.cuda.kernel import KernelConfig, KernelLaunch, Plan
from attn_ops._backends.cuda.kernels import combine
from attn_ops._backends.cuda.layouts import key_layout
from attn_ops._backends.cuda.problem import FP8_FEATURES, MASK_FEATURES, sequences_of
from attn_ops._backends.cuda.structs import Divisor, StreamK, divisor, stream_k, struct
from attn_ops._backends.cuda.tensor_maps import key_map, page_octets
from attn_ops._backends.experiments import overridden
from attn_ops._backends.gpu import Gpu, ceil_div
from attn_ops._problem import Problem, key_strides

FEATURES = {"sinks", "batch_invariant", *score_mod.FEATURES, *MASK_FEATURES, *FP8_FEATURES}
HEAD_SIZES = (576, 512)

TILE_ROWS, BLOCK_KEYS, THREADS = 64, 64, 384  # as in csrc/mla/params.cuh
WIDEST_GANG = 8
NARROW_ROW_BYTES = 1152  # as in csrc/mla/partials.cuh
MOST_SCRATCH_BYTES = 120 << 20

MlaCosts = struct("MlaCosts", (c_int32, "tile margin alignment slack unsplit min_range"))
MlaSchedule = struct(
    "MlaSchedule",
    (StreamK, "stream_k"),
    (Divisor, "pack tile_tokens head_tiles gang batch units parts"),
    (c_int32, "may_fix"),
    (MlaCosts, "costs"),
    (c_int32, "early_runs run_keys page_octets read_once"),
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
    min_range: float = 1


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


def _tiles(heads: int, pack: int, q_len: int) -> int:
    return ceil_div(heads, pack) * ceil_div(q_len, TILE_ROWS // pack)


def _pack(heads: int, q_len: int) -> int:
    """Heads to put in one tile, for the fewest tiles at this many queries, and then for the fewest at any."""
    packs = range(1, min(heads, TILE_ROWS) + 1)
    return min(packs, key=lambda pack: [_tiles(heads, pack, n) for n in (q_len, 1, TILE_ROWS)])


def _gang(p: Problem, pack: int, sms: int) -> int:
    """One CTA can use keys twice as fast as DRAM brings them, so at least two share them wherever two tiles do."""
    tiles = _tiles(p.heads, pack, max(1, round(p.tokens / p.batch)))
    if p.packed and p.batch > 1:  # the mean may hide many decodes, which would leave a wider gang idle
        tiles = min(tiles, max(2, ceil_div(p.heads, pack)))
    widths = range(min(tiles, 2), min(tiles, WIDEST_GANG) + 1)
    return min(widths, key=lambda gang: (ceil_div(tiles, gang) / (sms // gang), -gang))


def _pairs(p: Problem, pack: int, gang: int) -> bool:
    """Whether adjacent CTAs always have tiles of the same sequence. With `batch_invariant`, of the same tokens."""
    return gang % 2 == _tiles(p.heads, pack, _sure_q_len(p)) % 2 == 0


def _prefetch(p: Problem, rows: int) -> tuple[int, int]:
    """Runs of keys for each warp, and their length. An H100 then reads 10 MB, or 19 if the queries are few."""
    keys, run_keys = 32 if rows <= 32 else 16, 8 if p.page_size % 8 == 0 and key_strides(p.k).token == p.dim else 1
    return keys // run_keys, run_keys


def _combine_launch(attend: MlaConfig, p: Problem, jobs: int, rows: int) -> KernelLaunch:
    if attend.invariant:
        return combine.launch(p, jobs, attend.weight_shift, tall=True, ctas_each=ceil_div(rows, 16))
    config = MlaCombineConfig(element=attend.element, weight_shift=attend.weight_shift)
    return KernelLaunch(config, (jobs, 1), config.threads)


def plan(p: Problem, gpu: Gpu) -> Plan:
    pack = _pack(p.heads, _sure_q_len(p))
    tile_tokens, gang = TILE_ROWS // pack, _gang(p, pack, gpu.sms)
    config = make_config(p, gpu, _pairs(p, pack, gang))
    ctas, rows = gpu.sms // gang * gang, min(tile_tokens, p.max_q_len) * pack
    scratch = combine.cta_scratch(config, ctas, TILE_ROWS, rows, partial_row_bytes(p))

    units = ceil_div(_tiles(p.heads, pack, max(1, ceil_div(p.tokens, p.batch))), gang)
    parts, (early_runs, run_keys) = ctas // gang // (p.batch * units), _prefetch(p, rows)
    schedule = MlaSchedule(
        stream_k(sequences_of(p), THREADS, ctas // gang, scratch.first_row, scratch.partial_rows),
        *map(divisor, (pack, tile_tokens, ceil_div(p.heads, pack), gang, p.batch, units, max(parts, 1))),
        may_fix=parts > 0,
        early_runs=early_runs,
        run_keys=run_keys,
        costs=MlaCosts(*(int(BLOCK_KEYS * n) for n in astuple(overridden("mla_costs", BlockCosts())))),
        page_octets=page_octets(p.k),
        read_once=units == 1 or gang == 1 + config.paired,
    )
    maps = (partial(key_map, tensor="k", keys=8, interleaved=True) if config.tma else None,)
    attend = KernelLaunch(config, (ctas, 1), THREADS, config.shared_bytes, bytes(schedule), maps)
    finish = _combine_launch(config, p, ctas, rows)
    return Plan([attend, finish], scratch.size)

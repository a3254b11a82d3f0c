"""The prefill kernel: attention on Hopper's tensor cores, for any mix of sequences."""

from ctypes import c_int32
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from itertools import count
from math import gcd
from typing import Any

import torch

from attn_ops._backends.cuda import score_mod
from attn_ops._backends.cuda.attention_config import AttentionConfig, common_fields
from attn_ops._backends.cuda.early_keys import EarlyKeys, early_keys
from attn_ops._backends.cuda.kernel import KernelLaunch, Plan
from attn_ops._backends.cuda.kernels import classify, combine
from attn_ops._backends.cuda.kernels.decode import HEAD_SIZES
from attn_ops._backends.cuda.layouts import key_layout, value_layout
from attn_ops._backends.cuda.problem import FP8_FEATURES, MASK_FEATURES, sequences_of
from attn_ops._backends.cuda.structs import Divisor, StreamK, divisor, stream_k, struct
from attn_ops._backends.cuda.tensor_maps import key_map, page_octets, query_map
from attn_ops._backends.experiments import overridden
from attn_ops._backends.gpu import Gpu, ceil_div
from attn_ops._problem import Problem

FEATURES = {"sinks", "batch_invariant", "dropout_p", "dropout_seed", "key_ranges", "attn_mask"}
FEATURES |= {*score_mod.FEATURES, *MASK_FEATURES, *FP8_FEATURES}

SURVEY_THREADS = 320  # as in csrc/prefill/shared.cuh
KEYS_WORTH_SPLITTING = 2048
SHORT_SEQUENCE_KEYS = 64
STAGGER_CLOCKS = 600  # a quarter of a block's time

Tiling = struct("Tiling", (Divisor, "pack tile_tokens head_tiles head_sets"))
Gangs = struct("Gangs", (StreamK, "stream_k"), (c_int32, "scatter bits"))
Costs = struct("Costs", (c_int32 * 3, "weights openings margins"), (c_int32, "splitting from_dram empty min_range"))
PrefillSchedule = struct(
    "PrefillSchedule",
    (Tiling * 2, "tilings"),
    (c_int32, "short_q_len k_page_octets v_page_octets keys_in_l2 order may_be_padded stagger"),
    (Gangs * 2, "gangs"),
    (c_int32, "gang_choices"),
    (Costs, "costs"),
    (classify.BlockStates, "states"),
    (EarlyKeys, "early_keys"),
)


class Order(IntEnum):
    STREAM_K, FIXED, COUNTER = range(3)


@dataclass(frozen=True, kw_only=True)
class PrefillConfig(AttentionConfig, classify.MaskFlags):
    name = "prefill"

    dim: int  # for TMA, which fills the rest with zeros, rounded up to 16
    v_dim: int
    dropout: bool
    gather: bool  # keys come by cp.async, and not by TMA
    whole_tiles: bool  # it also has the orders that split no tile
    invariant_blocks: int = 8  # the least in a split of a long sequence
    invariant_rows: int = 0  # the most that a tile's later splits have between them
    block_keys: int = 128
    copy_keys: int = 8  # keys in one copy: no more than a page
    warpgroups: int = 2
    stages: int = 2
    q_stages: int = 2
    interleaved: bool = False
    q_in_registers: bool = False
    consumer_registers: int = 216
    early_weights: int = 0  # of a thread's in a block: how many it finds while the product before still runs

    @property
    def tile_rows(self) -> int:
        return 64 * self.warpgroups

    @property
    def threads(self) -> int:
        return 128 * (1 + (self.fp8 and not self.gather) + self.warpgroups)

    @property
    def shared_bytes(self) -> int:
        k_panels, v_panels = ceil_div(self.dim, 64), ceil_div(self.v_dim, 64)
        blocks = self.stages + self.fp8  # the two stages of fp8 as it lands take the room of one
        rows = blocks * self.block_keys * (k_panels + v_panels) + self.q_stages * self.tile_rows * k_panels
        mask_bytes = self.attn_mask * self.tile_rows * (self.block_keys * self.mask_dtype.itemsize + 24)
        # With the warps' staging, the queue and barriers.
        return 128 * rows + 1024 * ceil_div(mask_bytes, 1024) + 2048 * self.warpgroups + 2048


@dataclass(frozen=True)
class BlockCosts:
    """For stream-K, in sixteenths of the time that a full tile takes over one block, as measured on an H100."""

    light: int = 13  # a block with one warpgroup busy
    full: int = 16
    from_dram: int = 24
    light_opening: int = 13
    full_opening: int = 20
    light_margin: int = 7
    full_margin: int = 25
    splitting: int = 24
    empty: int = 4
    min_range: int = 13


def decline(p: Problem, gpu: Gpu) -> str | None:
    if gpu.capability != (9, 0):
        return "its kernel for many queries needs a Hopper GPU"
    if (p.dim, p.v_dim) not in HEAD_SIZES and p.op != "prefill" and not _is_plain_cache(p):
        return f"at D/Dv of {p.dim}/{p.v_dim} it takes only 16-bit caches of rows, in pages of a multiple of 8"
    return classify.decline(p)


def _is_in_runs(p: Problem) -> bool:
    """Whether TMA can read the cache."""
    return key_layout(p.k) == value_layout(p.v) == "rows" and (p.block_table is None or p.page_size % 8 == 0)


def _is_plain_cache(p: Problem) -> bool:
    return _is_in_runs(p) and p.stored_dtype == p.q.dtype


def _has_short_prompts(p: Problem) -> bool:
    """On average. Then most of a long block would be dead keys, which are copied and zeroed."""
    many = p.op == "prefill" and p.packed and p.batch > 256 and not p.batch_invariant
    return many and p.capacity <= SHORT_SEQUENCE_KEYS * p.batch and (p.dim, p.v_dim) in HEAD_SIZES


def _gathers(p: Problem) -> bool:
    ends_inside_sectors = bool(p.dim % 16 or p.v_dim % 16) and max(p.dim, p.v_dim) <= 128  # which halves TMA's pace
    if p.op == "prefill":  # its keys are copied if they are not rows
        needs_tma = p.batch_invariant or p.attn_mask is not None
        return ends_inside_sectors and not needs_tma
    widens = p.stored_dtype == p.q.dtype or 64 < p.dim <= 128  # the widener takes two panels
    return ends_inside_sectors or not (_is_in_runs(p) and widens)


def _wastes_tall_tiles(p: Problem) -> bool:
    """Whether tiles of 192 rows, which are 14% faster by the row, would be so empty that tiles of 128 win."""
    rows = p.max_q_len * p.group
    is_known = p.op == "prefill" and not p.packed and not p.batch_invariant
    return is_known and rows > 192 and 1.14 * 128 * ceil_div(rows, 128) < 192 * ceil_div(rows, 192)


def _tile_shape(p: Problem, gather: bool) -> dict[str, Any]:
    """The fastest on an H100. Where the softmax takes longer than the products, a third warpgroup fills the gaps."""
    widest = max(p.dim, p.v_dim)
    if _has_short_prompts(p):
        return {"block_keys": 48} if widest > 64 else {"block_keys": 64, "warpgroups": 3, "consumer_registers": 160}
    if gather and widest <= 64:
        return {"block_keys": 96, "warpgroups": 3, "consumer_registers": 152}
    if gather and widest <= 128 and p.stored_dtype != p.q.dtype and value_layout(p.v) == "transposed":
        return {"block_keys": 96, "consumer_registers": 208}  # the gather warps need the rest
    if gather:
        return {"block_keys": 96 if widest <= 128 else 48}
    if p.stored_dtype != p.q.dtype:
        return {"block_keys": 96, "consumer_registers": 208, "early_weights": 16}
    crowded = p.dropout_p and p.attn_mask is not None  # they would not fit in a third of the registers
    if widest <= 64 and not crowded and not _wastes_tall_tiles(p):
        return {"warpgroups": 3, "consumer_registers": 160}
    if 64 < min(p.dim, p.v_dim) <= widest <= 128 and p.softcap:
        return {"warpgroups": 3, "block_keys": 64, "consumer_registers": 152}
    if p.v_dim <= 128:
        return {"consumer_registers": 224, "early_weights": 24}
    if p.v_dim > 192 or (p.block_table is not None and p.v_dim % 64):  # a page then takes a copy for each panel
        return {"block_keys": 64}
    return {"block_keys": 96, "consumer_registers": 224, "early_weights": 16}


def make_config(p: Problem, gpu: Gpu) -> PrefillConfig:
    fp8, gather, cached = p.stored_dtype != p.q.dtype, _gathers(p), p.op != "prefill"
    config = PrefillConfig(
        dim=p.dim if gather else 16 * ceil_div(p.dim, 16),
        v_dim=combine.stored_columns(p.v_dim),
        dropout=bool(p.dropout_p),
        gather=gather,
        whole_tiles=not (gather or (cached and p.batch_invariant)),
        q_in_registers=fp8 and 64 < p.dim <= 128 and value_layout(p.v) != "transposed",
        invariant=p.batch_invariant and cached,
        **_tile_shape(p, gather),
        **classify.mask_flags(p),
        **common_fields(p, float16_shift=8, bfloat16_shift=-20),
        **score_mod.flags(p, may_fold=True, may_offset=p.attn_mask is None or p.attn_mask.dtype == torch.bool),
    )
    if config.invariant:
        most_rows = combine.invariant_rows(config.tile_rows, gpu.sms, combine.partial_row_bytes(p.v_dim))
        config = replace(config, invariant_rows=most_rows)
    depths = ((4, 2), (3, 2), (3, 1), (2, 2), (2, 1)) if gather and not fp8 else ((4, 2), (2, 2), (2, 1))
    sizes = (
        replace(config, block_keys=keys, stages=stages, q_stages=q_stages)
        for keys in (128, 96, 64, 48)
        if keys <= config.block_keys
        for stages, q_stages in depths
    )
    config = next(size for size in sizes if size.shared_bytes <= gpu.shared_bytes)
    if not gather and p.block_table is None:
        config = replace(config, copy_keys=config.block_keys)
    elif not gather:
        several_whole_panels = not fp8 and p.dim > 64 and p.dim % 64 == p.v_dim % 64 == 0
        interleaved = several_whole_panels and all(map(page_octets, (p.k, p.v)))
        config = replace(config, copy_keys=gcd(config.block_keys, p.page_size), interleaved=interleaved)
    return overridden("prefill", config)


def _packs(p: Problem, tile_rows: int) -> tuple[int, int, int]:
    """Heads of a GQA group to put in one tile for few queries, the same for many, and how many queries are few."""
    packs = [pack for pack in range(min(p.group, tile_rows), 0, -1) if p.group % pack == 0]
    fullest = next(pack for pack in packs if tile_rows % pack <= tile_rows // 16)

    def tiles(pack: int, q_len: int) -> int:
        return ceil_div(q_len, tile_rows // pack) * (p.group // pack)

    few = range(1, tile_rows * (packs[0] != fullest))
    return packs[0], fullest, max((n for n in few if tiles(packs[0], n) < tiles(fullest, n)), default=0)


def _order(p: Problem, gpu: Gpu, config: PrefillConfig, fewest_tiles: int, most_tiles: int) -> Order:
    """Whole tiles leave nothing to combine, where the shapes alone show that no tile is far longer than the rest."""
    if p.op == "prefill":
        alike = not p.packed or (p.capacity <= p.tokens and most_tiles <= 3 * fewest_tiles)
        whole = p.batch_invariant or p.capacity < KEYS_WORTH_SPLITTING or (alike and fewest_tiles >= 3 * gpu.sms)
        whole |= (config.attn_mask or config.key_ranges) and alike and fewest_tiles >= gpu.sms  # costs would be guesses
    else:  # one request's chunk, whose tiles fill their rounds
        whole = p.batch == 1 and -fewest_tiles % gpu.sms <= fewest_tiles // 25
    if not (config.whole_tiles and whole):
        return Order.STREAM_K
    # Two rounds balance as well without the counter, which takes a launch to clear.
    return Order.COUNTER if most_tiles > 2 * gpu.sms else Order.FIXED


def _costs(config: PrefillConfig) -> Any:
    usual = (
        BlockCosts(light=14, full_opening=29) if config.fp8 else BlockCosts(light=15) if config.gather else BlockCosts()
    )
    c = overridden("costs", usual)

    def counts(*sixteenths: int) -> tuple[int, ...]:
        return tuple(config.block_keys // 4 * each for each in sixteenths)

    weights = (c.light, c.full if config.warpgroups == 2 else c.light, c.full)
    openings, margins = counts(c.light_opening, *[c.full_opening] * 2), counts(c.light_margin, *[c.full_margin] * 2)
    return Costs(weights, openings, margins, *counts(c.splitting), c.from_dram, *counts(c.empty, c.min_range))


def _scatter(ranges: int) -> int:
    """A stride that visits every range. Near the golden section, any run of its steps is spread evenly."""
    return next(stride for stride in count(round(0.382 * ranges)) if gcd(stride, ranges) == 1)


def plan(p: Problem, gpu: Gpu) -> Plan:
    config = make_config(p, gpu)
    *packs, short_q_len = _packs(p, config.tile_rows)
    tilings = [(pack, config.tile_rows // pack, p.group // pack, p.heads // pack) for pack in packs]
    pack, tile_tokens, _, head_sets = tilings[p.max_q_len > short_q_len]
    fewest_tiles = ceil_div(p.max_q_len, tile_tokens) * head_sets * (1 if p.packed else p.batch)
    partial_tiles = p.packed * (min(p.batch, p.tokens) - 1) * head_sets  # each sequence may end in one
    most_tiles = fewest_tiles + partial_tiles
    order = _order(p, gpu, config, fewest_tiles, most_tiles)
    schedule = PrefillSchedule(
        tilings=tuple(Tiling(*map(divisor, tiling)) for tiling in tilings),
        short_q_len=short_q_len,
        k_page_octets=config.interleaved and page_octets(p.k),
        v_page_octets=config.interleaved and page_octets(p.v),
        keys_in_l2=gpu.l2_bytes // 3 // (p.stored_dtype.itemsize * (p.dim + p.v_dim)),
        order=order,
        may_be_padded=order != Order.STREAM_K and p.packed and p.op != "prefill",
        stagger=STAGGER_CLOCKS * (most_tiles <= gpu.sms and not (config.attn_mask or config.key_ranges)),
    )
    q_maps = [partial(query_map, heads=pack, tokens=tokens) for pack, tokens, _, _ in tilings]
    keys_map = partial(key_map, keys=config.copy_keys, interleaved=config.interleaved)
    k_maps = [None if config.gather else partial(keys_map, tensor=name) for name in "kv"]
    maps = (q_maps[0] if short_q_len else None, q_maps[1], *k_maps)

    def finished(ctas: int, scratch_bytes: int, *after: KernelLaunch) -> Plan:
        before = [KernelLaunch(config, (1, 1), 1, entry="clear_counter")] * (order == Order.COUNTER)
        if config.attn_mask:  # tiles lie as `describe_tile` has them
            first_token = -(-p.max_q_len % tile_tokens) * (tile_tokens.bit_count() > 1)
            launch, schedule.states, scratch_bytes = classify.plan(
                p, scratch_bytes, tile_tokens, pack, config.block_keys, first_token
            )
            before.append(launch)
        attend = KernelLaunch(config, (ctas, 1), config.threads, config.shared_bytes, bytes(schedule), maps)
        return Plan([*before, attend, *after], scratch_bytes)

    if order != Order.STREAM_K and not schedule.may_be_padded:
        return finished(min(gpu.sms, most_tiles), combine.JOB_BYTES * (order == Order.COUNTER))

    rows = min(config.tile_rows, p.max_q_len * p.group)
    scratch = combine.cta_scratch(config, gpu.sms, config.tile_rows, rows, combine.partial_row_bytes(p.v_dim))
    # A gang as wide as this never has an idle member. A wider one may pay where a lone KV head's keys overflow L2.
    widths = [gcd(p.kv_heads, 4)]
    widths += [4] * (p.kv_heads % 2 and p.capacity > schedule.keys_in_l2 and p.max_q_len * p.group > config.tile_rows)
    for choice, width in enumerate(widths):
        line = stream_k(sequences_of(p), SURVEY_THREADS, gpu.sms // width, scratch.first_row, scratch.partial_rows)
        schedule.gangs[choice] = Gangs(line, _scatter(gpu.sms // width), width.bit_length() - 1)
    schedule.gang_choices, schedule.costs, schedule.early_keys = len(widths), _costs(config), early_keys(p)
    finish = combine.launch(p, gpu.sms, config.weight_shift, tall=True, ctas_each=2 if rows > 32 else 1)
    return finished(gpu.sms, scratch.size, finish)

"""Every workload, by family."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from benchmarks.case import Case
from benchmarks.traffic import draw_length, traffic

K = 1024


def log_uniform(count: int, shortest: int, longest: int, seed: int) -> list[int]:
    """Many short sequences and a few long ones, like a chat service's."""
    generator = random.Random(seed)
    return [draw_length(generator, shortest, longest) for _ in range(count)]


def prefill(name: str, lens: Sequence[int], **fields: Any) -> Case:
    return Case(name, "prefill", tuple(lens), tuple(lens), **fields)


def decode(name: str, lens: Sequence[int], **fields: Any) -> Case:
    return Case(name, "decode", (1,) * len(lens), tuple(lens), **fields)


def mixed(name: str, q_lens: Sequence[int], k_lens: Sequence[int], **fields: Any) -> Case:
    return Case(name, "mixed", tuple(q_lens), tuple(k_lens), **fields)


def mla(name: str, k_lens: Sequence[int], heads: int, q_len: int = 1) -> Case:
    """DeepSeek's decode with absorbed weights: one KV head, of 512 latent and 64 rotary elements."""
    q_lens = len(k_lens) * [q_len]
    return mixed(name, q_lens, k_lens, heads=heads, kv_heads=1, dim=576, page_size=64, mla=True, form="dense")


def variant(name: str, baseline: Case, **changes: Any) -> Case:
    return replace(baseline, name=name, baseline=baseline, **changes)


PREFILL_4X4K = prefill("prefill/4x4k", 4 * [4 * K])
DECODE_64X4K = decode("decode/64x4k", 64 * [4 * K])
MLA_128_HEADS = mla("mla/h128-32x8k", 32 * [8 * K], heads=128)
MLA_16_HEADS = mla("mla/h16-128x4k", 128 * [4 * K], heads=16)

PREFILL = [
    prefill("prefill/1x512", [512]),
    prefill("prefill/16x1k", 16 * [K]),
    PREFILL_4X4K,
    prefill("prefill/1x16k", [16 * K]),
    replace(PREFILL_4X4K, name="prefill/4x4k-full", causal=False),
    replace(PREFILL_4X4K, name="prefill/4x4k-d64", dim=64),
    replace(PREFILL_4X4K, name="prefill/4x4k-d256", dim=256, heads=16),
    prefill("prefill/ragged", log_uniform(32, 32, 4 * K, seed=1)),
]

DECODE = [
    decode("decode/1x1k", [K]),
    decode("decode/1x32k", [32 * K]),
    decode("decode/8x4k", 8 * [4 * K]),
    DECODE_64X4K,
    decode("decode/256x1k", 256 * [K]),
    decode("decode/ragged", log_uniform(64, 64, 16 * K, seed=2)),
    decode("decode/skewed", [64 * K] + 63 * [512]),
    decode("decode/mha-short", log_uniform(16, 64, 512, seed=3), kv_heads=32),
    decode("decode/tp8-64x8k", 64 * [8 * K], heads=8, kv_heads=1),
    replace(DECODE_64X4K, name="decode/64x4k-fp8", fp8=True),
]

MIXED = [
    mixed("mixed/chunk2k-on-8k", [2 * K], [8 * K]),
    mixed("mixed/chunk+63decodes", [K] + 63 * [1], 64 * [4 * K]),
    mixed("mixed/draft4-32x4k", 32 * [4], 32 * [4 * K]),
]

FORM = [
    decode("form/packed-decode", 32 * [2 * K], form="packed"),
    decode("form/wide-table", 32 * [2 * K], form="wide-table"),
    decode("form/contiguous", 32 * [2 * K], form="contiguous"),
    prefill("form/dense", 8 * [2 * K], form="dense"),
    mixed("form/128-on-64k", [128], [64 * K]),
    mixed("form/chunk-fp8", [K], [8 * K], fp8=True),
]

CHUNK_AND_DECODES = mixed("", [256] + 63 * [1], [32 * K] + 63 * [2 * K])

# Steps whose work doesn't divide evenly by sequence, or that have many rows for each KV head.
UNEVEN = [
    mixed("uneven/draft5-skewed", 32 * [5], [128 * K] + 31 * [2 * K]),
    mixed("uneven/h48:1-skewed", 67 * [1], [128 * K] + 66 * [K], heads=48, kv_heads=1),
    mixed("uneven/32-on-128k+prompt", [32, 256], [128 * K, 256]),
    *(mixed(f"uneven/tree{size}-16x8k", 16 * [size], 16 * [8 * K], form="tree") for size in (32, 64)),
    replace(CHUNK_AND_DECODES, name="uneven/fp8-chunk+decodes", fp8=True),
    replace(CHUNK_AND_DECODES, name="uneven/page1-chunk+decodes", page_size=1),
]

MLA = [
    MLA_128_HEADS,
    mla("mla/h128-draft2-64x4k", 64 * [4 * K], heads=128, q_len=2),
    mla("mla/h64-ragged", log_uniform(48, 256, 32 * K, seed=4), heads=64),
    MLA_16_HEADS,
    mla("mla/h16-1x32k", [32 * K], heads=16),
]

# Calls at the edge of what the kernels are shaped for. Each is compared with a bare read or matrix product of its size.
CLIFF = [
    mixed("cliff/invariant-16-on-128k", [16], [128 * K], batch_invariant=True),
    prefill("cliff/16384x4", 16 * K * [4]),
    mixed("cliff/d160-chunk+63decodes", [K] + 63 * [1], 64 * [4 * K], dim=160),
]

# Scores here are about N(0, 1). Under a model's cap of 30 or 50, a kernel that ignored the cap would pass the check.
SCORE_OPTIONS: dict[str, Any] = {"softcap": 3.0, "alibi": True, "sinks": True}

OPTION = [
    variant("option/x-packed-64x4k", DECODE_64X4K, form="x-packed"),
    variant("option/window-decode", DECODE_64X4K, k_lens=64 * (32 * K,), window_left=4 * K - 1),
    # Chunks are short, so that the baseline's causal corner saves it only 3% of the work.
    variant("option/window-chunk", mixed("", 16 * [256], 16 * [4 * K]), k_lens=16 * (32 * K,), window_left=4 * K - 1),
    *(
        variant(f"option/{option}-{plain.kind}", plain, **{option: value})
        for option, value in SCORE_OPTIONS.items()
        for plain in (PREFILL_4X4K, DECODE_64X4K)
    ),
    variant("option/8192-vs-1024-prefill", prefill("", K * [32]), q_lens=8 * K * (32,), k_lens=8 * K * (32,)),
    variant("option/8192-vs-1024-decode", decode("", K * [32]), q_lens=8 * K * (1,), k_lens=8 * K * (32,)),
    variant("option/pages-4x4k", PREFILL_4X4K, kind="mixed"),
    variant("option/pages-chunk2k-on-8k", Case("", "prefill", (2 * K,), (8 * K,)), kind="mixed"),
    *(variant(f"option/mla-h{plain.heads}-fp8", plain, fp8=True) for plain in (MLA_16_HEADS, MLA_128_HEADS)),
    *(variant(f"option/mla-h{plain.heads}-page1", plain, page_size=1) for plain in (MLA_16_HEADS, MLA_128_HEADS)),
]

INVARIANT = [variant(case.name.replace("decode/", "invariant/"), case, batch_invariant=True) for case in DECODE]

# Shapes that nothing was tuned on: a rule that only fits the cases above shows here as one low ratio.
SWEEP = [
    decode("sweep/decode/h28:4", 32 * [4 * K], heads=28, kv_heads=4),
    decode("sweep/decode/h64:8", 16 * [4 * K], heads=64),
    decode("sweep/decode/h12:12-d64", 32 * [K], heads=12, kv_heads=12, dim=64),
    decode("sweep/decode/h71:1-d64", 64 * [2 * K], heads=71, kv_heads=1, dim=64),
    decode("sweep/decode/d64", 32 * [4 * K], dim=64),
    decode("sweep/decode/h16:8-d256", 16 * [4 * K], heads=16, dim=256),
    decode("sweep/decode/page1", 32 * [2 * K], page_size=1),
    decode("sweep/decode/page64", 32 * [2 * K], page_size=64),
    decode("sweep/decode/page256", log_uniform(48, 100, 8 * K, seed=4), page_size=256),
    decode("sweep/decode/3x5001", 3 * [5001]),
    decode("sweep/decode/133x777", 133 * [777]),  # one more sequence than an H100 has SMs
    decode("sweep/decode/1024x100", K * [100]),
    decode("sweep/decode/1x128k", [128 * K]),
    decode("sweep/decode/long-last", 124 * [300] + 4 * [24 * K]),
    decode("sweep/decode/ragged-200", log_uniform(200, 8, 2 * K, seed=5)),
    decode("sweep/decode/fp16", 32 * [2 * K], dtype=torch.float16),
    prefill("sweep/prefill/h28:4", 4 * [2 * K], heads=28, kv_heads=4),
    prefill("sweep/prefill/h64:8", 2 * [2 * K], heads=64),
    prefill("sweep/prefill/h32:32", 2 * [4 * K], kv_heads=32),
    prefill("sweep/prefill/h12:12-d64", 16 * [K], heads=12, kv_heads=12, dim=64),
    prefill("sweep/prefill/h71:1-d64", 2 * [2 * K], heads=71, kv_heads=1, dim=64),
    prefill("sweep/prefill/ragged-d256", log_uniform(16, 100, 4 * K, seed=6), heads=16, dim=256),
    prefill("sweep/prefill/1x1500", [1500]),
    prefill("sweep/prefill/7x1025", 7 * [K + 1]),
    prefill("sweep/prefill/ragged-512", log_uniform(512, 8, 200, seed=7)),
    prefill("sweep/prefill/long-last", 63 * [100] + [8191]),
    prefill("sweep/prefill/fp16", 4 * [2 * K], dtype=torch.float16),
    mixed("sweep/prefill/chunks-page64", [700, 333, 1000], [5000, 333, 2500], page_size=64),
    mixed("sweep/prefill/chunks-page256", 4 * [512], 4 * [4 * K], page_size=256),
    mla("sweep/mla/h64-8x1k", 8 * [K], heads=64),
    mla("sweep/mla/h128-1x1k", [K], heads=128),
    mla("sweep/mla/h32-ragged-200", log_uniform(200, 8, 2 * K, seed=5), heads=32),
    mla("sweep/mla/h64-draft3-ragged", log_uniform(24, 256, 16 * K, seed=5), heads=64, q_len=3),
]

LENGTH = [prefill(f"length/{512 << step}", (64 >> step) * [512 << step]) for step in range(7)]  # 32k tokens each

# So small that the GPU keeps up with the calls.
HOST = [decode("host/paged", [K]), prefill("host/prefill", [512])]


def all_cases(seed: int = 0) -> list[Case]:
    """The seed picks the steps of traffic/."""
    against_peers = [*PREFILL, *DECODE, *MIXED, *FORM, *UNEVEN, *MLA, *traffic(seed)]
    return [*against_peers, *CLIFF, *HOST, *OPTION, *INVARIANT, *LENGTH, *SWEEP]


CASES = all_cases()

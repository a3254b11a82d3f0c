"""Batches large enough for each way that GPU kernels divide work: many tiles, split keys, long lists of sequences."""

from dataclasses import replace
from random import Random

import pytest
import torch
from support.backends import RARER_HEAD_SIZES, on_gpu_kernels
from support.cases import Call, Case


def ragged(count, choices):
    return tuple(Random(count).choices(choices, k=count))


def plus(q_lens, choices):
    return tuple(q_len + more for q_len, more in zip(q_lens, ragged(len(q_lens) + 1, choices), strict=False))


# The cases vary lengths on a few models, since each model is a kernel build.
WIDE = Case("paged", (), (), group=16, kv_heads=2, margins=(5, 300), sinks=torch.float32)
LLAMA = Case("paged", (), (), group=4, kv_heads=2, head_sizes=(128, 128), dtype=torch.bfloat16)
QWEN = Case(
    "prefill", (), (), group=7, kv_heads=2, head_sizes=(128, 128), causal=False, window_left=300, window_right=70
)
GEMMA = Case("paged", (), (), group=3, head_sizes=(256, 256), page_size=48, softcap=30.0, window_left=2500)
FALCON = Case("prefill", (), (), "dense", group=71, dtype=torch.bfloat16, alibi="heads")
DEEPSEEK = Case("prefill", (), (), kv_heads=4, head_sizes=(192, 128), dtype=torch.bfloat16, margins=(7, 130))
MULTI_QUERY = Case("decode", (), (), "single", group=128)
FP8 = replace(LLAMA, fp8=torch.float8_e4m3fn, k_scale="each", v_scale="one", draft=64, window_left=3000)

TILES, CROWD, HORDE = (
    ragged(36, [0, 130, 257, 400, 511]),
    ragged(45, [0, 1, 1, 4, 5, 150]),
    ragged(600, [0, 1, 1, 1, 2, 9]),
)
SKEWED = (*HORDE[:150], 2100, 49, 65, *HORDE[150:300])
CASES = {
    "thousands of tiles": replace(WIDE, q_lens=TILES, k_lens=plus(TILES, [0, 0, 100])),
    "hundreds of tiles in one sequence": replace(LLAMA, q_lens=(2500, 2100), k_lens=(2500, 2300)),
    "over 32 sequences": replace(LLAMA, q_lens=CROWD, k_lens=plus(CROWD, [0, 15, 200, 900])),
    "over 512 sequences": replace(WIDE, q_lens=HORDE, k_lens=ragged(600, [0, 1, 16, 33, 90])),
    "more decodes than workers": replace(LLAMA, q_lens=(1,) * 400, k_lens=ragged(400, [0, 1, 17, 64, 130])),
    "one long decode": replace(LLAMA, q_lens=(1,), k_lens=(20001,), scores="outliers"),
    "a long decode among short ones": replace(LLAMA, q_lens=(1, 1, 0, 4, 1, 1), k_lens=(3, 0, 50, 9000, 1, 17)),
    "a chunk on long rising keys": replace(LLAMA, q_lens=(37,), k_lens=(9001,), scores="rising"),
    "a chunk on long falling keys": replace(LLAMA, q_lens=(37,), k_lens=(9001,), scores="falling"),
    "scores that fall too fast for one row max": replace(
        LLAMA, q_lens=(300, 1), k_lens=(1500, 900), scores="falling", scale=2.0
    ),
    "huge falling scores": replace(LLAMA, q_lens=(300, 1), k_lens=(1500, 900), scores="falling", scale=40.0),
    "huge rising scores, split": replace(WIDE, q_lens=(20, 1), k_lens=(5000, 900), scores="rising", scale=40.0),
    "falling scores against a bias": replace(FALCON, q_lens=(70,), k_lens=(1500,), scores="falling", scale=1.0),
    "a bias far from the keys": replace(FALCON, q_lens=(70,), k_lens=(700,), q_positions=(100000,)),
    "a cap at head size 128": replace(
        QWEN, q_lens=(500, 30), k_lens=(900, 30), softcap=50.0, scores="falling", scale=1.0
    ),
    "split chunks and decodes": replace(WIDE, q_lens=(3, 0, 1, 2), k_lens=(5000, 70, 0, 2), margins=(1, 2)),
    "short keys in a wide table": replace(LLAMA, q_lens=(40, 1), k_lens=(40, 3), spare_pages=2000),
    "a window cutting both sides": replace(QWEN, q_lens=(1000, 2, 333), k_lens=(1000, 700, 1500), scores="outliers"),
    "a window on long keys": replace(QWEN, q_lens=(20,), k_lens=(6000,), q_positions=(3001,)),
    "a capped window over odd pages": replace(GEMMA, q_lens=(1, 300, 5, 50), k_lens=(4000, 2900, 2502, 20)),
    "a group that fits no tile": replace(FALCON, q_lens=(300,) * 3, k_lens=(450,) * 3),
    "more queries than keys": replace(FALCON, q_lens=(300,), k_lens=(77,)),
    "one head a group": replace(DEEPSEEK, q_lens=(1300, 0, 16, 17), k_lens=(1300, 0, 16, 17), scores="rising"),
    "128 heads a group": replace(MULTI_QUERY, q_lens=(1,) * 5, k_lens=(4500, 0, 1, 177, 2048)),
    "fp8 drafts and chunks": replace(FP8, q_lens=(64, 1, 65, 7, 0), k_lens=(4100, 5000, 300, 7, 9)),
    "trees under a short window": replace(FP8, q_lens=(30, 12), k_lens=(700, 100), window_left=10),
    "trees on long keys": replace(FP8, q_lens=(32, 64, 5), k_lens=(9000, 700, 20000)),
    "48 heads a group": replace(LLAMA, group=48, kv_heads=1, q_lens=(1, 4, 5, 99), k_lens=(20000, 900, 3, 2000)),
    "a chunk on keys that overflow L2": replace(LLAMA, group=8, kv_heads=1, q_lens=(120,), k_lens=(40000,)),
    "a lone chunk in one round": replace(LLAMA, q_lens=(2040,), k_lens=(2100,), margins=(3, 5)),
    "a lone chunk in four rounds": replace(LLAMA, kv_heads=8, q_lens=(2048,), k_lens=(2070,)),
    "a lone chunk that is mostly padding": replace(LLAMA, kv_heads=8, q_lens=(9,), k_lens=(5000,), margins=(0, 2039)),
    "a lone chunk in fp8": replace(FP8, kv_heads=8, q_lens=(1024,), k_lens=(1100,)),
    "gangs of four": replace(LLAMA, kv_heads=4, q_lens=(1, 200, 17, 5), k_lens=(3000, 2500, 129, 6000)),
    "hundreds of tiny prompts": replace(DEEPSEEK, q_lens=HORDE, k_lens=HORDE),
    "tiny prompts and a long one": replace(DEEPSEEK, q_lens=SKEWED, k_lens=SKEWED, head_sizes=(128, 128), group=4),
    "tiny prompts and a long one at head size 64": replace(DEEPSEEK, q_lens=SKEWED, k_lens=SKEWED, head_sizes=(64, 64)),
}

# Tiles of every height beside one another, split and whole, for each way to read a cache.
STEP = replace(LLAMA, q_lens=(1, 150, 0, 20, 1, 1, 40, 3), k_lens=(3000, 1200, 7, 20, 0, 97, 2100, 333), margins=(2, 3))
OLDER_LAYOUT = {"k_layout": "x_packed", "v_layout": "transposed"}
CACHES = {
    "pages of 1": {"page_size": 1},
    "pages of 1, head size 64": {"page_size": 1, "head_sizes": (64, 64)},
    "pages of 3, head size 256": {"page_size": 3, "head_sizes": (256, 256)},
    "head size 64": {"head_sizes": (64, 64)},
    "older layout under a window": OLDER_LAYOUT | {"window_left": 700},
    "older layout in fp8": OLDER_LAYOUT | {"fp8": torch.float8_e5m2, "window_left": 700, "head_sizes": (208, 208)},
    "fp8 in pages of 1": {"fp8": torch.float8_e4m3fn, "page_size": 1},
    "fp8 under a window, head size 96": {"fp8": torch.float8_e5m2, "window_left": 700, "head_sizes": (96, 96)},
    "fp8 with a bias": {"fp8": torch.float8_e4m3fn, "k_scale": "each", "v_scale": "each", "alibi": "heads"},
    "invariant": {"batch_invariant": True},
    "invariant in fp8": {"batch_invariant": True, "fp8": torch.float8_e4m3fn, "v_scale": "one"},
    **{f"head size {sizes[0]}": {"head_sizes": sizes} for sizes in RARER_HEAD_SIZES},
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CACHES, ids=lambda name: name.replace(" ", "_"))
def test_a_mixed_step_on_each_cache(device, name):
    Call(replace(STEP, **CACHES[name]), device).check("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("head_sizes", RARER_HEAD_SIZES, ids=str)
def test_decodes_at_the_rarer_head_sizes(device, head_sizes):
    fp8 = torch.float8_e4m3fn if head_sizes[0] % 32 else None
    case = replace(LLAMA, q_form="single", q_lens=(1, 1), k_lens=(700, 5), head_sizes=head_sizes, fp8=fp8)
    Call(case, device).check("cuda")


@on_gpu_kernels
@pytest.mark.parametrize("name", CASES, ids=lambda name: name.replace(" ", "_"))
def test_large_batches_match_the_oracle(backend, device, name):
    Call(CASES[name], device).check(backend)

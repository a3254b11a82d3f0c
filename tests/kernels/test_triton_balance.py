"""The Triton backend splits large tiles by their cost, on the device."""

import heapq
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support.backends import HAS_GPU
from support.cases import Call, Case
from support.strategies import examples

pytest.importorskip("triton")

from attn_ops._backends.gpu import Gpu, ceil_div
from attn_ops._backends.triton.arguments import addresses, describe_call
from attn_ops._backends.triton.forward import plan as forward
from attn_ops._backends.triton.forward.balance import START_COST, TABLE, assign_splits
from attn_ops._backends.triton.runtime import INTERPRETER, load
from attn_ops._ops.run import memo_for
from attn_ops._problem import paged_problem

H100 = Gpu((9, 0), 132, 227 << 10, 50 << 20)
MOST_KEYS, PAGE = 2**18, 16


def step(sequences, heads, kv_heads, device, dim=128):
    """A packed call on (queries, cached keys) pairs. Only its lengths hold values."""
    q = torch.empty(sum(queries for queries, _ in sequences), heads, dim, dtype=torch.bfloat16, device="meta")
    cache = q.new_empty(99, PAGE, kv_heads, dim)
    table = q.new_empty(len(sequences), MOST_KEYS // PAGE, dtype=torch.int32)
    offsets = torch.tensor([0, *accumulate(queries for queries, _ in sequences)], device=device)
    return paged_problem(q, cache, cache, table, torch.tensor(list(map(sum, sequences)), device=device), offsets)


def split_table(p, device):
    """The first launch of the plan for an H100, and the (first, end, splits) that it gives each sequence."""
    first = forward.plan(p, H100)[0]
    assert first.kernel is assign_splits
    table = torch.full((first.schedule.entries, TABLE.value), -1, dtype=torch.int32, device=device)
    start = load(assign_splits, replace(first.config, pdl=False), device)
    start(1, addresses(p, p.q, None, table, None), describe_call(p), first.schedule)
    return first, table[1:-1, :3].tolist()


def program_costs(sequences, group, config, table):
    """In blocks and in the grid's order, for one KV head."""
    split, whole = [], []
    for (queries, cached), (_, _, splits) in zip(sequences, table, strict=True):
        rows = queries * group
        ends = [min(row + config.tile, rows) for row in range(0, rows, config.tile)]
        blocks = [ceil_div(cached + ceil_div(end, group), config.block) for end in ends]
        split += [ceil_div(each, splits) for _ in range(splits) for each in reversed(blocks)]
        whole += [] if splits else blocks
    return [cost + START_COST.value for cost in split + whole[::-1]]


def finish_time(costs, kv_heads, resident_programs):
    """Each program starts as soon as there is room for it."""
    free_at = [0.0] * resident_programs
    for cost in costs:
        for _ in range(kv_heads):
            heapq.heapreplace(free_at, free_at[0] + cost)
    return max(free_at)


chunks = st.tuples(st.integers(65, 300) | st.integers(65, 2048), st.integers(0, 2000) | st.integers(0, 2**17))


@examples(gpu=100, cpu=15)
@given(st.lists(chunks, min_size=2, max_size=6), st.sampled_from([(32, 8), (28, 4), (8, 1), (48, 1), (32, 32)]))
@example([(65, 2**17), (256, 0)], (32, 8))
@example([(65, 0), (513, 3073)], (32, 32))  # a few programs more than one wave
@example([(65, 100)] * 150 + [(256, 2**17)], (32, 8))
def test_no_tile_sets_the_time_of_a_step(device, sequences, model):
    heads, kv_heads = model
    launch, table = split_table(step(sequences, heads, kv_heads, device), device)
    schedule, config, group = launch.schedule, launch.config, heads // kv_heads

    before = 0
    for (queries, _), (first, end, splits) in zip(sequences, table, strict=True):
        assert (first, end) == (before, before + splits * ceil_div(queries * group, config.tile))
        before = end
    assert before <= schedule.split_places

    unsplit = program_costs(sequences, group, config, [(0, 0, 0)] * len(sequences))
    even = sum(unsplit) * kv_heads / schedule.resident_programs
    time = finish_time(program_costs(sequences, group, config, table), kv_heads, schedule.resident_programs)
    assert time <= 1.6 * even + 3 * START_COST.value


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("kv_heads", [1, 8, 128])
def test_scratch_stays_under_64_mib(dim, kv_heads):
    p = step([(2048, 2**17)] * 1000, 128, kv_heads, "meta", dim)
    assert 0 < max(launch.scratch_words for launch in forward.plan(p, H100)) * 4 < 64 << 20


SIZE = 8 if HAS_GPU else 1
MODEL = Case("paged", (), (), group=4, spare_pages=64, sinks=torch.float32)
SPLIT = {
    "two_long_chunks_among_others": replace(
        MODEL, q_lens=(1, 40, 0, 17, 20), k_lens=(300, 700 * SIZE, 9, 17, 520 * SIZE), margins=(18, 1)
    ),
    "a_window_and_a_bias": replace(
        MODEL, q_lens=(17, 17), k_lens=(2000 * SIZE, 30), kv_heads=2, window_left=500 * SIZE, alibi="heads"
    ),
    "dense_drafts": replace(MODEL, q_lens=(20, 20), k_lens=(0, 600 * SIZE), q_form="dense", draft=33),
    "more_splits_than_an_early_tile_has_blocks": replace(
        MODEL, q_lens=(400,), k_lens=(400,), q_form="dense", group=1, page_size=17, q_positions=(-130,)
    ),
}


@pytest.mark.parametrize("name", SPLIT)
def test_split_tiles_match_the_oracle(device, name, monkeypatch, request):
    if not HAS_GPU:  # enough SMs for small calls to be split
        monkeypatch.setattr(forward, "device_gpu", lambda device: INTERPRETER._replace(sms=12))
    started = []
    monkeypatch.setattr(forward, "load", lambda *key: started.append(key[0]) or load(*key))
    memo_for.cache_clear()
    request.addfinalizer(memo_for.cache_clear)
    Call(SPLIT[name], device).check("triton")
    assert assign_splits in started

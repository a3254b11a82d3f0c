"""The prefill and MLA kernels' division of work: every key once, in room that is its own, and evenly. On the CPU."""

from collections import defaultdict
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("cuda.bindings", reason="CPU-only PyTorch comes without NVRTC")

from support.schedule_model import Schedule

pytestmark = pytest.mark.cpu_only

Q_LENS = st.sampled_from([0, 1, 1, 2, 5, 16, 17, 32, 33]) | st.integers(0, 700)
K_LENS = st.sampled_from([0, 1, 96, 128, 129]) | st.integers(0, 3000) | st.integers(0, 140_000)
HEADS = st.sampled_from([(32, 8), (28, 4), (8, 1), (48, 1), (6, 6), (71, 1), (9, 3), (160, 1)])
MASKS = st.fixed_dictionaries(
    {},
    optional={"causal": st.just(False), "window_left": st.integers(0, 5000), "window_right": st.integers(0, 300)},
)
KERNELS = {
    "tma": {},
    "gather": {"page_size": 1},
    "three warpgroups": {"dim": 64},
    "invariant": {"batch_invariant": True},
    "mla": {"latent": True},
    "invariant mla": {"latent": True, "batch_invariant": True},
}


@st.composite
def steps(draw):
    lengths = draw(st.lists(st.tuples(Q_LENS, K_LENS), min_size=1, max_size=6))
    lengths += [(draw(st.integers(0, 2)), draw(st.integers(0, 300)))] * draw(st.sampled_from([0, 0, 40, 400]))
    q_lens, k_lens = zip(*draw(st.permutations(lengths)) if len(lengths) < 9 else lengths, strict=True)
    heads, kv_heads = draw(HEADS)
    margins = draw(st.integers(0, 3)), draw(st.integers(0 if any(q_lens) else 1, 40))
    shape = {"q_lens": q_lens, "k_lens": k_lens, "margins": margins, "heads": heads, "kv_heads": kv_heads}
    return shape | draw(MASKS) | {"gpu": draw(st.sampled_from(["H100", "H100 PCIe"])), "wide": draw(st.booleans())}


def seen_keys(step, seq, query):
    position, k_len = query + step["k_lens"][seq] - step["q_lens"][seq], step["k_lens"][seq]
    right = step.get("window_right", -1) if "causal" in step else 0
    first = max(position - step["window_left"], 0) if "window_left" in step else 0
    return range(first, k_len if right < 0 else min(position + right + 1, k_len))


def by_tile(items):
    grouped = defaultdict(list)
    for item in items:
        grouped[item.tile].append(item)
    return grouped


@st.composite
def even_steps(draw, k_lens=K_LENS):
    batch, q_len, k_len = draw(st.integers(1, 9) | st.integers(1, 140)), draw(st.integers(1, 9)), draw(k_lens)
    q_lens, k_lens = (
        [q_len] * (batch - 1) + [draw(st.integers(1, q_len))],
        [draw(st.integers(0, k_len))] + [k_len] * (batch - 1),
    )
    return {"q_lens": q_lens, "k_lens": k_lens, "heads": draw(st.sampled_from([16, 71, 128]))}


@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=60)
@given(step=steps())
def test_any_mix_of_lengths_is_covered_exactly_once(kernel, step):
    assert_covered_exactly_once(step, Schedule(**step, **KERNELS[kernel]))


@pytest.mark.parametrize("kernel", ["mla", "invariant mla"])
@settings(max_examples=30)
@given(step=even_steps())
def test_so_are_lengths_that_are_mostly_equal(kernel, step):
    assert_covered_exactly_once(step, Schedule(**step, **KERNELS[kernel]))


@settings(max_examples=60)
@given(step=even_steps(st.integers(0, 700)))
def test_so_are_short_latent_sequences(step):
    assert_covered_exactly_once(step, Schedule(**step, latent=True))


def assert_covered_exactly_once(step, schedule):
    covered, jobs, partials = torch.zeros(schedule.tokens, step["heads"]), by_tile(schedule.jobs), []
    for tile, splits in by_tile(schedule.splits).items():
        seq, token, head, tokens, heads = tile
        covered[token : token + tokens, head : head + heads] += 1
        assert all(low.start < high.start for low, high in pairwise(split.keys[0] for split in splits if split.keys))
        keys = sorted((keys for split in splits for keys in split.keys), key=lambda keys: keys.start)
        assert all(low.stop == high.start for low, high in pairwise(keys))
        for query in range(tokens) if 0 <= seq < len(step["q_lens"]) else ():
            if seen := seen_keys(step, seq, token - schedule.offsets[seq] + query):
                assert keys[0].start <= seen.start and seen.stop <= keys[-1].stop

        # A split's result goes to the output, to the next split of the same CTA, or to the combine kernel.
        assert not splits[0].earlier_row
        for split, later in pairwise(splits):
            assert not later.earlier_row or (later.cta, later.earlier_row) == (split.cta, split.partial_row)
        left = [split for split, later in pairwise([*splits, None]) if not (later and later.earlier_row)]
        if len(left) == 1:
            assert not left[0].partial_row and tile not in jobs
            continue
        assert schedule.combines
        parts = jobs.pop(tile)
        assert [(job.part, job.parts) for job in parts] == [(n, len(parts)) for n in range(len(parts))]
        assert all(job.partial_rows == [split.partial_row for split in left] for job in parts)
        partials += [range(split.partial_row, split.partial_row + split.rows) for split in left]

    assert (covered == 1).all() and not jobs
    room = [range(schedule.scratch_rows.start), *partials, range(schedule.scratch_rows.stop, 2**31)]
    assert all(low.stop <= high.start for low, high in pairwise(sorted(room, key=lambda rows: rows.start)))


@pytest.mark.parametrize("latent", [False, True])
@settings(max_examples=40)
@given(step=steps())
def test_invariant_splits_follow_from_the_sequence_alone(latent, step):
    def first_sequence(**changes):
        splits = Schedule(**step | changes, batch_invariant=True, latent=latent).splits
        return {tile: [split.keys for split in parts] for tile, parts in by_tile(splits).items() if tile[0] == 0}

    alone = {"q_lens": step["q_lens"][:1], "k_lens": step["k_lens"][:1], "margins": (step["margins"][0], 1)}
    assert first_sequence() == first_sequence(**alone)


UNEVEN = {
    "drafts beside one long request": ([5] * 32, [131072] + [2048] * 31, {}),
    "48 heads to a KV head": ([1] * 67, [131072] + [8192] * 66, {"heads": 48, "kv_heads": 1}),
    "a few queries on long keys": ([32, 256], [131072, 256], {}),
    "a chunk among decodes": ([256] + [1] * 63, [32768] + [2048] * 63, {"page_size": 1}),
    "one long prompt": ([8192], [8192], {}),
    "one long prompt, one head a group": ([4000], [4000], {"kv_heads": 32}),
    "a prompt under a sliding window": ([8192], [8192], {"window_left": 1023}),
    "a chunk with one KV head": ([700], [100_000], {"heads": 8, "kv_heads": 1, "wide": True}),
    "many tiny sequences": ([4] * 3000, [4] * 3000, {}),
    "latent decodes beside a long one": ([1] * 32, [131072] + [2048] * 31, {"latent": True, "heads": 128}),
    "a latent prompt": ([2048], [2048], {"latent": True, "heads": 128}),
}


@pytest.mark.parametrize("name", UNEVEN, ids=lambda name: name.replace(" ", "_"))
def test_no_cta_has_much_more_than_its_share(name):
    q_lens, k_lens, arguments = UNEVEN[name]
    assert Schedule(q_lens, k_lens, **arguments).busiest_over_mean() < 1.1


def test_lists_of_equal_length_are_not_split_to_fill_the_last_few_sms():
    assert not Schedule([1] * 126, [2048] * 126, latent=True, heads=128, page_size=1).jobs


@pytest.mark.parametrize(("batch", "keys", "blocks"), [(32, 8192, 64), (16, 1024, 4), (22, 3072, 16)])
def test_equal_latent_sequences_are_cut_into_equal_parts(batch, keys, blocks):
    splits = Schedule([1] * batch, [keys] * batch, latent=True, heads=128).splits
    assert {split.blocks for split in splits} == {blocks}
    assert len({split.cta for split in splits}) == len(splits)

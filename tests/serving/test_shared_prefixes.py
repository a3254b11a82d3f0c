"""SharedPrefixes: which keys it finds shared, and that its result is that of `paged`."""

import random

import pytest
import torch
from support.backends import HAS_GPU

import attn_ops
from attn_ops.serving import DecodeGraphs, PagedKVCache, SharedPrefixes, _prefixes

HEADS, HEAD_SIZE, PAGE = 4, 64, 16
HALF_PRECISION = {"atol": 4e-3, "rtol": 4e-3}  # float16 rounds each of the two results, and then their merge


class Forks:
    """A cache whose every slot holds a random key and value."""

    def __init__(self, device="cpu", dtype=torch.float64, stored=None):
        torch.manual_seed(0)
        self.like = {"dtype": dtype, "device": device}
        sizes = {"layers": 1, "kv_heads": 2, "head_size": HEAD_SIZE, "pages": 160, "max_sequences": 16}
        self.cache = PagedKVCache(**sizes, max_length=512, dtype=stored or dtype, device=device)
        self.layer = self.cache.layers[0]
        for cache in self.layer:
            cache.copy_(torch.randn(cache.shape, **self.like))

    def start(self, tokens, parent=None):
        sequence = self.cache.add() if parent is None else self.cache.fork(parent)
        if tokens:
            self.cache.extend({sequence: tokens})
        return sequence

    def family(self, prefix, own, parent=None):
        parent = self.start(prefix, parent)
        return [self.start(tokens, parent) for tokens in own]

    def step(self, sequences, counts=None):
        step = self.cache.extend(dict(zip(sequences, counts or [1] * len(sequences), strict=True)))
        return step, torch.randn(len(step.slots), HEADS, HEAD_SIZE, **self.like)

    def mixed_step(self):
        """Two families around a stranger, with decodes, drafts and a chunk."""
        sequences = [*self.family(70, [0, 3, 30]), self.start(40), *self.family(32, [0, 5])]
        return self.step(sequences, [1, 4, 20, 2, 3, 1])

    def shared(self, step, q, **options):
        return SharedPrefixes(self.cache, step).paged(q, *self.layer, **options)

    def plain(self, step, q, **options):
        return attn_ops.paged(q, *self.layer, step.block_table, step.seq_lens, step.cu_seqlens_q, **options)

    def lengths(self, sequences):
        return SharedPrefixes(self.cache, self.step(sequences)[0]).lengths.tolist()


def test_each_run_of_forks_shares_its_whole_pages():
    forks = Forks()
    long, short, stranger = forks.family(100, [0, 3, 40]), forks.family(16, [0, 0]), forks.start(50)
    assert forks.lengths([*long, stranger, *short]) == [96, 96, 96, 0, 16, 16]
    assert forks.lengths([long[0], stranger, *long[1:]]) == [0, 0, 96, 96]
    assert forks.lengths([long[0], stranger, long[1]]) == [0, 0, 0]
    assert forks.lengths(long[:1]) == [0]
    assert forks.lengths([]) == []


@pytest.mark.parametrize(("system", "document", "shared"), [(16, 240, 256), (240, 16, 240)])
def test_of_nested_prefixes_the_level_that_saves_most_is_shared(system, document, shared):
    forks = Forks()
    root = forks.start(system)
    assert forks.lengths([*forks.family(document, [1, 2], root), *forks.family(document, [3, 4], root)]) == [shared] * 4


def test_pages_that_a_truncation_left_in_the_table_are_not_shared():
    forks = Forks()
    pair = forks.family(96, [0, 0])
    assert forks.lengths(pair) == [96, 96]
    for sequence in pair:
        forks.cache.truncate(sequence, 40)
    assert forks.lengths(pair) == [32, 32]


DRAFT = torch.rand(31, 4, generator=torch.Generator().manual_seed(0)) < 0.5
PER_HEAD, PER_SEQUENCE = torch.linspace(0.1, 2, HEADS), torch.tensor([3, 70, 9, 0, 20, 1])


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, True),
        ({"scale": 0.3, "softcap": 2.0, "sinks": PER_HEAD, "backend": "torch"}, True),
        ({"causal": False, "window_right": 1}, True),
        ({"draft_mask": DRAFT}, True),
        ({"window_left": -1, "batch_invariant": False, "alibi_slopes": None, "seq_starts": None}, True),
        ({"window_left": 20}, False),
        ({"window_left": 0}, False),
        ({"alibi_slopes": PER_HEAD}, False),
        ({"seq_starts": PER_SEQUENCE}, False),
        ({"q_positions": PER_SEQUENCE}, False),
        ({"batch_invariant": True}, False),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)
def test_every_option_is_honoured_and_a_prefix_is_read_once(options, shares, monkeypatch):
    forks, keys_read = Forks(), []

    def counted(q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q, **options):
        keys_read.append(int((seq_lens - options.get("seq_starts", 0)).sum()))
        return attn_ops.paged_with_lse(q, k_cache, v_cache, block_table, seq_lens, cu_seqlens_q, **options)

    monkeypatch.setattr(_prefixes, "paged_with_lse", counted)
    step, q = forks.mixed_step()
    torch.testing.assert_close(forks.shared(step, q, **options), forks.plain(step, q, **options))
    assert sum(keys_read) == (step.seq_lens.sum() - 2 * 64 - 32 if shares else 0)


def test_an_fp8_cache_keeps_its_scales():
    forks = Forks(dtype=torch.float32, stored=torch.float8_e4m3fn)
    step, q = forks.mixed_step()
    scales = {"k_scale": torch.tensor([0.5, 2.0]), "v_scale": torch.tensor([3.0])}
    torch.testing.assert_close(forks.shared(step, q, **scales), forks.plain(step, q, **scales), atol=1e-4, rtol=1e-4)


def test_on_each_backend(device, process_backend):
    forks = Forks(device, torch.float16)
    for step_of in (forks.mixed_step, lambda: forks.step(forks.family(130, [0, 1, 2, 9, 20]))):
        step, q = step_of()
        torch.testing.assert_close(forks.shared(step, q), forks.plain(step, q, backend="torch"), **HALF_PRECISION)


def test_the_same_graphs_serve_forks_that_come_and_go(device):
    forks, chance = Forks(device, torch.float16), random.Random(0)

    def forward(step, q):
        prefixes = SharedPrefixes(forks.cache, step)
        return prefixes.paged(q, *forks.layer), prefixes.lengths

    graphs = DecodeGraphs(forward, forks.cache, [torch.zeros(1, HEADS, HEAD_SIZE, **forks.like)], batch_sizes=[4, 8])
    live, seen = [forks.start(60), forks.start(20)], set()
    for _ in range(30):
        place = chance.randrange(len(live))
        live.insert(place, forks.start(chance.randrange(20), live[place]))
        if len(live) > 8:
            forks.cache.free(live.pop(chance.randrange(len(live))))
        cut = chance.choice(live)
        forks.cache.truncate(cut, max(0, forks.cache.length(cut) - chance.randrange(20)))
        step, q = forks.step(live[chance.randrange(len(live)) :])
        out, lengths = graphs(step, q)
        torch.testing.assert_close(out, forks.plain(step, q, backend="torch"), **HALF_PRECISION)
        seen.update(lengths.tolist())
    assert len(seen) > 3


@pytest.mark.each_torch
def test_compiles_into_one_graph_for_any_batch(device):
    torch.compiler.reset()
    forks = Forks(device, torch.float16)
    family = forks.family(50, [0, 1, 2, 3, 4])
    compiled = torch.compile(forks.shared, fullgraph=True, dynamic=True, backend="inductor" if HAS_GPU else "aot_eager")
    for batch, stance in [(3, "default"), (5, "fail_on_recompile")]:
        step, q = forks.step(family[:batch])
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(step, q), forks.plain(step, q, backend="torch"), **HALF_PRECISION)


def test_bad_arguments_are_named():
    forks = Forks()
    step, q = forks.mixed_step()
    with pytest.raises(ValueError, match=r"q has shape \[30, 4, 64\].*T = 31"):
        forks.shared(step, q[1:])
    with pytest.raises(ValueError, match="the cache has pages of 16"):
        SharedPrefixes(forks.cache, step).paged(q, *(t.view(-1, PAGE // 2, 2, HEAD_SIZE) for t in forks.layer))
    for value in (True, None):
        with pytest.raises(TypeError, match="is_causal"):
            forks.shared(step, q, is_causal=value)

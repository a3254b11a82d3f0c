"""A step over a PagedKVCache: from DecodeGraphs, compiled, exported, and run for a long time."""

import copy
import gc
import random
import sys
from functools import partial

import pytest
import torch
from support import oracle
from support.backends import HAS_GPU
from torch._dynamo.utils import counters

import attn_ops
from attn_ops.serving import DecodeGraphs, OutOfPagesError, PagedKVCache, _kernels, compile_kernels

HEADS, HEAD_SIZE = 4, 128
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32


def new_cache(device, **changes):
    sizes = {"layers": 2, "kv_heads": 1, "head_size": HEAD_SIZE, "pages": 40, "max_sequences": 6, "max_length": 160}
    return PagedKVCache(**sizes | {"dtype": DTYPE, "device": device} | changes)


def model(layers, step, x, **options):
    """x is `[T, H, D]`. It only selects and attends, so eager, compiled and replayed runs round alike."""
    for k_cache, v_cache in layers:
        attn_ops.write_cache(x[:, :1], x[:, 1:2], k_cache, v_cache, step.slots)
        x = attn_ops.paged(x, k_cache, v_cache, step.block_table, step.seq_lens, step.cu_seqlens_q, **options)
    return x


def inputs(tokens, device):
    return torch.randn(tokens, HEADS, HEAD_SIZE, dtype=DTYPE, device=device)


def assert_same(result, expected):
    """Padding may change how a GPU divides the keys, and so the rounding."""
    torch.testing.assert_close(result, expected, **({"atol": 0.05, "rtol": 0.02} if HAS_GPU else {}))


class Twins:
    """Two caches that are asked the same things. The second is run eagerly, as the reference for the first."""

    def __init__(self, device, lengths):
        torch.manual_seed(0)
        torch.compiler.reset()
        self.device, self.cache, self.reference = device, new_cache(device), new_cache(device)
        for cache in (self.cache, self.reference):
            self.sequences = [cache.add() for _ in lengths]
        self.eager, self.chance = partial(model, self.cache.layers), random.Random(0)
        self.check(self.eager, dict(zip(self.sequences, lengths, strict=True)))

    def check(self, run, counts):
        x = inputs(sum(counts.values()), self.device)
        result = run(self.cache.extend(counts), x)
        expected = model(self.reference.layers, self.reference.extend(counts), x)
        assert_same(result, expected)
        assert_same(self.cache.layers, self.reference.layers)
        return result, expected

    def decode(self, run, batch=3):
        return self.check(run, dict.fromkeys(self.chance.sample(self.sequences, batch), 1))


def test_graphs_match_eager_and_their_padding_writes_nothing(device):
    twins, calls = Twins(device, [1, 15, 16, 31, 70, 5]), []

    def counted(step, x):
        calls.append(len(x))
        return twins.eager(step, x)

    graphs = DecodeGraphs(counted, twins.cache, [inputs(1, device)], batch_sizes=[4, 2])
    calls.clear()
    # Each padded step follows one that used the rows that are now padding.
    results = [twins.decode(graphs, batch) for batch in (3, 4, 1, 6, 3, 2, 1)]
    twins.check(graphs, {twins.sequences[0]: 3})
    twins.decode(graphs, 1)
    assert calls == ([6, 3] if HAS_GPU else [4, 4, 2, 6, 4, 2, 2, 3, 2])
    for result, expected in results:  # later replays have left them alone
        assert_same(result, expected)


def test_packed_steps_are_padded_to_the_next_token_count(device):
    twins, calls = Twins(device, [1, 15, 16, 31, 70, 5]), []

    def counted(step, x):
        calls.append((len(step.seq_lens), len(x)))
        return twins.eager(step, x)

    def made_after_the_step(step, x):
        nonlocal graphs
        graphs = DecodeGraphs(counted, twins.cache, [x], batch_sizes=[4], token_counts=[40, 1, 4])
        calls.clear()
        return graphs(step, x)

    graphs = None
    twins.check(made_after_the_step, {twins.sequences[4]: 9})
    # Each padded step follows one that used the rows and sequences that are now padding.
    for counts in ([20, 1, 1, 5, 1, 12], [3, 3], [2, 1, 1], [2], [1, 1, 1], [3], [1, 40], [1, 30], [1] * 6, [2]):
        twins.check(graphs, dict(zip(twins.sequences, counts, strict=False)))
    padded = [(6, 40), (6, 40), (6, 40), (3, 4), (3, 4), (4, 4), (3, 4), (2, 41), (6, 40), (6, 6), (3, 4)]
    assert calls == ([(2, 41), (6, 6)] if HAS_GPU else padded)


def test_a_tree_draft_replays_and_its_accepted_path_equals_plain_decoding(device):
    twins = Twins(device, [14, 30])
    first, second = twins.sequences
    tree = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], dtype=torch.bool, device=device)
    x, paths = inputs(8, device), {first: [0, 2, 3], second: [0, 1]}

    def draft(step, x, mask):
        return twins.eager(step, x, draft_mask=mask)

    graphs = DecodeGraphs(draft, twins.cache, [x, tree], token_counts=[12])
    result = graphs(twins.cache.extend({first: 4, second: 4}), x, tree.repeat(2, 1))
    twins.cache.accept(paths)
    rows = [0, 2, 3, 4, 5]
    assert_same(result[rows], model(twins.reference.layers, twins.reference.extend({first: 3, second: 2}), x[rows]))
    x, counts = inputs(2, device), {first: 1, second: 1}
    assert_same(*(model(cache.layers, cache.extend(counts), x) for cache in (twins.cache, twins.reference)))


def test_windowed_and_full_layers_share_a_captured_step(device):
    def mixed(caches, steps, x):
        return model(caches[1].layers, steps[1], model(caches[0].layers, steps[0], x, window_left=9))

    caches = new_cache(device, layers=1, window_left=9, pages=5), new_cache(device, layers=1)
    references = new_cache(device, layers=1), new_cache(device, layers=1)
    graphs = DecodeGraphs(partial(mixed, caches), caches, [inputs(1, device)], batch_sizes=[3], token_counts=[16])
    for cache in (*caches, *references):
        first, second = cache.add(), cache.add()
    for counts in [{first: 11, second: 1}, {second: 1, first: 1}, {second: 7}, {first: 1}] * 8:
        x = inputs(sum(counts.values()), device)
        result = graphs(tuple(cache.extend(counts) for cache in caches), x)
        assert_same(result, mixed(references, [cache.extend(counts) for cache in references], x))

    steps = caches[0].extend({first: 1}), caches[1].extend({first: 1, second: 1})
    with pytest.raises(ValueError, match="must all have the same"):
        graphs(steps, x)
    with pytest.raises(ValueError, match="last extend"):
        graphs(steps[::-1], x)
    with pytest.raises(TypeError, match="1 steps were given, but there are 2 caches"):
        graphs(steps[0], x)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda twins: DecodeGraphs(
            twins.eager, twins.cache, [inputs(1, twins.device)], batch_sizes=[1, 6], token_counts=[9]
        ),
        lambda twins: compile_kernels(twins.cache, heads=HEADS, progress=False),
    ],
    ids=["DecodeGraphs", "compile_kernels"],
)
def test_preparing_leaves_live_pages_and_a_pending_step_alone(device, prepare):
    twins = Twins(device, [3, 20, 33])

    def prepare_and_run(step, x):
        assert_same(twins.cache.layers, twins.reference.layers)
        prepare(twins)
        assert_same(twins.cache.layers, twins.reference.layers)
        return twins.eager(step, x)

    prepare(twins)  # the buffers hold a step that has run
    twins.decode(prepare_and_run)


@pytest.mark.each_torch
@pytest.mark.parametrize("compiler", [None, "inductor", "aot_eager"])
def test_padding_writes_no_page_of_a_second_cache(device, compiler):
    """Its slots come as an input, beside tokens for which -1 would be an error."""
    cache, rows = new_cache(device, layers=1), inputs(9, device)[:, :1]
    other = torch.ones(2, 2, 16, 1, HEAD_SIZE, dtype=DTYPE, device=device)
    expected, sequences = other.clone(), [cache.add() for _ in range(4)]

    def function(step, tokens, slots):
        x = torch.nn.functional.embedding(tokens, rows[:, 0])[:, None]
        attn_ops.write_cache(x, x, *cache.layers[0], step.slots)
        attn_ops.write_cache(x, x, *other, slots)
        return x

    torch.compiler.reset()
    counters.clear()
    function = torch.compile(function, fullgraph=True, backend=compiler) if compiler else function
    graphs = DecodeGraphs(function, cache, [torch.zeros(1, dtype=torch.int64)] * 2, batch_sizes=[4])
    assert torch.equal(other, expected)
    for tokens, slots in (([1], [5]), ([2, 3, 4, 5], [6, 7, 8, 9]), ([6, 7], [8, 20]), ([8], [0])):
        step = cache.extend(dict.fromkeys(sequences[: len(tokens)], 1))
        graphs(step, *torch.tensor([tokens, slots], device=device))
        expected.flatten(1, 2)[:, slots] = rows[tokens]
        assert torch.equal(other, expected)
    assert counters["stats"]["unique_graphs"] == bool(compiler)


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
@pytest.mark.parametrize("form", ["slots", "seq_lens", "packed"])
def test_padding_appends_to_no_second_cache(device, form, compiler):
    """Padding rows have the input 0, which stands for a place in `other` in each form."""
    cache, other = new_cache(device, layers=1), torch.zeros(4, 4, 1, HEAD_SIZE, dtype=DTYPE, device=device)

    def function(step, x, places):
        offsets = torch.arange(len(x) + 1, device=device) if form == "packed" else None
        attn_ops.append(None, x, None, other, None, **{form.replace("packed", "seq_lens"): places}, cu_seqlens=offsets)
        return x

    torch.compiler.reset()
    function = torch.compile(function, fullgraph=True, backend=compiler) if compiler else function
    x, places = inputs(2, device)[:, :1], torch.tensor([1, 2], device=device)
    graphs, expected = DecodeGraphs(function, cache, [x, places], batch_sizes=[4]), other.fill_(1).clone()
    graphs(cache.extend({cache.add(): 1, cache.add(): 1}), x, places)
    expected.flatten(0, 1)[[1, 2 if form == "slots" else 6]] = x
    assert torch.equal(other, expected)


def test_slots_that_are_not_one_for_each_row_must_leave_out_the_padding_themselves():
    cache, other, example = new_cache("cpu"), torch.zeros(1, 8, 1, 1), torch.zeros(1, 2, dtype=torch.int32)

    def function(step, slots, masked):
        slots = slots.masked_fill(step.slots[:, None] < 0, -1) if masked else slots
        attn_ops.write_cache(torch.ones(slots.numel(), 1, 1), None, other, None, slots.flatten())
        return slots

    with pytest.raises(ValueError, match=r"slots of shape \[6\] in a step of 3 rows"):
        DecodeGraphs(partial(function, masked=False), cache, [example], batch_sizes=[3])
    graphs = DecodeGraphs(partial(function, masked=True), cache, [example], batch_sizes=[3])
    graphs(cache.extend({cache.add(): 1}), torch.tensor([[2, 5]], dtype=torch.int32))
    assert other.flatten().nonzero().flatten().tolist() == [2, 5]


def test_what_is_made_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        cache = new_cache("cpu")
        graphs = DecodeGraphs(lambda step, x: {"sum": step.seq_lens + x}, cache, [torch.ones(1)], batch_sizes=[2])
    assert graphs(cache.extend({cache.add(): 1}), torch.ones(1))["sum"].tolist() == [2]


@pytest.mark.parametrize("change", ["fork", "free"])
def test_graphs_refuse_a_step_whose_sequence_has_changed_since(change):
    cache, x = new_cache("cpu"), torch.ones(1)
    graphs = DecodeGraphs(lambda step, x: step.seq_lens + x, cache, [x], batch_sizes=[1])
    running, other = cache.add(), cache.add()
    step = cache.extend({running: 1})
    getattr(cache, change)(other)
    assert graphs(step, x).tolist() == [2]
    getattr(cache, change)(running)
    with pytest.raises(ValueError, match="before its sequences change"):
        graphs(step, x)


def test_graphs_refuse_what_they_would_run_wrongly():
    cache, x = new_cache("cpu"), torch.zeros(2, 3)
    graphs = DecodeGraphs(lambda step, x: x, cache, [x], batch_sizes=[2])
    counts = {cache.add(): 1, cache.add(): 1}
    old, step = cache.extend(counts), cache.extend(counts)
    with pytest.raises(ValueError, match="last extend"):
        graphs(old, x)
    with pytest.raises(TypeError, match="2 inputs were given"):
        graphs(step, x, x)
    for wrong in (x[:1], x[:, :1], x.double(), x.to("meta")):
        with pytest.raises(ValueError, match=r"input 0 is .* must be torch.float32 \[2, 3\] on cpu"):
            graphs(step, wrong)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(graphs)
    with pytest.raises(ValueError, match="from 1 to max_sequences = 6"):
        DecodeGraphs(lambda step, x: x, cache, [x], batch_sizes=[7])
    with pytest.raises(ValueError, match=r"returned shape \[3\] for 2 sequences"):
        DecodeGraphs(lambda step, x: x.sum(0), cache, [x], batch_sizes=[2])
    with pytest.raises(ValueError, match="from 1 to max_step_tokens = 160"):
        DecodeGraphs(lambda step, x: x, cache, [x], token_counts=[161])
    with pytest.raises(ValueError, match=r"returned shape \[3\] for 4 tokens"):
        DecodeGraphs(lambda step, x: step.seq_lens, cache, [x], token_counts=[4])
    with pytest.raises(ValueError, match="on 2 devices"):
        DecodeGraphs(lambda steps, x: x, (cache, new_cache("meta")), [x], batch_sizes=[2])
    with pytest.raises(TypeError, match="list or tuple"):
        DecodeGraphs(lambda step, x: x, cache, x, batch_sizes=[2])


@pytest.mark.gpu
def test_reduce_overhead_runs_100_steps_from_one_graph(device, monkeypatch):
    twins = Twins(device, [1, 15, 40])
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(id(graph)) or replay(graph))
    counters.clear()
    compiled = torch.compile(lambda step, x: twins.eager(step, x), fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(100):
            twins.decode(lambda step, x: compiled(step, x).clone())
    assert counters["stats"]["unique_graphs"] == 1
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert len(set(replays)) == 1
    assert len(replays) >= 98  # the first call warms up, and the second records


@pytest.mark.each_torch
@pytest.mark.parametrize("dtype", [DTYPE, torch.float8_e4m3fn], ids=str)
def test_a_latent_cache_is_written_in_place_by_compiled_code(device, dtype):
    def latent_model(layers, step, x):
        for number, (k_cache, v_cache) in enumerate(layers):
            attn_ops.write_cache(x[:, number : number + 1], None, k_cache, None, step.slots)
            out = attn_ops.paged(x, k_cache, v_cache, step.block_table, step.seq_lens)
        return out + attn_ops.paged(x, *layers[0], step.block_table, step.seq_lens)

    cache, reference = (new_cache(device, latent=True, v_head_size=64, dtype=dtype, max_length=6) for _ in range(2))
    compile_kernels(cache, heads=HEADS, dtype=DTYPE, progress=False)
    torch.compiler.reset()
    compiled = torch.compile(latent_model, fullgraph=True)
    graphs = DecodeGraphs(partial(compiled, cache.layers), cache, [inputs(1, device)], batch_sizes=[2])
    counts = {cache.add(): 1}
    reference.add()
    for x in inputs(3, device).split(1):
        assert_same(graphs(cache.extend(counts), x), latent_model(reference.layers, reference.extend(counts), x))
    assert all(torch.equal(a.float(), b.float()) for (a, _), (b, _) in zip(cache.layers, reference.layers, strict=True))


@pytest.mark.each_torch
def test_an_exported_decode_step_survives_saving_and_serves_any_batch(device, tmp_path):
    class Decode(torch.nn.Module):
        def forward(self, layers, step, x):
            return model(layers, step, x)

    twins = Twins(device, [1, 15, 40, 7])
    other = new_cache(device)
    step, x = other.extend({other.add(): 1 for _ in range(3)}), inputs(3, device)
    shapes = torch.export.ShapesCollection()
    for t in (step.block_table, step.seq_lens, step.slots, step.positions, x):
        shapes[t] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Decode(), (other.layers, step, x), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "decode.pt2")
    loaded = partial(torch.export.load(tmp_path / "decode.pt2").module(), twins.cache.layers)
    for batch in (3, 4, 2):
        twins.decode(loaded, batch)


@pytest.mark.parametrize("fp8", [False, True])
def test_compile_kernels_leaves_nothing_to_build_and_changes_no_result(device, capsys, fp8):
    """Without a GPU this counts the builds that Triton would make."""
    pytest.importorskip("triton")
    from attn_ops._backends.triton.runtime import load

    loaders, options = [load], {"softcap": 30.0, "backend": "cuda" if HAS_GPU else "triton"}
    if HAS_GPU:
        from attn_ops._backends.cuda.loader import load_kernel

        loaders.append(load_kernel)
    stored = torch.float8_e4m3fn if fp8 else DTYPE
    scales = (
        {"k_scale": torch.tensor([0.5], device=device), "v_scale": torch.tensor([2.0], device=device)} if fp8 else {}
    )
    cache = new_cache(device, layers=1, max_sequences=3, max_step_tokens=40, dtype=stored)
    seen = {cache.add(): inputs(0, device) for _ in range(3)}

    def as_stored(rows, name):
        scale = scales.get(name)
        return oracle.dequantize(oracle.quantize(rows, scale, stored), scale) if fp8 else rows

    def check_step(counts):
        step, x = cache.extend(dict(zip(seen, counts, strict=False))), inputs(sum(counts), device)
        attn_ops.write_cache(x[:, :1], x[:, 1:2], *cache.layers[0], step.slots, **scales)
        out = attn_ops.paged(
            x, *cache.layers[0], step.block_table, step.seq_lens, step.cu_seqlens_q, **options | scales
        )
        for sequence, q, result in zip(seen, x.split(counts), out.split(counts), strict=False):
            rows = seen[sequence] = torch.cat([seen[sequence], q])
            k, v = as_stored(rows[:, :1], "k_scale"), as_stored(rows[:, 1:2], "v_scale")
            assert_same(result, oracle.attend(q, k, v, softcap=30.0)[0].to(DTYPE))

    check_step([2])
    compile_kernels(cache, heads=HEADS, dtype=DTYPE if fp8 else None, **options | scales)
    assert "100%" in capsys.readouterr().err
    built = [loader.cache_info().currsize for loader in loaders]
    for counts in ([1], [37], [1, 1, 1], [2, 2], [7, 7, 7], [1, 30, 1], [6]):
        check_step(counts)
    assert [loader.cache_info().currsize for loader in loaders] == built


def test_compile_kernels_makes_the_calls_of_a_draft_on_an_fp8_cache(monkeypatch):
    cache, calls = new_cache("cpu", dtype=torch.float8_e4m3fn, v_head_size=64, max_step_tokens=8), []
    options = {"k_scale": torch.ones(1), "draft_mask": torch.ones(2, 4, 4, dtype=torch.bool)}
    with pytest.raises(TypeError, match="needs that of the queries"):
        compile_kernels(cache, heads=HEADS, **options)

    def paged(q, *arguments, **options):
        out = attn_ops.paged(q, *arguments, **options)
        calls.append((out.dtype, out.shape[1:], options["draft_mask"].shape[1:], options["k_scale"].item(), out.any()))

    monkeypatch.setattr(_kernels, "paged", paged)
    compile_kernels(cache, heads=HEADS, dtype=torch.bfloat16, **options)
    assert calls and all(call == (torch.bfloat16, (HEADS, 64), (4,), 1, False) for call in calls)


@pytest.mark.parametrize(
    ("window", "pages", "token_counts"), [(-1, 12, []), (20, 9, [16, 64])], ids=["plain", "drafts"]
)
def test_arriving_and_leaving_requests_grow_no_memory(device, window, pages, token_counts):
    cache, x = new_cache(device, layers=1, pages=pages, window_left=window), inputs(160, device)
    function = partial(model, cache.layers, window_left=window)
    graphs = DecodeGraphs(function, cache, [x], batch_sizes=[2, 4], token_counts=token_counts)
    ends, shortages = {}, 0

    def memory_after(steps):
        """Objects on the host, and bytes that are allocated, reserved and pinned, once every request has left."""
        nonlocal shortages
        chance = random.Random(0)  # so that the longer run begins with the shapes of the shorter
        for _ in range(steps):
            drafts = [s for s in ends if token_counts and cache.length(s) < 150 and chance.random() < 0.2]
            counts = dict.fromkeys(ends, 1) | dict.fromkeys(drafts, 3)
            if len(ends) < 6 and (not ends or chance.random() < 0.3):
                sequence = cache.fork(min(ends)) if ends and chance.random() < 0.3 else cache.add()
                counts[sequence] = 1 if cache.length(sequence) else chance.choice([9, 40])
                ends[sequence] = min(160, cache.length(sequence) + counts[sequence] + chance.randrange(30))
            try:
                graphs(cache.extend(counts), x[: sum(counts.values())])[0, 0, 0].item()
                cache.accept(dict.fromkeys(drafts, (0, 2)))
            except OutOfPagesError:
                shortages, ends[max(ends)] = shortages + 1, 0
            for sequence in [sequence for sequence, end in ends.items() if cache.length(sequence) >= end]:
                cache.free(sequence)
                del ends[sequence]
        while ends:
            cache.free(ends.popitem()[0])
        assert cache.free_pages == pages
        gc.collect()
        if not HAS_GPU:
            return sys.getallocatedblocks(), 0, 0, 0
        pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
        return sys.getallocatedblocks(), torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), pinned

    steps = 10_000 if HAS_GPU else 1000
    before, after = memory_after(1000), memory_after(steps)
    assert shortages
    # Slack for a shape or a size of block that the first steps did not meet; a leak would grow with every step.
    slack = (steps // 4, 0, 2**21, 2**14)
    assert all(b - a <= most for a, b, most in zip(before, after, slack, strict=True)), (before, after)

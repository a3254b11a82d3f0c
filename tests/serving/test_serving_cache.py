"""PagedKVCache against a model that keeps each sequence as a plain list."""

import copy
import io
import pickle
from collections import Counter

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import attn_ops
from attn_ops.serving import OutOfPagesError, PagedKVCache, _step

PAGES, MAX_SEQUENCES, MAX_LENGTH = 7, 4, 12


def new_cache(**changes):
    sizes = {"layers": 2, "kv_heads": 1, "head_size": 2, "pages": PAGES, "page_size": 4}
    sizes |= {"max_sequences": MAX_SEQUENCES, "max_length": MAX_LENGTH, "dtype": torch.float32, "device": "cpu"}
    return PagedKVCache(**sizes | changes)


def contents(step):
    return {name: None if t is None else t.tolist() for name, t in vars(step).items()}


def saved_and_loaded(cache, **options):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **options)


def pickled(cache):
    return pickle.loads(pickle.dumps(cache))


COPIERS = [pickled, copy.deepcopy, copy.copy, saved_and_loaded]


class Machine(RuleBasedStateMachine):
    """Each token is a new number. Pages are known only from the steps' tables, as a kernel would know them.

    A released page is -1.
    """

    @initialize(page_size=st.sampled_from([3, 4, 1]), window=st.sampled_from([-1, 2, 0, 5]))
    def start(self, page_size, window):
        self.cache = new_cache(page_size=page_size, max_step_tokens=99, window_left=window)
        self.page_size, self.window = page_size, window
        self.tokens, self.pages, self.drafted, self.written = {}, {}, {}, 0
        self.step = self.cache.extend({})
        self.add()

    @property
    def tensors(self):
        return [t for layer in self.cache.layers for t in layer]

    def pick(self, data):
        return data.draw(st.sampled_from(list(self.tokens)))

    def holders(self, pages=None):
        return Counter(page for own in (pages or self.pages).values() for page in own if page >= 0)

    def page_count(self, length):
        return -(-length // self.page_size)

    def needed_pages(self, length):
        """Of the pages of that many tokens, those that the next token sees or is written to."""
        seen = range(0 if self.window < 0 else max(0, length - self.window), length + 1)
        return {position // self.page_size for position in seen} & set(range(self.page_count(length)))

    def fits(self, pages, growth):
        """Whether, with `pages` held, each sequence can grow from a length by a count."""
        holders, needed = self.holders(pages), 0
        for sequence, (length, count) in growth.items():
            needed += self.page_count(length + count) - len(pages[sequence])
            if count and length % self.page_size and holders[pages[sequence][-1]] > 1:
                holders[pages[sequence][-1]] -= 1
                needed += 1
        return needed <= PAGES - len(holders)

    def refused(self, error, call, *arguments):
        before = contents(self.step)
        with pytest.raises(error):
            call(*arguments)
        assert contents(self.step) == before  # and the invariants see to the rest

    @precondition(lambda self: len(self.tokens) < 2)
    @rule()
    def add(self):
        sequence = self.cache.add()
        self.tokens[sequence], self.pages[sequence], self.drafted[sequence] = [], [], 0

    @precondition(lambda self: len(self.tokens) < MAX_SEQUENCES)
    @rule(data=st.data())
    def fork(self, data):
        parent = self.pick(data)
        child = self.cache.fork(parent)
        self.tokens[child], self.pages[child] = self.tokens[parent].copy(), self.pages[parent].copy()
        self.drafted[child] = self.drafted[parent]

    @rule(data=st.data())
    def truncate(self, data):
        sequence, cut = self.pick(data), data.draw(st.integers(0, 7))
        length = max(0, len(self.tokens[sequence]) - cut)
        if any(self.pages[sequence][number] < 0 for number in self.needed_pages(length)):
            return self.refused(ValueError, self.cache.truncate, sequence, length)
        self.cache.truncate(sequence, length)
        del self.tokens[sequence][length:], self.pages[sequence][self.page_count(length) :]
        self.drafted[sequence] = max(0, self.drafted[sequence] - cut)

    @rule(data=st.data())
    def accept(self, data):
        paths, growth, pages = {}, {}, dict(self.pages)
        for sequence in data.draw(st.lists(st.sampled_from(list(self.tokens)), min_size=1, unique=True)):
            drafted = self.drafted[sequence]
            paths[sequence] = path = data.draw(st.permutations(range(drafted)))[data.draw(st.integers(0, 2)) :]
            if data.draw(st.booleans()):
                path.sort()
            staying = sum(path[: n + 1] == list(range(n + 1)) for n in range(len(path)))
            growth[sequence] = len(self.tokens[sequence]) - drafted + staying, len(path) - staying
            pages[sequence] = pages[sequence][: self.page_count(growth[sequence][0])]
        if not self.fits(pages, growth):
            return self.refused(OutOfPagesError, self.cache.accept, paths)
        self.cache.accept(paths)
        for sequence, path in paths.items():
            tokens, start = self.tokens[sequence], len(self.tokens[sequence]) - self.drafted[sequence]
            tokens[start:], self.drafted[sequence] = [tokens[start + node] for node in path], 0
            self.pages[sequence] = self.cache._sequences[sequence].pages.copy()  # no step shows them until the next

    @precondition(lambda self: len(self.tokens) > 1)
    @rule(data=st.data())
    def free(self, data):
        self.cache.free(sequence := self.pick(data))
        del self.tokens[sequence], self.pages[sequence]

    @rule(copier=st.sampled_from(COPIERS))
    def go_on_with_a_copy(self, copier):
        self.cache = copier(self.cache)

    @rule(data=st.data(), skipped=st.integers(0, 2), most=st.sampled_from([7, 1]))
    def extend(self, data, skipped, most):
        order = data.draw(st.permutations([s for s, tokens in self.tokens.items() if len(tokens) < MAX_LENGTH]))
        counts = {s: data.draw(st.integers(1, min(most, MAX_LENGTH - len(self.tokens[s])))) for s in order[skipped:]}
        kept = dict(self.pages)
        for sequence in counts:
            needed = self.needed_pages(len(self.tokens[sequence]))
            kept[sequence] = [page if number in needed else -1 for number, page in enumerate(kept[sequence])]
        if not self.fits(kept, {s: (len(self.tokens[s]), count) for s, count in counts.items()}):
            return self.refused(OutOfPagesError, self.cache.extend, counts)

        self.step = step = self.cache.extend(counts)
        positions, values, offsets = [], [], [0]
        for row, (sequence, count) in enumerate(counts.items()):
            tokens, new = self.tokens[sequence], range(self.written + 1, self.written + 1 + count)
            positions += range(len(tokens), len(tokens) + count)
            tokens += new
            values += new
            offsets.append(len(values))
            self.written, self.drafted[sequence] = self.written + count, count
            self.pages[sequence] = pages = step.block_table[row, : self.page_count(len(tokens))].tolist()
            released = kept[sequence].count(-1)
            assert pages.count(-1) == pages[:released].count(-1) == released
        assert step.seq_lens.tolist() == [len(self.tokens[sequence]) for sequence in counts]
        assert step.positions.tolist() == positions
        assert contents(step)["cu_seqlens_q"] == (offsets if len(values) > len(counts) else None)
        assert all(self.holders()[slot // self.page_size] == 1 for slot in step.slots.tolist()), "shared, and written"
        for sign, t in zip((1, -1, 2, -2), self.tensors, strict=True):
            t.view(-1, 2)[step.slots] = sign * torch.tensor(values, dtype=t.dtype)[:, None]

    @invariant()
    def no_page_leaks(self):
        assert self.cache.free_pages == PAGES - len(self.holders())

    @invariant()
    def every_sequence_reads_its_own_tokens(self):
        for sequence, tokens in self.tokens.items():
            assert self.cache.length(sequence) == len(tokens)
            released = self.pages[sequence].count(-1)
            wanted = tokens[released * self.page_size :]
            for sign, t in zip((1, -1, 2, -2), self.tensors, strict=True):
                assert (t[self.pages[sequence][released:]].view(-1, 2)[: len(wanted), 1] / sign).tolist() == wanted


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=120, stateful_step_count=40)


def test_the_last_holder_of_a_shared_page_needs_no_copy():
    cache = new_cache(pages=2)
    cache.extend({(parent := cache.add()): 1})
    family = [parent, cache.fork(parent), cache.fork(parent)]
    with pytest.raises(OutOfPagesError, match="needs 2 more pages, but 1 are free"):
        cache.extend(dict.fromkeys(family, 1))
    cache.free(family.pop())
    assert sorted(cache.extend(dict.fromkeys(family, 1)).slots.tolist()) == [1, 5]


def test_a_long_sequence_runs_in_the_pages_of_its_window():
    cache = new_cache(pages=3, max_length=200, window_left=8)
    sequence, layer = cache.add(), cache.layers[0]
    for position in range(200):
        step, v = cache.extend({sequence: 1}), torch.full((1, 1, 2), float(position))
        attn_ops.write_cache(v, v, *layer, step.slots)
        out = attn_ops.paged(0 * v, *layer, step.block_table, step.seq_lens, window_left=8)
        assert out[0, 0, 0].item() == pytest.approx((max(position - 8, 0) + position) / 2)
    with pytest.raises(ValueError, match=r"block_table\[0, 0\] is -1"):
        attn_ops.paged(v, *layer, step.block_table, step.seq_lens)
    with pytest.raises(ValueError, match="length is 195, but must be 0 or at least 196"):
        cache.truncate(sequence, 195)
    cache.truncate(sequence, 196)
    cache.free(sequence)
    assert cache.free_pages == 3


def test_a_sequence_that_starts_again_releases_its_pages_again():
    cache = new_cache(window_left=0)
    sequence = cache.add()
    for _ in range(2):
        cache.extend({sequence: 8})
        assert cache.extend({sequence: 1}).block_table[0, :2].tolist() == [-1, -1]
        cache.truncate(sequence, 0)


def test_a_path_that_needs_a_copy_of_a_shared_page_may_not_fit():
    cache = new_cache(pages=1)
    cache.extend({(parent := cache.add()): 3})
    child = cache.fork(parent)
    with pytest.raises(OutOfPagesError):
        cache.accept({child: [0, 2]})
    cache.accept({child: [0, 1]})
    assert (cache.length(parent), cache.length(child)) == (3, 2)


def mean_of_values(cache, counts, values):
    """Stores the values, and attends from each sequence with q = 0."""
    step = cache.extend(counts)
    v = torch.tensor(values, dtype=torch.bfloat16, device=step.slots.device)[:, None, None].repeat(1, 1, 128)
    attn_ops.write_cache(v, v, *cache.layers[0], step.slots)
    q = torch.zeros_like(v[: len(counts)])
    return attn_ops.paged(q, *cache.layers[0], step.block_table, step.seq_lens)[:, 0, 0].tolist()


@pytest.fixture(params=[torch.float8_e4m3fn, torch.bfloat16], ids=str)
def cache(request, device):
    return new_cache(layers=1, head_size=128, page_size=16, max_length=32, dtype=request.param, device=device)


def test_forks_attend_to_the_shared_start_and_their_own_ends(cache):
    mean_of_values(cache, {(parent := cache.add()): 19}, [1] * 19)
    assert mean_of_values(cache, {cache.fork(parent): 1, parent: 1}, [11, -9]) == pytest.approx([1.5, 0.5], abs=0.01)


def test_later_tokens_see_only_the_accepted_path(cache):
    mean_of_values(cache, {(sequence := cache.add()): 14}, [1] * 14)
    mean_of_values(cache, {sequence: 5}, [2, 64, 64, 6, 12])
    cache.accept({sequence: torch.tensor([0, 3, 4])})
    assert mean_of_values(cache, {sequence: 1}, [2]) == pytest.approx([2], abs=0.02)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_and_its_original_each_go_their_own_way(cache, copier):
    mean_of_values(cache, {cache.add(): 1, (sequence := cache.add()): 2}, [7, 1, 2])
    other = copier(cache)
    assert mean_of_values(other, {sequence: 1}, [9]) == pytest.approx([4], abs=0.02)
    assert mean_of_values(cache, {sequence: 1}, [3]) == pytest.approx([2], abs=0.02)
    assert mean_of_values(other, {sequence: 1}, [8]) == pytest.approx([5], abs=0.02)
    assert other.add() == cache.add() == 2


@pytest.mark.parametrize("copier", [lambda cache: cache, *COPIERS])
def test_a_latent_caches_values_are_a_view_of_its_keys(copier):
    cache = new_cache(head_size=6, v_head_size=4, latent=True)
    keys, step = torch.randn(3, 1, 6), cache.extend({(parent := cache.add()): 3})
    attn_ops.write_cache(keys, None, cache.layers[1][0], None, step.slots)
    cache = copier(cache)
    page = cache.extend({cache.fork(parent): 1}).block_table[0, 0]  # a copy of the parent's
    assert len(cache.layers) == len(list(cache.layers)) == 2
    for k_cache, v_cache in (cache.layers[-1], *cache.layers[1:]):
        assert v_cache.is_set_to(k_cache[..., :4]) and k_cache.untyped_storage().nbytes() == PAGES * 4 * 6 * 4
        assert page != 0 and torch.equal(v_cache[page, :3], keys[..., :4])


@pytest.mark.gpu
def test_a_cache_loads_onto_another_device(cache):
    mean_of_values(cache, {(sequence := cache.add()): 2}, [1, 2])
    assert mean_of_values(saved_and_loaded(cache, map_location="cpu"), {sequence: 1}, [9]) == [4]


def test_a_step_uploads_only_what_changed_in_one_copy(monkeypatch):
    cache = new_cache(pages=300, max_length=400, max_step_tokens=1200)
    sequences = [cache.add() for _ in range(3)]
    first = cache.extend(dict.fromkeys(sequences, 397))
    sizes, upload = [], _step.upload
    monkeypatch.setattr(_step, "upload", lambda values, device: sizes.append(len(values)) or upload(values, device))
    cache.free(sequences.pop(0))
    second = cache.extend(dict.fromkeys(reversed(sequences), 1))
    assert len(sizes) == 1
    assert sizes[0] < 50  # one row of the table has 100 entries
    for name in ("block_table", "seq_lens", "slots", "positions"):
        assert getattr(first, name).data_ptr() == getattr(second, name).data_ptr()


@pytest.mark.gpu
def test_steps_queue_behind_a_busy_gpu_and_each_keeps_its_values():
    cache = new_cache(pages=50, max_length=200, device="cuda")
    sequence, seen = cache.add(), torch.zeros(200, dtype=torch.int32, device="cuda")
    seen[:1].copy_(cache.extend({sequence: 1}).seq_lens)  # loads the kernels
    torch.cuda._sleep(500_000_000)  # cycles
    torch.cuda.set_sync_debug_mode("error")
    try:
        for number in range(1, 200):
            seen[number : number + 1].copy_(cache.extend({sequence: 1}).seq_lens)
        cache.truncate(sequence, 2)
        cache.extend({cache.fork(sequence): 1})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert seen.tolist() == list(range(1, 201))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda cache: cache.extend({0: 1, 2: 1}), KeyError, "sequence 2 was freed"),
        (lambda cache: cache.fork(2), KeyError, "sequence 2 was freed"),
        (lambda cache: cache.free(2), KeyError, "sequence 2 was freed"),
        (lambda cache: cache.extend({0: 1, 1: 0}), ValueError, "given 0 more"),
        (lambda cache: cache.extend({1: 1, 0: 8}), ValueError, "within max_length = 12"),
        (lambda cache: cache.extend({0: 7, 1: 6}), ValueError, "13 tokens, but max_step_tokens is 12"),
        (lambda cache: cache.extend({0: 1, 1: 1.0}), TypeError, "integer"),
        (lambda cache: cache.truncate(0, 6), ValueError, "from 0 to sequence 0's 5"),
        (lambda cache: cache.truncate(0, -1), ValueError, "length is -1"),
        (lambda cache: cache.accept({0: [1], 1: [0]}), ValueError, "among the 0 tokens"),
        (lambda cache: cache.accept({0: [1, 1]}), ValueError, "must be distinct"),
        (lambda cache: cache.accept({0: [-1]}), ValueError, "among the 5 tokens"),
        (lambda cache: cache.accept({0: [1], 2: []}), KeyError, "sequence 2 was freed"),
        (lambda cache: new_cache(window_left=-2), ValueError, "window_left is -2"),
        (lambda cache: cache.fork(0), RuntimeError, "max_sequences = 3"),
        (lambda cache: new_cache(page_size=0), ValueError, "page_size is 0"),
        (lambda cache: new_cache(latent=True, v_head_size=3), ValueError, "v_head_size is 3.*at most head_size = 2"),
        (lambda cache: new_cache(max_step_tokens=3), ValueError, "max_step_tokens is 3"),
        (lambda cache: new_cache(pages=2**30), ValueError, "the limit is 2"),
    ],
)
def test_a_bad_request_is_named_and_changes_nothing(call, error, message):
    cache = new_cache(max_sequences=3)
    cache.extend({cache.add(): 5})
    cache.add()
    cache.free(cache.add())
    cache.add()
    with pytest.raises(error, match=message):
        call(cache)
    assert (cache.length(0), cache.length(1), cache.free_pages) == (5, 0, PAGES - 2)
    cache.free(0)
    assert cache.free_pages == PAGES

"""compat.colossalai, through its backends, which call its functions."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.compat import (
    DIM,
    KV_HEADS,
    Maker,
    assert_equal,
    assert_near,
    attend_each,
    eager,
    lengths,
    page_sizes,
    paged_rows,
    traced,
    x_packed,
)
from support.strategies import examples

from attn_ops.compat import colossalai
from attn_ops.compat.colossalai import AttentionMetaData, CudaAttentionBackend, TritonAttentionBackend

HEADS = 2 * KV_HEADS
output_forms = st.sampled_from([None, (HEADS * DIM,), (HEADS, DIM)])
# Whether K has the new layout, as the CUDA backend's does; whether the cache is e5m2; whether there are slopes.
each_variant = pytest.mark.parametrize(
    "variant", [(False, False, True), (True, False, False), (True, True, False)], ids=str
)


class Batch:
    def __init__(self, device, counts, page_size, variant):
        self.m, self.counts, self.page_size = Maker(device), counts, page_size
        self.new_layout, self.fp8, alibi = variant
        self.k, self.v = self.m.normal(2, sum(counts), KV_HEADS, DIM)
        self.table, self.pages = self.m.table(counts, page_size)
        self.slopes = self.m.slopes(HEADS) if alibi else None
        self.backend = CudaAttentionBackend() if self.new_layout else TritonAttentionBackend()

    def stored(self, t):
        return (t.cpu().to(torch.float8_e5m2) if self.fp8 else t).split(self.counts)

    def caches(self, missing=0):
        """As they are without each sequence's last tokens."""
        parts = ([rows[: max(len(rows) - missing, 0)] for rows in self.stored(t)] for t in (self.k, self.v))
        k, v = (paged_rows(sequences, self.table, self.pages, self.page_size) for sequences in parts)
        k = x_packed(k) if self.new_layout else k.transpose(1, 2).contiguous()
        return k.to(self.m.device), v.transpose(1, 2).contiguous().to(self.m.device)

    def metadata(self, tokens, caches, output_form):
        m = self.m
        q, output = m.normal(tokens, HEADS, DIM), None if output_form is None else m.nans(tokens, *output_form)
        lengths = max(self.counts), m.ints(self.counts), m.offsets(self.counts)
        table = m.ints(self.table)
        return AttentionMetaData(q, self.k, self.v, *caches, table, self.page_size, *lengths, 0.2, self.slopes, output)

    def assert_caches(self, caches, missing=0):
        for cache, wanted in zip(caches, self.caches(missing), strict=True):
            assert_equal(cache, wanted)


def assert_output(out, metadata, wanted):
    if metadata.output_tensor is None:
        assert_near(out, wanted.flatten(1))
    else:
        assert out is metadata.output_tensor
        assert_near(out, wanted.view(out.shape))


def check_prefill(run, batch, output_form, use_spec_dec):
    everything = max(batch.counts)
    caches = batch.caches(missing=everything)
    metadata = replace(batch.metadata(sum(batch.counts), caches, output_form), use_spec_dec=use_spec_dec)
    out = run(batch.backend.prefill)(metadata, token_nums=sum(batch.counts))
    sequences = (t.split(batch.counts) for t in (metadata.query_states, batch.k, batch.v))
    assert_output(out, metadata, attend_each(*sequences, batch.slopes, scale=0.2)[0])
    batch.assert_caches(caches, missing=everything if batch.new_layout and not use_spec_dec else 0)


def check_step(run, batch, output_form, q_len, four_dimensions):
    """Store each sequence's last token, then decode."""

    def step(k, v, m):
        colossalai.copy_kv_to_blocked_cache(
            k, v, m.k_cache, m.v_cache, m.sequence_lengths, m.block_tables, batch.new_layout
        )
        return batch.backend.decode(m, fd_inter_tensor=None, num_key_value_groups=2, q_len=q_len)

    caches = batch.caches(missing=1)
    metadata = batch.metadata(len(batch.counts) * q_len, caches, output_form)
    unused = batch.m.normal(1, KV_HEADS, DIM)  # for a sequence of no tokens
    last = (torch.stack([torch.cat([unused, rows])[-1] for rows in t.split(batch.counts)]) for t in (batch.k, batch.v))
    out = run(step)(*(t[:, None] if four_dimensions else t for t in last), metadata)
    batch.assert_caches(caches)
    sequences = metadata.query_states.split(q_len), batch.stored(batch.k), batch.stored(batch.v)
    assert_output(out, metadata, attend_each(*sequences, batch.slopes, scale=0.2)[0])


@each_variant
@examples(gpu=20, cpu=20)
@given(lengths(0, 50), page_sizes, output_forms, st.booleans())
def test_prefill(device, variant, counts, page_size, output_form, use_spec_dec):
    check_prefill(eager, Batch(device, counts, page_size, variant), output_form, use_spec_dec)


@each_variant
@examples(gpu=20, cpu=20)
@given(lengths(0, 50), page_sizes, output_forms, st.integers(1, 4), st.booleans())
def test_decode(device, variant, counts, page_size, output_form, q_len, four_dimensions):
    check_step(eager, Batch(device, counts, page_size, variant), output_form, q_len, four_dimensions)


@traced
def test_traced_prefill(run, device):
    check_prefill(run, Batch(device, [40, 0, 17], 16, (False, False, True)), (HEADS * DIM,), False)


@traced
def test_traced_decode(run, device):
    check_step(run, Batch(device, [40, 0, 17], 16, (True, True, False)), (HEADS * DIM,), 3, True)


def test_tokens_past_the_last_prompt_are_not_stored(device):
    batch = Batch(device, [16, 20], 16, (False, False, False))
    caches, table = batch.caches(missing=20), batch.m.ints(batch.table)
    k, v = (torch.cat([t, t]) for t in (batch.k, batch.v))
    colossalai.context_attention_unpadded(k, k, v, *caches, batch.m.ints(batch.counts), table, 16)
    batch.assert_caches(caches)


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ((False, True, torch.float16), CudaAttentionBackend),
        ((False, True, torch.bfloat16), CudaAttentionBackend),
        ((False, True, torch.float32), TritonAttentionBackend),
        ((False, False, torch.float16), TritonAttentionBackend),
        ((True, True, torch.float16), TritonAttentionBackend),
    ],
)
def test_get_attention_backend(arguments, wanted):
    assert type(colossalai.get_attention_backend(*arguments)) is wanted


def test_refusals():
    batch = Batch("cpu", [3], 16, (False, False, False))
    metadata = batch.metadata(1, batch.caches(), None)
    for backend, changes, keywords, message in [
        (CudaAttentionBackend(), {}, {}, "k_cache has shape"),
        (batch.backend, {"block_size": 8}, {}, "block_size is 8"),
        (batch.backend, {"sequence_lengths": None}, {}, "sequence_lengths is None"),
        (batch.backend, {"output_tensor": batch.m.nans(2, HEADS * DIM)}, {}, "output has shape"),
        (batch.backend, {}, {"num_key_value_groups": 4}, "kv_group_num is 4"),
        (batch.backend, {}, {"q_len": 2}, "q has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            backend.decode(replace(metadata, **changes), **keywords)


@pytest.mark.parametrize("new_layout", [False, True])
def test_copy_k_stores_each_sequences_last_tokens(device, new_layout):
    batch = Batch(device, [17, 3, 40], 16, (new_layout, False, False))
    caches, indices = batch.caches(missing=3), (batch.m.ints(batch.counts), batch.m.ints(batch.table))
    k, v = (torch.stack([rows[-3:] for rows in t.split(batch.counts)]) for t in (batch.k, batch.v))
    colossalai.copy_k_to_blocked_cache(k.flatten(0, 1), caches[0], *indices, n=3, use_new_kcache_layout=new_layout)
    colossalai.copy_k_to_blocked_cache(v, caches[1], *indices, n=3)
    batch.assert_caches(caches)


@pytest.mark.parametrize("token_dimension", [1, 2])
def test_decoding_takes_queries_of_four_dimensions(token_dimension):
    batch = Batch("cpu", [5, 20], 16, (False, False, False))
    metadata = batch.metadata(2, batch.caches(), None)
    unsqueezed = replace(metadata, query_states=metadata.query_states.unsqueeze(token_dimension))
    assert_equal(batch.backend.decode(unsqueezed), batch.backend.decode(metadata))


@pytest.mark.parametrize("table", [[[0]], [[0, -1]]])
def test_a_token_with_no_block_is_refused(table):
    k, caches = torch.ones(3, 1, DIM), torch.zeros(2, 4, 1, 2, DIM)
    indices = torch.tensor([3]), torch.tensor(table)
    with pytest.raises(ValueError, match=r"block_tables\[0\] has no block for token 2"):
        colossalai.context_attention_unpadded(k, k, k, *caches, *indices, 2)
    with pytest.raises(ValueError, match=r"block_tables\[0\] has no block for token 2"):
        colossalai.copy_kv_to_blocked_cache(k[:1], k[:1], *caches, *indices)
    assert not caches.any()

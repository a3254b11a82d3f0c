"""A call with new lengths reuses what nearby ones prepared. No launch, and no check, depends on which came first."""

from functools import partial

import pytest
import torch
from support.plans import meta, mla_call, paged_call, prefill_call
from support.recording import record_launches

from attn_ops._backends import choice
from attn_ops._ops import run
from attn_ops._outline import Outline, bounds_of
from attn_ops._problem import decode_problem, prefill_problem


@pytest.fixture
def prepared(monkeypatch):
    """The outlines that a backend has been asked to prepare."""
    outlines = []
    monkeypatch.setattr(
        run, "prepare", lambda outline, backend: outlines.append(outline) or choice.prepare(outline, backend)
    )
    run.memo_for.cache_clear()
    yield outlines
    run.memo_for.cache_clear()


@pytest.fixture(params=["cuda", "triton"])
def launches_of(request, monkeypatch):
    """A function from a call on `meta` tensors to all that its kernels would be given."""
    started = record_launches(request.param, monkeypatch)

    def launches_of(p):
        started.clear()
        run.attend(p, run.launch_for(p))
        return list(started)

    return launches_of


def head_major(q_len, k_len, dim=128):
    """As transformers has them, with strides that grow."""
    return prefill_problem(
        *(meta(2, heads, n, dim).transpose(1, 2) for heads, n in ((8, q_len), (2, k_len), (2, k_len)))
    )


def sliced_cache(n, kv_heads=2, dim=128, v_dim=128):
    cache = meta(2, 4096, kv_heads, dim)[:, :n]
    return decode_problem(meta(2, 16, dim), cache, cache[..., :v_dim], meta(2, dtype=torch.int32))


GROWING = {
    "decode": partial(head_major, 1),
    "chunk": partial(head_major, 40),
    "prompt": lambda n: head_major(n, n),
    "copied": lambda n: head_major(n, n).replace(q=meta(2, n, 8, 136)[..., 1:129]),
    "queries": lambda n: head_major(n, 3000),
    "packed prompts": lambda n: prefill_call((n,)),
    "invariant": lambda n: paged_call((4, 1), capacity=n, page_size=1, batch_invariant=True),
    "packed step": lambda n: paged_call((n,), capacity=2 * n, page_size=8),
    "draft": lambda n: paged_call((4, 3), capacity=n, page_size=1, draft_mask=meta(4, 3, 3, dtype=torch.bool)),
    "cache": sliced_cache,
    "latent": lambda n: mla_call((4, 1), capacity=2 * n, page_size=8),
    "latent cache": partial(sliced_cache, kv_heads=1, dim=576, v_dim=512),
}


@pytest.mark.parametrize("name", GROWING)
def test_nearby_lengths_share_an_outline_and_launch_as_they_would_alone(name, launches_of, prepared):
    lengths = [*range(1101, 1121, 3), 1120]
    together = [launches_of(GROWING[name](n)) for n in lengths]
    assert len(prepared) <= 2
    for n, launched in zip(lengths, together, strict=True):
        run.memo_for.cache_clear()
        assert launched == launches_of(GROWING[name](n)) != []
    assert together[0] != together[-1]


@pytest.mark.parametrize("name", GROWING)
def test_an_outlines_layout_becomes_the_exact_one(name):
    cuda = pytest.importorskip("attn_ops._backends.cuda.problem")
    first, p = GROWING[name](1104), GROWING[name](1112)
    outline_layout = cuda.describe_layout(Outline(first, bounds_of(first, "cuda")))
    assert cuda.exact_layout(outline_layout, p) == bytes(cuda.describe_layout(p))


def test_memory_is_bounded_however_long_a_sequence_grows(prepared):
    q, keys = meta(1, 1, 1, 8), meta(1, 2**20, 1, 8)
    for n in range(1, 2**20, 199):
        run.launch_for(prefill_problem(q, keys[:, :n], keys[:, :n]))
    assert len(prepared) < 128 and run.memo_for.cache_info().currsize <= 4096


def ones(*shape, dtype=torch.bool):
    return meta(*shape, dtype=dtype)


@pytest.mark.parametrize(
    ("good", "spoil", "message"),
    [
        ({}, {"v": meta(2, 1002, 2, 128)}, "v has shape"),
        ({}, {"k": meta(2, 1002, 2, 128)}, "v has shape"),
        ({}, {"k": meta(1, 1001, 2, 128)}, "k has shape"),
        ({}, {"k": meta(2, 1001, 2, 128, dtype=torch.float16)}, "k has dtype"),
        ({}, {"q": meta(2, 101, 8, 64)}, "must have q's"),
        ({"attn_mask": ones(101, 1001)}, dict.fromkeys("kv", meta(2, 1002, 2, 128)), "attn_mask has shape"),
        ({"attn_mask": ones(101, 1001)}, {"q": meta(2, 102, 8, 128)}, "attn_mask has shape"),
        ({"attn_mask": ones(101, 1001)}, {"attn_mask": ones(101, 1002)}, "attn_mask has shape"),
        ({"key_ranges": ones(2, 101, 2, dtype=torch.int32)}, {"q": meta(2, 102, 8, 128)}, "key_ranges has shape"),
    ],
)
def test_a_known_outline_skips_no_check(good, spoil, message, prepared):
    p = prefill_call((2, 101), (2, 1001), heads=8, kv_heads=2, **good)
    run.launch_for(p)
    with pytest.raises((TypeError, ValueError), match=message):
        run.launch_for(p.replace(**spoil))


def test_rounding_moves_no_limit(prepared):
    def call(tokens, keys):
        return prefill_problem(meta(1, tokens, 3, 1), *[meta(1, keys, 1, 1)] * 2)

    for good, bad in (((2**30 // 3, 9), (2**30 // 3 + 1, 9)), ((1, 2**30 - 1), (1, 2**30 + 1))):
        run.launch_for(call(*good))
        with pytest.raises(ValueError, match="the limit is"):
            run.launch_for(call(*bad))


@pytest.mark.parametrize("q_len", [1, None], ids=["decode", "prompt"])
def test_a_growing_sequence_gets_the_right_results(backend, device, q_len):
    q, k, v = torch.randn(3, 2, 2, 96, 64, generator=torch.Generator().manual_seed(0)).half().to(device)
    for n in (70, 65, 96, 66, 66, 66, 67, 64):
        inputs = [t.contiguous() for t in (q[:, :, n - (q_len or n) : n], k[:, :, :n], v[:, :, :n])]
        wanted = torch.nn.functional.scaled_dot_product_attention(*(t.float() for t in inputs), is_causal=not q_len)
        out = torch.ops.attn.prefill(*(t.transpose(1, 2) for t in inputs), backend=backend)
        torch.testing.assert_close(out.float(), wanted.transpose(1, 2), atol=2e-3, rtol=2e-3)

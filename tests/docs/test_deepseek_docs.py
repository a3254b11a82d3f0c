"""docs/deepseek.md, against transformers' eager DeepSeek-V3."""

import copy
from types import SimpleNamespace

import pytest
import torch
from support import oracle
from support.backends import HAS_GPU
from support.snippets import run_snippets

from attn_ops.serving import DecodeGraphs


@pytest.fixture(scope="module")
def page():
    pytest.importorskip("transformers")
    torch.manual_seed(0)
    return SimpleNamespace(**run_snippets("docs/deepseek.md"))


def assert_matches_eager(page, result, tokens):
    """`result` is for the last of the tokens. In bfloat16 it may be off by three times what eager is."""
    exact, plain = copy.deepcopy(page.model).double(), page.model
    for model in (exact, plain):
        model.set_attn_implementation("eager")
    wanted, rounded = (m(tokens[None], use_cache=False).last_hidden_state[0] for m in (exact, plain))
    allowed = 3 * (rounded - wanted).abs().max().item() if HAS_GPU else 1e-4
    torch.testing.assert_close(result.double(), wanted[-len(result) :], atol=allowed, rtol=0)


def test_a_prompt_and_a_decode(page):
    assert_matches_eager(page, torch.cat([page.prompt, page.decoded]), page.tokens)


def test_a_batch_from_graphs(page):
    graphs = DecodeGraphs(page.forward, page.cache, [page.tokens], batch_sizes=[3])
    first, second, tokens = page.cache.add(), page.cache.add(), page.tokens
    graphs(page.cache.extend({first: 17, second: 3}), tokens[:20])
    result = graphs(page.cache.extend({second: 1, first: 1}), tokens[[20, 17]])
    assert_matches_eager(page, result[:1], tokens[17:])
    assert_matches_eager(page, result[1:], tokens[:18])


def test_sparse_attention_sees_the_listed_keys(page):
    keys = page.k_cache.flatten(0, 1)[[3, 17, 21]]  # the first sequence has the first pages
    assert torch.equal(keys[2], page.k[0])
    wanted = oracle.attend(page.q, keys, keys[..., :512], scale=192**-0.5)[0]
    torch.testing.assert_close(page.sparse.double(), wanted, atol=0.03 if HAS_GPU else 1e-5, rtol=0)

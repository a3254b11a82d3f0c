"""A small model learns on packed sequences, compiled, as it does with SDPA."""

from copy import deepcopy
from itertools import pairwise

import torch
from support.traced_calls import fresh_compiler  # noqa: F401
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import attn_ops

WORDS, TOKENS, SEQUENCES, WIDTH, HEAD_SIZE = 16, 96, 6, 32, 64


def sdpa(q, k, v, offsets):
    outs = []
    for start, end in pairwise(offsets.tolist()):
        inputs = (t[None, start:end].transpose(1, 2) for t in (q, k, v))
        outs.append(scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)[0].transpose(0, 1))
    return torch.cat(outs)


class Model(nn.Module):
    """Two query heads and one KV head. Only attention carries anything from one token to another."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(2 * WORDS, WIDTH)
        self.project = nn.Linear(WIDTH, 4 * HEAD_SIZE, bias=False)
        self.predict = nn.Linear(2 * HEAD_SIZE, WORDS, bias=False)

    def forward(self, words, offsets, attend):
        q, k, v = self.project(self.embed(words)).unflatten(1, (4, HEAD_SIZE)).split([2, 1, 1], dim=1)
        return self.predict(attend(q, k, v, offsets).flatten(1))


def make_batch(device):
    """Each token must name its sequence's first word, which is marked."""
    cuts = (torch.randperm(TOKENS - 1)[: SEQUENCES - 1] + 1).sort().values
    offsets = torch.tensor([0, *cuts, TOKENS])
    words = torch.randint(WORDS, (TOKENS,))
    targets = words[offsets[:-1]].repeat_interleave(offsets.diff())
    words[offsets[:-1]] += WORDS
    return words.to(device), offsets.to(device), targets.to(device)


def train(model, batches, attend):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-2), []
    for words, offsets, targets in batches:
        loss = cross_entropy(model(words, offsets, attend), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_loss_follows_the_sdpa_run(device):
    model, batches = Model().to(device), [make_batch(device) for _ in range(50)]
    wanted = train(deepcopy(model), batches, sdpa)
    with torch._dynamo.config.patch(error_on_recompile=True):
        losses = train(torch.compile(model, fullgraph=True), batches, attn_ops.prefill)
    assert wanted[-10:].mean() < wanted[0] / 4
    torch.testing.assert_close(losses, wanted, rtol=0.01, atol=0.001)

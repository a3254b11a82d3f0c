"""The gradients of prefill, in the forward pass's chunks. The softmax is computed again, so `out` is not needed."""

from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from attn_ops._backends.torch.attention import Chunk, Softmax, chunks_of, gather, mask_part, on_host, softmax_of
from attn_ops._calls.backward import Gradients, Results
from attn_ops._problem import Problem
from attn_ops._sequences import Sequence, read_sequences, rows_of


class Recomputed(NamedTuple):
    softmax: Softmax
    q: Tensor  # these two are [tokens, Hk, group, size], with zeros in the rows that see no key
    grad_out: Tensor
    used: Tensor  # the weights, after dropout
    grad_scores: Tensor  # of the true scores
    delta: Tensor


def _recompute(p: Problem, seq: Sequence, chunk: Chunk, grad_out: Tensor, delta: Tensor) -> Recomputed:
    """`grad_out` is the sequence's `[Sq, H, Dv]`, and `delta` `[Sq, H]` holds its part from `lse`."""
    softmax = softmax_of(p, seq, chunk, with_derivative=True)
    grad_out = grad_out[chunk.tokens].to(delta.dtype).contiguous()
    blind = softmax.hidden.all(-1, keepdim=True).expand_as(softmax.total).movedim(2, 0)  # such rows may hold anything
    q, grad_out = (t.unflatten(1, (p.kv_heads, p.group)).masked_fill(blind, 0) for t in (chunk.q, grad_out))
    weights = softmax.weights.div_(softmax.total).masked_fill_(softmax.hidden, 0)
    used = weights if softmax.dropout is None else weights * softmax.dropout
    grad_scores = torch.einsum("thgd,hkd->hgtk", grad_out, chunk.v).mul_(used)
    delta = delta[chunk.tokens] + grad_scores.sum(-1).flatten(0, 1).T
    grad_scores -= weights * delta.T.reshape(p.kv_heads, p.group, -1, 1)
    return Recomputed(softmax, q, grad_out, used, grad_scores, delta)


def _differentiate_chunk(p: Problem, seq: Sequence, chunk: Chunk, grad_out: Tensor, delta: Tensor) -> Gradients:
    softmax, q, grad_out, used, grad_scores, delta = _recompute(p, seq, chunk, grad_out, delta)
    grad_scores.mul_(softmax.derivative).masked_fill_(softmax.hidden, 0)
    grad_q = torch.einsum("hgtk,hkd->thgd", grad_scores, chunk.k).flatten(1, 2)
    grad_k, grad_v = torch.einsum("hgtk,thgd->khd", grad_scores, q), torch.einsum("hgtk,thgd->khd", used, grad_out)
    return Gradients(grad_q, grad_k, grad_v, delta)


def _differentiate_sequence(p: Problem, seq: Sequence, grad_out: Tensor, into: Gradients) -> None:
    grad_out, grad_q, delta = (
        rows_of(p, t, seq.number, seq.q_start, seq.q_len) for t in (grad_out, into.q, into.delta)
    )
    k, v = gather(p, seq, p.k, None), gather(p, seq, p.v, None)
    grad_k, grad_v = (delta.new_zeros(t.shape) for t in (k, v))
    for chunk in chunks_of(p, seq, k, v):
        part = _differentiate_chunk(p, seq, chunk, grad_out, delta)
        grad_q[chunk.tokens], delta[chunk.tokens] = part.q, part.delta
        grad_k[chunk.near] += part.k
        grad_v[chunk.near] += part.v
    for whole, live in ((into.k, grad_k), (into.v, grad_v)):
        rows_of(p, whole, seq.number, seq.k_start, seq.k_len)[seq.live.start : seq.live.stop] = live


def differentiate(p: Problem, results: Results) -> Gradients:
    grad_q, grad_k, grad_v, delta = (t.new_zeros(t.shape) for t in (p.q, p.k, p.v, results.lse))
    if results.grad_lse is not None:
        delta -= results.grad_lse
    gradients = Gradients(grad_q, grad_k, grad_v, delta)
    with on_host(p):
        for seq in read_sequences(p):
            if seq.live:
                _differentiate_sequence(p, seq, results.grad_out, gradients)
    return gradients


def differentiate_mask(p: Problem, results: Results) -> Tensor:
    assert p.attn_mask is not None
    total = results.lse.new_zeros((1, 1, 1, 1, *p.attn_mask.shape)[-4:])
    delta = torch.zeros_like(results.lse) if results.grad_lse is None else -results.grad_lse
    with on_host(p):
        for seq in filter(attrgetter("live"), read_sequences(p)):
            for chunk in chunks_of(p, seq, gather(p, seq, p.k, None), gather(p, seq, p.v, None)):
                part = _recompute(p, seq, chunk, results.grad_out[seq.number], delta[seq.number])
                into = mask_part(total, seq, chunk)
                into += part.grad_scores.masked_fill_(part.softmax.hidden, 0).flatten(0, 1).sum_to_size(into.shape)
    return total.to(p.attn_mask.dtype).view(p.attn_mask.shape)

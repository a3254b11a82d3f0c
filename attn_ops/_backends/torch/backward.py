"""The gradients of prefill, in the forward pass's chunks. The softmax is computed again, so `out` is not needed."""

import torch
from torch import Tensor

from attn_ops._backends.torch.attention import Chunk, chunks_of, gather, on_host, softmax_of
from attn_ops._problem import Gradients, Problem, Results
from attn_ops._sequences import Sequence, read_sequences, rows_of


def _differentiate_chunk(p: Problem, seq: Sequence, chunk: Chunk, grad_out: Tensor, delta: Tensor) -> Gradients:
    """`grad_out` is `[tokens, H, Dv]`, and `delta` `[tokens, H]` holds its part from `lse`."""
    softmax = softmax_of(p, seq, chunk, with_derivative=True)
    # Rows that see no key may hold anything.
    blind = softmax.hidden.all(-1, keepdim=True).expand_as(softmax.total).movedim(2, 0)
    q, grad_out = (t.unflatten(1, (p.kv_heads, p.group)).masked_fill(blind, 0) for t in (chunk.q, grad_out))
    weights = softmax.weights.div_(softmax.total).masked_fill_(softmax.hidden, 0)
    used = weights if softmax.dropout is None else weights * softmax.dropout
    grad_v = torch.einsum("hgtk,thgd->khd", used, grad_out)

    grad_scores = torch.einsum("thgd,hkd->hgtk", grad_out, chunk.v).mul_(used)
    delta = delta + grad_scores.sum(-1).flatten(0, 1).T
    grad_scores -= weights * delta.T.reshape(p.kv_heads, p.group, -1, 1)
    grad_scores.mul_(softmax.derivative).masked_fill_(softmax.hidden, 0)
    grad_q = torch.einsum("hgtk,hkd->thgd", grad_scores, chunk.k).flatten(1, 2)
    return Gradients(grad_q, torch.einsum("hgtk,thgd->khd", grad_scores, q), grad_v, delta)


def _differentiate_sequence(p: Problem, seq: Sequence, grad_out: Tensor, into: Gradients) -> None:
    grad_out, grad_q, delta = (
        rows_of(p, t, seq.number, seq.q_start, seq.q_len) for t in (grad_out, into.q, into.delta)
    )
    k, v = gather(p, seq, p.k, None), gather(p, seq, p.v, None)
    grad_k, grad_v = (delta.new_zeros(t.shape) for t in (k, v))
    for chunk in chunks_of(p, seq, k, v):
        tokens = chunk.tokens
        part = _differentiate_chunk(p, seq, chunk, grad_out[tokens].to(delta.dtype).contiguous(), delta[tokens])
        grad_q[tokens], delta[tokens] = part.q, part.delta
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

"""Attention for one sequence, spelled out. It shares no code with attn_ops."""

import torch


def positions(queries, keys, q_position=None):
    """Where each query stands among the keys."""
    return torch.arange(queries) + (keys - queries if q_position is None else q_position)


def visible(
    queries,
    keys,
    *,
    causal=True,
    window_left=-1,
    window_right=-1,
    start=None,
    end=None,
    q_position=None,
    draft=None,
    ranges=None,
):
    """Which keys each query sees, as bool [queries, keys]."""
    p = positions(queries, keys, q_position)[:, None]
    j = torch.arange(keys)[None, :]
    seen = torch.ones(queries, keys, dtype=torch.bool)
    if draft is not None and 0 < queries <= draft.shape[-1]:
        tree = draft[:, :queries].cpu()
        first = keys - queries
        if window_left >= 0:
            depth = tree.sum(-1, keepdim=True) - 1
            seen &= j >= first + depth - window_left
        seen[:, max(first, 0) :] = tree[:, max(-first, 0) :]
    else:
        if causal:
            seen &= j <= p
        if window_left >= 0:
            seen &= j >= p - window_left
        if window_right >= 0:
            seen &= j <= p + window_right
    if start is not None:
        seen &= j >= start
    if end is not None:
        seen &= j < end
    if ranges is not None:
        seen &= (j >= ranges[:, :1].cpu()) & (j < ranges[:, 1:].cpu())
    return seen


def attend(
    q, k, v, *, dtype=torch.float64, scale=None, softcap=0.0, slopes=None, sinks=None, dropout=None, bias=None, **mask
):
    """`out` [Sq, H, Dv] and `lse` [Sq, H] for q [Sq, H, D], k [Sk, Hk, D] and v [Sk, Hk, Dv].

    In float64 this is the truth. In a narrower `dtype` it is what plain PyTorch gives, which sets the error allowed.
    `dropout` [H, Sq, Sk] is a factor for each weight, and `bias`, of the same shape, a term for each score.
    """
    (queries, heads, head_size), (keys, kv_heads, _) = q.shape, k.shape
    group = heads // kv_heads
    seen = visible(queries, keys, **mask).to(q.device)
    q = q.to(dtype).unflatten(1, (kv_heads, group))
    k, v = (x.to(dtype).masked_fill(~seen.any(0)[:, None, None], 0) for x in (k, v))

    scores = torch.einsum("ihgd,jhd->hgij", q, k).flatten(0, 1) * (head_size**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.to(torch.promote_types(dtype, torch.float32))
    if slopes is not None:
        p = positions(queries, keys, mask.get("q_position")).to(q.device)
        distance = (p[:, None] - torch.arange(keys, device=q.device)).abs()
        scores = scores - slopes.to(scores)[:, None, None] * distance
    if bias is not None:
        scores = scores + bias.to(scores)
    scores = scores.masked_fill(~seen, -torch.inf)

    # A sink is one more key, whose value is zero.
    sinks = scores.new_full((heads,), -torch.inf) if sinks is None else sinks.to(scores)
    scores = torch.cat([scores, sinks[:, None, None].expand(heads, queries, 1)], dim=-1)
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)  # or their gradients would be NaN
    row_max = scores.detach().amax(-1)  # logsumexp's own gradient is wrong where the scores are huge
    lse = (row_max + (scores - row_max[..., None]).logsumexp(-1)).masked_fill(empty[..., 0], -torch.inf)
    weights = scores.softmax(-1)[..., :keys].masked_fill(empty, 0).to(dtype)
    if dropout is not None:
        weights = weights * dropout.to(weights)
    out = torch.einsum("hgij,jhd->ihgd", weights.unflatten(0, (kv_heads, group)), v).flatten(1, 2)
    return out, lse.T


def merge(out_a, lse_a, out_b, lse_b, *, dtype=torch.float64):
    """The result over both sets of keys."""
    lse = torch.logaddexp(*(x.to(torch.promote_types(dtype, torch.float32)) for x in (lse_a, lse_b)))
    a, b = (
        torch.where(part.isneginf()[..., None], 0, (part - lse).exp().to(dtype)[..., None] * out.to(dtype))
        for out, part in ((out_a, lse_a), (out_b, lse_b))
    )
    return a + b, lse


def quantize(x, scale, dtype):
    """What an fp8 cache stores for x [..., Hk, D]."""
    limit = torch.finfo(dtype).max
    return (x.float() / (1.0 if scale is None else scale[:, None])).clamp(-limit, limit).to(dtype)


def dequantize(stored, scale):
    """The true value of an fp8 cache's [..., Hk, D]."""
    return stored.double() * (1.0 if scale is None else scale.double()[:, None])

"""Attention a sequence at a time, and within it a chunk of queries at a time, so memory is linear in the length."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attn_ops._backends.torch.score_mod import modify_scores
from attn_ops._dropout import kept
from attn_ops._problem import Problem, lse_dtype
from attn_ops._require import FP8_DTYPES
from attn_ops._sequences import Sequence, read_sequences, rows_of
from attn_ops._torch_private import fused_cpu_attention

SCORES_AT_ONCE = 1 << 22
# The live keys are cut out before the fused kernel sees them, which honours `seq_starts` and `seq_ends`.
FUSED_FEATURES = {"scale", "causal", "window_right", "seq_starts", "seq_ends", "dropout_seed", "batch_invariant"}
FAR = 1 << 62  # past any key, and short of overflow


class Chunk(NamedTuple):
    tokens: slice
    reach: range  # the keys that they may see
    near: slice  # the same, counted from the first live key
    q: Tensor  # [tokens, H, D]
    k: Tensor  # [Hk, reach, D]
    v: Tensor


class Softmax(NamedTuple):
    weights: Tensor  # [Hk, group, tokens, reach]: exp(score - row_max)
    row_max: Tensor  # [Hk, group, tokens, 1]
    total: Tensor  # of the weights and the sink's
    hidden: Tensor  # broadcasts to the weights
    dropout: Tensor | None  # each weight's factor: 0 or 1 / (1 - p)
    derivative: Tensor | float  # of a score by its product q.k


def gather(p: Problem, seq: Sequence, cache: Tensor, scale: Tensor | None) -> Tensor:
    """The true values of a sequence's live keys (or values), `[live, Hk, D]`."""
    first, end = seq.live.start, seq.live.stop
    if p.stored_dtype in FP8_DTYPES:
        cache = cache.view(torch.uint8)  # not every device can index fp8
    if p.block_table is not None:
        keys = torch.arange(first, end, device=cache.device)
        pages = p.block_table[seq.number, keys // p.page_size].clamp(0, p.pages - 1)
        rows = cache[pages, keys % p.page_size]
    else:
        rows = (cache if cache.ndim == 3 else cache[seq.number])[seq.k_start + first : seq.k_start + end]
    rows = rows.flatten(2)
    if p.stored_dtype in FP8_DTYPES:
        rows = rows.view(p.stored_dtype).to(lse_dtype(p.q.dtype))
    return rows if scale is None else rows * scale.reshape(-1, 1)


def _key_ranges(p: Problem, seq: Sequence, tokens: slice) -> Tensor | None:
    if p.key_ranges is None:
        return None
    return rows_of(p, p.key_ranges, seq.number, seq.q_start, seq.q_len)[tokens]


def _hidden(p: Problem, seq: Sequence, tokens: slice, distance: Tensor, keys: Tensor) -> Tensor:
    """Which live keys causality, windows and drafts hide from each query, `[tokens, keys]`. `distance` is j - p."""
    hidden = torch.zeros_like(distance, dtype=torch.bool)
    if seq.draft and p.draft_mask is not None:
        mask = rows_of(p, p.draft_mask, seq.number, seq.q_start, seq.q_len)[tokens, : seq.q_len]
        entry = keys - seq.position
        if p.window_left >= 0:
            hidden = entry - (mask.sum(-1, keepdim=True) - 1) < -p.window_left
        return torch.where(entry < 0, hidden, ~mask[:, entry.clamp(min=0)])
    if p.window_left >= 0:
        hidden |= distance < -p.window_left
    if p.reach_right >= 0:
        hidden |= distance > p.reach_right
    return hidden


def _keys_in_reach(p: Problem, seq: Sequence, tokens: slice) -> range:
    first, end = seq.live.start, seq.live.stop
    if p.window_left >= 0 and not seq.draft:
        first = max(first, seq.position + tokens.start - p.window_left)
    if p.reach_right >= 0 and not seq.draft:
        end = min(end, seq.position + tokens.stop + p.reach_right)
    if (ranges := _key_ranges(p, seq, tokens)) is not None:
        if not len(ranges := ranges[ranges[:, 0] < ranges[:, 1]]):
            return range(0)
        first, end = max(first, int(ranges[:, 0].min())), min(end, int(ranges[:, 1].max()))
    return range(first, end)


def chunks_of(p: Problem, seq: Sequence, k: Tensor, v: Tensor) -> Iterator[Chunk]:
    """`k` and `v` are as `gather` gives them. Chunks are in float32 or wider."""
    q, dtype = rows_of(p, p.q, seq.number, seq.q_start, seq.q_len), lse_dtype(p.q.dtype)
    k, v = (t.transpose(0, 1).to(dtype).contiguous() for t in (k, v))
    at_once = max(1, SCORES_AT_ONCE // (p.heads * len(seq.live)))
    for start in range(0, seq.q_len, at_once):
        tokens = slice(start, min(start + at_once, seq.q_len))
        if reach := _keys_in_reach(p, seq, tokens):
            near = slice(reach.start - seq.live.start, reach.stop - seq.live.start)
            yield Chunk(tokens, reach, near, q[tokens].to(dtype).contiguous(), k[:, near], v[:, near])


def _dropout(p: Problem, seq: Sequence, queries: Tensor, keys: Tensor) -> Tensor | None:
    if not p.dropout_p or p.dropout_seed is None:
        return None
    heads = torch.arange(p.heads, device=keys.device).reshape(p.kv_heads, p.group, 1, 1)
    mask = kept(p.dropout_seed, p.dropout_p, keys.new_full((), seq.number), heads, queries[:, None], keys)
    return mask.to(lse_dtype(p.q.dtype)).div_(1 - p.dropout_p)


def mask_part(t: Tensor, seq: Sequence, chunk: Chunk) -> Tensor:
    """The chunk's `[H, tokens, reach]` of a 4-D mask or its gradient. Dimensions of size 1 stay so."""
    wanted = (slice(seq.number, seq.number + 1), slice(None), chunk.tokens, slice(chunk.reach.start, chunk.reach.stop))
    return t[tuple(part if size > 1 else slice(None) for part, size in zip(wanted, t.shape, strict=True))][0]


def _apply_mask(p: Problem, seq: Sequence, chunk: Chunk, scores: Tensor) -> Tensor:
    """Adds an additive `attn_mask` to the scores, and returns what a mask of either kind hides."""
    mask = mask_part(p.broadcast_mask, seq, chunk)
    mask = mask.unflatten(0, (min(len(mask), p.kv_heads), -1))
    if mask.dtype == torch.bool:
        return ~mask
    limit = torch.finfo(scores.dtype).max  # a finite float64 stays finite in float32
    scores += mask.to(scores.dtype).clamp(-limit, limit)
    return mask.isneginf()


def softmax_of(p: Problem, seq: Sequence, chunk: Chunk, with_derivative: bool = False) -> Softmax:
    tokens, reach, _, q, k, _ = chunk
    scores = torch.einsum("thgd,hkd->hgtk", q.unflatten(1, (p.kv_heads, p.group)), k).mul_(p.score_scale)
    keys = torch.arange(reach.start, reach.stop, device=q.device)
    queries = torch.arange(tokens.start, tokens.stop, device=q.device)
    distance = keys - (queries[:, None] + max(-FAR, min(seq.position, FAR)))
    derivative = modify_scores(p, seq.number, scores, distance, with_derivative) * p.score_scale
    hidden = _hidden(p, seq, tokens, distance, keys)
    if (ranges := _key_ranges(p, seq, tokens)) is not None:
        hidden |= (keys < ranges[:, :1]) | (keys >= ranges[:, 1:])
    if p.attn_mask is not None:
        hidden = hidden | _apply_mask(p, seq, chunk, scores)
    scores.masked_fill_(hidden, -torch.inf)

    row_max = scores.amax(-1, keepdim=True)
    sinks = None if p.sinks is None else p.sinks.to(q.dtype).reshape(p.kv_heads, p.group, 1, 1)
    if sinks is not None:
        row_max = torch.maximum(row_max, sinks)
    row_max.masked_fill_(row_max == -torch.inf, 0)
    total = scores.sub_(row_max).exp_().sum(-1, keepdim=True)
    if sinks is not None:
        total += (sinks - row_max).exp()
    return Softmax(scores, row_max, total, hidden, _dropout(p, seq, queries, keys), derivative)


def _attend_chunk(p: Problem, seq: Sequence, chunk: Chunk) -> tuple[Tensor, Tensor]:
    weights, row_max, total, _, dropout, _ = softmax_of(p, seq, chunk)
    if dropout is not None:
        weights *= dropout
    out = torch.einsum("hgtk,hkd->hgtd", weights, chunk.v).div_(total).masked_fill_(total == 0, 0)
    return out.flatten(0, 1).transpose(0, 1), (row_max + total.log()).flatten(0, 1).squeeze(-1).T


def _fused_fits(p: Problem, q_len: int, k_len: int) -> bool:
    """Whether PyTorch's fused CPU attention computes just this, for queries that end where the keys do."""
    unmasked = p.reach_right < 0 or q_len == 1
    return (
        p.q.is_cpu
        and fused_cpu_attention is not None
        and FUSED_FEATURES.issuperset(p.features())
        and p.dim == p.v_dim
        and p.score_scale > 0
        and (unmasked or (p.reach_right == 0 and q_len == k_len))
    )


def _has_nan(*tensors: Tensor) -> bool:
    """The fused kernel would take a row of NaN scores for an empty one."""
    return any(t.amax().isnan() for t in tensors)


def _attend_fused(p: Problem, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """All three are `[B, S, heads, D]`."""
    causal = p.causal or p.window_right == 0
    if q.dtype == torch.float16:  # the kernel rounds its weights to q's dtype, where a long tail would become 0
        q, k, v = q.float(), k.float(), v.float()
    q, k, v = ((t if t.stride(-1) == 1 else t.contiguous()).transpose(1, 2) for t in (q, k, v))
    assert fused_cpu_attention is not None
    out, lse = fused_cpu_attention(q, k, v, is_causal=causal and q.shape[2] > 1, scale=p.score_scale)
    return out.transpose(1, 2), lse.transpose(1, 2)


def _attend_sequence(p: Problem, seq: Sequence, out: Tensor, lse: Tensor) -> None:
    q, out, lse = (rows_of(p, t, seq.number, seq.q_start, seq.q_len) for t in (p.q, out, lse))
    k, v = gather(p, seq, p.k, p.k_scale), gather(p, seq, p.v, p.v_scale)
    if seq.live.stop == seq.k_len and _fused_fits(p, seq.q_len, len(seq.live)) and not _has_nan(q, k):
        out[None], lse[None] = _attend_fused(p, q[None], k[None], v[None])
        return
    for chunk in chunks_of(p, seq, k, v):
        out[chunk.tokens], lse[chunk.tokens] = _attend_chunk(p, seq, chunk)


def _attend_batch(p: Problem) -> tuple[Tensor, Tensor]:
    uniform = p.op == "prefill" and not p.packed and p.seq_starts is None and p.seq_ends is None
    if uniform and not p.batch_invariant and _fused_fits(p, p.max_q_len, p.capacity) and not _has_nan(p.q, p.k):
        return _attend_fused(p, p.q, p.k, p.v)
    out = p.q.new_zeros(p.out_shape)
    lse = p.q.new_empty(p.q.shape[:-1], dtype=lse_dtype(p.q.dtype))
    lse[...] = -torch.inf if p.sinks is None else p.sinks
    for seq in read_sequences(p):
        if seq.live:
            _attend_sequence(p, seq, out, lse)
    return out, lse


def on_host(p: Problem) -> torch.autocast:
    """The context for any of this backend's attention."""
    if p.q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise NotImplementedError("the torch backend reads lengths on the host, so a CUDA graph cannot capture it")
    return torch.autocast(p.q.device.type, enabled=False)


def attend(p: Problem, out: Tensor, lse: Tensor | None) -> None:
    with on_host(p):
        results = _attend_batch(p)
    out.copy_(results[0])
    if lse is not None:
        lse.copy_(results[1])

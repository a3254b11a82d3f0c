"""`write_cache`, `append` and `merge`."""

import torch
from torch import Tensor

from attn_ops._calls.merge import Merge
from attn_ops._calls.writes import Append, CacheWrite
from attn_ops._require import FP8_DTYPES
from attn_ops._tokens import locate_tokens, new_lengths, rotate


@torch.no_grad()
def write_cache(w: CacheWrite) -> None:
    if w.k.is_cuda and torch.cuda.is_current_stream_capturing():
        raise NotImplementedError("the torch backend reads slots on the host, so a CUDA graph cannot capture it")
    pages, page_size = w.k_cache.shape[:2]
    slots = w.slots.long()
    rows = ((slots >= 0) & (slots < pages * page_size)).nonzero().squeeze(1)
    slots = slots[rows]
    # Both are gathered before either is stored: k and v may themselves be views of a cache.
    sides = [(w.k[rows], w.k_cache, w.k_scale)]
    if w.v is not None and w.v_cache is not None:
        sides.append((w.v[rows], w.v_cache, w.v_scale))
    for values, cache, scale in sides:
        if w.stored_dtype in FP8_DTYPES:
            largest = torch.finfo(w.stored_dtype).max
            values = values.float() if scale is None else values.float() / scale.reshape(-1, 1)
            values = values.clamp(-largest, largest).to(w.stored_dtype).view(torch.uint8)
            cache = cache.view(torch.uint8)
        cache[slots // page_size, slots % page_size] = values.detach().reshape(len(rows), *cache.shape[2:])


@torch.no_grad()
def append(a: Append, q: Tensor, lengths: Tensor) -> None:
    tokens, k = locate_tokens(a), a.k
    if a.cos is not None and a.sin is not None:
        rotary = a.cos, a.sin, tokens.positions.view(k.shape[:-2]), a.interleaved
        k = rotate(k, *rotary)
        if a.q is not None:
            q.copy_(rotate(a.q, *rotary))
    if a.seq_lens is not None:
        lengths.copy_(new_lengths(a, a.seq_lens))
    if not a.is_empty:
        k, v = k.flatten(0, -3), None if a.v is None else a.v.flatten(0, -3)
        write_cache(CacheWrite(k, v, a.k_cache, a.v_cache, tokens.slots, a.k_scale, a.v_scale, a.cache_dtype))


def merge(m: Merge, out: Tensor, lse: Tensor) -> None:
    def share(part: Tensor, own: Tensor, other: Tensor) -> Tensor:
        # The weight comes from the difference, which stays exact where the joint lse is too large to resolve it.
        weighted = part * torch.sigmoid(own - other).unsqueeze(-1)
        return weighted.masked_fill_((own == -torch.inf).unsqueeze(-1), 0)

    a, b = (t.masked_fill(t == torch.inf, -torch.inf) for t in (m.lse_a, m.lse_b))  # either marks an empty side
    out.copy_(share(m.out_a, a, b) + share(m.out_b, b, a))
    lse.copy_(torch.logaddexp(a, b))

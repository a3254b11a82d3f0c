"""Where `append`'s tokens stand and go, and their rotation, in plain PyTorch. Nothing is read on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from attn_ops._calls.writes import Append


class Tokens(NamedTuple):
    """Each is `[T]`. With slots, each token is a sequence of its own."""

    sequences: Tensor
    positions: Tensor
    slots: Tensor  # negative for a token that is skipped, or whose page is missing
    due: Tensor  # whether the token is meant to be stored


def tokens_of(t: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its index there: `[B, 1]` and `[S]` if dense, and both `[T]` if packed.

    A packed token outside every sequence gets sequence B.
    """
    first = torch.arange(t.shape[0], device=t.device)
    if offsets is None:
        return first[:, None], torch.arange(t.shape[1], device=t.device)
    sequences = (torch.bucketize(first, offsets.contiguous(), right=True) - 1) % offsets.shape[0]
    return sequences, first - offsets[sequences]


def new_lengths(a: Append, seq_lens: Tensor) -> Tensor:
    return seq_lens.long() + (a.tokens_each if a.cu_seqlens is None else a.cu_seqlens.diff())


def locate_tokens(a: Append) -> Tokens:
    if a.seq_lens is None:
        assert a.slots is not None
        numbers = torch.arange(a.tokens, device=a.k.device)
        return Tokens(numbers, numbers if a.positions is None else a.positions.long(), a.slots.long(), a.slots >= 0)

    k = a.k[:, None] if a.is_dense and a.k.ndim == 3 else a.k
    sequences, indices = (t.flatten() for t in torch.broadcast_tensors(*tokens_of(k, a.cu_seqlens)))
    real, page_size = sequences < a.batch, max(a.k_cache.shape[1], 1)

    def counted_from(starts: Tensor) -> Tensor:
        return torch.where(real, torch.nn.functional.pad(starts, (0, 1))[sequences] + indices, 0)

    keys = counted_from(a.seq_lens)
    due = real & (keys >= 0)
    fits, pages = due & (keys < a.capacity), sequences
    if a.block_table is not None and a.block_table.numel():
        pages = a.block_table[sequences * fits, keys // page_size * fits].long()
    slots = torch.where(fits & (pages >= 0) & (pages < a.k_cache.shape[0]), pages * page_size + keys % page_size, -1)
    return Tokens(sequences, keys if a.positions is None else counted_from(a.positions), slots, due)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x is `[..., heads, D]`, and `positions` broadcast to `[...]`. Elements past rotary_dim stay as they are."""
    rows, half = cos.shape
    # A position that the tables lack gives NaN. Indexing with it would end the CUDA context.
    inside = positions.clamp(0, rows - 1)
    dtype = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[inside].to(dtype).unsqueeze(-2) for table in (cos, sin))  # [..., 1, half]
    cos = cos.masked_fill((inside != positions)[..., None, None], torch.nan)

    pair_dim = -1 if interleaved else -2
    a, b = x[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(pair_dim)
    rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], pair_dim).flatten(-2).to(x.dtype)
    return rotated if 2 * half == x.shape[-1] else torch.cat([rotated, x[..., 2 * half :]], -1)

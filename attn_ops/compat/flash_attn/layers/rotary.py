"""`flash_attn.layers.rotary.apply_rotary_emb`, in plain PyTorch."""

import torch
from torch import Tensor

from attn_ops._ops.checks import check_rotary_tables
from attn_ops._tokens import rotate
from attn_ops.compat._checks import need_dimensions

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is `[B, S, heads, D]`. Sequence b's positions start at `seqlen_offsets`, which is an int or `[B]`."""
    if cu_seqlens is not None:
        raise NotImplementedError("cu_seqlens is given, but apply_rotary_emb takes only dense input")
    need_dimensions("x", x, "B", "S", "heads", "D")
    check_rotary_tables("", cos, sin, x.shape[-1])
    if isinstance(seqlen_offsets, Tensor):
        need_dimensions("seqlen_offsets", seqlen_offsets, x.shape[0])
        seqlen_offsets = seqlen_offsets[:, None]
    positions = torch.arange(x.shape[1], device=x.device)[None] + seqlen_offsets
    rotated = rotate(x, cos, sin, positions, interleaved)
    return x.copy_(rotated) if inplace else rotated


apply_rotary_emb_func = apply_rotary_emb

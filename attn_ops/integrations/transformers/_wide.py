"""Heads too wide for the ops, as when Gemma-4 is trained. Memory here is quadratic in the length."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_TRAINED_DIM, MAX_DIM = 256, 512


def is_too_wide(q: Tensor, k: Tensor, v: Tensor) -> bool:
    dim = max(q.shape[-1], v.shape[-1])
    if dim <= MAX_TRAINED_DIM:
        return False
    return dim > MAX_DIM or (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """q, k and v are `[B, heads, S, D]`. Returns `[B, Sq, H, Dv]`."""
    if not torch.compiler.is_compiling():
        warnings.warn("this model's heads are too wide for attn_ops, so PyTorch's attention runs instead", stacklevel=1)
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    lowest = torch.finfo(q.dtype).min  # as in eager attention, so that no row is NaN
    bias = torch.where(attn_mask, 0.0, lowest) if attn_mask.dtype == torch.bool else attn_mask
    bias = bias.to(q.dtype).clamp(min=lowest)
    if not softcap and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, bias, dropout_p, scale=scale).transpose(1, 2).contiguous()
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * (
        q.shape[-1] ** -0.5 if scale is None else scale
    )
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + bias
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = F.dropout(scores.softmax(-1)[..., : k.shape[2]], dropout_p)
    return (weights.to(v.dtype) @ v).transpose(1, 2).contiguous()

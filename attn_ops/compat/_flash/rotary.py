"""The rotary embedding that `flash_attn_with_kvcache` applies to queries and new keys."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_ops.compat._checks import need_dimensions


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    interleaved: bool
    starts: Tensor | None  # [B]: the first new token's position, if that is not the length
    ordered: bool  # whether queries count up from there, or all stand at it


def rotary_of(
    options: dict[str, Any], cos: Tensor | None, sin: Tensor | None, interleaved: bool, starts: Tensor | None = None
) -> Rotary | None:
    """`options` are from `score_options`."""
    if (cos is None) != (sin is None):
        raise ValueError("rotary_cos and rotary_sin must be given together")
    if cos is None or sin is None:
        if starts is not None:
            raise ValueError("rotary_seqlens was given, but needs rotary_cos and rotary_sin too")
        return None
    ordered = options["causal"] or options["window_left"] >= 0 or options["window_right"] >= 0
    return Rotary(cos, sin, interleaved, starts, ordered)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x is `[..., heads, D]`, and `positions` broadcast to `[...]`. Elements past rotary_dim stay as they are."""
    need_dimensions("rotary_cos", cos, "positions", "rotary_dim / 2")
    need_dimensions("rotary_sin", sin, *cos.shape)
    rows, half = cos.shape
    if 2 * half > x.shape[-1]:
        raise ValueError(f"rotary_cos rotates {2 * half} elements, but the head size is {x.shape[-1]}")

    # A position that the tables lack gives NaN. Indexing with it would end the CUDA context.
    inside = positions.clamp(0, rows - 1)
    dtype = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[inside].to(dtype).unsqueeze(-2) for table in (cos, sin))  # [..., 1, half]
    cos = cos.masked_fill((inside != positions)[..., None, None], torch.nan)

    pair_dim = -1 if interleaved else -2
    a, b = x[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(pair_dim)
    rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], pair_dim).flatten(-2).to(x.dtype)
    return rotated if 2 * half == x.shape[-1] else torch.cat([rotated, x[..., 2 * half :]], -1)

"""The rotary embedding that `flash_attn_with_kvcache` applies to queries and new keys."""

from typing import Any, NamedTuple

from torch import Tensor

from attn_ops._tokens import rotate, tokens_of
from attn_ops.compat._checks import is_readable
from attn_ops.compat._indices import spread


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


def rotate_queries(q: Tensor, rotary: Rotary, starts: Tensor, offsets: Tensor | None) -> Tensor:
    """For queries that don't stand where the new keys do."""
    sequences, indices = tokens_of(q, offsets)
    positions = spread(starts, q, offsets) + indices * rotary.ordered
    if is_readable(positions) and (bad := (positions >= len(rotary.cos)) & (sequences < len(starts))).any():
        raise ValueError(f"q has a token at position {positions[bad][0]}, but rotary_cos has {len(rotary.cos)} rows")
    return rotate(q, rotary.cos, rotary.sin, positions, rotary.interleaved)

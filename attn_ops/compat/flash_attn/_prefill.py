"""The one call behind the functions whose keys come with the queries."""

from typing import Any

import torch
from torch import Tensor

import attn_ops
from attn_ops.compat._flash.conventions import their_lse
from attn_ops.compat.flash_attn._weights import signed_weights

Offsets = tuple[Tensor, Tensor] | tuple[None, None]


def _draw_seed(device: torch.device) -> Tensor:
    """As `prefill` would, so that asking for `S_dmask` does not change what is dropped. Dynamo refuses `random_`."""
    if torch.compiler.is_compiling():
        return torch.randint(2**62, (1,), device=device)
    return torch.empty(1, dtype=torch.int64, device=device).random_()


def prefill_with_seed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    dropout_p: float,
    with_weights: bool,
    offsets: Offsets = (None, None),
    longest: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """out, flash-attn's lse, `S_dmask` and the dropout seed."""
    seed = _draw_seed(q.device) if dropout_p else None
    out, lse = attn_ops.prefill_with_lse(q, k, v, *offsets, dropout_p=dropout_p, dropout_seed=seed, **options)
    if seed is None or not with_weights:
        return out, their_lse(lse), out.new_empty(0), seed
    longest = longest or (q.shape[1], k.shape[1])
    weights = signed_weights(q.detach(), k.detach(), offsets, longest, seed, dropout_p, **options)
    return out, their_lse(lse), weights.to(out.dtype), seed


def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    dropout_p: float,
    return_attn_probs: bool,
    offsets: Offsets = (None, None),
    longest: tuple[int, int] | None = None,
) -> Any:
    if not return_attn_probs:
        return attn_ops.prefill(q, k, v, *offsets, dropout_p=dropout_p, **options)
    return prefill_with_seed(q, k, v, options, dropout_p, True, offsets, longest)[:3]

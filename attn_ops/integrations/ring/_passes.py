"""The forward and backward passes. A block is one chunk of queries against one chunk of keys."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import attn_ops
from attn_ops._block_gradients import block_gradients
from attn_ops.integrations.ring._ring import Ring


def _sees(queries: range, keys: range, options: dict[str, Any]) -> bool:
    left, right = options.get("window_left", -1), 0 if options.get("causal", True) else options.get("window_right", -1)
    return bool(queries and keys) and not (0 <= right < keys[0] - queries[-1] or 0 <= left < queries[0] - keys[-1])


def _attend(
    queries: range, keys: range, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Positions count from the block's first key."""
    bounds = {name: t - keys.start for name in ("seq_starts", "seq_ends") if (t := options.get(name)) is not None}
    q_positions = torch.full(q.shape[:1], queries.start - keys.start, device=q.device)
    with torch.autocast(q.device.type, enabled=False):  # the two passes may be under different settings
        return attn_ops.prefill_with_lse(q, k, v, q_positions=q_positions, sinks=sinks, **options | bounds)


def _blocks(ring: Ring, owner: int, options: dict[str, Any]) -> Iterator[tuple[slice, slice, bool, Callable]]:
    """(query rows, key rows, whether it is on the diagonal, its attention), for this rank's queries and owner's keys.

    The diagonal counts the sinks. It runs even if empty, so that every rank meets an error of the backward pass.
    """
    for queries, keys in product(ring.chunks[ring.rank], ring.chunks[owner]):
        if (diagonal := queries is keys) or _sees(queries.positions, keys.positions, options):
            yield queries.rows, keys.rows, diagonal, partial(_attend, queries.positions, keys.positions, options)


def _zeros(like: Tensor, *shape: int) -> Tensor:
    """Sums over blocks are kept in float32 or wider."""
    return like.new_zeros(shape or like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, options: dict, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        out, lse = _zeros(q, *q.shape[:-1], v.shape[-1]), _zeros(q, *q.shape[:-1]).fill_(-torch.inf)
        for owner, held_k, held_v in ring.circulate(k, v):
            for rows, keys, diagonal, attend in _blocks(ring, owner, options):
                part, part_lse = attend(q[:, rows], held_k[:, keys], held_v[:, keys], sinks if diagonal else None)
                out[:, rows], lse[:, rows] = attn_ops.merge(out[:, rows], lse[:, rows], part.to(out.dtype), part_lse)
        out = out.to(q.dtype)
        ctx.ring, ctx.options = ring, options
        # Saving the options' tensors has autograd notice if they are overwritten.
        ctx.save_for_backward(q, k, v, sinks, out, lse, *(t for t in options.values() if isinstance(t, Tensor)))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        """The keys go around again. Their gradients follow a step behind, gain each rank's term, and end at home."""
        q, k, v, sinks, out, lse, *_ = ctx.saved_tensors
        grad_q, grad_sinks = _zeros(q), None if sinks is None else _zeros(sinks)
        arrival: Any = None
        for owner, held_k, held_v in ctx.ring.circulate(k, v):
            grad_k, grad_v = _zeros(held_k), _zeros(held_v)
            for rows, keys, diagonal, attend in _blocks(ctx.ring, owner, ctx.options):
                inputs = [q[:, rows], held_k[:, keys], held_v[:, keys]] + [sinks] * (diagonal and sinks is not None)
                terms = block_gradients(attend, inputs, grad_out[:, rows], out[:, rows], lse[:, rows])
                totals: list[Any] = [grad_q[:, rows], grad_k[:, keys], grad_v[:, keys], grad_sinks]
                for total, term in zip(totals, terms, strict=False):
                    total += term
            if arrival:
                for total, term in zip((grad_k, grad_v), arrival(), strict=True):
                    total += term
            arrival = ctx.ring.pass_on([grad_k, grad_v], owner)
        return None, None, grad_q, *arrival(), grad_sinks  # autograd rounds each to its input's dtype

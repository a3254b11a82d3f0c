"""Ring attention: context parallelism with gradients, over a `torch.distributed` group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attn_ops.integrations.ring._agreement import agree
from attn_ops.integrations.ring._passes import RingAttention
from attn_ops.integrations.ring._ring import Ring, zigzag

__all__ = ["ring_attention", "shard_positions"]


def shard_positions(length: int, group: dist.ProcessGroup | None = None) -> Tensor:
    """The positions that this rank holds of a sequence of `length` tokens: int64, on the CPU.

    Of 2N nearly equal chunks, rank r of N has chunks r and 2N - 1 - r. So all ranks have the same causal work.
    """
    if length < 0:
        raise ValueError(f"length is {length}, but must be 0 or more")
    rank, size = Ring.place_in(group)
    chunks = torch.arange(length).tensor_split(2 * size)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


@torch.compiler.disable
def ring_attention(q: Tensor, k: Tensor, v: Tensor, group: dist.ProcessGroup | None = None, **options: Any) -> Tensor:
    """`attn_ops.prefill` over sequences whose tokens are sharded as `shard_positions` says. Every rank must call it.

    q is this rank's `[B, S, H, D]`, and k and v its `[B, S, Hk, D]`; S may differ between ranks. Returns its
    `[B, S, H, Dv]`. Options count positions in the whole sequence. If any rank's call is bad, every rank raises.
    """
    rank, _ = Ring.place_in(group)
    lengths, dtype = agree(q, k, v, options, group)
    sinks = options.pop("sinks", None)
    return RingAttention.apply(Ring(group, rank, zigzag(lengths)), options, *(t.to(dtype) for t in (q, k, v)), sinks)

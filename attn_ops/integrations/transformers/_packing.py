"""Several sequences in one row: from positions to the ops' offsets, and from offsets to key ranges."""

import threading
import weakref
from typing import NamedTuple

import torch
from torch import Tensor


def can_read_values(device: torch.device) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def offsets_of(restarts: Tensor) -> Tensor | None:
    """Offsets into all B * S tokens, or None if nothing is packed. `restarts` `[B, S - 1]` is about tokens 1 on."""
    batch = restarts.shape[0]
    starts = torch.cat([restarts.new_ones(batch, 1), restarts], dim=1).flatten()
    # A graph's shapes are fixed, so it gets room for a sequence a token. The spare ones are empty.
    count = int(starts.sum()) if can_read_values(starts.device) else starts.shape[0]
    if count == batch:
        return None
    return torch.searchsorted(starts.cumsum(0), torch.arange(1, count + 2, device=starts.device), out_int32=True)


def ranges_of(offsets_q: Tensor, offsets_k: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
    """The keys of each query's own sequence, `[B, Sq, 2]`. A query past the last offset gets none."""
    batch, _, q_length, kv_length = shape
    tokens = torch.arange(batch * q_length, device=offsets_q.device, dtype=offsets_q.dtype)
    following = torch.searchsorted(offsets_q.contiguous(), tokens, right=True).view(batch, q_length)
    bounds = offsets_k[torch.stack([following - 1, following], dim=-1).clamp(0, offsets_k.shape[0] - 1)]
    return bounds - kv_length * torch.arange(batch, device=bounds.device).view(-1, 1, 1)


def _restarts(positions: Tensor, real: Tensor | None) -> Tensor:
    """A row is packed only if its real tokens are runs that count up by one from the same start."""
    counts_up = positions[:, 1:] == positions[:, :-1] + 1
    if real is None:
        restarts = positions[:, 1:] == positions[:, :1]
        fits = counts_up | restarts
    else:
        first = real.int().argmax(-1, keepdim=True)
        is_later = real[:, 1:] & (torch.arange(1, real.shape[1], device=real.device) > first)
        restarts = is_later & (positions[:, 1:] == positions.gather(1, first))
        are_neighbours = real[:, 1:] & real[:, :-1]
        fits, counts_up = counts_up | restarts | ~are_neighbours, counts_up & are_neighbours
    return (
        restarts & fits.all(-1, keepdim=True) & counts_up.any(-1, keepdim=True)
    )  # one repeated position is no packing


class _Found(NamedTuple):
    positions: weakref.ref
    thread: int
    layer: int
    offsets: Tensor | None


_last: _Found | None = None  # so that only the first layer of a forward pass waits for the GPU


def offsets_by_positions(positions: Tensor, real: Tensor | None, batch: int, layer: int | None) -> Tensor | None:
    """`positions` is `[1 or B, S]`, and `real` bool `[B, S]`."""
    global _last

    def find() -> Tensor | None:
        if real is None and can_read_values(positions.device) and not (positions[:, 1:] == positions[:, :1]).any():
            return None  # the usual prompt, told in far fewer ops
        return offsets_of(_restarts(positions.expand(batch, -1), None if real is None else real.to(positions.device)))

    if layer is None or not can_read_values(positions.device):
        return find()
    last, thread = _last, threading.get_ident()
    if last is not None and last.positions() is positions and last.thread == thread and last.layer < layer:
        offsets = last.offsets
    else:
        offsets = find()
    _last = _Found(weakref.ref(positions), thread, layer, offsets)
    return offsets

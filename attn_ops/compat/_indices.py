"""Offsets and slots, worked out on the device so that they trace and capture."""

import torch
from torch import Tensor

from attn_ops._tokens import tokens_of
from attn_ops.compat._checks import is_readable


def offsets_of(lengths: Tensor) -> Tensor:
    """`[B]` lengths as `[B + 1]` int32 running totals."""
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def spread(values: Tensor, t: Tensor, offsets: Tensor | None) -> Tensor:
    """`[B, ...]` values of sequences as their tokens': `[B, 1, ...]` if dense, and `[T, ...]` if packed."""
    if offsets is None:
        return values[:, None]
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[tokens_of(t, offsets)[0]]


def slots_of(name: str, table: Tensor, page_size: int, sequences: Tensor, positions: Tensor) -> Tensor:
    """Flat slots for `write_cache`, from two indices that broadcast. Sequence B and negative positions get -1.

    So does a token that has no page. It would be skipped in silence, so it is refused wherever the ops check values.
    """
    batch, width = table.shape
    columns = positions // page_size
    real = (sequences < batch) & (columns >= 0)
    pages = table[sequences.clamp(max=batch - 1), columns.clamp(0, width - 1)].long()
    slots = (pages * page_size + positions % page_size).masked_fill(~(real & (columns < width)), -1)
    if is_readable(slots) and (lost := real & (slots < 0)).any():
        sequence, position = (int(t.expand_as(lost)[lost][0]) for t in (sequences, positions))
        raise ValueError(f"{name}[{sequence}] has no block for token {position}")
    return slots.flatten()

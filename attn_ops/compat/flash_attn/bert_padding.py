"""Between padded `[B, S, ...]` and packed `[T, ...]` tensors. Gradients flow through every function."""

import torch
from torch import Tensor

from attn_ops.compat import _indices

__all__ = [
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The given rows of `input`."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keep the tokens that either `[B, S]` mask marks. The result's size depends on them, so this synchronises.

    Returns the packed tokens, their indices among all B * S, `cu_seqlens`, the longest length, and each sequence's
    count of tokens in `attention_mask` alone.
    """
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths, used = (mask.sum(-1, dtype=torch.int32) for mask in (kept, attention_mask))
    indices = kept.flatten().nonzero().squeeze(1)
    packed = index_first_axis(hidden_states.flatten(0, 1), indices)
    return packed, indices, _indices.offsets_of(lengths), int(lengths.max().item()), used


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """For rows that each hold several sequences, whose lengths are the nonzero entries of that row of `[B, S]`.

    Returns the packed tokens, their indices among all B * S, `cu_seqlens` and the longest length. It synchronises.
    """
    columns = torch.arange(attention_mask_in_length.shape[1], device=attention_mask_in_length.device)
    packed, indices, *_ = unpad_input(hidden_states, columns < attention_mask_in_length.sum(1, keepdim=True))
    lengths = attention_mask_in_length[attention_mask_in_length != 0]
    return packed, indices, _indices.offsets_of(lengths), int(lengths.max().item())


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`, with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))

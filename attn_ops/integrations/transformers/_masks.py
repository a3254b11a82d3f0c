"""The mask function: guess the band that transformers means, check it against the real mask, or else build that mask.

transformers describes a mask by an opaque function of indices. Its other arguments only hint at what that function is.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, eager_mask, sdpa_mask

from attn_ops._torch_private import assert_async
from attn_ops.integrations.transformers._band import Band
from attn_ops.integrations.transformers._packing import can_read_values, offsets_of

ENTRIES_AT_ONCE = 1 << 26


def _packed_offsets(mask_function: Callable, batch: int, length: int, device: torch.device) -> Tensor | None:
    """A sequence starts with each row, and at each token that does not see the one before it."""
    rows, tokens = torch.arange(batch, device=device)[:, None], torch.arange(length, device=device)[None]
    joined = mask_function(rows, rows.new_zeros(()), tokens[:, 1:], tokens[:, :-1]).expand(batch, length - 1)
    return offsets_of(~joined)


def _place(band: Band, position: int | Tensor, padding: Tensor | None, device: torch.device) -> None:
    """Says where the first query stands among the keys, and which keys are real. `padding` is `[B, up to Sk]`."""
    batch, _, q_length, kv_length = band.shape
    bounded = band.causal or band.window_left >= 0
    if bounded and (isinstance(position, Tensor) or position != kv_length - q_length):
        band.q_positions = torch.zeros(batch, dtype=torch.int64, device=device) + position
        if band.causal:  # a static cache hands over its whole buffer
            band.seq_ends = band.q_positions + q_length
    if padding is not None:
        band.seq_starts = (padding.cumsum(-1) == 0).sum(-1)
        band.seq_ends = band.seq_starts + padding.sum(-1)


def _agrees(band: Band, first: int, request: dict[str, Any]) -> Tensor:
    """Whether the band is the mask that was asked for, from query `first` on."""
    batch, _, q_length, kv_length = band.shape
    device = request["device"]

    def compare(start: int, end: int) -> Tensor:
        rows = {"q_length": end - start, "q_offset": request["q_offset"] + start}
        wanted = sdpa_mask(**{**request, **rows}, allow_is_causal_skip=False)
        assert wanted is not None  # it is None only where a skip is allowed
        return (wanted == band.visible(start, end, device)).all()

    if torch.compiler.is_compiling():  # Inductor fuses this into one reduction, and stores no mask
        return compare(first, q_length)
    step = max(1, ENTRIES_AT_ONCE // max(1, batch * kv_length))
    return torch.stack([compare(start, min(start + step, q_length)) for start in range(first, q_length, step)]).all()


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable = causal_mask_function,
    attention_mask: Tensor | Band | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool | None = None,  # given only for bidirectional masks
    use_vmap: bool = False,  # set when a model has laid a function of its own over the mask
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
    **_: Any,
) -> Band | Tensor | None:
    """A band; or eager attention's additive mask, `[B, 1, Sq, Sk]`; or None where eager attention has none."""
    if isinstance(attention_mask, Band):  # with a static cache, generate makes the mask ahead of the model
        return attention_mask
    device = torch.device(device)
    request: dict[str, Any] = dict(batch_size=batch_size, q_length=q_length, kv_length=kv_length, device=device)
    request.update(q_offset=q_offset, kv_offset=kv_offset)
    request.update(mask_function=mask_function, attention_mask=attention_mask, use_vmap=use_vmap)
    readable = can_read_values(device)
    chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    if not readable and (use_vmap or chunked):
        return eager_mask(**request, dtype=dtype)

    padding, end = None, kv_offset + kv_length
    # Padding that has slid out of the window still counts, or a compiled step would be compiled again when it does.
    if attention_mask is not None and not (readable and attention_mask.shape[1] >= end and attention_mask.all()):
        padding = attention_mask[:, kv_offset:end]
    plain = mask_function is causal_mask_function or mask_function is bidirectional_mask_function
    if plain and padding is None and allow_is_bidirectional_skip:
        return None

    band = Band((batch_size, 1, q_length, kv_length), causal=allow_is_bidirectional_skip is None)
    if plain:
        band.causal = mask_function is causal_mask_function
    elif local_size is not None:
        band.window_left, band.window_right = (local_size - 1, -1) if band.causal else (local_size, local_size)
    _place(band, q_offset - kv_offset, padding, device)
    # transformers packs only without a cache or padding, and then forbids both skips.
    ordinary = plain or use_vmap or allow_is_causal_skip or allow_is_bidirectional_skip
    if attention_mask is None and band.q_positions is None and q_length == kv_length > 1:
        band.cu_seqlens = None if ordinary else _packed_offsets(mask_function, batch_size, q_length, device)
        band.may_be_packed = band.causal and band.cu_seqlens is None
    if plain and padding is None:
        return band

    # A plain mask can differ only by holes in its padding, and the last query would see them all.
    agrees = _agrees(band, q_length - 1 if plain else 0, request)
    if readable:
        return band if agrees else eager_mask(**request, dtype=dtype)
    assert_async(
        agrees,
        "attn_ops: this attention mask has holes or blocks, which a compiled or captured model cannot route around. "
        "Pass it as a 4-D mask, run without compiling, or use sdpa",
    )
    return band

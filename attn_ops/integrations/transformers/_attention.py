"""The attention function for `forward` and `generate`. The mask decides what a query sees, as in eager attention."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import attn_ops
from attn_ops.integrations.transformers import _batching, _wide
from attn_ops.integrations.transformers._band import Band
from attn_ops.integrations.transformers._options import REFUSED, score_options
from attn_ops.integrations.transformers._packing import offsets_by_positions, ranges_of
from attn_ops.integrations.transformers._sparse import selected_keys
from attn_ops.integrations.transformers._step import Step, needs_no_tracking

Shape = tuple[int, int, int, int]  # [B, 1, Sq, Sk]

_DENSE_ONLY = ("seq_ends", "q_positions", "key_ranges", "attn_mask")
_UNUSUAL = frozenset((*REFUSED, "output_attentions", "cu_seq_lens_q", "indices", "block_indices", "position_bias"))
# Their `is_causal` is wrong, which eager attention never reads.
_NOT_CAUSAL = ("BridgeTowerSelfAttention", "KosmosTextAttention", "Phi4MultimodalVisionAttention")


def _band_without_mask(module: Any, query: Tensor, shape: Shape, arguments: dict[str, Any]) -> Band:
    causal = arguments.get("is_causal")
    causal = bool(getattr(module, "is_causal", False) if causal is None else causal)
    causal = causal and type(module).__name__ not in _NOT_CAUSAL
    if causal and shape[2] not in (1, shape[3]) and arguments.get("cu_seq_lens_q") is None:
        raise NotImplementedError(
            f"this model gives causal attention {shape[2]} queries, {shape[3]} keys and no mask to align them by"
        )
    # Bidirectional and with no mask, eager and sdpa see every key. DiffusionGemma's decoder still names a window.
    window = arguments.get("sliding_window") if causal or arguments.get("cu_seq_lens_q") is not None else None
    reach = -1 if window is None else window - 1
    return Band(shape, query.dtype, query.device, causal, reach, -1 if causal else reach)


def _band_of_tensor(mask: object, query: Tensor, shape: Shape) -> Band:
    """A user's mask, or one that the model has computed with."""
    mask = mask.tensor() if isinstance(mask, Band) else mask
    if not isinstance(mask, Tensor) or mask.ndim not in (3, 4):
        found = f"has shape {list(mask.shape)}" if isinstance(mask, Tensor) else f"is a {type(mask).__name__}"
        raise NotImplementedError(f"the mask that reached attention {found}, but must be a tensor [B, 1 or H, Sq, Sk]")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"a 4-D attention_mask has dtype {mask.dtype}, but must be bool, or a float to add to scores")
    return Band(shape, query.dtype, mask.device, causal=False, attn_mask=mask)


def _is_cross_attention(module: Any) -> bool:
    """Of a module that is not causal. It may be handed the decoder's positions."""
    flagged = getattr(module, "is_decoder", False) or getattr(module, "is_cross_attention", False)
    return bool(flagged) or "Cross" in type(module).__name__


def _own_offsets(module: Any, band: Band, positions: Tensor | None) -> Tensor | None:
    """Given a cache or a padding mask, and in an encoder, transformers shows positions only to the attention."""
    batch, _, length, kv_length = band.shape
    if band.cu_seqlens is not None or positions is None or length != kv_length or length == 1:
        return band.cu_seqlens
    if positions.shape not in ((1, length), (batch, length)) or positions.is_floating_point():
        return None
    if band.padding is not None and band.padding.shape[1] != length:
        return None
    if not (band.causal or getattr(module, "is_causal", False)) and _is_cross_attention(module):
        return None
    return offsets_by_positions(positions, band.padding, batch, getattr(module, "layer_idx", None))


def _combine(a: Tensor | None, b: Tensor) -> Tensor:
    """Of two masks, each bool or additive."""
    if a is None:
        return b
    if a.dtype == torch.bool:
        return a & b if b.dtype == torch.bool else torch.where(a, b, -torch.inf)
    return torch.where(b, a, -torch.inf) if b.dtype == torch.bool else a + b


def _within(ranges: Tensor, others: Tensor | None) -> Tensor:
    if others is None:
        return ranges
    return torch.stack(
        [torch.maximum(ranges[..., 0], others[..., 0]), torch.minimum(ranges[..., 1], others[..., 1])], -1
    )


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, arguments: dict[str, Any]
) -> Tensor:
    scores = score_options(arguments)
    batch, heads, q_length, _ = query.shape
    shape, device = (batch, 1, q_length, key.shape[2]), query.device
    offsets_q, offsets_k = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    is_tensor = False
    if isinstance(attention_mask, Band) and attention_mask.built is None and attention_mask.shape == shape:
        band = attention_mask
    elif attention_mask is None:
        band = _band_without_mask(module, query, shape, arguments)
    else:
        band, is_tensor = _band_of_tensor(attention_mask, query, shape), True
    options = band.options(device)

    if offsets_q is not None:
        if attention_mask is not None and q_length != shape[3] and (band.causal or getattr(module, "is_causal", False)):
            raise NotImplementedError("cu_seq_lens_q cannot be combined with a static cache, or one that holds tokens")
    elif q_length > 1 and not is_tensor:
        offsets_q, offsets_k = _own_offsets(module, band, arguments.get("position_ids")), None
    if (selected := selected_keys(module, heads, shape[3], arguments)) is not None:
        options["attn_mask"] = _combine(options.get("attn_mask"), selected)
    if (bias := arguments.get("position_bias")) is not None:
        options["attn_mask"] = _combine(options.get("attn_mask"), bias)

    is_too_wide = _wide.is_too_wide(query, key, value)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if offsets_q is not None:
        offsets_q, offsets_k = offsets_q.to(device), None if offsets_k is None else offsets_k.to(device)
        if not is_too_wide and not any(name in options for name in _DENSE_ONLY):
            q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
            return attn_ops.prefill(q, k, v, offsets_q, offsets_k, **options, **scores).unflatten(0, (batch, q_length))
        ranges = ranges_of(offsets_q, offsets_q if offsets_k is None else offsets_k, shape)
        options["key_ranges"] = _within(ranges, options.get("key_ranges"))
    if is_too_wide:
        mask = options.pop("attn_mask", None)
        seen = Band(shape, query.dtype, device, **{"causal": True, **options}).visible(0, q_length)
        return _wide.attend(query, key, value, _combine(mask, seen), **scores)
    return attn_ops.prefill(q, k, v, **options, **scores)


def _is_plain_step(band: Band, query: Tensor, key: Tensor, value: Tensor) -> bool:
    if band.built is not None or not needs_no_tracking(query, key, value):
        return False
    batch, _, q_length, _ = query.shape
    return band.shape == (batch, 1, q_length, key.shape[2]) and not _wide.is_too_wide(query, key, value)


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Band | Tensor | None, **arguments: Any
) -> tuple[Tensor, None]:
    """query, key and value are `[B, heads, S, D]`. Returns `[B, Sq, H, Dv]`, and no weights."""
    if "write_index" in arguments:  # generate_batch, when this function stands under one of transformers' own names
        return _batching.attend(module, query, key, value, attention_mask, **arguments)
    band, get = attention_mask, arguments.get
    # For their gradient autograd would save the step's views, and miss a later write to the cache.
    trains_sinks = (sinks := get("s_aux")) is not None and sinks.requires_grad and torch.is_grad_enabled()
    if is_dynamo_compiling() or type(band) is not Band or trains_sinks or not _UNUSUAL.isdisjoint(arguments):
        return _attend(module, query, key, value, band, arguments), None
    step, settings = band.step, (get("scaling"), get("softcap"), get("dropout"))
    if step is None or not step.fits(query, key, value, settings):
        if not _is_plain_step(band, query, key, value):
            return _attend(module, query, key, value, band, arguments), None
        options = band.options(query.device) | score_options(arguments | {"s_aux": None})
        band.step = step = Step((query, key, value), settings, options)
    if band.shape[2] > 1 and (offsets := _own_offsets(module, band, get("position_ids"))) is not None:
        packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": None}
        return _attend(module, query, key, value, band, arguments | packing), None
    return step.attend(query, key, value, sinks), None

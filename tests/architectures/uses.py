"""Ways to run a model, guessed from its signature. Each use is a list of attempts, of which one may fit."""

import inspect
from collections.abc import Mapping
from functools import partial

import torch

LENGTH = 12
PADDING = torch.tensor([[1] * LENGTH, [0] * 3 + [1] * (LENGTH - 3), [1] * (LENGTH - 4) + [0] * 4])
BATCH = len(PADDING)


def _field(config, *names, default):
    parts = [getattr(config, part, None) for part in ("vision_config", "audio_config", "encoder_config", "encoder")]
    values = (getattr(part, name, None) for part in (*parts, config) for name in names)
    value = next((value for value in values if isinstance(value, (int, list, tuple))), default)
    return value if isinstance(value, int) else value[-1]


def _images(config):
    size, channels = _field(config, "image_size", default=64), _field(config, "num_channels", default=3)
    for shape in ((channels, size, size), (_field(config, "num_frames", default=2), channels, size, size)):
        yield torch.randn(BATCH, *shape)
    patch = _field(config, "patch_size", default=16)
    yield torch.randn(BATCH, 16, channels * patch**2)


def _media(config, names):
    for name in ("pixel_values", "pixel_values_videos"):
        if name in names:
            for pixels in _images(config):
                yield {name: pixels}
    if "input_values" in names:
        yield {
            "input_values": torch.randn(BATCH, 4000),
            "attention_mask": PADDING[[0, 2, 2]].repeat(1, 334)[:, :4000].cummin(1).values,
        }
        yield from ({"input_values": torch.randn(BATCH, *shape)} for shape in ((4000,), (1, 4000), (1024, 128)))
    if "input_features" in names:
        bins = _field(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
        frames = 2 * _field(config, "max_source_positions", default=32)
        yield from ({"input_features": torch.randn(BATCH, *shape)} for shape in ((64, bins), (bins, frames)))
    if "past_values" in names:
        length, channels = _field(config, "context_length", default=64), _field(config, "num_input_channels", default=1)
        yield from ({"past_values": torch.randn(BATCH, length, *last)} for last in ((channels,), ()))


def _tensors(result):
    if isinstance(result, torch.Tensor):
        return [result] if result.is_floating_point() else []
    items = result.values() if isinstance(result, Mapping) else result if isinstance(result, (list, tuple)) else ()
    return [t for item in items for t in _tensors(item)]


def _forward(inputs, model):
    """Results at padded tokens are left out: there a row that sees no key is zeros, and in eager a mean."""
    is_padded = inputs.get("attention_mask") is PADDING
    return [t[PADDING.bool()] if is_padded and t.shape[:2] == PADDING.shape else t for t in _tensors(model(**inputs))]


def _generate(inputs, model):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 4
    return list(model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits)


def _image_features(inputs, model):
    return _tensors(model.get_image_features(**inputs))


def uses_of(model):
    config, names = model.config, inspect.signature(model.forward).parameters
    tokens = torch.randint(4, 24, (BATCH, LENGTH))
    text = [{"input_ids": tokens, "attention_mask": PADDING}, {"input_ids": tokens}] if "input_ids" in names else []
    media = list(_media(config, names))
    inputs = text + [words | medium for words in text[:1] for medium in media] + media
    if "inputs_embeds" in names:
        inputs.append({"inputs_embeds": torch.randn(BATCH, LENGTH, getattr(config, "hidden_size", 1))})
    decoded = [given | {"decoder_input_ids": tokens[:, :7]} for given in inputs if "decoder_input_ids" in names]
    uses = {"forward": [partial(_forward, given) for given in decoded + inputs]}
    if model.can_generate():
        left_padded = [{name: t[:2] for name, t in given.items()} for given in text[:1] + media]
        uses["generate"] = [partial(_generate, given) for given in left_padded]
    if hasattr(model, "get_image_features"):
        patch, frames = _field(config, "patch_size", default=14), _field(config, "temporal_patch_size", default=1)
        grid = {"image_grid_thw": torch.tensor([[1, 4, 4], [1, 4, 8]])}
        images = [{"pixel_values": pixels} for pixels in _images(config)]
        images += [
            {"pixel_values": torch.randn(48, *shape)} | grid for shape in ((3 * frames * patch**2,), (3, patch, patch))
        ]
        images.append(images[0] | {"image_sizes": torch.tensor([images[0]["pixel_values"].shape[2:]] * BATCH)})
        uses["images"] = [partial(_image_features, given) for given in images]
    return uses

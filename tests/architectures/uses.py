"""Ways to run a model, guessed from its signature. Each use is a list of attempts, of which one may fit."""

import inspect
from collections.abc import Mapping
from functools import partial

import torch

LENGTH = 12
PADDING = torch.tensor([[1] * LENGTH, [0] * 3 + [1] * (LENGTH - 3), [1] * (LENGTH - 4) + [0] * 4])
RIGHT = PADDING.sort(descending=True).values
BATCH = len(PADDING)


def _field(config, *names, default):
    parts = [getattr(config, part, None) for part in ("vision_config", "audio_config", "encoder_config", "encoder")]
    values = (getattr(part, name, None) for part in (*parts, config) for name in names)
    value = next((value for value in values if isinstance(value, (int, list, tuple))), default)
    return value if isinstance(value, int) else value[-1]


def _images(config, names):
    """Whole, as frames, as rows of patches, and as patches laid end to end."""
    size, channels = _field(config, "image_size", default=64), _field(config, "num_channels", default=3)
    patch, frames = _field(config, "patch_size", default=16), _field(config, "num_frames", default=2)
    grid = torch.tensor([[1, 4, 4], [1, 4, 8]])
    extras = {"grid_thw": grid, "image_grid_thw": grid, "image_sizes": torch.full((BATCH, 2), size)}
    extras["merge_sizes"] = torch.ones(2, dtype=torch.long)
    if "grid_thw" in names or "image_grid_thw" in names:
        depth = _field(config, "temporal_patch_size", default=1)
        shapes = [(48, channels * depth * patch**2), (48, channels, patch, patch)]
    else:
        shapes = [(BATCH, *inner, channels, size, size) for inner in ((), (frames,))] + [(BATCH, channels, 256, 256)]
    for shape in shapes:
        yield torch.randn(shape), {name: t for name, t in extras.items() if name in names}
    extras = {
        "spatial_shapes": torch.tensor([[3, 4], [3, 3], [2, 4]]),
        "pixel_attention_mask": RIGHT,
    }
    extras["pixel_position_ids"] = torch.cartesian_prod(torch.arange(3), torch.arange(4)).expand(BATCH, -1, -1)
    yield torch.randn(BATCH, LENGTH, channels * patch**2), {name: t for name, t in extras.items() if name in names}


def _media(config, names):
    for name in ("pixel_values", "pixel_values_videos", *["hidden_states"] * ("grid_thw" in names)):
        if name in names:
            yield from ({name: pixels} | extras for pixels, extras in _images(config, names))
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
        for shape, length in (((64, bins), 64), ((bins, frames), frames), ((bins, 200), 200)):
            if "input_features_mask" in names:
                yield {
                    "input_features": torch.randn(BATCH, *shape),
                    "input_features_mask": torch.ones(BATCH, length).long(),
                }
    if "flattened_patches" in names:  # each patch starts with its row and column
        patches = torch.cat([torch.randint(1, 4, (BATCH, LENGTH, 2)), torch.randn(BATCH, LENGTH, 768)], dim=-1)
        yield {"flattened_patches": patches, "attention_mask": RIGHT}
    if "perceiver_embeddings" in names:
        pixels = next(_images(config, names))[0][:, None]
        yield {"pixel_values": pixels, "image_attention_mask": torch.ones(BATCH, LENGTH, 1, dtype=torch.long)}
    if "past_values_padding" in names:
        zeros = torch.zeros(BATCH, 64, dtype=torch.long)
        yield {"past_values": torch.randn(BATCH, 64), "past_values_padding": zeros, "freq": zeros[:, :1]}
    if "past_values" in names:
        length, channels = _field(config, "context_length", default=64), _field(config, "num_input_channels", default=1)
        yield from ({"past_values": torch.randn(BATCH, length, *last)} for last in ((channels,), ()))


def _tensors(result):
    if isinstance(result, torch.Tensor):
        return [result] if result.is_floating_point() else []
    if isinstance(result, Mapping):  # only eager gives the weights
        result = [value for name, value in result.items() if not str(name).endswith("attentions")]
    return [t for item in result for t in _tensors(item)] if isinstance(result, (list, tuple)) else []


def _forward(inputs, model):
    """Results at padded tokens are left out: there a row that sees no key is zeros, and in eager a mean."""
    real = inputs.get("attention_mask")
    return [t if real is None or t.shape[:2] != real.shape else t[real.bool()] for t in _tensors(model(**inputs))]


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
    padding = PADDING if model.can_generate() else RIGHT  # other models pool over the tokens, the first one included
    text = [{"input_ids": tokens, "attention_mask": padding}, {"input_ids": tokens}] if "input_ids" in names else []
    media = list(_media(config, names))
    inputs = text + [words | medium for words in text[:1] for medium in media] + media
    boxes = {"bbox": torch.tensor([1, 1, 2, 2]).expand(BATCH, LENGTH, 4)} if "bbox" in names else {}
    prompts = {"qformer_input_ids": tokens} if "qformer_input_ids" in names else {}
    inputs += [given | boxes | prompts for given in inputs if boxes or prompts]
    if isinstance(image_token := getattr(config, "image_token_id", None), int):
        inputs += [given | {"input_ids": tokens.index_fill(1, torch.tensor([4, 5]), image_token)} for given in inputs]
    if "inputs_embeds" in names:
        inputs.append({"inputs_embeds": torch.randn(BATCH, LENGTH, getattr(config, "hidden_size", 1))})
    decoded = [given | {"decoder_input_ids": tokens[:, :7]} for given in inputs if "decoder_input_ids" in names]
    uses = {"forward": [partial(_forward, given) for given in decoded + inputs]}
    unpadded = [
        {name: t for name, t in given.items() if name != "attention_mask"}
        for given in decoded + inputs
        if "attention_mask" in given
    ]
    uses["unpadded"] = [partial(_forward, given) for given in unpadded]
    if model.can_generate():
        left_padded = [{name: t[:2] for name, t in given.items()} for given in text[:1] + media]
        uses["generate"] = [partial(_generate, given) for given in left_padded]
    if hasattr(model, "get_image_features"):
        images = _media(config, inspect.signature(model.get_image_features).parameters)
        uses["images"] = [partial(_image_features, given) for given in images]
    return uses

"""Inputs that a module may take, guessed from its signature, its config and its first layers."""

import inspect
import re

import torch

LENGTH = 12
PADDING = torch.tensor([[1] * LENGTH, [0] * 3 + [1] * (LENGTH - 3), [1] * (LENGTH - 4) + [0] * 4])
RIGHT = PADDING.sort(descending=True).values
BATCH = len(PADDING)
TOKENS = torch.randint(4, 24, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
GRID, PATCHES = torch.tensor([[1, 4, 4], [1, 4, 8]]), 48  # two images, as frames, rows and columns of patches
CAUSAL = torch.full((LENGTH, LENGTH), torch.finfo().min).triu(1).expand(BATCH, 1, -1, -1)
CROSSED = re.compile(r"^(encoder_hidden|key_value|cross_attention)_states$")


def _field(config, *names, default):
    parts = [getattr(config, part, None) for part in ("vision_config", "audio_config", "encoder_config", "encoder")]
    parts += [getattr(config, part, None) for part in getattr(config, "sub_configs", ())]
    values = (getattr(part, name, None) for part in (*parts, config) for name in names)
    value = next((value for value in values if isinstance(value, (int, list, tuple))), default)
    return value if isinstance(value, int) else value[-1]


def _images(config, names):
    """Whole, as frames, as rows of patches, and as patches laid end to end."""
    size, channels = _field(config, "image_size", default=64), _field(config, "num_channels", default=3)
    patch, frames = _field(config, "patch_size", default=16), _field(config, "num_frames", default=2)
    extras = {"grid_thw": GRID, "image_grid_thw": GRID, "image_sizes": torch.full((BATCH, 2), size)}
    extras["merge_sizes"] = torch.ones(2, dtype=torch.long)
    if "grid_thw" in names or "image_grid_thw" in names:
        depth = _field(config, "temporal_patch_size", default=1)
        shapes = [(PATCHES, channels * depth * patch**2), (PATCHES, channels, patch, patch)]
    else:
        shapes = [(BATCH, *inner, channels, size, size) for inner in ((), (frames,))] + [(BATCH, channels, 256, 256)]
    if "target_sizes" in names:  # all patches side by side
        yield torch.randn(1, channels, patch, PATCHES * patch), {"target_sizes": torch.tensor([[4, 6]] * 2).int()}
    for shape in shapes:
        yield torch.randn(shape), {name: t for name, t in extras.items() if name in names}
    extras = {
        "spatial_shapes": torch.tensor([[3, 4], [3, 3], [2, 4]]),
        "pixel_attention_mask": RIGHT,
    }
    extras["pixel_position_ids"] = torch.cartesian_prod(torch.arange(3), torch.arange(4)).expand(BATCH, -1, -1)
    yield torch.randn(BATCH, LENGTH, channels * patch**2), {name: t for name, t in extras.items() if name in names}


def media(config, names):
    for name in ("pixel_values", "pixel_values_videos", *["hidden_states"] * ("grid_thw" in names)):
        if name in names:
            yield from ({name: pixels} | extras for pixels, extras in _images(config, names))
    if "input_values" in names:
        yield {
            "input_values": torch.randn(BATCH, 4000),
            "attention_mask": PADDING[[0, 2, 2]].repeat(1, 334)[:, :4000].cummin(1).values,
        }
        yield from (
            {"input_values": torch.randn(BATCH, *shape)}
            for shape in ((4000,), (1, 4000), (1024, 128), (3840,), (1, 3840))
        )
    if "input_features" in names:
        bins = _field(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
        frames = 2 * _field(config, "max_source_positions", default=32)
        if "attention_mask" in names and "input_ids" not in names:
            yield {
                "input_features": torch.randn(BATCH, 8 * LENGTH, bins),
                "attention_mask": RIGHT.repeat_interleave(8, dim=1),
            }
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


def model_inputs(model):
    """Text alone first, and padded before unpadded."""
    config, names = model.config, inspect.signature(model.forward).parameters
    padding = PADDING if model.can_generate() else RIGHT  # other models pool over the tokens, the first one included
    text = [{"input_ids": TOKENS, "attention_mask": padding}, {"input_ids": TOKENS}] if "input_ids" in names else []
    others = list(media(config, names))
    inputs = text + [words | medium for words in text[:1] for medium in others] + others
    boxes = {"bbox": torch.tensor([1, 1, 2, 2]).expand(BATCH, LENGTH, 4)} if "bbox" in names else {}
    prompts = {"qformer_input_ids": TOKENS} if "qformer_input_ids" in names else {}
    inputs += [given | boxes | prompts for given in inputs if boxes or prompts]
    if isinstance(image_token := getattr(config, "image_token_id", None), int):
        inputs += [given | {"input_ids": TOKENS.index_fill(1, torch.tensor([4, 5]), image_token)} for given in inputs]
    inputs += guessed_inputs(model, padding)
    return [given | {"decoder_input_ids": TOKENS[:, :7]} for given in inputs if "decoder_input_ids" in names] + inputs


def _shapes(module):
    """Those that its first layers take: tokens, a grid of them, patches laid end to end, or channels."""
    layers = [m for m in module.modules() if any(w.ndim > 1 for w in m.parameters(recurse=False))][:3]
    widths = [layer.in_features for layer in layers if isinstance(layer, torch.nn.Linear)]
    widths += [getattr(getattr(module, "config", None), "hidden_size", None)]
    for width in dict.fromkeys(filter(None, widths)):
        yield from ((BATCH, LENGTH, width), (PATCHES, width), (BATCH, 4, 4, width))
    for layer in layers:
        if hasattr(layer, "in_channels"):
            yield (BATCH, layer.in_channels, *[32 if len(layer.kernel_size) < 3 else 8] * len(layer.kernel_size))
            yield (BATCH, 32, layer.in_channels)
    yield from ((BATCH, width, LENGTH) for width in widths if width)


def _companion(name, main, head_size):
    """A required argument that goes with the main one."""
    tokens = main.shape[:2] if main.ndim > 2 else main.shape[:1]
    if re.search("position_embeddings|freqs", name):
        angles = torch.randn(*tokens, head_size)
        return angles.cos(), angles.sin()
    if "grid_thw" in name:
        return GRID
    if "cu_seqlens" in name:
        return torch.tensor([0, 16, PATCHES], dtype=torch.int32)
    if name.endswith("features_mask"):
        return torch.ones(tokens, dtype=torch.long)
    return None if "mask" in name else torch.randn_like(main)


def guessed_inputs(module, mask=CAUSAL):
    """Hidden states, whatever the module calls them. A model takes a 2-D mask, and a layer a 4-D one."""
    parameters = inspect.signature(module.forward).parameters
    names = [name for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not names:
        return
    first = "inputs_embeds" if "inputs_embeds" in names and names[0] == "input_ids" else names[0]
    required = [name for name in names if name != first and parameters[name].default is inspect.Parameter.empty]
    required += [name for name in names if name == "position_embeddings"]
    crossed = [name for name in names if CROSSED.search(name)]
    head_size = next((m.head_dim for m in module.modules() if isinstance(getattr(m, "head_dim", 0.0), int)), 64)
    keys = [m for name, m in module.named_modules() if re.search(r"(k_proj|key|to_k)$", name)]
    key_widths = dict.fromkeys(m.in_features for m in keys if isinstance(m, torch.nn.Linear))
    for shape in dict.fromkeys(_shapes(module)):
        main = torch.randn(shape)
        given = {first: main} | {name: _companion(name, main, head_size) for name in required}
        options = [{name: torch.randn(BATCH, 7, width) for name in crossed} for width in key_widths if crossed] + [{}]
        if "attention_mask" in names and shape[:2] == PADDING.shape:
            yield from (given | option | {"attention_mask": mask} for option in options)
        yield from (given | option for option in options)

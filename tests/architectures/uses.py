"""Ways to run a model or a part of it. Each use is a list of attempts, of which one may fit."""

import copy
import inspect
from collections.abc import Mapping
from functools import partial

import torch
from transformers import PreTrainedModel

from .inputs import guessed_inputs, media, model_inputs
from .known_inputs import known_inputs
from .layers import role_of


def _tensors(result):
    if isinstance(result, torch.Tensor):
        return [result] if result.numel() else []
    if isinstance(result, Mapping):  # only eager gives the weights
        result = [value for name, value in result.items() if not str(name).endswith("attentions")]
    return [t for item in result for t in _tensors(item)] if isinstance(result, (list, tuple)) else []


def _results(method, inputs):
    """Integers count only where there is nothing else, as from a tokenizer: a rounding error can change one."""
    results = _tensors(method(**copy.deepcopy(inputs)))  # some models write to their inputs
    return [t for t in results if t.is_floating_point()] or [t.float() for t in results]


def _forward(inputs, model):
    """Results at padded tokens are left out: there a row that sees no key is zeros, and in eager a mean."""
    real = inputs.get("attention_mask")
    results = _results(model, inputs)
    if not isinstance(model, PreTrainedModel):
        return results[:1]  # the weights may follow
    return [t if real is None or t.shape[:2] != real.shape else t[real.bool()] for t in results]


def _generate(inputs, model):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 4
    result = model.generate(**copy.deepcopy(inputs), **options, output_logits=True, return_dict_in_generate=True)
    return list(result.logits)


def _image_features(inputs, model):
    return _results(model.get_image_features, inputs)


def _encode(inputs, model):
    return _results(model.encode, inputs)


def has_forward(model):
    return type(model).forward is not torch.nn.Module.forward


def _inputs(module):
    guess = model_inputs if isinstance(module, PreTrainedModel) else guessed_inputs
    return known_inputs(module) or list(guess(module))


def uses_of(model):
    inputs = _inputs(model)
    padded = [given for given in inputs if given.get("attention_mask") is not None]
    unpadded = [{name: t for name, t in given.items() if name != "attention_mask"} for given in padded]
    uses = {
        "forward": [partial(_forward, given) for given in inputs],
        "unpadded": [partial(_forward, given) for given in unpadded],
    }
    if not has_forward(model) and hasattr(model, "encode"):
        uses["forward"] = [partial(_encode, given) for given in inputs]
    if model.can_generate():
        prompts = [given for given in inputs if "decoder_input_ids" not in given]
        uses["generate"] = [
            partial(_generate, {name: t[:2] for name, t in given.items() if isinstance(t, torch.Tensor)})
            for given in prompts
        ]
    if hasattr(model, "get_image_features"):
        images = media(model.config, inspect.signature(model.get_image_features).parameters)
        uses["images"] = [partial(_image_features, given) for given in images]
    return uses


def parts_of(model):
    """Paths and modules, outermost first, and of each stack only the first layer of each class."""
    parts = {}
    for path, part in list(model.named_modules())[1:]:
        parts.setdefault((role_of(path), tuple(map(type, part.modules()))), (path, part))
    return parts.values()


def uses_of_part(path, part):
    return [lambda model, given=given: _forward(given, model.get_submodule(path)) for given in _inputs(part)]

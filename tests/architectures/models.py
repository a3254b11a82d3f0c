"""Which class stands for each architecture, and models of it that differ only in their attention."""

import copy
from functools import cache
from importlib import import_module

import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

from .fixes import CLASSES

MAX_PARAMETERS = 150_000_000
FIRST_CHOICES = ("FOR_IMAGE_TEXT_TO_TEXT_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_SPEECH_SEQ_2_SEQ_", "FOR_CAUSAL_LM_", "")


@cache
def class_names():
    """For each architecture, a class that generates if there is one."""
    first = [f"MODEL_{kind}MAPPING_NAMES" for kind in FIRST_CHOICES]
    classes = {}
    for table in first + sorted(name for name in vars(modeling_auto) if name.endswith("_MAPPING_NAMES")):
        if table.startswith("MODEL_"):
            for name, found in getattr(modeling_auto, table).items():
                is_encoder = (
                    table == "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"
                    and name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
                )
                if not is_encoder:
                    classes.setdefault(name, CLASSES.get(name, found if isinstance(found, str) else found[0]))
    return dict(sorted(classes.items()))


def model_class(name):
    """From its own module, as the package does not export every one."""
    module = transformers.CONFIG_MAPPING[name].__module__.replace(".configuration_", ".modeling_")
    return getattr(transformers, class_names()[name], None) or getattr(import_module(module), class_names()[name])


def _build(kind, config, implementation):
    torch.manual_seed(0)
    options = {"attn_implementation": implementation, "experts_implementation": "eager", "dtype": torch.float32}
    return kind._from_config(copy.deepcopy(config), **options).eval()


def eager_model(kind, config):
    with torch.device("meta"):
        size = sum(weight.numel() for weight in _build(kind, config, "eager").parameters())
    if size > MAX_PARAMETERS:
        raise MemoryError(f"{size} parameters")
    model = _build(kind, config, "eager")
    # The default weights leave attention nearly uniform, or gate it off.
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.normal_(std=module.in_features**-0.5)
    for weight in model.parameters():
        if weight.is_floating_point() and (weight.abs() < 0.1).all():
            weight.normal_(std=0.1)
    return model


def twin(eager, config, implementation):
    """With eager's weights. It is built anew, since some models choose their attention as they are built."""
    with no_init_weights():
        model = _build(type(eager), config, implementation)
    for name, t in (*eager.named_parameters(remove_duplicate=False), *eager.named_buffers(remove_duplicate=False)):
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, t if isinstance(t, torch.nn.Parameter) else t.clone())
    return model

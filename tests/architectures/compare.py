"""One architecture under eager, sdpa and attn_ops, with the same weights."""

import copy
from functools import cache
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

from attn_ops._ops import run

from .shrink import configs
from .uses import uses_of

MAX_PARAMETERS = 150_000_000
TOLERANCE = 1e-3  # of a result's norm
FIRST_CHOICES = ("FOR_IMAGE_TEXT_TO_TEXT_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_SPEECH_SEQ_2_SEQ_", "FOR_CAUSAL_LM_", "")


class Verdict(NamedTuple):
    ours: str  # "runs on the ops", "ignores the setting", "fails", "wrong", or "not built"
    sdpa: bool = False  # whether that runs it
    detail: str = ""


@cache
def model_classes():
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
                    classes.setdefault(name, found if isinstance(found, str) else found[0])
    return dict(sorted(classes.items()))


def _build(kind, config, implementation):
    torch.manual_seed(0)
    options = {"attn_implementation": implementation, "experts_implementation": "eager", "dtype": torch.float32}
    return kind._from_config(copy.deepcopy(config), **options).eval()


def _randomise(model):
    """The default weights leave attention nearly uniform, or gate it off."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.normal_(std=module.in_features**-0.5)
    for weight in model.parameters():
        if weight.is_floating_point() and (weight.abs() < 0.1).all():
            weight.normal_(std=0.1)


def _run(use, model):
    torch.manual_seed(0)
    return use(model)


def _reference(kind, config):
    """The eager model, and for each use that fits it, that use and its results."""
    with torch.device("meta"):
        size = sum(weight.numel() for weight in _build(kind, config, "eager").parameters())
    if size > MAX_PARAMETERS:
        raise MemoryError(f"{size} parameters")
    model, wanted, errors = _build(kind, config, "eager"), {}, []
    _randomise(model)
    for name, attempts in uses_of(model).items():
        for use in attempts:
            try:
                results = _run(use, model)
            except Exception as error:
                errors.append(error)
                continue
            if results and not any(t.isnan().any() for t in results):
                wanted[name] = use, results
                break
    if "forward" not in wanted:
        raise (
            next((e for e in errors if not isinstance(e, TypeError)), errors[0])
            if errors
            else ValueError("no input fits")
        )
    return model, wanted


def _results(kind, config, implementation, eager, wanted):
    with no_init_weights():
        model = _build(kind, config, implementation)
    for name, t in (*eager.named_parameters(remove_duplicate=False), *eager.named_buffers(remove_duplicate=False)):
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, t if isinstance(t, torch.nn.Parameter) else t.clone())
    return {name: _run(use, model) for name, (use, _) in wanted.items()}


def _distances(results, wanted):
    if [t.shape for t in results] != [t.shape for t in wanted]:
        return torch.full((len(wanted),), torch.inf)
    ours, theirs = ([t.nan_to_num(torch.inf, 0, 0).clamp(-1e6, 1e6) for t in side] for side in (results, wanted))
    return torch.tensor([(a - b).norm() / (b.norm() + 1e-9) for a, b in zip(ours, theirs, strict=True)])


def _drift(eager, use, results):
    """How far each result moves when eager's own weights do by a rounding error, as after a top-k among near ties."""
    nudged = copy.deepcopy(eager)
    for weight in filter(torch.is_floating_point, nudged.parameters()):
        weight *= 1 + 1e-6 * torch.randn_like(weight)
    return _distances(_run(use, nudged), results)


def _describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


@torch.no_grad()
def compare(name):
    reasons = []
    for config in configs(name):
        try:
            kind = getattr(transformers, model_classes()[name])
            eager, wanted = _reference(kind, config)
            break
        except Exception as error:
            reasons.append(_describe(error))
    else:
        return Verdict("not built", detail=reasons[0] if reasons else "it has no default config")
    try:
        of_sdpa, sdpa = _results(kind, config, "sdpa", eager, wanted), True
    except Exception:
        of_sdpa, sdpa = None, False
    try:
        with mock.patch.object(run, "new_results", wraps=run.new_results) as calls:
            ours = _results(kind, config, "attn_ops", eager, wanted)
    except Exception as error:
        return Verdict("fails", sdpa, _describe(error))
    notes = []
    for name, (use, results) in wanted.items():
        distances = _distances(ours[name], results)
        is_close = distances <= TOLERANCE
        if is_close.all():
            notes.append(name)
            continue
        of_sdpa = of_sdpa or _results(kind, config, None, eager, wanted)  # by default, the parts that can use sdpa do
        nearest = torch.minimum(distances, _distances(ours[name], of_sdpa[name]))
        is_close = nearest <= TOLERANCE
        if is_close.all():
            notes.append(f"{name} (differs from eager as sdpa does)")
        elif is_close.any() and (is_close | (nearest <= 10 * _drift(eager, use, results))).all():
            notes.append(f"{name} (differs from both only where eager is unstable)")
        else:
            return Verdict("wrong", sdpa, f"{name} is off by {distances.max():.2g}")
    return Verdict("runs on the ops" if calls.called else "ignores the setting", sdpa, ", ".join(notes))

"""One architecture under eager, sdpa and attn_ops, with the same weights."""

import copy
from functools import cache, partial
from typing import NamedTuple

import torch

from .layers import attention_roles, reached_roles, role_of, spoiled
from .models import eager_model, model_class, twin
from .shrink import configs
from .uses import has_forward, parts_of, uses_of, uses_of_part

TOLERANCE = 1e-3  # of a result's norm


class Verdict(NamedTuple):
    ours: str  # "runs on the ops", "runs on the ops in parts", "ignores the setting", "fails", "wrong" or "unchecked"
    sdpa: str  # "runs", "fails" or "refuses"; where nothing ran, "declared" or "refuses"
    detail: str = ""
    unproven: tuple[str, ...] = ()  # the roles of the attention layers in which wrong ops would have gone unseen


class Run(NamedTuple):
    use: object
    results: list[torch.Tensor]  # eager's
    roles: set[str]  # those that it reaches


class Wrong(Exception):
    pass


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _run(use, model):
    torch.manual_seed(0)
    return use(model)


def _distances(results, wanted):
    if [t.shape for t in results] != [t.shape for t in wanted]:
        return torch.full((len(wanted),), torch.inf)
    ours, theirs = ([t.nan_to_num(torch.inf, 0, 0).clamp(-1e6, 1e6) for t in side] for side in (results, wanted))
    return torch.tensor([(a - b).norm() / (b.norm() + 1e-9) for a, b in zip(ours, theirs, strict=True)])


class Comparison:
    """Of one config's models."""

    def __init__(self, kind, config):
        self.eager = eager_model(kind, config)
        self.twin = cache(partial(twin, self.eager, config))
        self.roles = attention_roles(self.eager)
        self.unproven, self.errors, self.notes, self.runs = set(self.roles), [], [], []
        self.whole = {name: run for name, tries in uses_of(self.eager).items() if (run := self._first_to_fit(tries))}

    def _first_to_fit(self, attempts, needed=None):
        """The first use that eager runs, and that reaches one of the `needed` roles."""
        for use in attempts:
            try:
                with reached_roles(self.eager, self.roles) as reached:
                    results = _run(use, self.eager)
                if any(t.isnan().any() for t in results):  # a few models work only with sdpa's mask
                    results = _run(use, self.twin(None))
            except Exception as error:
                self.errors.append(error.with_traceback(None))
                continue
            if results and not any(t.isnan().any() for t in results) and (needed is None or needed & reached):
                return Run(use, results, reached)
        return None

    def _drift(self, run):
        """How far each result moves when eager's weights do by a rounding error, as after a top-k among near ties."""
        nudged = copy.deepcopy(self.eager)
        for weight in filter(torch.is_floating_point, nudged.parameters()):
            weight *= 1 + 1e-6 * torch.randn_like(weight)
        return _distances(_run(run.use, nudged), run.results)

    def _excuse(self, name, run, results, distances):
        of_sdpa = _run(run.use, self.twin(None))  # by default, the parts that can use sdpa do
        nearest = torch.minimum(distances, _distances(results, of_sdpa))
        is_close = nearest <= TOLERANCE
        if is_close.all():
            return "differs from eager as sdpa does", is_close
        if is_close.any() and (is_close | (nearest <= 10 * self._drift(run))).all():
            return "differs from both only where eager is unstable", is_close
        raise Wrong(f"{name} is off by {distances.max():.2g}")

    def _check(self, name, run):
        """Our results must be close. A role is proven if they would not have been, had the ops been wrong in it."""
        self.runs.append(run)
        ours = self.twin("attn_ops")
        results = _run(run.use, ours)
        distances = _distances(results, run.results)
        if not (is_close := distances <= TOLERANCE).all():
            excuse, is_close = self._excuse(name, run, results, distances)
            name = f"{name} ({excuse})"
        if name not in self.notes:
            self.notes.append(name)
        for role in run.roles & self.unproven:
            with spoiled(ours, self.roles[role]):
                if (_distances(_run(run.use, ours), results)[is_close] > 2 * TOLERANCE).any():
                    self.unproven.remove(role)

    def check(self):
        """The whole model first. Then, outermost first, each part that holds a role which is not yet proven."""
        for name, run in self.whole.items():
            self._check(name, run)
        is_whole = self.unproven < set(self.roles) and bool(self.whole.keys() & {"forward", "generate"})
        for path, part in parts_of(self.eager):
            needed = {role for role in self.unproven if any(f"{p}.".startswith(f"{path}.") for p in self.roles[role])}
            attempts = iter(uses_of_part(path, part) if needed else ())
            while needed & self.unproven and (run := self._first_to_fit(attempts, needed)):
                self._check(path, run)
                if role_of(path) not in needed:  # only a layer is cheap enough to try every input on
                    break
        if self.unproven < set(self.roles):
            return "runs on the ops" if is_whole else "runs on the ops in parts"
        return "unchecked" if self.roles or not self.whole else "ignores the setting"

    def sdpa(self):
        try:
            model = self.twin("sdpa")
        except ValueError:
            return "refuses"
        try:
            distances = [_distances(_run(run.use, model), run.results).max() for run in self.runs]
        except Exception:
            return "fails"
        if any(distance > TOLERANCE for distance in distances):
            self.notes.append("sdpa differs from eager")
        return "runs" if self.runs else "declared"


def _comparison(kind, name):
    """Of the smallest config that runs as a whole, or else of the smallest that builds."""
    built, errors = None, []
    for config in configs(name, errors):
        try:
            comparison = Comparison(kind, config)
        except Exception as error:
            errors.append(error)
            continue
        if "forward" in comparison.whole or not has_forward(comparison.eager):
            return comparison
        built = built or comparison
    if built is None:
        raise errors[0]
    return built


def unchecked(name, reason):
    return Verdict("unchecked", "declared" if getattr(model_class(name), "_supports_sdpa", True) else "refuses", reason)


@torch.no_grad()
def compare(name, with_sdpa=True):
    try:
        comparison = _comparison(model_class(name), name)
    except Exception as error:
        return unchecked(name, describe(error))
    notes = comparison.notes
    try:
        ours, unproven = comparison.check(), tuple(sorted(comparison.unproven))
    except Exception as error:
        ours, unproven = "wrong" if isinstance(error, Wrong) else "fails", ()
        notes.append(describe(error))
    if "forward" not in comparison.whole and has_forward(comparison.eager):
        error = next((e for e in comparison.errors if not isinstance(e, TypeError)), None)
        notes.append(f"eager ran no input as a whole{f' ({describe(error)})' if error else ''}")
    sdpa = comparison.sdpa() if with_sdpa else ""
    return Verdict(ours, sdpa, ", ".join(notes), unproven)

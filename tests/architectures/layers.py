"""The attention layers of a model: which there are, which a run reaches, and a way to make the ops wrong in them."""

import inspect
import re
import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel


@cache
def _follows_the_setting(kind):
    """Whether the class looks its attention function up, or is itself looked up in a table."""
    bases = [base for base in kind.__mro__ if base is not PreTrainedModel]
    methods = [inspect.unwrap(f) for base in bases for f in vars(base).values() if inspect.isfunction(f)]
    if any("ALL_ATTENTION_FUNCTIONS" in f.__code__.co_names for f in methods if inspect.isfunction(f)):
        return True
    tables = [table for name, table in vars(sys.modules[kind.__module__]).items() if name.endswith("ATTENTION_CLASSES")]
    return any(kind in table.values() for table in tables)


def role_of(path):
    """The layers of one stack have one role, such as `decoder.layers.N.cross_attn`."""
    return re.sub(r"\b\d+\b", "N", path)


def attention_roles(model):
    """For each role, the paths of its layers."""
    roles = defaultdict(list)
    for path, module in model.named_modules():
        if _follows_the_setting(type(module)):
            roles[role_of(path)].append(path)
    return dict(roles)


@contextmanager
def reached_roles(model, roles):
    reached = set()
    with ExitStack() as hooks:
        for role, paths in roles.items():
            for layer in map(model.get_submodule, paths):
                hooks.enter_context(layer.register_forward_hook(lambda *_, role=role: reached.add(role)))
        yield reached


class _NegateQueries(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), options=None):
        if op.namespace == "attn":
            args = (-args[0], *args[1:])
        return op(*args, **(options or {}))


@contextmanager
def spoiled(model, paths):
    """In these layers the ops get negated queries, and nothing else changes."""

    def spoil(forward):
        def spoiled_forward(*args, **options):
            with _NegateQueries():
                return forward(*args, **options)

        return spoiled_forward

    with ExitStack() as patches:
        for layer in map(model.get_submodule, paths):
            patches.enter_context(mock.patch.object(layer, "forward", spoil(layer.forward)))
        yield

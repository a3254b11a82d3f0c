"""Describes what programs rely on as plain data, and finds what a later description breaks in an earlier one."""

import argparse
import dataclasses
import inspect
import pkgutil
import runpy
import sys
import typing
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch

import attn_ops

ROOT = Path(attn_ops.__file__).parents[1]
ANY_DEFAULT = "..."  # of a key of `**options: Unpack[...]`, whose default is in the op's schema


def public_names():
    """Each module with no private part in its name, and what it exports."""
    found = ["attn_ops", *(module.name for module in pkgutil.walk_packages(attn_ops.__path__, "attn_ops."))]
    for name in (name for name in found if "._" not in name):
        yield name
        module = import_module(name)
        for export in [*getattr(module, "__all__", []), *{"__version__"} & vars(module).keys()]:
            yield f"{name}.{export}"
            if inspect.isclass(value := getattr(module, export)):
                yield from (f"{name}.{export}.{method}" for method in _methods(value))


def _methods(cls):
    return [
        name
        for name, method in inspect.getmembers(cls, inspect.isfunction)
        if name == "__call__" or not name.startswith("_")
    ]


def _attributes(cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return sorted(name for name in {*fields, *dir(cls)} - set(dir(Exception)) if not name.startswith("_"))


def describe_name(name):
    value = pkgutil.resolve_name(name)
    if inspect.isclass(value) and issubclass(value, Exception):
        return {"bases": [base.__name__ for base in value.__mro__[1:-1]]}
    if not callable(value):
        return {}
    signature, positional, keyword = inspect.signature(value), [], []
    for p in signature.parameters.values():
        if typing.get_origin(p.annotation) is typing.Unpack:
            keyword += [f"{key}={ANY_DEFAULT}" for key in typing.get_args(p.annotation)[0].__annotations__]
        elif p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            keyword.append("*" if p.kind == p.VAR_POSITIONAL else "**")
        else:
            (keyword if p.kind == p.KEYWORD_ONLY else positional).append(str(p.replace(annotation=p.empty)))
    described = {"positional": positional, "keyword": keyword}
    made = value if inspect.isclass(value) else signature.return_annotation
    if inspect.isclass(made) and made.__module__.startswith("attn_ops"):
        described["attributes"] = _attributes(made)
    return described


def op_names():
    return sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("attn::"))


def describe_op(name):
    op = getattr(torch.ops.attn, name.removeprefix("attn::"))
    arguments, returns = str(op.default._schema).removeprefix(f"{name}(").split(") -> ")
    positional, _, keyword = arguments.partition(", *, ")
    keyword = keyword.split(", ") if keyword else []
    return {"positional": positional.split(", "), "keyword": keyword, "returns": returns, "overloads": op.overloads()}


def command_paths():
    scripts = (path for folder in ("attn_ops", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py"))
    return sorted(path.relative_to(ROOT).as_posix() for path in scripts if "ArgumentParser(" in path.read_text())


class _Parsing(Exception):
    pass


def describe_command(path):
    """Runs the script as far as the parsing of its arguments."""

    def stop(parser, *_):
        raise _Parsing(parser)

    try:
        with (
            mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
            mock.patch.object(sys, "path", [*sys.path, str(ROOT), str(ROOT / "examples")]),
        ):
            runpy.run_path(str(ROOT / path), run_name="__main__")
    except _Parsing as parsing:
        actions = parsing.args[0]._actions
    described = {"positional": [], "keyword": [], "values": []}
    for action in actions:
        for name in action.option_strings or [action.dest]:
            optional = "" if action.required else f"={ANY_DEFAULT}"
            described["keyword" if action.option_strings else "positional"].append(name + optional)
            count = 1 if action.nargs is None else action.nargs
            described["values"] += [f"{name} takes {count}", *(f"{name} {choice}" for choice in action.choices or [])]
    return described


def _defaults(parameters):
    """By name, in order. A required parameter has the empty string."""
    return dict(parameter.partition("=")[::2] for parameter in parameters)


def breaks(then, now):
    """How a program that was written against `then` could fail against `now`."""
    old_places, new_places = (list(_defaults(d.get("positional", []))) for d in (then, now))
    old, new = (_defaults(d.get("positional", []) + d.get("keyword", [])) for d in (then, now))
    found = [f"{name} is gone" for name in old if name not in new]
    found += [
        f"{name} has moved" for i, name in enumerate(old_places) if name in new and new_places[i : i + 1] != [name]
    ]
    found += [f"{name} needs a default" for name in new if not new[name] and old.get(name, "*" not in name)]
    for name, default in old.items():
        if default and new.get(name) and ANY_DEFAULT not in (default, new[name]) and new[name] != default:
            found.append(f"{name} had the default {default}")
    for part in ("attributes", "bases", "values"):
        found += [f"{item} is gone" for item in then.get(part, []) if item not in now.get(part, [])]
    return found + [f"{part} has changed" for part in ("returns", "overloads") if then.get(part) != now.get(part)]

"""The typed functions go past the dispatcher where it would hand their call straight to the real kernel.

Getting there is a quarter of a call's host time. Anything that might convert an argument, or watch or change the call,
leaves it to the dispatcher.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import compress
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from attn_ops._ops.kernel import NO_REPEAT, RealKernel
from attn_ops._ops.schemas import ARGUMENT_TYPES
from attn_ops._torch_private import (
    any_requires_grad,
    autocast_is_on,
    count_dispatch_modes,
    forward_ad_level,
    ops_are_rerouted,
    profiler_is_on,
)

NOT_TAKEN = object()
SHORTCUTS: dict[str, RealKernel] = {}  # they meet only plain arguments, so any that repeat those are plain

_TENSORS: set[type] = {Tensor, torch.nn.Parameter}
_EXACT_TYPES: dict[str, set[type]] = {
    "Tensor": _TENSORS,
    "float": {float},
    "SymInt": {int},
    "bool": {bool},
    "str": {str},
    "ScalarType": {torch.dtype},
}
_is_negated: Callable[[Tensor], bool] = Tensor.is_neg  # a lazy view, which the dispatcher would resolve


@lru_cache(maxsize=256)
def _tensor_places(op: str, keywords: tuple[str, ...], *types: type) -> list[bool]:
    """Which values are tensors, if each has just the type that the schema asks for."""
    schema = ARGUMENT_TYPES[op]
    for name, given in zip([*list(schema)[: len(types) - len(keywords)], *keywords], types, strict=True):
        kind = schema.get(name, "")
        if given not in _EXACT_TYPES.get(kind.rstrip("?"), ()) and not (given is NoneType and kind.endswith("?")):
            return []
    return [given in _TENSORS for given in types]


def _is_plain(op: str, args: tuple, options: Mapping[str, Any]) -> bool:
    """By its arguments alone."""
    values = (*args, *options.values())
    tensors = [*compress(values, _tensor_places(op, (*options,), *map(type, values)))]
    return bool(tensors) and (tensors[0].is_cuda or tensors[0].is_cpu) and not any(map(_is_negated, tensors))


def take_shortcut(op: str, args: tuple, options: Mapping[str, Any]) -> Any:
    """The op's results, or `NOT_TAKEN`."""
    if is_dynamo_compiling() or has_torch_function(args) or count_dispatch_modes() or profiler_is_on():
        return NOT_TAKEN
    if forward_ad_level() >= 0 or (torch.is_grad_enabled() and any_requires_grad(*args, **options)):
        return NOT_TAKEN
    if (results := SHORTCUTS[op].repeat(args, options)) is not NO_REPEAT:
        return results
    if ops_are_rerouted() or autocast_is_on() or not _is_plain(op, args, options):  # a repeat's guard sees to these
        return NOT_TAKEN
    return SHORTCUTS[op].run_anew(args, options)

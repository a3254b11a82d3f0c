"""Whether the dispatcher would hand a call straight to the real kernel. Getting there is a third of a call's host time.

Anything that might convert an argument, or watch or change the call, leaves it to the dispatcher.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import compress
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from attn_ops._ops.schemas import ARGUMENT_TYPES
from attn_ops._torch_private import any_requires_grad, dispatch_is_plain, forward_ad_level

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


def is_plain_call(op: str, args: tuple, options: Mapping[str, Any]) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    values = (*args, *options.values())
    tensors = [*compress(values, _tensor_places(op, (*options,), *map(type, values)))]
    if not tensors or not (tensors[0].is_cuda or tensors[0].is_cpu) or any(map(_is_negated, tensors)):
        return False
    is_recorded = (torch.is_grad_enabled() and any_requires_grad(*tensors)) or forward_ad_level() >= 0
    return not is_recorded and not has_torch_function(tensors) and dispatch_is_plain()

"""The refusal of writes that PyTorch would compile wrongly."""

import warnings
from typing import Any

import torch
from torch import Tensor

from attn_ops._torch_private import base_of, compiled_inputs_sharing_storage, is_functional_alias, may_overlap, node_of


def writable_base(name: str, t: Tensor) -> Tensor:
    base = base_of(t)
    inputs = compiled_inputs_sharing_storage(base)
    if base.dtype != t.dtype or (inputs and is_functional_alias(base)):
        raise ValueError(
            f"{name} comes from .view(dtype), .detach() or .data in the compiled code, so writing to it would copy "
            "its whole buffer. Make that view outside, or pass a uint8 cache as it is, with cache_dtype"
        )
    # PyTorch merges such inputs into one and fixes their offsets in the graph, with no guard on them.
    if may_overlap(inputs):
        raise ValueError(
            f"{name} lies in a buffer that enters the compiled code as several overlapping or interleaved views, "
            "and torch.compile would mix up their offsets. Pass the buffer itself, and make the views inside"
        )
    return base


def check_not_copied(name: str, base: Tensor, mode: Any) -> None:
    """Inductor copies a buffer whose old contents it still needs, and gets the copy wrong at a storage offset."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import: it brings sympy

    node = node_of(base, mode)
    if node is None or node.target is not torch.ops.aten.as_strided.default:
        return
    problem = f"the compiled code uses what {name} held before it was written to, so Inductor copies its whole buffer"
    remedy = "Read or clone the old contents outside the compiled code"
    if not statically_known_true(base.storage_offset() == 0):
        raise ValueError(f"{problem}, which goes wrong for an input with a storage offset. {remedy}")
    if name != "out":  # which is no larger than the result
        warnings.warn(f"attn_ops: {problem} on every call. {remedy}", stacklevel=1)

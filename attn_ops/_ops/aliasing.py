"""What a traced tensor aliases, and the refusal of writes that PyTorch would compile wrongly.

PyTorch has no public way to ask any of this. tests/compile/test_views.py fails if a private way stops working.
"""

import warnings

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, get_proxy_slot


def base_of(t: Tensor) -> Tensor:
    """The graph input or new tensor that `t` is a view of, or `t` itself."""
    for base in (t._base, getattr(t, "_inference_mode_base", None)):
        if base is not None:
            return base
    return t


def _storage(t: Tensor) -> int:
    while isinstance(t, FunctionalTensor):
        t = torch._from_functional_tensor(t.elem)
    return t.untyped_storage()._cdata


def share_storage(a: Tensor, b: Tensor) -> bool:
    return _storage(a) == _storage(b)


def _inputs_sharing_storage(base: Tensor) -> list[Tensor]:
    """Among the real inputs of the graph that torch.compile is working on, if it is."""
    from torch._dynamo.symbolic_convert import tls  # slow to import, and already there when compiling

    frame, fake_mode = getattr(tls, "current_tx", None), maybe_get_fake_mode(base)
    if frame is None or fake_mode is None:
        return []
    inputs = [t for t in frame.output.example_inputs() if type(t) in (Tensor, torch.nn.Parameter)]
    return [t for t in inputs if t.layout == torch.strided and share_storage(fake_mode.from_tensor(t), base)]


def writable_base(name: str, t: Tensor) -> Tensor:
    base = base_of(t)
    inputs = _inputs_sharing_storage(base)
    if base.dtype != t.dtype or (inputs and isinstance(base, FunctionalTensor) and not base.is_base_tensor()):
        raise ValueError(
            f"{name} comes from .view(dtype), .detach() or .data in the compiled code, so writing to it would copy "
            "its whole buffer. Make that view outside, or pass a uint8 cache as it is, with cache_dtype"
        )
    # PyTorch merges such inputs into one and fixes their offsets in the graph, with no guard on them.
    if torch._C._dynamo.guards.compute_overlapping_tensors(inputs, symbolic=False):
        raise ValueError(
            f"{name} lies in a buffer that enters the compiled code as several overlapping or interleaved views, "
            "and torch.compile would mix up their offsets. Pass the buffer itself, and make the views inside"
        )
    return base


def check_not_copied(name: str, base: Tensor, mode: ProxyTorchDispatchMode) -> None:
    """Inductor copies a buffer whose old contents it still needs, and gets the copy wrong at a storage offset."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # as above: it brings sympy

    slot = get_proxy_slot(base, mode.tracer, None)
    if slot is None or slot.proxy.node.target is not torch.ops.aten.as_strided.default:
        return
    problem = f"the compiled code uses what {name} held before it was written to, so Inductor copies its whole buffer"
    remedy = "Read or clone the old contents outside the compiled code"
    if not statically_known_true(base.storage_offset() == 0):
        raise ValueError(f"{problem}, which goes wrong for an input with a storage offset. {remedy}")
    if name != "out":  # which is no larger than the result
        warnings.warn(f"attn::write_cache: {problem} on every call. {remedy}", stacklevel=1)

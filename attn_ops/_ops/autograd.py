"""Autograd and autocast. Without a formula, PyTorch would only warn and give wrong gradients."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from attn_ops._calls.writes import Append
from attn_ops._ops import backward, mutating  # noqa: F401  (their kernels must be registered first)
from attn_ops._ops.checks import check_attention
from attn_ops._ops.functional import REAL_KERNELS, register_kernels
from attn_ops._ops.schemas import LIBRARY
from attn_ops._ops.seeds import seeded
from attn_ops._problem import paged_problem
from attn_ops._torch_private import any_requires_grad, apply_function, below_autograd, forward_ad_level

# The keys of plain tensors with no mode active: nothing lies between autograd and the real kernel.
_PLAIN_KEYSETS = {
    (torch.DispatchKeySet(device) | torch.DispatchKeySet(autograd)).raw_repr()
    for device, autograd in (
        (torch.DispatchKey.CPU, torch.DispatchKey.AutogradCPU),
        (torch.DispatchKey.CUDA, torch.DispatchKey.AutogradCUDA),
    )
}


def _refuse_backward(grad: Tensor, like: Tensor, reason: str) -> NoReturn:
    raise NotImplementedError(reason)


# An op raises only when it runs. A formula that raised in Python would also stop the forward pass from compiling.
register_kernels("_refuse_backward", _refuse_backward, lambda grad, like, reason: torch.empty_like(like))


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, reason: str, *inputs: Tensor) -> Any:
        ctx.reason, ctx.inputs = reason, [(t.shape, t.dtype) for t in inputs]
        return call()

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple:
        likes = (grad.new_empty((), dtype=dtype).expand(shape) for shape, dtype in ctx.inputs)
        return None, None, *(torch.ops.attn._refuse_backward(grad, like, ctx.reason) for like in likes)


def _below_autograd(name: str) -> Callable[[torch.DispatchKeySet, tuple, dict], Any]:
    op, real = getattr(torch.ops.attn, name).default, REAL_KERNELS[name]
    draws_seeds = name.startswith("prefill")

    def call(keyset: torch.DispatchKeySet, args: tuple, options: dict) -> Any:
        with below_autograd():
            if keyset.raw_repr() in _PLAIN_KEYSETS:  # a second trip through the dispatcher would double its cost
                return real(*args, **options)
            if draws_seeds:  # a checkpoint may run even a call without gradients again
                options = seeded(args[0], options, under_a_mode=True)
            return op.redispatch(keyset.remove(keyset.highestPriorityTypeId()), *args, **options)

    return call


class _Prefill(torch.autograd.Function):
    """Takes every argument by position, as autograd tracks no others: the five inputs, then the named options."""

    @staticmethod
    def forward(ctx: Any, call: Any, names: tuple[str, ...], *values: Any) -> tuple[Tensor, Tensor]:
        out, lse = call(values[:5], dict(zip(names, values[5:], strict=True)))
        ctx.names, ctx.plain = names, [None if isinstance(value, Tensor) else value for value in values]
        ctx.save_for_backward(out, lse, *(value if isinstance(value, Tensor) else None for value in values))
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple:
        out, lse, *tensors = ctx.saved_tensors
        values = [plain if t is None else t for t, plain in zip(tensors, ctx.plain, strict=True)]
        options = dict(zip(ctx.names, values[5:], strict=True))
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        arguments = (grad_out, grad_lse, out, lse, *values[:5])
        *grads, grad_sinks = torch.ops.attn._prefill_backward(*arguments, **options)
        named = {}
        for name in compress(ctx.names, ctx.needs_input_grad[7:]):
            if name == "sinks":
                named[name] = grad_sinks
            elif name == "attn_mask":
                named[name] = torch.ops.attn._prefill_mask_backward(*arguments, **options)
            else:
                reason = f"attn::prefill has no gradient for {name}; detach them"
                named[name] = torch.ops.attn._refuse_backward(grad_out, options[name], reason)
        return None, None, *grads, None, None, *map(named.get, ctx.names)


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *sides: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*sides)
        return call(sides, {})

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        return None, *torch.ops.attn._merge_backward(*grads, *ctx.saved_tensors)


def _is_recorded(name: str, args: tuple, options: dict) -> bool:
    """Whether autograd must record this call. A tangent is refused, since PyTorch would take its result for zero."""
    if forward_ad_level() >= 0:
        tensors = (t for t in (*args, *options.values()) if isinstance(t, Tensor))
        if any(forward_ad.unpack_dual(t).tangent is not None for t in tensors):
            raise NotImplementedError(f"attn::{name} has no forward-mode derivative")
    return is_grad_enabled() and any_requires_grad(*args, **options)


def _register(name: str, recorded: Callable[[torch.DispatchKeySet, tuple, dict], Any]) -> None:
    """`recorded` serves the calls that autograd must record."""
    call, real = _below_autograd(name), REAL_KERNELS[name]

    def kernel(keyset: torch.DispatchKeySet, *args: Any, **options: Any) -> Any:
        if (is_grad_enabled() or forward_ad_level() >= 0) and _is_recorded(name, args, options):
            return recorded(keyset, args, options)
        return real(*args, **options) if keyset.raw_repr() in _PLAIN_KEYSETS else call(keyset, args, options)

    LIBRARY.impl(name, kernel, "Autograd", with_keyset=True)


def _register_without_gradient(name: str, reason: str) -> None:
    call = _below_autograd(name)

    def recorded(keyset: torch.DispatchKeySet, args: tuple, options: dict) -> Any:
        inputs = [t for t in (*args, *options.values()) if isinstance(t, Tensor) and t.requires_grad]
        return apply_function(_WithoutGradient, lambda: call(keyset, args, options), reason, *inputs)

    _register(name, recorded)


def _register_with_gradients() -> None:
    prefill, merge = _below_autograd("prefill_with_lse"), _below_autograd("merge")

    def with_lse(keyset: torch.DispatchKeySet, args: tuple, options: dict) -> Any:
        options = seeded(args[0], options, under_a_mode=keyset.raw_repr() not in _PLAIN_KEYSETS)
        inputs = (*args, None, None)[:5]  # the dispatcher drops trailing defaults
        return apply_function(_Prefill, partial(prefill, keyset), tuple(options), *inputs, *options.values())

    _register("prefill_with_lse", with_lse)
    _register("prefill", lambda *call: with_lse(*call)[0])
    _register("merge", lambda keyset, args, options: apply_function(_Merge, partial(merge, keyset), *args))


def _register_paged_into() -> None:
    call = _below_autograd("paged_into")

    def kernel(keyset: torch.DispatchKeySet, *args: Any, **options: Any) -> None:
        if not _is_recorded("paged_into", args, options):
            return call(keyset, args, options)
        # `copy_` gives the buffer paged's history, whose backward raises. It would also broadcast, so check first.
        out, *rest = args
        check_attention(paged_problem(*rest, out=out, **options))
        out.copy_(torch.ops.attn.paged.default(*rest, **options))

    LIBRARY.impl("paged_into", kernel, "Autograd", with_keyset=True)


def _register_append() -> None:
    """No gradient flows into a cache, so only the rotation is recorded."""
    call = _below_autograd("append")

    def recorded(keyset: torch.DispatchKeySet, args: tuple, options: dict) -> Any:
        a = Append(*args)
        inputs = [t for t in (a.q, a.cos, a.sin) if a.q is not None and t is not None and t.requires_grad]
        if not inputs:
            return call(keyset, args, options)
        return apply_function(_WithoutGradient, lambda: call(keyset, args, options), _no_backward("append"), *inputs)

    _register("append", recorded)


def _no_backward(name: str) -> str:
    return f"attn::{name} has no backward pass; call it under torch.no_grad() or torch.inference_mode()"


def _register_autocast(name: str, device_type: str, key: str) -> None:
    """As SDPA does it. `register_autocast` would fix the dtype, and would cast alibi_slopes too."""
    op = getattr(torch.ops.attn, name).default

    def kernel(*args: Any, **options: Any) -> Any:
        dtype = torch.get_autocast_dtype(device_type)
        qkv = [t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in args[:3]]
        with torch.autocast(device_type, enabled=False):
            return op(*qkv, *args[3:], **options)

    LIBRARY.impl(name, kernel, key)


_register_with_gradients()
for _op in ("decode", "decode_with_lse", "paged", "paged_with_lse"):
    _register_without_gradient(_op, _no_backward(_op))
for _op in ("prefill", "merge"):
    _register_without_gradient(f"_{_op}_backward", f"attn::{_op} has no second derivative")
_register_without_gradient("_prefill_mask_backward", "attn::prefill has no second derivative")
_register_paged_into()
_register_append()
# No gradient flows into a cache, and only a graph that autograd has already been through holds the private ops.
for _op in ("write_cache", "_write_cache_placed", "_append_placed", "_paged_into_placed", "_dropout_seed"):
    LIBRARY.impl(_op, torch.library.fallthrough_kernel, "Autograd")
for _op in ("prefill", "prefill_with_lse"):
    _register_autocast(_op, "cuda", "AutocastCUDA")
    _register_autocast(_op, "cpu", "AutocastCPU")

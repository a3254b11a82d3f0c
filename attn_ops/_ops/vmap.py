"""`torch.vmap` over the ops that have gradients. It loops over the others by itself.

The samples become more sequences or more heads of one call. Where they can be neither, each gets a call of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attn_ops._axes import axes_of
from attn_ops._calls.merge import Merge
from attn_ops._ops.checks import check_attention, check_merge
from attn_ops._ops.schemas import ARGUMENT_TYPES, LIBRARY
from attn_ops._ops.seeds import seeded
from attn_ops._options import OPTIONS
from attn_ops._problem import prefill_problem
from attn_ops._torch_private import as_samples, call_vmap_rule, current_vmap

Arguments = dict[str, Any]
Dims = dict[str, int | None]  # the dimension of each argument that vmap maps over


def _samples_first(t: Tensor, dim: int | None, samples: int) -> Tensor:
    return t.expand(samples, *t.shape) if dim is None else t.movedim(dim, 0)


def _loop(op: Callable, samples: int, dims: Dims, arguments: Arguments) -> list[Tensor]:
    mapped = {name: arguments[name].unbind(dim) for name, dim in dims.items() if dim is not None}
    results = [op(**arguments | {name: t[i] for name, t in mapped.items()}) for i in range(samples)]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def _foldable_axes(sample: Arguments, dims: Dims, shaped_like: tuple[str, ...]) -> dict[str, int] | None:
    """For each tensor that widens, the axis that takes in the samples."""
    if any(name in OPTIONS and OPTIONS[name].is_used(x) and not OPTIONS[name].sharding for name, x in sample.items()):
        return None
    axes = {name: axes_of(name, t) for name, t in sample.items() if isinstance(t, Tensor)}
    # What is mapped must widen, and so must each result, or it would be a sum over the samples.
    widening = [name for name in axes if dims[name] is not None or name in shaped_like]
    shared_mask = {} if "attn_mask" in widening else axes.get("attn_mask", {})  # it must not be copied for each sample
    # Sequences come first, as they usually fold without a copy.
    for kind in ("heads",) if "cu_seqlens_q" in axes else ("batch", "heads"):
        if kind not in shared_mask and all(kind in axes[name] for name in widening):
            return {name: own[kind] for name, own in axes.items() if kind in own}
    return None


def _prefill_rule(
    shaped_like: tuple[str, ...], op: Callable, sample: Arguments, samples: int, dims: Dims, arguments: Arguments
) -> list[Tensor]:
    """Each result has the axes of an argument in `shaped_like`. `sample` is what the mapped function sees of those."""
    if (axes := _foldable_axes(sample, dims, shaped_like)) is None:
        return _loop(op, samples, dims, arguments)
    folded = {
        name: _samples_first(arguments[name], dims[name], samples).movedim(0, axis).flatten(axis, axis + 1)
        for name, axis in axes.items()
    }
    return [
        t.unflatten(axes[name], (samples, sample[name].shape[axes[name]])).movedim(axes[name], 0)
        if name in axes
        else _samples_first(t, None, samples)  # the empty gradient of absent sinks
        for t, name in zip(op(**arguments | folded), shaped_like, strict=True)
    ]


def _merge_rule(op: Callable, sample: Arguments, samples: int, dims: Dims, arguments: Arguments) -> list[Tensor]:
    return op(**{name: _samples_first(t, dims[name], samples) for name, t in arguments.items()})


def _batched(name: str, rule: Callable, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    """`register_vmap` refuses ops with keyword-only tensors."""
    op = getattr(torch.ops.attn, name).default
    sample = dict(zip(ARGUMENT_TYPES[name], args, strict=False)) | options
    return call_vmap_rule(op, partial(rule, op, sample), sample)


def _prefill_with_lse(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    check_attention(prefill_problem(*args, **options))  # so that an error gives the shapes of one sample
    return _batched("prefill_with_lse", partial(_prefill_rule, ("q", "q")), *args, **options)


def _mask_rule(op: Callable, *rest: Any) -> list[Tensor]:
    return _prefill_rule(("attn_mask",), lambda **arguments: [op(**arguments)], *rest)


def _mask_backward(*args: Any, **options: Any) -> Tensor:
    return _batched("_prefill_mask_backward", _mask_rule, *args, **options)[0]


def _merge(*sides: Tensor) -> tuple[Tensor, ...]:
    check_merge(Merge(*sides))
    return _batched("merge", _merge_rule, *sides)


# Dropout follows vmap's `randomness`. These kernels run whether or not an argument is mapped.

_VMAP_MODE = torch.DispatchKey.FuncTorchVmapMode


def _draw_seeds(keyset: torch.DispatchKeySet, fresh: Tensor) -> Tensor:
    samples, randomness = current_vmap()
    if randomness == "error":
        raise RuntimeError('dropout_p without a dropout_seed needs vmap\'s randomness to be "different" or "same"')
    draw = partial(torch.ops.attn._dropout_seed.default.redispatch, keyset.remove(_VMAP_MODE))
    if randomness == "same":
        return draw(fresh)
    return as_samples(torch.stack([draw(torch.empty_like(fresh)) for _ in range(samples)]))


def _with_seeds(op: Any, keyset: torch.DispatchKeySet, *args: Any, **options: Any) -> Any:
    if (with_seed := seeded(args[0], options)) is not options:
        return op(*args, **with_seed)
    return op.redispatch(keyset.remove(_VMAP_MODE), *args, **options)


for _name, _kernel in {
    "prefill": lambda *args, **options: _prefill_with_lse(*args, **options)[0],
    "prefill_with_lse": _prefill_with_lse,
    "merge": _merge,
    "_prefill_backward": partial(_batched, "_prefill_backward", partial(_prefill_rule, ("q", "k", "v", "sinks"))),
    "_prefill_mask_backward": _mask_backward,
    "_merge_backward": partial(_batched, "_merge_backward", _merge_rule),
}.items():
    LIBRARY.impl(_name, _kernel, "FuncTorchBatched")
LIBRARY.impl("_dropout_seed", _draw_seeds, "FuncTorchVmapMode", with_keyset=True)
for _name in ("prefill", "prefill_with_lse"):
    _op = getattr(torch.ops.attn, _name).default
    LIBRARY.impl(_name, partial(_with_seeds, _op), "FuncTorchVmapMode", with_keyset=True)

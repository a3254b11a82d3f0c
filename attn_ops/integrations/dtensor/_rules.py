"""Each op on DTensors: take this rank's part of every argument, run the op on those, and wrap the results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from attn_ops._axes import axes_of
from attn_ops._ops.schemas import ARGUMENT_TYPES
from attn_ops._options import OPTIONS
from attn_ops.integrations.dtensor._split import Axes, Split

_KEYS = ("k", "v", "k_cache", "v_cache")


def _by_name(op: Any, args: tuple, options: dict) -> dict[str, Any]:
    # The dispatcher drops trailing arguments that equal their defaults.
    return dict(zip(ARGUMENT_TYPES[op.name().removeprefix("attn::")], args, strict=False)) | options


def _axes_in_call(name: str, arguments: dict[str, Any]) -> Axes:
    t = arguments[name]
    axes = axes_of(name, t)
    if any(axis < 0 or axis >= t.ndim for axis in axes.values()):
        raise ValueError(f"{name} has shape {list(t.shape)}, which is too few dimensions")
    if name in _KEYS and t.shape[axes["heads"]] == 1:  # every rank needs the only KV head
        del axes["heads"]
    # Page ids may point anywhere in a pool that is whole on every rank.
    if name in _KEYS and "block_table" in arguments and not _is_cut(t, 0):
        del axes["batch"]
    if name == "q" and arguments.get("cu_seqlens_q") is not None:  # a cut through tokens could fall within a sequence
        del axes["batch"]
    return axes


def _is_cut(t: Tensor, axis: int) -> bool:
    return isinstance(t, DTensor) and any(placement.is_shard(axis) for placement in t.placements)


def _localise(lead: str, arguments: dict[str, Any], written: tuple[str, ...]) -> tuple[Split, dict[str, Any]]:
    for name, value in arguments.items():
        if name in OPTIONS and OPTIONS[name].is_used(value) and not OPTIONS[name].sharding:
            raise NotImplementedError(f"{name} was given with DTensors, but ranks could not agree on its effect")
    split = Split(lead, arguments[lead], _axes_in_call(lead, arguments))
    return split, {
        name: split.local(name, t, _axes_in_call(name, arguments), name in written) if isinstance(t, Tensor) else t
        for name, t in arguments.items()
    }


def _renumber(ids: Tensor, split: Split, count: int) -> Tensor:
    """From ids in the whole cache to ids in this rank's `count`. Another rank's id ends up too large, and so is bad."""
    first = split.index("batch") * count
    return torch.where(ids < 0, ids, torch.where(ids < first, count, ids - first))


def _attend(cls: type, op: Any, types: Any, args: tuple, options: dict) -> Any:
    arguments = _by_name(op, args, options)
    split, local = _localise("q", arguments, written=("out",))
    if "block_table" in arguments and _is_cut(arguments["k_cache"], 0) != _is_cut(arguments["v_cache"], 0):
        raise ValueError("one of k_cache and v_cache has its pages sharded, but both or neither must")
    if "block_table" in arguments and _is_cut(arguments["k_cache"], 0):
        local["block_table"] = _renumber(local["block_table"], split, local["k_cache"].shape[0])
    results, axes = op(**local), axes_of("q", local["q"])  # out and lse have their heads where q does
    if isinstance(results, tuple):
        return tuple(split.wrap(t, axes) for t in results)
    return None if results is None else split.wrap(results, axes)


def _write_cache(cls: type, op: Any, types: Any, args: tuple, options: dict) -> None:
    arguments = _by_name(op, args, options)
    split, local = _localise("k_cache", arguments, written=("k_cache", "v_cache"))
    if split.parts("batch") > 1:
        if (slots := arguments["slots"].shape[0]) != (rows := arguments["k"].shape[0]):
            raise ValueError(f"slots has {slots} entries, but must have k's {rows} when pages are sharded")
        local["slots"] = _renumber(local["slots"], split, local["k_cache"].shape[0] * local["k_cache"].shape[1])
    op(**local)


def _append(cls: type, op: Any, types: Any, args: tuple, options: dict) -> tuple[Tensor, Tensor]:
    arguments = _by_name(op, args, options)
    lead = "k_cache" if arguments["q"] is None else "q"
    split, local = _localise(lead, arguments, written=("k_cache", "v_cache"))
    if split.parts("batch") > 1:
        raise NotImplementedError(f"{lead} is sharded in dimension 0, but append takes only sharded heads")
    q, lengths = op(**local)
    return split.wrap(q, axes_of("q", q) if lead == "q" else {}), split.wrap(lengths, {})


def _with_gradients_placed(arguments: dict[str, Any], like: DTensor) -> dict[str, Any]:
    """Later layers decide how a gradient arrives, and no caller can step in. So this alone may communicate."""
    names = [name for name in ("grad_out", "grad_lse") if arguments.get(name) is not None]
    return arguments | {name: arguments[name].redistribute(placements=like.placements) for name in names}


def _prefill_backward(cls: type, op: Any, types: Any, args: tuple, options: dict) -> tuple[Tensor, ...]:
    arguments = _by_name(op, args, options)
    split, local = _localise("q", _with_gradients_placed(arguments, arguments["q"]), written=())
    axes = [{} if arguments.get(name) is None else _axes_in_call(name, arguments) for name in ("q", "k", "v", "sinks")]
    return tuple(split.wrap(t, own, summed=True) for t, own in zip(op(**local), axes, strict=True))


def _mask_backward(cls: type, op: Any, types: Any, args: tuple, options: dict) -> Tensor:
    arguments = _by_name(op, args, options)
    split, local = _localise("q", _with_gradients_placed(arguments, arguments["q"]), written=())
    return split.wrap(op(**local), _axes_in_call("attn_mask", arguments), summed=True)


def _merge(cls: type, op: Any, types: Any, args: tuple, options: dict) -> tuple[Tensor, ...]:
    """Forward and backward."""
    arguments = _by_name(op, args, options)
    axes = {f"rows {axis}": axis for axis in range(arguments["out_a"].ndim - 1)}
    split = Split("out_a", arguments["out_a"], axes)
    arguments = _with_gradients_placed(arguments, arguments["out_a"])
    return tuple(split.wrap(t, axes) for t in op(**{name: split.local(name, t, axes) for name, t in arguments.items()}))


def _refuse_backward(cls: type, op: Any, types: Any, args: tuple, options: dict) -> Tensor:
    grad, like, reason = args
    return DTensor.from_local(op(grad.to_local(), like.to_local(), reason), like.device_mesh, like.placements)


RULES: dict[str, Callable] = {
    **{f"{name}{suffix}": _attend for name in ("prefill", "decode", "paged") for suffix in ("", "_with_lse")},
    "paged_into": _attend,
    "write_cache": _write_cache,
    "append": _append,
    "merge": _merge,
    # What autograd calls, with the DTensors that it saved
    "_prefill_backward": _prefill_backward,
    "_prefill_mask_backward": _mask_backward,
    "_merge_backward": _merge,
    "_refuse_backward": _refuse_backward,
}

"""Checks a call on every rank before any of them sends keys. A rank that raised alone would leave the rest waiting."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import attn_ops

_MASKS = ("causal", "window_left", "window_right", "seq_starts", "seq_ends")
_OPTIONS = ("scale", *_MASKS, "softcap", "alibi_slopes", "sinks", "backend")


def _describe(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """What must be the same on all ranks. Raises if this rank's call is bad."""
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"ring_attention has no option {name!r}. It takes {', '.join(_OPTIONS)}")
    for name, t in (("q", q), ("k", k), ("v", v)):
        if not isinstance(t, Tensor):
            raise TypeError(f"{name} is of type {type(t).__name__}, but must be a tensor")
        if t.ndim != 4 or t.shape[1] != q.shape[1]:
            raise ValueError(f"{name} has shape {list(t.shape)}, but must be [B, S, heads, head size], with q's S")
    out = attn_ops.prefill(q[:, :0], k[:, :0], v[:, :0], **options)  # the op's own checks, and autocast's dtype
    if torch.is_grad_enabled() and (slopes := options.get("alibi_slopes")) is not None and slopes.requires_grad:
        raise NotImplementedError("ring_attention has no gradient for alibi_slopes; detach them")
    return {
        "B": q.shape[0],
        "(H, D)": tuple(q.shape[2:]),
        "(Hk, Dv)": tuple(v.shape[2:]),
        "dtype": out.dtype,
        "the device type": q.device.type,
        "the need for gradients": out.requires_grad,
        **{name: "a tensor" if isinstance(value, Tensor) else value for name, value in options.items()},
    }


def agree(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], group: dist.ProcessGroup | None
) -> tuple[list[int], torch.dtype]:
    """Each rank's number of tokens, and the dtype to compute in."""
    reports: list[Any] = [None] * dist.get_world_size(group)
    try:
        call = _describe(q, k, v, options)
    except Exception as error:
        dist.all_gather_object(reports, f"{type(error).__name__}: {error}", group)
        raise
    dist.all_gather_object(reports, (q.shape[1], call), group)
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise ValueError(f"rank {rank} refused its call of ring_attention with {report}")
    lengths, calls = zip(*reports, strict=True)
    for name in dict.fromkeys(name for other in calls for name in other):
        values = [other.get(name) for other in calls]
        if any(value != values[0] for value in values):
            raise ValueError(f"{name} is {values} on the ranks, but must be the same on all")
    return list(lengths), call["dtype"]

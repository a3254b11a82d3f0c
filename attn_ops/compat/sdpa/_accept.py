"""Which calls the ops run. The rest go to PyTorch, so bad input gets PyTorch's own errors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attn_ops._torch_private import PLAIN_TENSORS

MAX_DIM = 256  # the widest head that has gradients
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def _is_plain(t: Any, device: torch.device) -> bool:
    return type(t) in PLAIN_TENSORS and t.device == device and t.layout == torch.strided and not t.is_nested


def _dtypes_fit(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    dtype = q.dtype
    if dtype == k.dtype == v.dtype and (mask is None or mask.dtype in (torch.bool, torch.float32, dtype)):
        return dtype in _FLOATS
    floats = (q, k, v) if mask is None or mask.dtype == torch.bool else (q, k, v, mask)
    return torch.is_autocast_enabled(q.device.type) and all(t.dtype in _FLOATS[:3] for t in floats)


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    if len(shape) > len(to):
        return False
    return all(size == 1 or size == wanted for size, wanted in zip(shape, to[len(to) - len(shape) :], strict=True))


def _leading_shape(q: Sequence[int], k: Sequence[int], v: Sequence[int], enable_gqa: bool) -> tuple[int, ...] | None:
    """From the inputs' sizes before `[S, D]`, the result's."""
    if q == k == v:
        return tuple(q) if q or not enable_gqa else None
    if enable_gqa:
        if not (q and k and v) or k[-1] != v[-1] or k[-1] == 0 or q[-1] % k[-1] != 0:
            return None
        k, v = (*k[:-1], q[-1]), (*v[:-1], q[-1])
    lead: list[int] = []
    for back in range(max(len(q), len(k), len(v)), 0, -1):
        sizes = [shape[-back] for shape in (q, k, v) if len(shape) >= back and shape[-back] != 1]
        if any(size != sizes[0] for size in sizes):
            return None
        lead.append(sizes[0] if sizes else 1)
    return tuple(lead)


def accepted_shape(
    q: Any, k: Any, v: Any, mask: Any, dropout_p: Any, is_causal: Any, scale: Any, enable_gqa: Any
) -> tuple[int, ...] | None:
    """The result's sizes before `[Sq, Dv]`, or None if the call is PyTorch's."""
    if type(q) not in PLAIN_TENSORS or not (q.is_cuda or q.is_cpu):
        return None
    device = q.device
    if not (_is_plain(q, device) and _is_plain(k, device) and _is_plain(v, device)):
        return None
    if not (isinstance(is_causal, bool) and isinstance(enable_gqa, bool) and 0 <= dropout_p < 1):
        return None
    # Of PyTorch's kernels, some refuse a mask with is_causal and some apply both.
    if mask is not None and (is_causal or not _is_plain(mask, device) or mask.ndim < 2):
        return None
    if (scale is not None and not -math.inf < scale < math.inf) or not _dtypes_fit(q, k, v, mask):
        return None
    if q.ndim < 2 or k.ndim < 2 or v.ndim < 2:
        return None
    (*q_lead, q_len, dim), (*k_lead, k_len, k_dim), (*v_lead, v_len, v_dim) = q.shape, k.shape, v.shape
    if dim != k_dim or k_len != v_len or not (0 < dim <= MAX_DIM and 0 < v_dim <= MAX_DIM and q_len > 0 and k_len > 0):
        return None
    lead = _leading_shape(q_lead, k_lead, v_lead, enable_gqa)
    if lead is None or math.prod(lead) == 0:
        return None
    return lead if mask is None or _broadcasts(mask.shape, (*lead, q_len, k_len)) else None

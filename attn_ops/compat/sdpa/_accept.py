"""Which calls the ops run. The rest go to PyTorch, so bad input gets PyTorch's own errors."""

import math
from typing import Any

import torch
from torch import Tensor

from attn_ops._torch_private import PLAIN_TENSORS

Shape = tuple[int, ...]

MAX_DIM = 256  # the widest head that has gradients
_NUMBERS = (float, int, torch.SymFloat)
_STRIDED = torch.strided
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def _is_plain(t: Any, device: torch.device) -> bool:
    return type(t) in PLAIN_TENSORS and t.device == device and t.layout is _STRIDED and not t.is_nested


def _dtypes_fit(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    dtype = q.dtype
    if dtype == k.dtype == v.dtype and (mask is None or mask.dtype in (torch.bool, torch.float32, dtype)):
        return dtype in _FLOATS
    floats = (q, k, v) if mask is None or mask.dtype == torch.bool else (q, k, v, mask)
    return torch.is_autocast_enabled(q.device.type) and all(t.dtype in _FLOATS[:3] for t in floats)


def _broadcasts(shape: Shape, to: Shape) -> bool:
    if len(shape) > len(to):
        return False
    return all(size == 1 or size == wanted for size, wanted in zip(shape, to[len(to) - len(shape) :], strict=True))


def _leading_shape(q: Shape, k: Shape, v: Shape, enable_gqa: bool) -> Shape | None:
    """From the inputs' sizes before `[S, D]`, the result's."""
    if q == k == v:
        return q if q or not enable_gqa else None
    if enable_gqa:
        if not (q and k and v) or k[-1] != v[-1] or k[-1] == 0 or q[-1] % k[-1] != 0:
            return None
        if q[:-1] == k[:-1] == v[:-1]:
            return q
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
) -> Shape | None:
    """The result's sizes before `[Sq, Dv]`, or None if the call is PyTorch's."""
    if type(q) not in PLAIN_TENSORS or not (q.is_cuda or q.is_cpu):
        return None
    device = q.device
    if q.layout is not _STRIDED or q.is_nested or not (_is_plain(k, device) and _is_plain(v, device)):
        return None
    if not (isinstance(is_causal, bool) and isinstance(enable_gqa, bool)):
        return None
    if not (isinstance(dropout_p, _NUMBERS) and 0 <= dropout_p < 1):
        return None
    # Of PyTorch's kernels, some refuse a mask with is_causal and some apply both.
    if mask is not None and (is_causal or not _is_plain(mask, device) or mask.ndim < 2):
        return None
    if not (scale is None or (isinstance(scale, _NUMBERS) and -math.inf < scale < math.inf)) or not _dtypes_fit(
        q, k, v, mask
    ):
        return None
    q_shape, k_shape, v_shape = tuple(q.shape), tuple(k.shape), tuple(v.shape)  # slices of a Size are slow
    if len(q_shape) < 2 or len(k_shape) < 2 or len(v_shape) < 2:
        return None
    (q_len, dim), (k_len, k_dim), (v_len, v_dim) = q_shape[-2:], k_shape[-2:], v_shape[-2:]
    if dim != k_dim or k_len != v_len or not (0 < dim <= MAX_DIM and 0 < v_dim <= MAX_DIM and q_len > 0 and k_len > 0):
        return None
    lead = _leading_shape(q_shape[:-2], k_shape[:-2], v_shape[:-2], enable_gqa)
    if lead is None or math.prod(lead) == 0:
        return None
    return lead if mask is None or _broadcasts(mask.shape, (*lead, q_len, k_len)) else None

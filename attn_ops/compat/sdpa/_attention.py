"""SDPA's layouts and top-left causal mask, as views and options of `prefill`."""

from typing import Any

import torch
from torch import Tensor

import attn_ops
from attn_ops.compat.sdpa._accept import accepted_shape

pytorch_sdpa = torch.nn.functional.scaled_dot_product_attention


def _heads_join_batch(t: Tensor, batch: int, heads: int) -> bool:
    """Whether `[B, H, ...]` has a view as `[B * H, ...]`."""
    return t.shape[0] == batch and t.shape[1] == heads and (batch == 1 or t.stride(0) == heads * t.stride(1))


def _token_major(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    if mask is not None:
        options["attn_mask"] = mask
    return attn_ops.prefill(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)


def _head_major(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    """The op's result is token-major. With each head a sequence of its own, that is head-major too."""
    batch, heads = q.shape[:2]
    is_shared = mask is None or mask.shape[:-2].numel() == 1
    by_head = (q, k, v) if mask is None or is_shared else (q, k, v, mask[(None,) * (4 - mask.ndim)])
    if not all(_heads_join_batch(t, batch, heads) for t in by_head):
        return _token_major(q, k, v, mask, options).contiguous()
    if mask is not None:
        options["attn_mask"] = mask if is_shared else mask.view(batch * heads, 1, *mask.shape[-2:])
    q, k, v = (t.view(batch * heads, t.shape[2], 1, t.shape[3]) for t in (q, k, v))
    return attn_ops.prefill(q, k, v, **options).view(batch, heads, q.shape[1], v.shape[3])


def _four_dimensional(t: Tensor, outer: tuple[int, ...], heads: int) -> Tensor:
    """Broadcasts to `[*outer, heads, ., .]`, and makes one dimension of the outer ones."""
    return t.expand(*outer, heads, *t.shape[-2:]).reshape(-1, heads, *t.shape[-2:])


def _heads(t: Tensor) -> int:
    return t.shape[-3] if t.ndim > 2 else 1


def attend(
    lead: tuple[int, ...],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """An accepted call, whose result is `[*lead, Sq, Dv]`."""
    options: dict[str, Any] = {} if scale is None else {"scale": scale}  # each one given costs host time
    if dropout_p:
        options["dropout_p"] = dropout_p
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    q_len, k_len = q_shape[-2], k_shape[-2]
    if not is_causal:
        options["causal"] = False
    elif q_len < k_len:  # no query sees the later keys
        k, v = k[..., :q_len, :], v[..., :q_len, :]
    elif q_len > k_len:  # query i stands at i + Sk - Sq, and must see up to key i
        options.update(causal=False, window_right=q_len - k_len)

    if len(q_shape) == len(k_shape) == len(v_shape) == 4:
        heads = lead[1]
        if q_shape[0] == k_shape[0] == v_shape[0] and q_shape[1] == heads and k_shape[1] == v_shape[1]:
            # As in PyTorch, the result is laid out as q is: models call `view` on it.
            is_head_major = q_len > 1 and heads > 1 and q.stride(1) > q.stride(2)
            return (_head_major if is_head_major else _token_major)(q, k, v, mask, options)

    outer, heads, kv_heads = lead[:-1], lead[-1] if lead else 1, max(_heads(k), _heads(v))
    q, k, v = (_four_dimensional(t, outer, count) for t, count in ((q, heads), (k, kv_heads), (v, kv_heads)))
    if mask is not None and len(outer) > 1 and mask.ndim > 3:
        is_shared = mask.shape[:-3].numel() == 1
        mask = mask.flatten(0, -4) if is_shared else _four_dimensional(mask, outer, _heads(mask))
    return _head_major(q, k, v, mask, options).view(*lead, q_len, v_shape[-1])


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, which it calls for what the ops cannot run.

    query is `[..., H, Sq, D]`, key `[..., Hk, Sk, D]` and value `[..., Hk, Sk, Dv]`. Returns `[..., H, Sq, Dv]`.
    """
    lead = accepted_shape(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if lead is None:
        return pytorch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return attend(lead, query, key, value, attn_mask, dropout_p, is_causal, scale)

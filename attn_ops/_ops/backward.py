"""Real and fake kernels of the ops that compute gradients. As ops, they give the same bits compiled as in eager."""

from typing import Any

import torch
from torch import Tensor

from attn_ops._calls.backward import Backward, MaskBackward, Results
from attn_ops._ops import run
from attn_ops._ops.checks import check_backward
from attn_ops._ops.functional import register_kernels
from attn_ops._problem import prefill_problem


def _sink_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    """A sink is a key whose value is zero, and which every row sees."""
    terms = torch.where(lse == -torch.inf, 0, (sinks.to(lse.dtype) - lse).exp() * -delta)
    return terms.contiguous().flatten(0, -2).sum(0).to(sinks.dtype)


def _prefill_backward(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    results, p = Results(*args[:4]), prefill_problem(*args[4:], **options)
    *gradients, delta = run.differentiate(Backward(p, results))
    return *gradients, p.q.new_empty(0) if p.sinks is None else _sink_gradient(p.sinks, results.lse, delta)


def _prefill_backward_fake(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    p = prefill_problem(*args[4:], **options)
    check_backward(Backward(p, Results(*args[:4])))
    sinks = p.q.new_empty(0) if p.sinks is None else p.sinks
    return tuple(t.new_empty(t.shape) for t in (p.q, p.k, p.v, sinks))


def _mask_backward(*args: Any, **options: Any) -> Tensor:
    return run.differentiate_mask(MaskBackward(prefill_problem(*args[4:], **options), Results(*args[:4])))


def _mask_backward_fake(*args: Any, **options: Any) -> Tensor:
    check_backward(MaskBackward(prefill_problem(*args[4:], **options), Results(*args[:4])))
    return options["attn_mask"].new_empty(options["attn_mask"].shape)


def _merge_backward(
    grad_out: Tensor, grad_lse: Tensor, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, ...]:
    """A side that saw no key may hold anything, and gets zeros."""
    grad_out = grad_out.to(lse_a.dtype).contiguous()
    empty_a, empty_b = lse_a.isinf(), lse_b.isinf()
    difference = (lse_a.masked_fill(empty_a, -torch.inf) - lse_b.masked_fill(empty_b, -torch.inf)).contiguous()
    weight_a, weight_b = difference.sigmoid(), (-difference).sigmoid()
    gap = (out_a.to(lse_a.dtype) - out_b).contiguous()
    shift = (weight_a * weight_b * (grad_out * gap).sum(-1)).masked_fill_(empty_a | empty_b, 0)  # from b to a
    gradients = []
    for weight, gain, empty in ((weight_a, shift, empty_a), (weight_b, -shift, empty_b)):
        gradients.append((weight[..., None] * grad_out).masked_fill_(empty[..., None], 0).to(out_a.dtype))
        gradients.append((gain + weight * grad_lse).masked_fill_(empty, 0))
    return tuple(t.contiguous() for t in gradients)


register_kernels("_prefill_backward", _prefill_backward, _prefill_backward_fake)
register_kernels("_prefill_mask_backward", _mask_backward, _mask_backward_fake)
register_kernels("_merge_backward", _merge_backward, lambda *args: tuple(t.new_empty(t.shape) for t in args[2:]))

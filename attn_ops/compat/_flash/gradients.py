"""flash-attn's backward functions, which are handed `out` and `lse`.

Ring attention hands them the results over all keys, with only one block of those keys. The ops' backward pass expects
the block's own results, so the forward pass runs again, and the whole is differentiated as a merge of the block with
the rest.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attn_ops.compat._checks import need_dimensions, need_like


def _leaf(t: Tensor) -> Tensor:
    return (t.clone() if t.is_inference() else t.detach()).requires_grad_()


def differentiate(
    attend: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]],
    dout: Tensor,
    inputs: Sequence[Tensor],
    out: Tensor,
    softmax_lse: Tensor,
    into: Sequence[Tensor | None],
) -> Tensor:
    """Fills `into` with the gradients of q, k and v. Returns each row's dout.out, laid out as `softmax_lse` is."""
    q, _, v = inputs
    for name, t in (("dout", dout), ("out", out)):
        need_dimensions(name, t, *q.shape[:-1], v.shape[-1])
    need_dimensions("softmax_lse", softmax_lse, *q.shape[:-3], q.shape[-2], q.shape[-3])
    for name, target, t in zip(("dq", "dk", "dv"), into, inputs, strict=True):
        if target is not None:
            need_like(name, target, t.shape, t.dtype)

    with torch.inference_mode(False), torch.enable_grad():
        leaves = [_leaf(t) for t in inputs]
        block_out, block_lse = attend(*leaves)
    with torch.no_grad():
        lse, wide = softmax_lse.transpose(-1, -2), block_lse.dtype
        empty = block_lse.isinf() | lse.isinf()
        grad_out = (dout * (block_lse - lse).exp()[..., None]).masked_fill_(empty[..., None], 0).to(block_out.dtype)
        grad_lse = (grad_out * (block_out.to(wide) - out)).sum(-1).masked_fill_(empty, 0)
        gradients = torch.autograd.grad((block_out, block_lse), leaves, (grad_out, grad_lse))
        for target, gradient in zip(into, gradients, strict=True):
            if target is not None:
                target.copy_(gradient)
        return (dout.to(wide) * out).sum(-1).transpose(-1, -2)

"""flash-attn's backward functions, which are handed `out` and `lse`.

Ring attention hands them the results over all keys, with only one block of those keys.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attn_ops._block_gradients import block_gradients
from attn_ops.compat._checks import need_dimensions, need_like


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

    gradients = block_gradients(attend, inputs, dout, out, softmax_lse.transpose(-1, -2))
    with torch.no_grad():
        for target, gradient in zip(into, gradients, strict=True):
            if target is not None:
                target.copy_(gradient)
        return (dout.to(torch.promote_types(q.dtype, torch.float32)) * out).sum(-1).transpose(-1, -2)

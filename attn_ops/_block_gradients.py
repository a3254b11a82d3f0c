"""The gradients through one block of keys, given the results over all keys. Ring attention is built on this.

The ops' backward pass expects the block's own results. So the forward pass runs again, and the whole is
differentiated as a merge of the block with the rest.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def block_gradients(
    attend: Callable[..., tuple[Tensor, Tensor]], inputs: Sequence[Tensor], grad_out: Tensor, out: Tensor, lse: Tensor
) -> tuple[Tensor, ...]:
    """Of `inputs`, where `attend(*inputs)` gives the block's `(out, lse)`."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [(t.clone() if t.is_inference() else t.detach()).requires_grad_() for t in inputs]
        block_out, block_lse = attend(*leaves)
    with torch.no_grad():
        empty, weight = block_lse.isinf() | lse.isinf(), (block_lse - lse).exp()
        grad_out = (grad_out * weight[..., None]).masked_fill_(empty[..., None], 0).to(block_out.dtype)
        grad_lse = (grad_out * (block_out.to(block_lse.dtype) - out)).sum(-1).masked_fill_(empty, 0)
        return torch.autograd.grad((block_out, block_lse), leaves, (grad_out, grad_lse))

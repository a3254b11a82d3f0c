"""Importing this package registers `torch.ops.attn`."""

from attn_ops._ops import autograd, flops, functional, in_place, mutating, vmap

__all__ = ["autograd", "flops", "functional", "in_place", "mutating", "vmap"]

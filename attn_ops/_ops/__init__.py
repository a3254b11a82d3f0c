"""Importing this package registers `torch.ops.attn`."""

from attn_ops._ops import autograd, flops, functional, in_place, mutating

__all__ = ["autograd", "flops", "functional", "in_place", "mutating"]

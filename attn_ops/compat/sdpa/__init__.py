"""PyTorch's `scaled_dot_product_attention` on the ops, and a switch that sends any model to it. See docs/sdpa.md."""

from attn_ops.compat.sdpa._activate import activate
from attn_ops.compat.sdpa._attention import scaled_dot_product_attention

__all__ = ["activate", "scaled_dot_product_attention"]

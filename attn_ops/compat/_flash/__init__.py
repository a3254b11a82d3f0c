"""What the interfaces of flash-attn 2, FlashAttention-3 and vLLM's fork share."""

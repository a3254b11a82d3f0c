"""`attention_backend="CUSTOM"` for vLLM 0.26 and later, which calls `register` through its plug-in entry point."""

__all__ = ["register"]


def register() -> None:
    """Make attn_ops vLLM's CUSTOM attention backend in this process, unless another plug-in has taken that name."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}._backend.ForCurrentModel")  # imported if selected

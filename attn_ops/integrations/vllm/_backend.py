"""What we tell vLLM that we support. It refuses anything else at start-up."""

from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from attn_ops.integrations.vllm._attention import FP8_DTYPES, AttnOpsImpl, AttnOpsMLAImpl
from attn_ops.integrations.vllm._metadata import AttnOpsMetadataBuilder


class _Common(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_builder_cls() -> type[AttnOpsMetadataBuilder]:
        return AttnOpsMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]  # the ops take any, but vLLM may give windowed layers the smallest on offer

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any
    ) -> str | None:
        config = get_current_vllm_config()
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return f"the cache must be fp8 or in the model's dtype, {dtype}, and kv_cache_dtype is {kv_cache_dtype}"
        if (model := config.model_config) is not None and (model.is_diffusion or model.rswa_window is not None):
            return "the masks of diffusion and R-SWA models differ by request, and attn_ops takes one for the batch"
        splits_prompts = config.scheduler_config.enable_chunked_prefill or config.cache_config.enable_prefix_caching
        if envs.VLLM_BATCH_INVARIANT and splits_prompts:
            return (
                "batch invariance needs enable_chunked_prefill=False and enable_prefix_caching=False, because a "
                "prompt's bits depend on where it is split"
            )
        return None


class AttnOpsBackend(_Common):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_DTYPES]

    @staticmethod
    def get_impl_cls() -> type[AttnOpsImpl]:
        return AttnOpsImpl

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 512

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    # vLLM 0.26 asks for the cache's shape and order. Newer releases lay it out themselves, with the same shape.
    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        if get_kv_cache_layout() == "HND":
            return (1, 2, 0, 3, 4) if include_num_layers_dimension else (0, 1, 2, 3)
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)


class AttnOpsMLABackend(_Common):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]  # the layer assumes e4m3

    @staticmethod
    def get_impl_cls() -> type[AttnOpsMLAImpl]:
        return AttnOpsMLAImpl

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 576

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, block_size, head_size


def __getattr__(name: str) -> type[AttentionBackend]:
    """vLLM has one name for plug-ins, and a backend class is either for MLA or not. So the model decides."""
    if name != "ForCurrentModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    config = get_current_vllm_config_or_none()
    return AttnOpsMLABackend if config and config.model_config and config.model_config.use_mla else AttnOpsBackend

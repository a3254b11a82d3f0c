"""What vLLM's attention layers call: a write to the cache, and then attention."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionLayer, AttentionType, MLAAttentionImpl

import attn_ops
from attn_ops.integrations.vllm._metadata import AttnOpsMetadata, warm_up_steps

FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class _Impl:
    """One layer's settings, as options of the ops."""

    supports_dcp = supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,  # the layer itself then skips the write
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.attn_type = float(scale), kv_cache_dtype, attn_type
        self._config = get_current_vllm_config()
        self._warm = False
        window = -1 if sliding_window is None else sliding_window - 1  # vLLM counts the query's own key
        self._options: dict[str, Any] = {
            "scale": self.scale,
            "window_left": window,
            "window_right": window,
            "softcap": float(logits_soft_cap or 0),
            "alibi_slopes": None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32),
            "sinks": sinks,
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }

    def _fp8(self, k_scale: Tensor, v_scale: Tensor | None) -> dict[str, Any]:
        if self.kv_cache_dtype not in FP8_DTYPES:
            return {}
        return {"k_scale": k_scale, "v_scale": v_scale}

    def _typed(self, cache: Tensor) -> Tensor:
        """vLLM keeps an fp8 cache as bytes."""
        return cache.view(FP8_DTYPES[self.kv_cache_dtype]) if self.kv_cache_dtype in FP8_DTYPES else cache

    def _paged_into(self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, step: AttnOpsMetadata, **fp8: Any) -> None:
        offsets, options = step.query_start_loc if step.packed else None, self._options | fp8
        attn_ops.paged_into(out, q, k, v, step.block_table, step.seq_lens, offsets, causal=step.causal, **options)

    def _due_to_warm_up(self, like: Tensor) -> bool:
        """True once. Asked at each call that has what a kernel needs, the first of which is in the engine's warm-up."""
        if self._warm or (like.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        self._warm = True
        return True


class AttnOpsImpl(_Impl, AttentionImpl):
    def _caches(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """[pages, Hk, page_size, 2 D] as two views of [pages, page_size, Hk, D]."""
        return self._typed(kv_cache).transpose(1, 2).split(self.head_size, -1)

    def do_kv_cache_update(
        self, layer: AttentionLayer, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type == AttentionType.DECODER and kv_cache.numel():
            k_cache, v_cache = self._caches(kv_cache)
            attn_ops.write_cache(
                key, value, k_cache, v_cache, slot_mapping, **self._fp8(layer._k_scale, layer._v_scale)
            )

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: AttnOpsMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("output_scale was given, and attn_ops does not quantise its output")
        is_encoder = self.attn_type != AttentionType.DECODER
        if (is_encoder or kv_cache.numel()) and self._due_to_warm_up(query):
            self._warm_up(layer, query, kv_cache)
        if attn_metadata is None:  # the engine is measuring its memory, or warming up
            return output.zero_()
        n = attn_metadata.num_actual_tokens
        if is_encoder:
            offsets = attn_metadata.query_start_loc
            output[:n] = attn_ops.prefill(query[:n], key[:n], value[:n], offsets, causal=False, **self._options)
        else:
            k_cache, v_cache = self._caches(kv_cache)
            fp8 = self._fp8(layer._k_scale, layer._v_scale)
            self._paged_into(output[:n], query[:n], k_cache, v_cache, attn_metadata, **fp8)
        return output

    def _warm_up(self, layer: AttentionLayer, like: Tensor, kv_cache: Tensor) -> None:
        page_size = kv_cache.shape[2] if kv_cache.numel() else self._config.model_config.max_model_len
        for step in warm_up_steps(self._config, page_size, like.device):
            q = like.new_zeros(step.num_actual_tokens, self.num_heads, self.head_size)
            k = like.new_zeros(step.num_actual_tokens, self.num_kv_heads, self.head_size)
            self.do_kv_cache_update(layer, k, k, kv_cache, step.slot_mapping)
            self.forward(layer, q, k, k, kv_cache, step, torch.empty_like(q))


class AttnOpsMLAImpl(_Impl, MLAAttentionImpl):
    """The absorbed form: all heads share one key, the latent and its rotary part, and the latent is the value too."""

    def __init__(
        self,
        *,
        kv_lora_rank: int,
        # The layer applies the projections that these describe.
        q_lora_rank: int | None,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: torch.nn.Module,
        indexer: object | None = None,  # only sparse layers have one, and those are refused
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.kv_lora_rank = kv_lora_rank

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # a hint that the scale is 1
    ) -> None:
        if not kv_cache.numel():
            return
        k_cache = self._typed(kv_cache).unsqueeze(2)  # [pages, page_size, 1, D]
        if self._due_to_warm_up(k_pe):  # here, because the layer does not attend in the engine's warm-up
            self._warm_up(k_pe, k_cache, k_scale)
        k = torch.cat([kv_c_normed.unsqueeze(1), k_pe], -1)
        attn_ops.write_cache(k, None, k_cache, None, slot_mapping.flatten(), **self._fp8(k_scale, None))

    def forward_mqa(
        self,
        q: tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: AttnOpsMetadata,
        layer: AttentionLayer,
    ) -> tuple[Tensor, None]:
        k_cache = self._typed(kv_c_and_k_pe_cache).unsqueeze(2)
        return self._attend(torch.cat(q, -1), k_cache, attn_metadata, layer._k_scale), None

    def _attend(self, q: Tensor, k_cache: Tensor, step: AttnOpsMetadata, scale: Tensor) -> Tensor:
        out = q.new_empty(*q.shape[:2], self.kv_lora_rank)
        self._paged_into(out, q, k_cache, k_cache[..., : self.kv_lora_rank], step, **self._fp8(scale, scale))
        return out

    def _warm_up(self, like: Tensor, k_cache: Tensor, scale: Tensor) -> None:
        for step in warm_up_steps(self._config, k_cache.shape[1], like.device):
            self._attend(like.new_zeros(step.num_actual_tokens, self.num_heads, self.head_size), k_cache, step, scale)

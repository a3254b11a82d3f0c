"""ColossalAI's inference attention: its kernels, and the backends that call them.

Caches are `[NB, Hk, BS, D]`, and K in the new layout is `[NB, Hk, D/x, BS, x]`. A uint8 cache holds e5m2 with no scale.
Lengths include the new tokens. Attention returns `[tokens, H * D]`, or fills and returns a 2-D or 3-D `output`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import attn_ops
from attn_ops._tokens import tokens_of
from attn_ops.compat._checks import need_dimensions, need_equal
from attn_ops.compat._indices import offsets_of, slots_of

__all__ = [
    "AttentionBackend",
    "AttentionMetaData",
    "CudaAttentionBackend",
    "TritonAttentionBackend",
    "context_attention_unpadded",
    "copy_k_to_blocked_cache",
    "copy_kv_to_blocked_cache",
    "flash_decoding_attention",
    "get_attention_backend",
]


def _key_view(k_cache: Tensor, new_layout: bool) -> Tensor:
    need_dimensions("k_cache", k_cache, "NB", "Hk", *(("D/x", "BS", "x") if new_layout else ("BS", "D")))
    return k_cache.permute(0, 3, 1, 2, 4) if new_layout else k_cache.transpose(1, 2)


def _views(k_cache: Tensor, v_cache: Tensor, new_layout: bool, block_size: int | None = None) -> tuple[Tensor, Tensor]:
    need_dimensions("v_cache", v_cache, "NB", "Hk", "BS", "D")
    if block_size is not None:
        need_equal("block_size", block_size, "the cache's", v_cache.shape[2])
    return _key_view(k_cache, new_layout), v_cache.transpose(1, 2)


def _last_slots(kv_lengths: Tensor, block_tables: Tensor, block_size: int, tokens: int, each: int) -> Tensor:
    """Of the last `each` tokens of every sequence."""
    need_dimensions("kv_lengths", kv_lengths, "B")
    need_equal("k's number of tokens", tokens, f"{each} for each of kv_lengths", each * kv_lengths.shape[0])
    need_dimensions("block_tables", block_tables, kv_lengths.shape[0], "width")
    sequences = torch.arange(tokens, device=kv_lengths.device) // each
    positions = kv_lengths[:, None] + torch.arange(-each, 0, device=kv_lengths.device)
    return slots_of("block_tables", block_tables, block_size, sequences, positions.flatten())


def _cache_dtype(cache: Tensor) -> torch.dtype | None:
    return torch.float8_e5m2 if cache.dtype == torch.uint8 else None


def _by_head(output: Tensor, q: Tensor) -> Tensor:
    tokens, heads, dim = q.shape
    need_dimensions("output", output, tokens, *((heads, dim) if output.ndim == 3 else (heads * dim,)))
    if output.dtype != q.dtype:
        raise TypeError(f"output has dtype {output.dtype}, but must have q's, {q.dtype}")
    return output.view(tokens, heads, dim)


def _prefill(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, output: Tensor | None, slopes: Tensor | None, scale: float | None
) -> Tensor:
    out = attn_ops.prefill(q, k, v, offsets, scale=scale, alibi_slopes=slopes)
    if output is None:
        return out.flatten(1)
    _by_head(output, q).copy_(out)
    return output


def context_attention_unpadded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    context_lengths: Tensor,
    block_tables: Tensor,
    block_size: int,
    output: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    max_seq_len: int | None = None,
    sm_scale: float | None = None,
    use_new_kcache_layout: bool = False,
) -> Tensor:
    """Causal attention over packed `[T, heads, D]` prompts with plain `[B]` lengths. Also stores k and v."""
    caches = _views(k_cache, v_cache, use_new_kcache_layout, block_size)
    need_dimensions("context_lengths", context_lengths, "B")
    need_dimensions("block_tables", block_tables, context_lengths.shape[0], "width")
    offsets = offsets_of(context_lengths)
    out = _prefill(q, k, v, offsets, output, alibi_slopes, sm_scale)
    if block_tables.numel():
        slots = slots_of("block_tables", block_tables, block_size, *tokens_of(k, offsets))
        attn_ops.write_cache(k, v, *caches, slots, cache_dtype=_cache_dtype(k_cache))
    return out


def flash_decoding_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_seq_len: Tensor,
    block_tables: Tensor,
    block_size: int,
    max_seq_len_in_batch: int | None = None,
    output: Tensor | None = None,
    mid_output: Tensor | None = None,
    mid_output_lse: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sm_scale: float | None = None,
    kv_group_num: int = 1,
    q_len: int = 1,
    use_new_kcache_layout: bool = False,
) -> Tensor:
    """Attend to the caches. q is `[B * q_len, H, D]`, and is causal among a sequence's `q_len` tokens."""
    caches = _views(k_cache, v_cache, use_new_kcache_layout, block_size)
    need_dimensions("kv_seq_len", kv_seq_len, "B")
    leading = kv_seq_len.shape[0], q_len
    if q.ndim == 4:  # one token, on either side of the heads
        q = q.squeeze(2 if q.shape[2] == 1 else 1)
    need_dimensions("q", q, leading[0] * q_len, "H", "D")
    if kv_group_num != 1:  # the default is taken to mean "as the shapes say"
        need_equal("kv_group_num", kv_group_num, "H / Hk", q.shape[1] // v_cache.shape[1])
    output = q.new_empty(q.shape[0], q.shape[1] * q.shape[2]) if output is None else output
    attn_ops.paged_into(
        _by_head(output, q).unflatten(0, leading),
        q.unflatten(0, leading),
        *caches,
        block_tables,
        kv_seq_len,
        scale=sm_scale,
        alibi_slopes=alibi_slopes,
        cache_dtype=_cache_dtype(k_cache),
    )
    return output


def copy_kv_to_blocked_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_lengths: Tensor,
    block_tables: Tensor,
    use_new_kcache_layout: bool = False,
) -> None:
    """Store each sequence's last token. k and v are `[B, Hk, D]` or `[B, 1, Hk, D]`."""
    caches = _views(k_cache, v_cache, use_new_kcache_layout)
    k, v = (t.squeeze(1) if t.ndim == 4 else t for t in (k, v))
    slots = _last_slots(kv_lengths, block_tables, v_cache.shape[2], k.shape[0], each=1)
    attn_ops.write_cache(k, v, *caches, slots, cache_dtype=_cache_dtype(k_cache))


def copy_k_to_blocked_cache(
    k: Tensor,
    k_cache: Tensor,
    kv_lengths: Tensor,
    block_tables: Tensor,
    n: int = 1,
    use_new_kcache_layout: bool = False,
) -> None:
    """Store each sequence's last `n` keys, or values. k is `[B * n, Hk, D]` or `[B, n, Hk, D]`."""
    cache, k = _key_view(k_cache, use_new_kcache_layout), k.flatten(0, 1) if k.ndim == 4 else k
    slots = _last_slots(kv_lengths, block_tables, cache.shape[1], k.shape[0], each=n)
    attn_ops.write_cache(k, None, cache, None, slots, cache_dtype=_cache_dtype(k_cache))


@dataclass
class AttentionMetaData:
    query_states: Tensor
    key_states: Tensor
    value_states: Tensor
    k_cache: Tensor
    v_cache: Tensor
    block_tables: Tensor
    block_size: int
    kv_seq_len: int | None = None  # the longest length
    sequence_lengths: Tensor | None = None
    cu_seqlens: Tensor | None = None
    sm_scale: float | None = None
    alibi_slopes: Tensor | None = None
    output_tensor: Tensor | None = None
    use_spec_dec: bool = False
    use_alibi_attn: bool = False  # the slopes apply whenever they are given


def _required(metadata: AttentionMetaData, name: str) -> Tensor:
    if (t := getattr(metadata, name)) is None:
        raise ValueError(f"attn_metadata.{name} is None, but this call needs it")
    return t


def _cached_arguments(m: AttentionMetaData, new_layout: bool) -> tuple[tuple, dict[str, Any]]:
    """What the two attention functions both take after their new tokens."""
    return (m.k_cache, m.v_cache, _required(m, "sequence_lengths"), m.block_tables, m.block_size), dict(
        output=m.output_tensor, alibi_slopes=m.alibi_slopes, sm_scale=m.sm_scale, use_new_kcache_layout=new_layout
    )


def _prefill_and_write(m: AttentionMetaData, new_layout: bool) -> Tensor:
    arguments, options = _cached_arguments(m, new_layout)
    return context_attention_unpadded(m.query_states, m.key_states, m.value_states, *arguments, **options)


def _decode(m: AttentionMetaData, keywords: dict[str, Any], new_layout: bool) -> Tensor:
    arguments, options = _cached_arguments(m, new_layout)
    options.update(kv_group_num=keywords.get("num_key_value_groups", 1), q_len=keywords.get("q_len", 1))
    return flash_decoding_attention(m.query_states, *arguments, **options)


class AttentionBackend(ABC):
    """The class decides K's layout and who writes the cache, not which kernel runs.

    `decode` reads the keywords `num_key_value_groups` and `q_len`. `token_nums` and `fd_inter_tensor` are not needed.
    """

    @abstractmethod
    def prefill(self, attn_metadata: AttentionMetaData, **kwargs: Any) -> Tensor: ...

    @abstractmethod
    def decode(self, attn_metadata: AttentionMetaData, **kwargs: Any) -> Tensor: ...


class TritonAttentionBackend(AttentionBackend):
    """K is `[NB, Hk, BS, D]`, and `prefill` writes the caches."""

    def prefill(self, attn_metadata: AttentionMetaData, **kwargs: Any) -> Tensor:
        return _prefill_and_write(attn_metadata, new_layout=False)

    def decode(self, attn_metadata: AttentionMetaData, **kwargs: Any) -> Tensor:
        return _decode(attn_metadata, kwargs, new_layout=False)


class CudaAttentionBackend(AttentionBackend):
    """K is `[NB, Hk, D/x, BS, x]`, and `prefill` writes the caches only with `use_spec_dec`."""

    def prefill(self, attn_metadata: AttentionMetaData, **kwargs: Any) -> Tensor:
        m = attn_metadata
        if m.use_spec_dec:
            return _prefill_and_write(m, new_layout=True)
        offsets = _required(m, "cu_seqlens")
        return _prefill(
            m.query_states, m.key_states, m.value_states, offsets, m.output_tensor, m.alibi_slopes, m.sm_scale
        )

    def decode(self, attn_metadata: AttentionMetaData, **kwargs: Any) -> Tensor:
        return _decode(attn_metadata, kwargs, new_layout=True)


def get_attention_backend(use_spec_dec: bool, use_cuda_kernel: bool, dtype: torch.dtype) -> AttentionBackend:
    """The CUDA backend if it is asked for, for float16 or bfloat16, without speculation. Otherwise the Triton one."""
    if use_cuda_kernel and dtype in (torch.float16, torch.bfloat16) and not use_spec_dec:
        return CudaAttentionBackend()
    return TritonAttentionBackend()

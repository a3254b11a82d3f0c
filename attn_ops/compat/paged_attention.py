"""Hugging Face's kernels-community/paged-attention, which are vLLM's older kernels. All write in place.

K is `[NB, Hk, D/x, BS, x]` and V `[NB, Hk, D, BS]`. `kv_cache_dtype` is "auto", which ignores the scales, or names the
fp8 format in a uint8 cache. Scales are floats or tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import attn_ops
from attn_ops._ops.values import refuse_first
from attn_ops.compat._checks import is_readable, need_dimensions, need_equal

__all__ = [
    "convert_fp8",
    "copy_blocks",
    "paged_attention_v1",
    "paged_attention_v2",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "swap_blocks",
]

_FP8_FORMATS = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def _views(key_cache: Tensor, value_cache: Tensor) -> tuple[Tensor, Tensor]:
    need_dimensions("value_cache", value_cache, "NB", "Hk", "D", "BS")
    x = 16 // key_cache.element_size()
    if key_cache.shape == value_cache.shape and key_cache.is_contiguous() and key_cache.shape[2] % x == 0:
        # The original's own example allocates K in V's shape, and its kernels look only at the memory.
        blocks, heads, dim, block_size = key_cache.shape
        key_cache = key_cache.view(blocks, heads, dim // x, block_size, x)
    need_dimensions("key_cache", key_cache, "NB", "Hk", "D/x", "BS", "x")
    return key_cache.permute(0, 3, 1, 2, 4), value_cache.permute(0, 3, 1, 2)


def _fp8_format(argument: str, name: str, stored: Tensor) -> torch.dtype:
    if name not in _FP8_FORMATS:
        raise ValueError(f"{argument} is {name!r}, but the fp8 formats are {', '.join(_FP8_FORMATS)}")
    if stored.dtype not in (torch.uint8, _FP8_FORMATS[name]):
        raise TypeError(f"{argument} is {name!r}, but that is stored as torch.uint8, not {stored.dtype}")
    return _FP8_FORMATS[name]


def _scale_on(device: torch.device, scale: Tensor | float) -> Tensor:
    if isinstance(scale, Tensor):
        return scale.to(device, torch.float32)
    return torch.full((), scale, dtype=torch.float32, device=device)  # a graph cannot capture a copy from the host


def _fp8_options(cache: Tensor, name: str, k_scale: Tensor | float, v_scale: Tensor | float) -> dict[str, Any]:
    if name == "auto":
        if cache.dtype.itemsize == 1:
            raise TypeError(f"kv_cache_dtype is 'auto', but must name the fp8 format of a {cache.dtype} cache")
        return {}
    return dict(
        cache_dtype=_fp8_format("kv_cache_dtype", name, cache),
        k_scale=_scale_on(cache.device, k_scale),
        v_scale=_scale_on(cache.device, v_scale),
    )


def paged_attention_v1(
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    """One query for each sequence: `query` and `out` are `[B, H, D]`. The last five arguments are block sparsity's."""
    if blocksparse_vert_stride > 1:
        raise NotImplementedError(
            f"blocksparse_vert_stride is {blocksparse_vert_stride}, but block-sparse attention is not supported"
        )
    caches = _views(key_cache, value_cache)
    need_equal("num_kv_heads", num_kv_heads, "the cache's", value_cache.shape[1])
    need_equal("block_size", block_size, "the cache's", value_cache.shape[3])
    options = _fp8_options(key_cache, kv_cache_dtype, k_scale, v_scale)
    attn_ops.paged_into(out, query, *caches, block_tables, seq_lens, scale=scale, alibi_slopes=alibi_slopes, **options)


def paged_attention_v2(
    out: Tensor,
    exp_sum: Tensor,
    max_logits: Tensor,
    tmp_out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    """The same as `paged_attention_v1`, which splits long sequences by itself. The three scratch tensors go unused."""
    paged_attention_v1(
        *(out, query, key_cache, value_cache, num_kv_heads, scale, block_tables, seq_lens, block_size, max_seq_len),
        *(alibi_slopes, kv_cache_dtype, k_scale, v_scale),
        blocksparse_vert_stride=blocksparse_vert_stride,
    )


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
) -> None:
    """Store row t of `[T, Hk, D]` at `slot_mapping[t]`, which is block * BS + position, or negative to skip it."""
    options = _fp8_options(key_cache, kv_cache_dtype, k_scale, v_scale)
    attn_ops.write_cache(key, value, *_views(key_cache, value_cache), slot_mapping, **options)


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | float,
    v_scale: Tensor | float,
) -> None:
    """`reshape_and_cache` for `[NB, BS, Hk, D]` caches."""
    options = _fp8_options(key_cache, kv_cache_dtype, k_scale, v_scale)
    attn_ops.write_cache(key, value, key_cache, value_cache, slot_mapping, **options)


def copy_blocks(key_caches: Sequence[Tensor], value_caches: Sequence[Tensor], block_mapping: Tensor) -> None:
    """Within each layer's caches, copy blocks. `block_mapping` is `[n, 2]`, of (source, destination)."""
    need_equal("len(value_caches)", len(value_caches), "len(key_caches)", len(key_caches))
    for cache in (*key_caches, *value_caches):
        swap_blocks(cache, cache, block_mapping)


def swap_blocks(src: Tensor, dst: Tensor, block_mapping: Tensor) -> None:
    """Copy blocks one way, also between devices. `block_mapping` is `[n, 2]`, of (block in src, block in dst)."""
    need_dimensions("block_mapping", block_mapping, "n", 2)
    need_dimensions("dst", dst, "NB", *src.shape[1:])
    if torch.compiler.is_compiling():
        torch.ops.attn._check_writable(dst)
    elif is_readable(block_mapping):
        outside = (block_mapping < 0) | (block_mapping >= block_mapping.new_tensor([len(src), len(dst)]))
        refuse_first("block_mapping", block_mapping, outside, f"one of {len(src)} source or {len(dst)} target blocks")
    from_host = block_mapping.is_cpu and (src.is_cuda or dst.is_cuda)
    if from_host and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        for source, destination in block_mapping.tolist():  # a graph cannot send the mapping to the GPU
            dst[destination].copy_(src[source], non_blocking=True)
    else:
        dst[block_mapping.to(dst.device)[:, 1]] = src[block_mapping.to(src.device)[:, 0]].to(dst.device)


def convert_fp8(output: Tensor, input: Tensor, scale: Tensor | float = 1.0, kv_dtype: str = "fp8") -> None:
    """Store `input / scale` as fp8, saturating; or, if `input` is the fp8 side, store `input * scale`."""
    if output.shape[:1] != input.shape[:1] or output.numel() != input.numel():
        raise ValueError(
            f"output has shape {list(output.shape)}, but must hold the blocks of input, {list(input.shape)}"
        )
    input = input.reshape(output.shape)  # element by element, as in the original: a key cache's x differs by dtype
    to_fp8 = output.dtype.itemsize == 1
    wide, stored = (input, output) if to_fp8 else (output, input)
    if not wide.is_floating_point() or wide.dtype.itemsize == 1:
        raise TypeError(f"input is {input.dtype} and output {output.dtype}, but one must be a float of 16 bits or more")
    fp8, factor = _fp8_format("kv_dtype", kv_dtype, stored), _scale_on(input.device, scale)
    if to_fp8:
        largest = torch.finfo(fp8).max
        output.copy_((input.float() / factor).clamp(-largest, largest).to(fp8).view(output.dtype))
    else:
        output.copy_(input.view(fp8).float() * factor)

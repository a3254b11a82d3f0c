"""The tuned backend: the kernels of csrc/, compiled by NVRTC at first use."""

import torch

from attn_ops._backends.cuda.configs import HEAD_SIZES, why_no_prefill_kernel
from attn_ops._backends.cuda.launch import gpu_of, prepare
from attn_ops._backends.cuda.layouts import has_short_steps, key_layout, value_layout
from attn_ops._backends.cuda.plan import DECODE_ROWS
from attn_ops._backends.support import Support
from attn_ops._problem import Problem


def decline(p: Problem) -> str | None:
    gpu = gpu_of(p.q.device.index)
    if gpu.capability < (8, 0):
        return f"it needs sm_80 or later, and the GPU is {gpu.arch}"
    if p.q.dtype not in (torch.float16, torch.bfloat16):
        return f"it takes float16 and bfloat16, and q is {p.q.dtype}"
    if (p.dim, p.v_dim) not in HEAD_SIZES:
        sizes = ", ".join(f"{dim}/{v_dim}" for dim, v_dim in sorted(HEAD_SIZES))
        return f"it takes the head sizes (D/Dv) {sizes}, and these are {p.dim}/{p.v_dim}"
    if not (has_short_steps(p.k) and has_short_steps(p.v)):
        return "it needs less than 4 GiB from one key to the next"
    if p.op != "prefill" and p.k.numel():
        if not key_layout(p.k):
            return "k_cache must have contiguous rows, or be x-packed in chunks of 16 bytes, aligned to 16 bytes"
        if not value_layout(p.v):
            return "v_cache must have contiguous rows aligned to 16 bytes, or be transposed in aligned runs of 8 keys"
    return None


def slow_because(p: Problem) -> str | None:
    """The decode kernel takes any number of queries, but passes over the keys again for each few."""
    if p.batch_invariant:  # then the choice must not depend on the batch
        many_rows = p.op == "prefill"
    else:
        may_hide_a_chunk = p.packed and p.draft_mask is None and (p.tokens - p.batch) * p.group > 64 * DECODE_ROWS
        many_rows = may_hide_a_chunk or p.tokens * p.group > 2 * DECODE_ROWS * p.batch
    return why_no_prefill_kernel(p, gpu_of(p.q.device.index)) if many_rows else None


_FP8 = {"fp8", "cache_dtype", "k_scale", "v_scale"}
_MASKS = {"causal", "window_left", "window_right", "seq_starts", "seq_ends", "q_positions", "draft_mask"}
_FEATURES = {"scale", "sinks", "dropout_seed", "batch_invariant", "softcap", "alibi_slopes", *_FP8, *_MASKS}
KERNELS = {"attention": Support(_FEATURES, prepare, decline, slow_because)}

"""The Triton backend: the whole contract, on any GPU that Triton supports.

The kernels are in `forward`, `backward`, `classify`, `write_cache`, `append` and `merge`, and `runtime` builds and
starts them. The attention kernels share `configs` and `arguments` (what they are told at compile time and at run time),
`scheduler` (the division of work), `sequences`, `mask`, `attn_mask`, `walk`, `paged_kv`, `products`, `slices`,
`score_mod`, `softmax` and `results`.
"""

import torch

from attn_ops._backends.support import Support
from attn_ops._backends.triton.append import prepare_append
from attn_ops._backends.triton.backward.launches import prepare_backward
from attn_ops._backends.triton.backward.mask import prepare_mask_backward
from attn_ops._backends.triton.configs import before_ampere
from attn_ops._backends.triton.forward.plan import prepare
from attn_ops._backends.triton.merge import prepare_merge
from attn_ops._backends.triton.runtime import INTERPRETED, device_gpu
from attn_ops._backends.triton.score_mod import SCORE_MODS
from attn_ops._backends.triton.write_cache import prepare_write
from attn_ops._calls import Call
from attn_ops._calls.backward import Backward
from attn_ops._problem import Problem

_FP8 = {"fp8", "cache_dtype", "k_scale", "v_scale"}
_MASKS = {"causal", "window_left", "window_right", "seq_starts", "seq_ends", "q_positions", "key_ranges", "attn_mask"}
_TRAINABLE = {"scale", "sinks", "dropout_p", "dropout_seed", "batch_invariant", *_MASKS, *SCORE_MODS}


def runs_on(device: torch.device) -> bool:
    return device.type == ("cpu" if INTERPRETED else "cuda")


def _decline(call: Call) -> str | None:
    if not runs_on(call.lead.device):
        return f"it needs tensors on a GPU, or on the CPU under TRITON_INTERPRET=1, and these are on {call.lead.device}"
    return "it has no float64 kernels" if call.lead.dtype == torch.float64 else None


def _too_wide(p: Problem, most: int) -> str | None:
    """Past `most`, even the smallest tile needs more than 64 KB of shared memory."""
    widest = max(p.dim, p.v_dim)
    if widest > most and before_ampere(device_gpu(p.q.device)):
        return f"on GPUs before sm_80 it takes head sizes up to {most} for this call, which has {widest}"
    return None


def _decline_attention(p: Problem) -> str | None:
    if p.q.dtype == torch.float32 and max(p.dim, p.v_dim) > 256:
        return f"in float32 it takes head sizes up to 256, and this call has {max(p.dim, p.v_dim)}"
    return _decline(p) or _too_wide(p, 256)


def _decline_backward(call: Backward) -> str | None:
    return _decline(call) or _too_wide(call.problem, 128 if call.lead.dtype == torch.float32 else 256)


KERNELS = {
    "attention": Support({*_TRAINABLE, *_FP8, "draft_mask"}, prepare, _decline_attention),
    "backward": Support(_TRAINABLE, lambda call: prepare_backward(call.problem), _decline_backward),
    "mask_backward": Support(_TRAINABLE, lambda call: prepare_mask_backward(call.problem), _decline_backward),
    "write_cache": Support(_FP8, prepare_write, _decline),
    "append": Support(_FP8, prepare_append, _decline),
    "merge": Support(set(), prepare_merge, _decline),
}

"""The tuned backend: the kernels of csrc/, compiled by NVRTC at first use."""

import torch

from attn_ops._backends.cuda.kernels import append, backward, decode, merge, mla, prefill, write_cache
from attn_ops._backends.cuda.launch import prepare
from attn_ops._backends.cuda.layouts import has_short_strides, key_layout, value_layout
from attn_ops._backends.cuda.plan import kernels_for, why_not
from attn_ops._backends.gpu import gpu_of
from attn_ops._backends.support import Support
from attn_ops._calls import Call
from attn_ops._calls.merge import Merge
from attn_ops._problem import Problem


def _too_old(call: Call) -> str | None:
    major, minor = gpu_of(call.lead.device.index).capability
    return f"it needs sm_80 or later, and the GPU is sm_{major}{minor}" if major < 8 else None


def _decline(p: Problem) -> str | None:
    if reason := _too_old(p):
        return reason
    if p.q.dtype not in (torch.float16, torch.bfloat16):
        return f"it takes float16 and bfloat16, and q is {p.q.dtype}"
    if max(p.dim, p.v_dim) > 256 and (p.dim, p.v_dim) != mla.HEAD_SIZES:
        return f"it takes head sizes up to 256, or 576/512, and D/Dv is {p.dim}/{p.v_dim}"
    if not (has_short_strides(p.k) and has_short_strides(p.v)):
        return "it needs less than 4 GiB from one key to the next"
    if p.op != "prefill" and p.k.numel():
        if not key_layout(p.k):
            return "k_cache must have contiguous rows, or be x-packed in chunks of 16 bytes, aligned to 16 bytes"
        if not value_layout(p.v):
            return "v_cache must have contiguous rows aligned to 16 bytes, or be transposed in aligned runs of 8 keys"
    reasons = [why_not(kernel, p, gpu_of(p.q.device.index)) for kernel in kernels_for(p)]
    return reasons[0] if all(reasons) else None


def _slow_because(p: Problem) -> str | None:
    if decode not in kernels_for(p):
        return None
    return why_not(prefill, p, gpu_of(p.q.device.index)) if decode.takes_many_passes(p) else None


def _decline_merge(m: Merge) -> str | None:
    return _too_old(m) or merge.decline(m)


KERNELS = {
    "attention": Support(decode.FEATURES | prefill.FEATURES | mla.FEATURES, prepare, _decline, _slow_because),
    "backward": Support(backward.FEATURES, backward.prepare, backward.decline),
    "write_cache": Support(write_cache.FEATURES, write_cache.prepare, _too_old),
    "append": Support(write_cache.FEATURES, append.prepare, _too_old),
    "merge": Support((), merge.prepare, _decline_merge),
}

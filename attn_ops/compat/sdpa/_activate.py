"""Sending unmodified code to the drop-in.

The kernel of `aten::scaled_dot_product_attention` is replaced, which reaches every caller however it holds the
function, and costs other ops nothing. torch.compile has no guard on a kernel, so the function's name is replaced too.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cuda, mha

from attn_ops._torch_private import scoped_library
from attn_ops.compat.sdpa._accept import accepted_shape
from attn_ops.compat.sdpa._attention import attend, pytorch_sdpa, scaled_dot_product_attention

_lock = threading.Lock()
_undo = ExitStack()
_entries = 0
_is_active = False  # compiled code is guarded on this, where the count would compile it again at each depth


def _wants_math() -> bool:
    """`sdpa_kernel(SDPBackend.MATH)` is how code asks for second or forward-mode derivatives, which the ops lack."""
    return not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())


def _function(*args: Any, **options: Any) -> Tensor:
    """A module that is imported meanwhile may keep this one for good."""
    if _is_active and (torch.compiler.is_compiling() or not _wants_math()):
        return scaled_dot_product_attention(*args, **options)
    return pytorch_sdpa(*args, **options)


def _replace_kernel() -> None:
    theirs = torch.library.get_kernel("aten::scaled_dot_product_attention", "CPU")  # one composite serves every device

    def kernel(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        call = (q, k, v, mask, dropout_p, is_causal)
        if _wants_math() or (lead := accepted_shape(*call, scale, enable_gqa)) is None:
            return theirs.call_boxed(
                torch.DispatchKeySet(torch.DispatchKey.CPU), *call, scale=scale, enable_gqa=enable_gqa
            )
        return attend(lead, *call, scale)

    library = _undo.enter_context(scoped_library()("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        library.impl("scaled_dot_product_attention", kernel, "CompositeImplicitAutograd", allow_override=True)


def _replace(owner: object, name: str, value: object) -> None:
    _undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _leave_fast_path() -> None:
    """In inference, nn.MultiheadAttention and nn.TransformerEncoderLayer would run fused ops that never call SDPA."""
    was_enabled, theirs = mha.get_fastpath_enabled(), nn.MultiheadAttention.forward

    @wraps(theirs)
    def forward(self: nn.MultiheadAttention, query: Tensor, *args: Any, **options: Any) -> Any:
        if query.is_nested is not True:
            return theirs(self, query, *args, **options)
        mha.set_fastpath_enabled(was_enabled)  # no other path takes a nested tensor
        try:
            return theirs(self, query, *args, **options)
        finally:
            mha.set_fastpath_enabled(False)

    _undo.callback(mha.set_fastpath_enabled, was_enabled)
    mha.set_fastpath_enabled(False)
    _replace(nn.MultiheadAttention, "forward", forward)


@contextmanager
def activate() -> Iterator[None]:
    """Inside, PyTorch's `scaled_dot_product_attention` runs on the ops, in every thread of the process.

    It may be nested. PyTorch's own is back once the last one has exited.
    """
    global _entries, _is_active
    try:
        with _lock:
            _entries += 1
            if _entries == 1:
                _replace_kernel()
                _replace(nn.functional, "scaled_dot_product_attention", _function)
                _leave_fast_path()
                # The compiler's disk caches are keyed by graphs that may not show which kernel was in place.
                _replace(torch.compiler.config, "cache_key_tag", f"{torch.compiler.config.cache_key_tag}+attn_ops")
                _is_active = True
        yield
    finally:
        with _lock:
            _entries -= 1
            if _entries == 0:
                _is_active = False
                _undo.close()

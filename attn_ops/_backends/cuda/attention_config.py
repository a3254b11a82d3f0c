"""What the configs of the forward attention kernels share, as the headers of csrc/common/ read it."""

from dataclasses import dataclass
from typing import Any

import torch

from attn_ops._backends.cuda.kernel import KernelConfig
from attn_ops._backends.cuda.layouts import key_layout, value_layout
from attn_ops._backends.cuda.score_mod import ScoreModFlags
from attn_ops._problem import Problem


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(KernelConfig, ScoreModFlags):
    element: torch.dtype
    stored: torch.dtype
    fp8: bool
    k_packed: bool
    v_transposed: bool
    draft: bool
    key_ranges: bool
    weight_shift: int  # log 2 of the factor on the softmax's weights
    invariant: bool  # splits follow from a sequence alone
    invariant_splits: int = 32  # the most that a sequence has, for each set of heads


def common_fields(p: Problem, float16_shift: int, bfloat16_shift: int) -> dict[str, Any]:
    """Its own fields, less `invariant`. An fp8 cache is multiplied in float16."""
    fp8 = p.stored_dtype != p.q.dtype
    return {
        "element": p.q.dtype,
        "stored": p.stored_dtype,
        "fp8": fp8,
        "k_packed": key_layout(p.k) == "x-packed",
        "v_transposed": value_layout(p.v) == "transposed",
        "draft": p.draft_mask is not None,
        "key_ranges": p.key_ranges is not None,
        "weight_shift": float16_shift if fp8 or p.q.dtype == torch.float16 else bfloat16_shift,
    }

"""flash-attn's options and log-sum-exp, to and from ours."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Window = tuple[int, int]


def score_options(
    scale: float | None, causal: bool, window_size: Sequence[int], softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    """Any negative bound or cap means none, and callers also pass the pair as a tensor."""
    if window_size is None or isinstance(window_size, int) or any(bound is None for bound in window_size):
        raise TypeError(f"window_size is {window_size!r}, but must be a pair of integers, with -1 for no bound")
    if softcap is None:
        raise TypeError("softcap is None, but must be a number, or 0 for no cap")
    left, right = (max(int(bound) if isinstance(bound, Tensor) else bound, -1) for bound in window_size)
    softcap = 0.0 if softcap < 0 else softcap
    return dict(
        scale=scale, causal=causal, window_left=left, window_right=right, softcap=softcap, alibi_slopes=alibi_slopes
    )


def heads_first(lse: Tensor) -> Tensor:
    return lse.transpose(-1, -2).contiguous()


def their_lse(lse: Tensor) -> Tensor:
    """Version 2's: heads before tokens, and +inf for a row that sees no key."""
    return heads_first(lse.masked_fill(lse == -torch.inf, torch.inf))

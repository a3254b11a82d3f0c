"""Score modifications, each with its derivative."""

from torch import Tensor

from attn_ops._problem import Problem

SCORE_MODS = ("softcap", "alibi_slopes")


def modify_scores(p: Problem, sequence: int, scores: Tensor, distance: Tensor, with_derivative: bool) -> Tensor | float:
    """Changes the scaled `scores` `[Hk, group, tokens, keys]` in place. `distance` `[tokens, keys]` is j - p.

    If asked to, returns the derivative of the new scores by the old.
    """
    derivative: Tensor | float = 1.0
    if p.softcap:
        scores.div_(p.softcap).tanh_()
        if with_derivative:
            derivative = 1 - scores.square()
        scores.mul_(p.softcap)
    if p.alibi_slopes is not None:
        slopes = p.alibi_slopes.expand(p.batch, p.heads)[sequence].to(scores.dtype)
        scores -= slopes.reshape(p.kv_heads, p.group, 1, 1) * distance.abs()
    return derivative

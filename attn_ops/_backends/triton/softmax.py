"""The online softmax, and its weights computed again from `lse` for the backward pass."""

from typing import NamedTuple

import triton
import triton.language as tl

from attn_ops._backends.triton.runtime import LOG2_E


class Partial(NamedTuple):
    """Rows over some of their keys. Key j has weight exp(score_j - row_max - offset)."""

    out: tl.tensor  # [rows, v_width], the weighted sum of values
    row_max: tl.tensor  # [rows]
    row_sum: tl.tensor  # [rows], of the weights. One float32 lse could not hold both this and a huge row max
    offset: tl.tensor  # [rows], the same in all of a row's splits


@triton.constexpr_function
def weight_gain(operand: tl.dtype) -> float:
    """In base 2. Weights fill float16's range, or else a long tail of keys 17 below the best would all round to 0."""
    return 15.0 if operand == tl.float16 else 0.0


@triton.jit
def finite_or_zero(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from scores. A row that has seen no key must not get -inf less -inf."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def online_softmax(
    scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, unit: tl.tensor, gain: tl.constexpr
) -> tuple:
    """Takes in a block of scores, whose unit is `unit` in base 2: (weights, rescale, row_max, row_sum).

    The weights, and so the row sum, are 2**gain times the true ones.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    shift = finite_or_zero(new_max)
    weights = tl.exp2(tl.fma(scores - shift[:, None], unit, gain))
    rescale = tl.exp2((row_max - shift) * unit)
    return weights, rescale, new_max, tl.fma(row_sum, rescale, tl.sum(weights, 1))


@triton.jit
def normalise(partial: Partial, sink: tl.tensor) -> tuple:
    """out, and the row max and row sum that give lse. `partial` covers all keys; an absent sink is -inf."""
    keys_max = partial.row_max + partial.offset
    row_max = finite_or_zero(tl.maximum(keys_max, sink))
    rescale = tl.exp(keys_max - row_max)
    row_sum = partial.row_sum * rescale + tl.exp(sink - row_max)
    return tl.where((partial.row_sum == 0)[:, None], 0.0, partial.out * (rescale / row_sum)[:, None]), row_max, row_sum


@triton.jit
def recompute_weights(scores: tl.tensor, factor: tl.tensor, lse2: tl.tensor) -> tl.tensor:
    """Before any mask. `scores * factor` are the true scores, and `lse2` is lse in base 2."""
    # With huge scores, the rounding of lse alone could make a weight overflow.
    return tl.exp2(tl.minimum(tl.fma(scores, factor * LOG2_E, -lse2), 0.0))

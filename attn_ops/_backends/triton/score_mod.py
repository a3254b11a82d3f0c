"""Score modifications: from products q·k to scores, for every kernel, forward and backward.

No other file of this backend knows any of them. A new one needs its name in SCORE_MODS, a flag, its arguments, and a
branch in `modify`. If it has a value for each head, `read_head_terms` loads that.

A row's true score is `unit * score + offset`, with a positive unit. The online softmax takes the row max of the
unscaled scores and scales only differences, so the best key's weight is exactly 1 however huge the scores are.
"""

from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import triton
import triton.language as tl

from attn_ops._backends.triton.runtime import LOG2_E, Long, address, pointer
from attn_ops._problem import Problem

SCORE_MODS = {"softcap", "alibi_slopes"}


@dataclass(frozen=True)
class ScoreFlags:
    """Compile-time, as `config.mods`."""

    softcap: bool
    alibi: bool
    attn_mask: bool  # which attn_mask.py applies, after all of these

    @property
    def any(self) -> bool:
        return any(astuple(self))

    @property
    def true_units(self) -> bool:
        """Whether the unit is 1. The scale and the cap are mere factors; all others work on true scores."""
        return replace(self, softcap=False).any


class ScoreArguments(NamedTuple):
    """The same for all calls with one signature, as `call.mods`."""

    softcap: float
    slope_sequence: Long  # strides
    slope_head: Long


class ScoreAddresses(NamedTuple):
    """Of the options with these names, as `at.mods`. 0 stands for None."""

    alibi_slopes: Long


def score_flags(p: Problem) -> ScoreFlags:
    return ScoreFlags(softcap=p.softcap > 0, alibi=p.alibi_slopes is not None, attn_mask=p.attn_mask is not None)


def score_arguments(p: Problem) -> ScoreArguments:
    slope_strides = (0, 0) if p.alibi_slopes is None else (0, *p.alibi_slopes.stride())[-2:]
    return ScoreArguments._make((float(p.softcap), *slope_strides))


def score_addresses(p: Problem) -> ScoreAddresses:
    return ScoreAddresses._make([address(getattr(p, name)) for name in ScoreAddresses._fields])


class HeadTerms(NamedTuple):
    """Each is `[rows]`, or a scalar where all rows have one head."""

    slope: tl.tensor


@triton.jit
def read_head_terms(
    at: ScoreAddresses, mods: ScoreArguments, sequence: tl.tensor, head: tl.tensor, config: tl.constexpr
) -> HeadTerms:
    slope = tl.full(head.shape, 0, tl.float32)
    if config.mods.alibi:
        slopes = pointer(at.alibi_slopes, tl.float32) + sequence.to(tl.int64) * mods.slope_sequence
        slope = tl.load(slopes + head.to(tl.int64) * mods.slope_head)
    return HeadTerms(slope)


@triton.jit
def _by_row(term: tl.tensor) -> tl.tensor:
    return term[:, None] if len(term.shape) == 1 else term


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """To a few units of float32. The hardware's has 11 bits, and the cap would magnify its error."""
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    return tl.where(square < 0.0625, tl.fma(series * square, x, x), 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def modify(
    products: tl.tensor,
    scale: tl.tensor,
    distance: tl.tensor,
    heads: HeadTerms,
    mods: ScoreArguments,
    config: tl.constexpr,
) -> tuple:
    """The scores, in units of `score_factor`, and the true scores' derivative by `scale * products`.

    `distance` is each key's position less its row's, or less the row's anchor.
    """
    scores, derivative = products, 1.0
    if config.mods.softcap:
        scores = _tanh(scores * (scale / mods.softcap))
        derivative = tl.fma(scores, -scores, 1.0)
    if config.mods.true_units:
        scores *= mods.softcap if config.mods.softcap else scale
    if config.mods.alibi:
        scores = tl.fma(tl.abs(distance), -_by_row(heads.slope), scores)
    return scores, derivative


@triton.jit
def score_factor(scale: tl.tensor, mods: ScoreArguments, config: tl.constexpr) -> tl.tensor:
    """What turns `modify`'s scores into true ones. It may have any sign."""
    factor = mods.softcap if config.mods.softcap else scale
    return tl.full((), 1, tl.float32) if config.mods.true_units else factor


@triton.jit
def anchor_rows(
    position: tl.tensor, token: tl.tensor, first: tl.tensor, end: tl.tensor, heads: HeadTerms, config: tl.constexpr
) -> tuple:
    """Each row's anchor, the key in [first, end) nearest to its own position, and the offset of its scores.

    ALiBi's bias up to the anchor is the same for all keys. Kept apart, it cannot drown their differences.
    """
    anchor, offset = token, tl.full(token.shape, 0, tl.float32)
    if config.mods.true_units:
        far = tl.full((), 1, tl.int64) << 62
        positions = tl.minimum(tl.maximum(position, -far), far) + token
        anchor = tl.maximum(tl.minimum(positions, end - 1), first).to(tl.int32)
        if config.mods.alibi:
            offset = -heads.slope * tl.abs(positions - anchor).to(tl.float32)
    return anchor, offset

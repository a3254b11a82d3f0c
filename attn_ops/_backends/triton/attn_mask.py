"""`attn_mask`: how it lies in memory, and what its entries do to scores."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attn_ops._backends.triton.alignment import vector_along
from attn_ops._backends.triton.runtime import DTYPES, Long, pointer
from attn_ops._problem import Problem

MASK_DTYPES = DTYPES | {torch.bool: tl.uint8, torch.float64: tl.float64}
FLOAT32_MAX = tl.constexpr(torch.finfo(torch.float32).max)


class MaskFormat(NamedTuple):
    """Compile-time, as `config.mask`."""

    dtype: Any = None
    vector: int = 1  # entries along the keys that one load brings
    pipelined: bool = False  # whether each stage of the loop holds a block of entries in shared memory
    direct: bool = False  # whether each thread loads the entries of its own scores


class MaskLayout(NamedTuple):
    """As `call.mask`. Strides are in entries, and 0 where the mask is broadcast."""

    sequence: Long
    head: Long
    token: Long
    key: Long


def mask_format(p: Problem) -> MaskFormat:
    if p.attn_mask is None:
        return MaskFormat()
    mask = p.broadcast_mask
    vector = vector_along(mask, -1)
    return MaskFormat(MASK_DTYPES[mask.dtype], vector, vector > 1 and mask.itemsize <= 2)


def mask_layout(p: Problem) -> MaskLayout:
    if p.attn_mask is None:
        return MaskLayout._make((0, 0, 0, 0))
    mask = p.broadcast_mask
    return MaskLayout._make(stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True))


@triton.jit
def entry_pointers(
    address: tl.tensor,
    layout: MaskLayout,
    sequence: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    key: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """For heads, tokens and keys that broadcast against each other."""
    vector: tl.constexpr = config.mask.vector
    rows = sequence.to(tl.int64) * (layout.sequence // vector * vector)
    rows += head.to(tl.int64) * (layout.head // vector * vector)
    rows += token.to(tl.int64) * (layout.token // vector * vector)
    return pointer(address, config.mask.dtype, vector) + rows + (key if vector > 1 else key.to(tl.int64) * layout.key)


@triton.jit
def as_bias(entries: tl.tensor) -> tl.tensor:
    """In float32, with -inf for a hidden key. A finite float64 stays finite."""
    if entries.dtype == tl.uint8:
        bias = tl.where(entries != 0, 0.0, float("-inf"))
    elif entries.dtype == tl.float64:
        bias = tl.where(entries == float("-inf"), entries, tl.where(entries < -FLOAT32_MAX, -FLOAT32_MAX, entries))
    else:
        bias = entries
    return bias.to(tl.float32)


@triton.jit
def _load_directly(pointers: tl.tensor, real: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """As `tl.load`, but in the layout of whatever uses the entries.

    Triton gives a load that it does not pipeline a layout of its own. It then moves the scores to that layout and
    back, through shared memory, and computes the softmax in both.
    """
    bits: tl.constexpr = config.mask.dtype.primitive_bitwidth
    code: tl.constexpr = f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b32 $0, 0; @p ld.global.u{bits} $0, [$1]; }}"
    words = tl.inline_asm_elementwise(code, "=r,l,r", [pointers.to(tl.int64), real.to(tl.int32)], tl.uint32, True, 1)
    return words.to(tl.core.get_int_dtype(bits, False)).to(config.mask.dtype, bitcast=True)


@triton.jit
def apply_mask(
    scores: tl.tensor, pointers: tl.tensor, real: tl.tensor, mixed: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """To true scores. Unless the block is `mixed`, its entries would change nothing, and are not read."""
    if config.mask.pipelined:  # Triton pipelines no load within a branch
        entries = tl.load(pointers, real & mixed, 0)
    if mixed:
        if config.mask.direct:
            entries = _load_directly(pointers, real, config)
        elif not config.mask.pipelined:
            entries = tl.load(pointers, real, 0)
        # A choice, and not only a sum, since the scores of a row that sees no key may be NaN.
        if entries.dtype == tl.uint8:
            scores = tl.where(entries != 0, scores, float("-inf"))
        else:
            bias = as_bias(entries)
            scores = tl.where(bias != float("-inf"), scores + bias, float("-inf"))
    return scores

"""Products over whole heads, or over a slice of their dimensions at a time.

The bfloat16 parts of wide float32 heads fit neither registers nor shared memory. So with `config.slice` an operand
stays in global memory, as `Unread`, and each product reads it again, slice by slice. Sums over keys or queries are
tuples, with a tensor for each slice. Without it an operand is a tensor, and a sum is a tuple of one.

The loops around these products set `disable_licm`: the addresses that Triton would hoist out of them spill.
"""

from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

from attn_ops._backends.triton.products import product


class Unread(NamedTuple):
    """Rows of q, k, v or grad_out, in global memory."""

    starts: tl.tensor  # [rows, 1], pointers
    real: tl.tensor  # [rows, 1]; the others read as zeros
    size: tl.tensor  # of a row
    stride: tl.tensor  # from one dimension to the next


Operand: TypeAlias = Any  # a tensor or `Unread`; quoted for a parameter, whose annotation Triton would try to compile


@triton.jit
def operand_dims(width: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    """Those that an operand has pointers to."""
    return tl.arange(0, 1 if config.slice else width)


@triton.jit
def dim_bound(dims: tl.tensor, size: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """What keeps loads within a head of this size: a mask over `operand_dims`, or for `Unread` the size itself."""
    return size if config.slice else dims < size


@triton.jit
def _read_slice(rows: Unread, first: tl.tensor, width: tl.constexpr) -> tl.tensor:
    dims = first + tl.arange(0, width)[None, :]
    return tl.load(rows.starts + dims * rows.stride, rows.real & (dims < rows.size), 0)


@triton.jit
def inner_products(a: "Operand", b: "Operand", config: tl.constexpr) -> tl.tensor:
    """`a @ b.T`."""
    if config.slice:
        total = tl.full((a.starts.shape[0], b.starts.shape[0]), 0, tl.float32)
        for first in range(0, a.size, config.slice):
            a_slice, b_slice = _read_slice(a, first, config.slice), _read_slice(b, first, config.slice)
            total = product(a_slice, b_slice, total, config, transposed=True)
    else:
        total = product(a, b, None, config, transposed=True)
    return total


@triton.jit
def row_products(a: "Operand", b: "Operand", config: tl.constexpr) -> tl.tensor:
    """Of each row of `a` with the same row of `b`, `[rows]`."""
    if config.slice:
        terms = tl.full((a.starts.shape[0], config.slice), 0, tl.float32)
        for first in range(0, a.size, config.slice):
            terms += _read_slice(a, first, config.slice) * _read_slice(b, first, config.slice)
    else:
        terms = a.to(tl.float32) * b.to(tl.float32)
    return tl.sum(terms, 1)


@triton.jit
def zero_sums(rows: tl.constexpr, width: tl.constexpr, slices: tl.constexpr, config: tl.constexpr) -> tuple:
    sums = ()  # type: tuple
    for _ in tl.static_range(slices):
        sums += (tl.full((rows, config.slice if config.slice else width), 0, tl.float32),)
    return sums


@triton.jit
def rescaled(sums: tl.tuple, factors: tl.tensor) -> tl.tuple:
    """`factors` is `[rows]`."""
    return [each * factors[:, None] for each in sums]


@triton.jit
def add_product(sums: tl.tuple, a: tl.tensor, b: "Operand", config: tl.constexpr) -> tuple:
    """`sums + a @ b`."""
    if config.slice:
        # Triton pipelines no unrolled loop, and a tuple takes no run-time index, so each sum tests for its turn.
        added = sums
        for number in range(len(sums)):
            terms = product(a, _read_slice(b, number * config.slice, config.slice), None, config)
            before, added = added, ()
            for each in tl.static_range(len(sums)):
                total = before[each]
                if number == each:
                    total += terms
                added += (total,)
    else:
        added = (product(a, b, sums[0], config),)
    return added


@triton.jit
def joined(sums: tl.tuple, width: tl.constexpr, first: tl.constexpr = 0) -> tl.tensor:
    """The slices from the `first` side by side, `[rows, width]`, with zeros after the last."""
    if first >= len(sums):
        whole = tl.full((sums[0].shape[0], width), 0, tl.float32)
    elif width == sums[0].shape[1]:
        whole = sums[first]
    else:
        left, right = joined(sums, width // 2, first), joined(sums, width // 2, first + width // 2 // sums[0].shape[1])
        whole = tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], width))
    return whole

"""Matrix products, and float32 ones on tensor cores.

With "bf16x6" each float32 operand is cut, exactly, into three bfloat16 parts of 8 bits. Six of their nine products are
large enough to count. That is the arithmetic of 3xTF32, but Hopper reads TF32 from shared memory in one orientation
only, and transposing a block there costs as much as its product.
"""

import triton
import triton.language as tl


@triton.jit
def _leading_part(x: tl.tensor) -> tuple:
    """x's first 8 bits as bfloat16, and the rest of it."""
    bits = x.to(tl.uint32, bitcast=True)
    rest = x - (bits & 0xFFFF0000).to(tl.float32, bitcast=True)
    return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True), rest


@triton.jit
def _parts(x: tl.tensor) -> tuple:
    """Triton computes them once, however many products take the same x."""
    high, rest = _leading_part(x)
    middle, rest = _leading_part(rest)
    return high, middle, _leading_part(rest)[0]


@triton.jit
def product(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, config: tl.constexpr, transposed: tl.constexpr = False
) -> tl.tensor:
    """`total + a @ b`, or with `b.T` if it is `transposed`. `total` may be None."""
    if config.precision == "bf16x6":
        a_high, a_middle, a_low = _parts(a)
        b_high, b_middle, b_low = _parts(b)
        if transposed:
            b_high, b_middle, b_low = tl.trans(b_high), tl.trans(b_middle), tl.trans(b_low)
        # Tensor cores round their sums towards zero. So the smallest terms come first, and `total` is added outside.
        result = tl.dot(a_low, b_high)
        result = tl.dot(a_high, b_low, result)
        result = tl.dot(a_middle, b_middle, result)
        result = tl.dot(a_middle, b_high, result)
        result = tl.dot(a_high, b_middle, result)
        result = tl.dot(a_high, b_high, result)
        if total is not None:
            result += total
    else:
        result = tl.dot(a.to(config.operand), tl.trans(b) if transposed else b, total, input_precision=config.precision)
    return result

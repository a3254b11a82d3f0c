"""The same values with other strides. Whatever a view skips in its buffer is NaN, or a wild index."""

import torch

# For [..., tokens, heads, D]. In these, each row of D elements is contiguous, and aligned if its size is.
ALIGNED_LAYOUTS = ("contiguous", "head_major", "fused", "interleaved", "wide_rows")
# For a tensor of any shape.
VECTOR_LAYOUTS = ("contiguous", "from_element_1", "odd_rows", "every_other", "reversed")
LAYOUTS = (*ALIGNED_LAYOUTS, *VECTOR_LAYOUTS[1:], "transposed")

FP8_NAN = 0x7F  # in both formats


def poison(dtype):
    if dtype.is_floating_point:
        return torch.nan
    return {torch.bool: True, torch.uint8: FP8_NAN}.get(dtype, 2**31 - 1)


def _geometry(shape, layout):
    """The dimensions from outermost in memory to innermost, the room given to each, and the first element's offset."""
    order, room, offset = list(range(len(shape))), list(shape), 0
    match layout:
        case "head_major":  # [..., heads, tokens, D]
            order[-3:-1] = order[-2], order[-3]
        case "transposed":  # [..., heads, D, tokens]
            order.append(order.pop(-3))
        case "x_packed":  # [pages, heads, D / x, tokens, x]
            order = [0, 2, 3, 1, 4]
        case "reversed":
            order.reverse()
        case "fused":  # a slice of the heads, as from one QKV projection
            room[-2] += 2
            offset = shape[-1]
        case "interleaved":  # one half of [pages, 2, ...]
            room[1] *= 2
        case "wide_rows":
            room[-1] += 16
        case "odd_rows":  # [..., 1:]
            room[-1] += 1
            offset = 1
        case "from_element_1":
            offset = 1
        case _:
            assert layout in ("contiguous", "every_other"), layout
    return order, room, offset


def lay_out(values, layout, device):
    """A view on `device` that equals the CPU tensor `values`. No GPU kernel runs."""
    if values.dtype.is_floating_point and values.itemsize == 1:
        return lay_out(values.view(torch.uint8), layout, device).view(values.dtype)
    order, room, offset = _geometry(values.shape, layout)
    strides, size = [0] * values.ndim, 2 if layout == "every_other" else 1
    for dim in reversed(order):
        strides[dim] = size
        size *= max(room[dim], 1)
    buffer = torch.full((size + (layout == "from_element_1"),), poison(values.dtype), dtype=values.dtype)
    buffer.as_strided(values.shape, strides, offset).copy_(values)
    return buffer.to(device).as_strided(values.shape, strides, offset)


def storage_bytes(view):
    """A copy of all the bytes of a view's buffer, on the CPU."""
    whole = torch.empty(0, dtype=torch.uint8, device=view.device).set_(view.untyped_storage())
    return whole.to("cpu", copy=True)

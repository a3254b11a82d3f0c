"""The small structs that kernels share, field for field as csrc/ declares them."""

import ctypes
from ctypes import c_int32, c_int64, c_uint32
from typing import Any

import torch
from torch import Tensor

from attn_ops._backends.gpu import ceil_div

ALL: list[Any] = []  # for the test that holds them to the sources


def struct(name: str, *groups: tuple[Any, str]) -> Any:
    """Each group is a type, and the names of consecutive fields that have it."""
    ALL.append(
        type(name, (ctypes.Structure,), {"_fields_": [(f, kind) for kind, names in groups for f in names.split()]})
    )
    return ALL[-1]


IndexLayout = struct("IndexLayout", (c_int64, "stride wide"))
Divisor = struct("Divisor", (c_int32, "value"), (c_uint32, "magic shift"))
Range = struct("Range", (c_int32, "first end"))
StreamK = struct(
    "StreamK",
    (Range, "sequences"),
    (c_int32, "run_length warps"),
    (Divisor, "ranges"),
    (c_int32, "first_row partial_rows"),
)


def index_layout(t: Tensor, dim: int = 0) -> Any:
    return IndexLayout(t.stride(dim) * t.element_size(), t.dtype == torch.int64)


def divisor(value: int) -> Any:
    shift = 31 + (value - 1).bit_length()
    return Divisor(value, ceil_div(1 << shift, value), shift)


def stream_k(sequences: range, threads: int, ranges: int, first_row: int, partial_rows: int) -> Any:
    """`threads` of each CTA may measure the line."""
    run_length = ceil_div(len(sequences), threads)
    warps = ceil_div(len(sequences), 32 * run_length)
    return StreamK(Range(sequences.start, sequences.stop), run_length, warps, divisor(ranges), first_row, partial_rows)


def head_stride(scale: Tensor | None) -> int:
    return 0 if scale is None or scale.numel() == 1 else scale.squeeze().stride(0)

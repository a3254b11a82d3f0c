"""Requirements on one argument. Each error names the argument, what it was, and what it must be."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
INDEX_DTYPES = (torch.int32, torch.int64)
MAX_COUNT = 2**30  # kernels count rows, keys and pages in 32 bits, and add two such counts; addresses are 64-bit


def wrong_shape(name: str, t: Tensor, needed: str) -> ValueError:
    return ValueError(f"{name} has shape {list(t.shape)}, but must be {needed}")


def need_shape(name: str, t: Tensor, meaning: str, *shapes: tuple[int, ...]) -> None:
    if not any(t.ndim == len(shape) and t.shape == shape for shape in shapes):
        raise wrong_shape(name, t, f"{meaning} = " + " or ".join(str(list(shape)) for shape in shapes))


def need_dtype(name: str, t: Tensor, dtypes: Collection[torch.dtype], why: str = "") -> None:
    if t.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {t.dtype}, but must be {' or '.join(map(str, dtypes))}{why}")


def need_one_device(tensors: Mapping[str, object]) -> None:
    (first_name, first), *others = ((name, t) for name, t in tensors.items() if isinstance(t, Tensor))
    for name, t in others:
        if t.device != first.device:
            raise ValueError(f"{name} is on {t.device}, but must be on {first_name}'s device, {first.device}")


def need_count(what: str, count: int) -> None:
    # A symbolic size is checked when the op runs: a guard here would put a bound on an exported dimension.
    if isinstance(count, int) and count > MAX_COUNT:
        raise ValueError(f"{what} is {count}, but the limit is 2**30 = {MAX_COUNT}")


def need_no_overlap(name: str, t: Tensor) -> None:
    if any(stride == 0 and size > 1 for size, stride in zip(t.shape, t.stride(), strict=True)) and t.numel():
        raise ValueError(
            f"{name} has strides {list(t.stride())}, but is written to, so it must not be an expanded view"
        )

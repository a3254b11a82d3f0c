"""Building and starting kernels.

Triton's own launcher inspects every argument on every call, and builds anew when an integer is 1 or a multiple of 16.
Here a kernel takes named tuples of plain numbers, typed by their annotations, and then one compile-time config. So
the config alone decides the build, a call costs a few microseconds, and a build needs no GPU. Tensors are passed as
addresses, with 0 for None, and whatever is known about their alignment is in the config.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, NewType

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED: bool = triton.knobs.runtime.interpret

Long = NewType("Long", int)  # a 64-bit argument; an `int` has 32
_SCALAR_TYPES = {int: "i32", Long: "i64", float: "fp32"}

DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class Chip(NamedTuple):
    capability: int  # 90 for sm_90; 0 for anything but an NVIDIA GPU
    multiprocessors: int
    shared_memory: int  # the most bytes that one program can have


@cache
def chip_of(device: torch.device) -> Chip:
    if INTERPRETED:
        return Chip(capability=0, multiprocessors=2, shared_memory=99 << 10)
    card = torch.cuda.get_device_properties(device)
    shared_memory = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Chip(0 if torch.version.hip else card.major * 10 + card.minor, card.multi_processor_count, shared_memory)


@dataclass(frozen=True, kw_only=True)
class Build:
    """What every config holds."""

    warps: int = 4
    stages: int = 1  # of the pipeline of loads
    registers: int | None = None  # a cap for each thread
    early: bool = False  # programmatic dependent launch: the kernel must begin with `await_predecessor`


@triton.jit
def await_predecessor(config: tl.constexpr) -> None:
    """An early kernel starts while the one before it still runs, and must touch no memory until this returns."""
    if config.early:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr, vector: tl.constexpr = 1) -> tl.tensor:
    """`vector` is a number of elements that the address is a multiple of."""
    alignment: tl.constexpr = vector * dtype.primitive_bitwidth // 8
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(dtype)), alignment)


def _argument_type(annotation: Any) -> Any:
    return _SCALAR_TYPES.get(annotation) or annotation(*map(_argument_type, annotation.__annotations__.values()))


def _typed(value: Any, annotation: Any) -> Any:
    """An argument for the interpreter, with the type that it has on a GPU.

    Left alone, the interpreter types a number by its value: it computes with a small `Long` in 32 bits, and with one
    from 2**31 to 2**32 as if it were unsigned.
    """
    if annotation not in _SCALAR_TYPES:
        return annotation(*map(_typed, value, annotation.__annotations__.values()))
    import numpy as np  # only the interpreter needs NumPy
    from triton.runtime.interpreter import TensorHandle

    dtype = tl.str_to_ty(_SCALAR_TYPES[annotation], None)
    return tl.tensor(TensorHandle(np.array([value], dtype.name.replace("fp", "float")), dtype), dtype)


def build(kernel: Any, config: Build, target: Any) -> Any:
    """Compiles for a `GPUTarget`, through Triton's disk cache."""
    annotations = kernel.fn.__annotations__
    signature = {name: _argument_type(annotations[name]) for name in kernel.arg_names[:-1]} | {"config": "constexpr"}
    options = {
        "num_warps": config.warps,
        "num_stages": config.stages,
        "maxnreg": config.registers,
        "launch_pdl": config.early,
        # Fused, a * b - round(a * b) is not 0, and the exponential of that can overflow when scores are huge.
        "enable_fp_fusion": False,
    }
    return triton.compile(ASTSource(kernel, signature, {"config": config}), target, options)


@cache
def load(kernel: Any, config: Build, device: torch.device) -> Callable[..., None]:
    """A function of (programs, *arguments) that starts the kernel on the device's current stream."""

    def interpret(programs: int, *arguments: tuple) -> None:
        with warnings.catch_warnings(action="ignore"):  # NumPy's, about infinities and the interpreter's own code
            kernel[(programs,)](*map(_typed, arguments, kernel.fn.__annotations__.values()), config)

    if INTERPRETED:
        return interpret

    driver, index = triton.runtime.driver.active, device.index
    with torch.cuda.device(index):
        built = build(kernel, config, driver.get_current_target())
        run = built.run  # loads the binary onto the current device

    def start(programs: int, *arguments: tuple) -> None:
        if torch.cuda.current_device() != index:
            with torch.cuda.device(index):
                return start(programs, *arguments)
        stream = driver.get_current_stream(index)
        return run(programs, 1, 1, stream, built.function, built.packed_metadata, None, None, None, *arguments, config)

    return start

"""Building and starting kernels.

Triton's own launcher inspects every argument on every call, and builds anew when an integer is 1 or a multiple of 16.
Here a kernel takes named tuples of plain numbers, typed by their annotations, and then one compile-time config. So
the config alone decides the build, a call costs a few microseconds, and a build needs no GPU. Tensors are passed as
addresses, with 0 for None, and whatever is known about their alignment is in the config.
"""

import ctypes
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from subprocess import CalledProcessError
from typing import Any, NewType

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attn_ops._backends.experiments import Config, dump, overridden
from attn_ops._backends.gpu import Gpu, gpu_of

INTERPRETED: bool = triton.knobs.runtime.interpret

Long = NewType("Long", int)  # a 64-bit argument; an `int` has 32
_SCALAR_TYPES = {int: "i32", Long: "i64", float: "fp32"}

DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}

HOPPER = (9, 0)
PDL_DRIVER = 12030  # CUDA 12.3; an earlier driver cannot capture a dependent launch in a graph
INTERPRETER = Gpu(capability=(0, 0), sms=2, shared_bytes=99 << 10, l2_bytes=4 << 20)
LOG2_E = tl.constexpr(1.4426950408889634)


def address(t: torch.Tensor | None) -> int:
    return 0 if t is None else t.data_ptr()


def device_gpu(device: torch.device) -> Gpu:
    return INTERPRETER if INTERPRETED else gpu_of(device.index)


@dataclass(frozen=True, kw_only=True)
class KernelConfig:
    """What every config holds."""

    warps: int = 4
    stages: int = 1  # of the pipeline of loads
    registers: int | None = None  # a cap for each thread
    pdl: bool = False  # programmatic dependent launch: the kernel must begin with `pdl_wait`


def _name(function: Callable) -> str:
    return f"triton_{function.__name__}"


def kernel(function: Callable) -> Any:
    """`triton.jit` for an entry point, with the name that a profile shows."""
    return triton.jit(function, repr=lambda _: f"attn_ops_{_name(function)}")


def with_overrides(kernel: Any, config: Config) -> Config:
    """The config that `ATTN_OPS_CONFIG` makes of this one. Grids and scratch must follow from the result."""
    return overridden(_name(kernel.fn), config)


@triton.jit
def pdl_wait(config: tl.constexpr) -> None:
    """With PDL a kernel starts while the one before it still runs, and must touch no memory until this returns."""
    if config.pdl:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr, vector: tl.constexpr = 1) -> tl.tensor:
    """`vector` is a number of elements that the address is a multiple of."""
    alignment: tl.constexpr = min(vector * dtype.primitive_bitwidth // 8, 16)  # no access is wider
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


def build(kernel: Any, config: KernelConfig, target: Any) -> Any:
    """Compiles for a `GPUTarget`, through Triton's disk cache."""
    annotations = kernel.fn.__annotations__
    signature = {name: _argument_type(annotations[name]) for name in kernel.arg_names[:-1]} | {"config": "constexpr"}
    options = {
        "num_warps": config.warps,
        "num_stages": config.stages,
        "maxnreg": config.registers,
        "launch_pdl": config.pdl,
        # Fused, a * b - round(a * b) is not 0, and the exponential of that can overflow when scores are huge.
        "enable_fp_fusion": False,
    }
    built = triton.compile(ASTSource(kernel, signature, {"config": config}), target, options)
    dump(_name(kernel.fn), config, built.asm)
    return built


@contextmanager
def naming_remedies() -> Iterator[None]:
    """Triton builds its launchers with a C compiler, and keeps all that it builds on disk."""
    try:
        yield
    except (OSError, RuntimeError, CalledProcessError) as error:
        bad_cc = isinstance(error, OSError) and error.filename and error.filename == os.environ.get("CC")
        if bad_cc or isinstance(error, CalledProcessError) or "C compiler" in str(error):
            raise RuntimeError(
                "Triton needs a working C compiler and Python's headers: install gcc and python3-dev, or name a"
                f" compiler in CC. It failed with: {error}"
            ) from error
        if isinstance(error, OSError):
            raise RuntimeError(
                "Triton needs folders that it can write: set TRITON_CACHE_DIR, and if need be TMPDIR, to one."
                f" It failed with: {error}"
            ) from error
        raise


def _driver_version() -> int:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


@cache
def load(kernel: Any, config: KernelConfig, device: torch.device) -> Callable[..., None]:
    """A function of (programs, *arguments) that starts the kernel on the device's current stream."""

    def interpret(programs: int, *arguments: tuple) -> None:
        with warnings.catch_warnings(action="ignore"):  # NumPy's, about infinities and the interpreter's own code
            kernel[(programs,)](*map(_typed, arguments, kernel.fn.__annotations__.values()), config)

    if INTERPRETED:
        return interpret

    index = device.index
    with torch.cuda.device(index), naming_remedies():
        driver = triton.runtime.driver.active
        if config.pdl and _driver_version() < PDL_DRIVER:
            config = replace(config, pdl=False)
        built = build(kernel, config, driver.get_current_target())
        run = built.run  # loads the binary onto the current device

    def start(programs: int, *arguments: tuple) -> None:
        if torch.cuda.current_device() != index:
            with torch.cuda.device(index):
                return start(programs, *arguments)
        stream = driver.get_current_stream(index)
        return run(programs, 1, 1, stream, built.function, built.packed_metadata, None, None, None, *arguments, config)

    return start

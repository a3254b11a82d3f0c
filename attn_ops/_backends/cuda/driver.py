"""The few calls into the CUDA driver: contexts, launches and tensor maps."""

import ctypes
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p
from functools import cache, lru_cache
from typing import Any, TypeVar, cast

import torch
from cuda.bindings import driver as cu

from attn_ops._backends.cuda.tensor_maps import TensorMap

Launch = TypeVar("Launch", bound=Callable)

STRUCT_PADDING = bytes(64)  # the driver reads a struct up to its alignment


def _checked(result: tuple) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver returned {result[0].name}")
    return result[-1]


@cache
def primary_context(device: int) -> int:
    torch.cuda.init()
    return int(_checked(cu.cuDevicePrimaryCtxRetain(_checked(cu.cuDeviceGet(device)))))


@cache
def captures_pdl() -> bool:
    """Whether a graph can capture a programmatic dependent launch."""
    return _checked(cu.cuDriverGetVersion()) >= 12030


@contextmanager
def made_current(device: int) -> Iterator[None]:
    _checked(cu.cuCtxPushCurrent(primary_context(device)))
    try:
        yield
    finally:
        _checked(cu.cuCtxPopCurrent())


def in_context(device: int, launch: Launch) -> Launch:
    """`launch`, even when another GPU is current, or the thread is new and has no context."""
    context, get_current = primary_context(device), _entry_point(b"cuCtxGetCurrent")

    def launch_here(*args: Any) -> Any:
        get_current(byref(current := ctypes.c_void_p()))
        if current.value == context:
            return launch(*args)
        with made_current(device):
            return launch(*args)

    return cast(Launch, launch_here)


def load_function(image: bytes, name: str, device: int, shared_bytes: int) -> Any:
    with made_current(device):
        function = _checked(cu.cuModuleGetFunction(_checked(cu.cuModuleLoadData(image)), name.encode()))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cu.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


@cache
def _entry_point(name: bytes) -> Any:
    """To call directly, with 64-bit arguments as ctypes' own types.

    The bindings' wrappers are slower, and one has the driver write a tensor map at 16 bytes where it asks for 64.
    """
    error, address, _ = cu.cuGetProcAddress(name, 12000, 0)
    return ctypes.CFUNCTYPE(ctypes.c_int)(_checked((error, address)))


def _launch_attributes(cluster: int, pdl: bool) -> list[Any]:
    early, grouped = cu.CUlaunchAttribute(), cu.CUlaunchAttribute()
    early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    grouped.id, size = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, grouped.value.clusterDim
    size.x, size.y, size.z = cluster, 1, 1
    return [early] * pdl + [grouped] * (cluster > 1)


@lru_cache(maxsize=1024)
def launcher(
    function: Any, grid: tuple[int, ...], threads: int, shared_bytes: int, cluster: int, pdl: bool
) -> Callable[[int, bytes], None]:
    """Takes a stream and the kernel's one struct. With `pdl` it may start while the one before it still runs."""

    @lru_cache(maxsize=8)
    def config_for(stream: int) -> Any:
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.hStream = shared_bytes, stream
        if attributes := _launch_attributes(cluster, pdl):
            config.attrs, config.numAttrs = attributes, len(attributes)
        return ctypes.c_void_p(config.getPtr()), config  # which owns that memory

    launch_kernel, handle = _entry_point(b"cuLaunchKernelEx"), ctypes.c_void_p(int(function))

    def start(stream: int, params: bytes) -> None:
        if error := launch_kernel(config_for(stream)[0], handle, byref(c_char_p(params + STRUCT_PADDING)), None):
            _checked((cu.CUresult(error),))

    return start


# The arguments after a tensor map's arrays, and the one before them.
_MAP_FORM = (
    cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
    cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B.value,
    cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B.value,
    cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value,
)
_MAP_ELEMENT = cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16.value
_MapRoom, _UNIT_STEPS = ctypes.c_char * (128 + 64), array("I", [1] * 5).tobytes()


@lru_cache(maxsize=4096)  # encoding takes microseconds, and PyTorch's allocator keeps returning the same addresses
def encode(tensor_map: TensorMap, address: int) -> bytes:
    _, sizes, strides, box = tensor_map
    room, arrays = _MapRoom(), (array("Q", sizes).tobytes(), array("Q", strides).tobytes(), array("I", box).tobytes())
    gap = -ctypes.addressof(room) % 64
    first = byref(room, gap), _MAP_ELEMENT, len(box), ctypes.c_void_p(address)
    if error := _entry_point(b"cuTensorMapEncodeTiled")(*first, *arrays, _UNIT_STEPS, *_MAP_FORM):
        _checked((cu.CUresult(error),))
    return room.raw[gap : gap + 128]

"""From a config to a kernel's image, with NVRTC. It needs no GPU."""

from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from attn_ops._backends.cuda.kernel import KernelConfig

_PACKAGE = Path(__file__).parents[2]
# A wheel carries csrc/ inside the package, and a checkout has it alongside.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
# Without contraction every kernel rounds as it is written, which `batch_invariant` rests on.
OPTIONS = ("--std=c++20", "--fmad=false", "--ptxas-options=-v")


class CompileError(RuntimeError):
    pass


def _checked(result: tuple) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC returned {result[0].name}")
    return result[-1]


@cache
def version() -> tuple[int, int]:
    return nvrtc.nvrtcVersion()[1:]


@cache
def target_for(capability: tuple[int, int]) -> str:
    """Machine code if this NVRTC knows the GPU. Otherwise PTX for the nearest older one, which the driver compiles."""
    wanted = 10 * capability[0] + capability[1]
    nearest = max(arch for arch in _checked(nvrtc.nvrtcGetSupportedArchs()) if arch <= wanted)
    return f"compute_{nearest}" if nearest != wanted else "sm_90a" if wanted == 90 else f"sm_{wanted}"


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def compile_source(source: str, target: str) -> tuple[bytes, str]:
    """The cubin or PTX, and the compiler's log."""
    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture={target}", f"--include-path={SOURCES}")]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"attn_ops.cu", 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if failed:
            raise CompileError(f"NVRTC could not compile a kernel for {target}:\n{log}")
        if target.startswith("compute"):
            return _read(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), log
        return _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_kernel(config: KernelConfig, target: str) -> tuple[bytes, str]:
    return compile_source(config.source(), target)

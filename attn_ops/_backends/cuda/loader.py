"""From the description of a launch to a function that starts it."""

from collections.abc import Callable
from functools import cache
from typing import Any

from attn_ops._backends.cuda import compiler, driver
from attn_ops._backends.cuda.kernel import KernelConfig, KernelLaunch
from attn_ops._backends.cuda.kernel_cache import cached_image
from attn_ops._backends.experiments import dump
from attn_ops._backends.gpu import gpu_of
from attn_ops._torch_private import current_raw_stream

_failures: dict[tuple[KernelConfig, str], str] = {}  # or each new signature would wait for the same error


@cache
def load_kernel(config: KernelConfig, kernel: str, device: int, target: str) -> Any:
    if log := _failures.get((config, target)):
        raise compiler.CompileError(log)
    try:
        image = cached_image(config, target)
    except compiler.CompileError as error:
        _failures[config, target] = str(error)
        raise
    dump(config.name, config, {"cu": config.source(), "cubin" if target.startswith("sm") else "ptx": image})
    return driver.load_function(image, kernel, device, config.shared_bytes)


def starter(launch: KernelLaunch, device: int) -> Callable[[int, bytes], None]:
    """Takes a stream and the kernel's struct. The device's context must be current."""
    target = compiler.target_for(gpu_of(device).capability)
    pdl = int(target.partition("_")[2].rstrip("a")) >= 90 and driver.captures_pdl()  # older code does not wait
    function = load_kernel(launch.config, launch.kernel, device, target)
    return driver.launcher(function, launch.grid, launch.threads, launch.shared_bytes, launch.cluster, pdl)


def lone_starter(launch: KernelLaunch, device: int) -> Callable[[bytes], None]:
    """For an op of one kernel. Takes the addresses that its struct begins with."""
    start, tail = starter(launch, device), launch.tail
    return driver.in_context(device, lambda addresses: start(current_raw_stream(device), addresses + tail))

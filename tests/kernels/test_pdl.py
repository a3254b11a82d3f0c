"""On Hopper the kernels start while the one before still runs. Whatever that one writes last must count."""

import pytest
import torch
from support.accuracy import assert_same_bits
from support.backends import HAS_GPU, on_gpu_kernels
from support.cases import Call, Case

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = pytest.mark.skipif(not HAS_GPU or torch.cuda.get_device_capability() < (9, 0), reason="needs a Hopper GPU")

CASES = {
    "short_decode": Case("paged", (1,) * 4, (700, 33, 1000, 100), "single", group=4, kv_heads=2),
    "decode": Case("paged", (1,) * 4, (700, 33, 2000, 100), "single", group=4, kv_heads=2),
    "mixed": Case("paged", (1, 90, 2, 1), (700, 333, 2000, 100), group=4, kv_heads=2),
    "prefill": Case("prefill", (70, 200, 1), (90, 200, 33), group=4, kv_heads=2),
    "split_chunk": Case("paged", (90,), (2500,), group=4, kv_heads=2),
}


@triton.jit(do_not_specialize=["count"])
def copy_late(to, source, count):
    tl.extra.cuda.gdc_launch_dependents()
    end = tl.extra.cuda.globaltimer() + 20_000_000  # in nanoseconds: long enough for the host to launch the next kernel
    while tl.extra.cuda.globaltimer() < end:
        pass
    for first in range(0, count, 4096):
        at = first + tl.arange(0, 4096)
        tl.store(to + at, tl.load(source + at, at < count), at < count)


@on_gpu_kernels
@pytest.mark.parametrize("name", CASES)
def test_inputs_written_at_the_last_moment_are_the_ones_used(backend, device, name):
    call = Call(CASES[name], device)
    wanted = call.run(backend)
    for argument, final in call.arguments.items():
        if isinstance(final, torch.Tensor):
            late = torch.zeros_like(final)
            copy_late[(1,)](late.view(torch.int32), final.view(torch.int32), final.nbytes // 4)
            assert_same_bits(call.launch(backend, **{argument: late}), wanted, f"with a late {argument}")

"""The Triton kernels build for each GPU, and fit its shared memory. None of this needs a GPU.

Triton fixes at import whether kernels are compiled or interpreted, so the builds run in a process of their own: this
file, as a script, which prints one line of JSON for each call.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attn_ops._backends.gpu import Gpu
from attn_ops._calls.merge import Merge
from attn_ops._calls.writes import Append, CacheWrite
from attn_ops._problem import paged_problem, prefill_problem

pytestmark = pytest.mark.cpu_only

pytest.importorskip("triton")

# SMs, and the bytes of shared memory that one program can have. Each further program takes 1 KiB more.
GPUS = {75: (40, 64 << 10), 80: (108, 163 << 10), 89: (128, 99 << 10), 90: (132, 227 << 10), 120: (170, 99 << 10)}
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def prefill(dim, dtype=torch.bfloat16, **options):
    q, k, v = (empty(4, 4096, heads, dim, dtype=dtype) for heads in (32, 8, 8))
    return prefill_problem(q, k, v, **options)


def paged(dim, v_dim, queries, dtype=torch.bfloat16, stored=None, older_layout=False, draft=False, **options):
    stored = stored or dtype
    k, v = empty(999, 16, 8, dim, dtype=stored), empty(999, 16, 8, v_dim, dtype=stored)
    if older_layout:
        x = 16 // stored.itemsize
        k = empty(999, 8, dim // x, 16, x, dtype=stored).permute(0, 3, 1, 2, 4)
        v = empty(999, 8, v_dim, 16, dtype=stored).permute(0, 3, 1, 2)
    mask = empty(64, queries, 64, dtype=torch.bool) if draft else None
    return paged_problem(
        empty(64, queries, 32, dim, dtype=dtype), k, v, empty(64, 256), empty(64), draft_mask=mask, **options
    )


BIASED = {"softcap": 30.0, "alibi_slopes": empty(32, dtype=torch.float32)}

RANGES, MASK = {"key_ranges": empty(4, 4096, 2)}, {"attn_mask": empty(4096, 4096, dtype=torch.bfloat16)}

# The call, and the GPUs to build it for. sm_80, sm_89 and sm_120 share their tilings, so they take turns.
CALLS = {
    "prefill 64": (prefill(64), [90]),
    "prefill 128": (prefill(128), [75, 89, 90]),
    "prefill 256": (prefill(256, torch.float16), [90, 120]),
    "prefill float32 256": (prefill(256, torch.float32, **BIASED), [75, 120]),
    "prefill float32 128": (prefill(128, torch.float32, **MASK), [90]),
    "prefill float32 160": (prefill(160, torch.float32, **MASK), [90]),
    "prefill unaligned 100": (prefill(100), [80]),
    "decode 128": (paged(128, 128, 1), [80, 89, 90, 120]),
    "decode 256 invariant": (paged(256, 256, 1, batch_invariant=True), [89, 90]),
    "decode older layout": (paged(128, 128, 1, older_layout=True), [90]),
    "decode e4m3": (paged(128, 128, 1, stored=E4M3, **BIASED), [80, 90]),
    "decode float32 e5m2": (paged(128, 128, 1, torch.float32, E5M2), [90]),
    "decode 576": (paged(576, 512, 1), [120]),
    "draft 256": (paged(256, 256, 16, draft=True, softcap=30.0, older_layout=True), [89, 90]),
    "draft 128": (paged(128, 128, 64, draft=True), [90]),
    "prefill 128 in ranges": (prefill(128, **RANGES), [90]),
    "prefill 128 in ranges, masked": (prefill(128, **RANGES, **MASK), [89]),
    "decode 128 in ranges": (paged(128, 128, 1, key_ranges=empty(64, 1, 2)), [90]),
    "chunk 192 e4m3": (paged(192, 128, 512, stored=E4M3, **BIASED), [90, 120]),
    "chunk 576": (paged(576, 512, 512, older_layout=True, **BIASED), [89, 90]),
}
# The usual calls, whose speed rests on pipelined 16-byte copies and on matrix products that are not serialised.
TUNED = ["prefill 64", "prefill 128", "prefill 256", "decode 128", "decode older layout", "decode e4m3", "draft 128"]

DROPPED = {"dropout_p": 0.1, **BIASED}
BACKWARD_CALLS = {
    "backward 64": (prefill(64), [90]),
    "backward 128": (prefill(128), [80, 89, 90]),
    "backward 128 in ranges": (prefill(128, **RANGES), [90]),
    "backward 128 in ranges, masked": (prefill(128, **RANGES, **MASK), [89]),
    "backward 256": (prefill(256), [75, 90, 120]),
    "backward 256 with options": (prefill(256, **DROPPED, **MASK), [90]),
    "backward float32 256": (prefill(256, torch.float32, **DROPPED), [120]),
}
CALLS |= BACKWARD_CALLS | {"prefill 128 with dropout": (prefill(128, dropout_p=0.1), [90])}


def waits_first(ptx):
    """Whether the PDL wait comes before any branch and any access to global memory."""
    before, wait, _ = ptx.partition("griddepcontrol.wait")
    return bool(wait) and not re.search(r"\w\.global\b|\bbra\b", before.partition(".entry")[2])


def build_all(capability):
    from triton.backends.compiler import GPUTarget

    from attn_ops._backends.triton import append, merge, runtime, write_cache
    from attn_ops._backends.triton.backward import launches as backward
    from attn_ops._backends.triton.forward import plan as forward

    def report(name, kernels):
        builds = []
        for kernel, config in kernels:
            built = runtime.build(kernel, config, GPUTarget("cuda", capability, 32))
            sass = built.asm["sass"] if capability == 90 and name in (*TUNED, *BACKWARD_CALLS) else ""
            builds.append(
                {
                    "name": built.metadata.name,
                    "waits_first": not config.pdl or waits_first(built.asm["ptx"]),
                    "shared": built.metadata.shared,
                    "residents": getattr(config, "residents", 1),
                    "wide_copies": "cp.async.cg.shared.global" in built.asm["ptx"],
                    "serialised": sass.count("WARPGROUP.DEPBAR") >= sass.count("HGMMA") > 0,
                    "fp8_products": any(
                        "mma" in line and (".e4m3" in line or ".e5m2" in line) for line in built.asm["ptx"].splitlines()
                    ),
                }
            )
        print(json.dumps([name, builds]), flush=True)

    gpu = Gpu(divmod(capability, 10), *GPUS[capability], 40 << 20)
    for name, (problem, capabilities) in CALLS.items():
        if capability in capabilities:
            plan = backward.plan if name in BACKWARD_CALLS else forward.plan
            report(name, [(each.kernel, each.config) for each in plan(problem, gpu)])
    new, cache = empty(64, 8, 128, dtype=torch.bfloat16), empty(999, 16, 8, 128, dtype=E4M3)
    write = write_cache.write_config(CacheWrite(new, new, cache, cache, empty(64)), gpu)
    merged = merge.merge_config(Merge(*[new, empty(64, 8, dtype=torch.float32)] * 2), gpu)
    appended = append.append_config(Append(new, new, new, cache, cache, *[new[0, :, :64]] * 2, seq_lens=empty(64)), gpu)
    report("rowwise", [(write_cache.write_rows, write), (append.append_rows, appended), (merge.merge_rows, merged)])


@pytest.mark.parametrize("capability", [pytest.param(n, marks=[pytest.mark.each_torch] * (n == 90)) for n in GPUS])
def test_kernels_build_and_fit(capability):
    root = str(Path(__file__).parents[2])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": root}
    run = subprocess.run([sys.executable, __file__, str(capability)], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    results = dict(json.loads(line) for line in run.stdout.splitlines())
    assert set(results) == {name for name, (_, gpus) in CALLS.items() if capability in gpus} | {"rowwise"}

    for name, builds in results.items():
        for built in builds:
            assert (built["shared"] + 1024) * built["residents"] <= GPUS[capability][1] + 1024, (name, built)
            assert built["name"].startswith("attn_ops_"), built
            assert built["waits_first"], (name, built)
            assert not built["fp8_products"], name
        if capability < 80:  # no asynchronous copies
            continue
        if name in TUNED:
            (attending,) = (built for built in builds if "attend" in built["name"])
            assert attending["wide_copies"], name
            assert not attending["serialised"], name
        if name in BACKWARD_CALLS and "float32" not in name:
            assert all(built["wide_copies"] and not built["serialised"] for built in builds), name


if __name__ == "__main__":
    build_all(int(sys.argv[1]))

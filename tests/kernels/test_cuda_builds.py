"""The CUDA kernels compile, with no GPU: for the builds that real calls get, and with the structs that Python fills."""

import ctypes
import re

import pytest
import torch

pytest.importorskip("cuda.bindings", reason="CPU-only PyTorch comes without NVRTC")

from attn_ops._backends.cuda import compiler, configs, params, plan
from attn_ops._problem import paged_problem

GPUS = {
    "H100": configs.Gpu((9, 0), 132, 227 << 10, 50 << 20),
    "A100": configs.Gpu((8, 0), 108, 163 << 10, 40 << 20),
    "L40": configs.Gpu((8, 9), 142, 99 << 10, 96 << 20),
    "RTX 5090": configs.Gpu((12, 0), 170, 99 << 10, 96 << 20),
}


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def mixed_batch(dim=128, v_dim=128, dtype=torch.bfloat16, stored=None, page_size=16, older_layout=False, **options):
    """A packed call, which launches every kernel that its cache allows."""
    stored = stored or dtype
    k, v = meta(999, page_size, 8, dim, dtype=stored), meta(999, page_size, 8, v_dim, dtype=stored)
    if older_layout:
        x = 16 // stored.itemsize
        k = meta(999, 8, dim // x, page_size, x, dtype=stored).permute(0, 3, 1, 2, 4)
        v = meta(999, 8, v_dim, page_size, dtype=stored).permute(0, 3, 1, 2)
    table, lengths, offsets = (meta(*shape, dtype=torch.int32) for shape in ((4, 512), (4,), (5,)))
    return paged_problem(meta(4096, 32, dim, dtype=dtype), k, v, table, lengths, offsets, **options)


SCORE_OPTIONS = {"softcap": 30.0, "alibi_slopes": meta(32, dtype=torch.float32)}
CACHE_OPTIONS = {"stored": torch.float8_e4m3fn, "older_layout": True, "page_size": 8, "batch_invariant": True}
DRAFT = {"draft_mask": meta(4096, 8, dtype=torch.bool)}
CALLS = {
    **{f"{d}-{dv}": ("H100", {"dim": d, "v_dim": dv}) for d, dv in sorted(configs.HEAD_SIZES)},
    **{f"{d}-{dv}-scores": ("H100", {"dim": d, "v_dim": dv} | SCORE_OPTIONS) for d, dv in sorted(configs.HEAD_SIZES)},
    "float16": ("H100", {"dtype": torch.float16}),
    "softcap": ("H100", {"softcap": 50.0}),
    "draft-on-small-pages": ("H100", {"page_size": 1} | DRAFT),
    "e5m2": ("H100", {"stored": torch.float8_e5m2, "dim": 80, "v_dim": 80}),
    "older-layout": ("H100", {"older_layout": True}),
    **{f"everything-{name}": (name, CACHE_OPTIONS | DRAFT | {"softcap": 30.0}) for name in GPUS},
    **{f"256-{name}": (name, {"dim": 256, "v_dim": 256}) for name in GPUS if name != "H100"},
}


@pytest.mark.parametrize("call", CALLS)
def test_kernels_fit_and_neither_spill_nor_serialise(call):
    name, arguments = CALLS[call]
    gpu = GPUS[name]
    for build in dict.fromkeys(step.build for step in plan.make_plan(mixed_batch(**arguments), gpu).steps):
        _, log = compiler.compile_kernel(build, gpu.arch)
        local_bytes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
        assert set(local_bytes) == {"0"}, f"{build}\n{log}"
        assert not re.search(r"warning|serializ|C75\d\d", log), f"{build}\n{log}"
        static_bytes = max(map(int, re.findall(r"(\d+) bytes smem", log)), default=0)
        assert build.shared_bytes + static_bytes <= gpu.shared_bytes, build


@pytest.mark.parametrize(
    ("kernel", "schedule"), [("prefill", params.PrefillSchedule), ("decode", params.DecodeSchedule)]
)
def test_python_and_cuda_agree_on_every_struct(kernel, schedule, monkeypatch):
    problem = mixed_batch()
    (build,) = {
        step.build for step in plan.make_plan(problem, GPUS["H100"]).steps if step.kernel == f"attn_ops_{kernel}"
    }
    facts = [
        f"sizeof(CombineJob) == {params.JOIN_BYTES}",
        f"sizeof(PartialRow) == {params.piece_row_bytes(problem.v_dim)}",
    ]
    facts += [f"COUNTER_BYTES == {params.COUNTER_BYTES}", f"sizeof(Tensors) == {8 * len(params.TENSOR_FIELDS)}"]
    facts += [f"offsetof(Tensors, {name}) == {8 * i}" for i, name in enumerate(params.TENSOR_FIELDS)]
    facts += [f"int(Dtype::{str(dtype).removeprefix('torch.')}) == {i}" for i, dtype in enumerate(params.DTYPES)]
    for struct in (params.Layout, params.RowStrides, params.KeyStrides, params.IndexLayout, params.Divisor, schedule):
        facts.append(f"sizeof({struct.__name__}) == {ctypes.sizeof(struct)}")
        facts += [f"offsetof({struct.__name__}, {f}) == {getattr(struct, f).offset}" for f, _ in struct._fields_]
    code, options = compiler._program(build, "sm_90a")
    code += "#define offsetof(type, field) __INTADDR__(&((type*)0)->field)\n"

    def compile_with(claims):
        checks = "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
        monkeypatch.setattr(compiler, "_program", lambda *_: (code + checks, options))
        return compiler.compile_kernel(build, "sm_90a")

    compile_with(facts)
    with pytest.raises(Exception, match="static assertion failed"):
        compile_with(["offsetof(Tensors, k) == 0"])


@pytest.mark.parametrize("value", [1, 2, 3, 7, 16, 48, 71, 1000, 2**20 + 1, 2**30 - 1, 2**30])
def test_division_by_multiplication_is_exact(value):
    divisor = params.divisor(value)
    last_multiple = (2**31 - 1) // value * value
    for n in (0, value - 1, value, last_multiple - 1, last_multiple, 2**31 - 1):
        assert n * divisor.magic >> divisor.shift == n // value

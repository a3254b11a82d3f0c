"""The CUDA kernels compile, with no GPU: for the configs that real calls get, with the structs that Python fills."""

import ctypes
import re
import subprocess
from functools import cache
from tempfile import NamedTemporaryFile

import pytest
import torch

pytest.importorskip("cuda.bindings", reason="CPU-only PyTorch comes without NVRTC")

from support.plans import GPUS, meta, mla_call, paged_call, prefill_call

from attn_ops._backends.cuda import compiler, problem, structs
from attn_ops._backends.cuda.kernels import append, backward, classify, combine, merge, write_cache
from attn_ops._backends.cuda.plan import make_plan
from attn_ops._calls.merge import Merge
from attn_ops._calls.writes import Append, CacheWrite

pytestmark = pytest.mark.cpu_only

E4M3, E5M2, ONE_QUERY = torch.float8_e4m3fn, torch.float8_e5m2, (4, 1)
SCORE_OPTIONS = {"softcap": 30.0, "alibi_slopes": meta(32, dtype=torch.float32)}
EVERYTHING = {"stored": E4M3, "older_layout": True, "page_size": 8, "batch_invariant": True, "softcap": 30.0}
DRAFT = {"draft_mask": meta(4096, 8, dtype=torch.bool)}
HEAD_SIZES = [(dim, dim) for dim in (64, 80, 96, 112, 128, 192, 256)] + [(192, 128)]
ON_HOPPER = {
    **{f"{d}-{dv}": prefill_call(dim=d, v_dim=dv) for d, dv in HEAD_SIZES},
    **{f"{d}-{dv}-scores": paged_call(dim=d, v_dim=dv, **SCORE_OPTIONS) for d, dv in HEAD_SIZES},
    **{f"{d}-{dv}-decode": paged_call((4, 4), dim=d, v_dim=dv) for d, dv in HEAD_SIZES},
    **{f"{d}-{dv}-decode-scores": paged_call((4, 4), dim=d, v_dim=dv, **SCORE_OPTIONS) for d, dv in HEAD_SIZES},
    **{f"{d}-{dv}-clusters": paged_call((1, 4), capacity=512, dim=d, v_dim=dv) for d, dv in HEAD_SIZES[::2]},
    "clusters-everything": paged_call(
        ONE_QUERY, capacity=512, **EVERYTHING | SCORE_OPTIONS | {"batch_invariant": False}
    ),
    "64-short-prompts": prefill_call((16384,), batch=1024, dim=64),
    "float16-softcap": paged_call(dtype=torch.float16, softcap=50.0),
    "draft-on-small-pages": paged_call(page_size=1, dim=256, **DRAFT),
    "e4m3": paged_call(stored=E4M3),
    "e5m2": paged_call(stored=E5M2, dim=80),
    "older-layout": paged_call(older_layout=True, dim=160),
    "everything": paged_call(**EVERYTHING | DRAFT),
    "decode-e5m2": paged_call(ONE_QUERY, stored=E5M2, dim=80),
    "decode-older-layout": paged_call(ONE_QUERY, older_layout=True, dtype=torch.float16),
    "40-bool-mask": prefill_call(dim=40, attn_mask=meta(4096, 4096, dtype=torch.bool)),
    "64-odd-bias-dropout": prefill_call((4, 197), dim=64, attn_mask=meta(197, 197), dropout_p=0.1),
    "128-ranges-float32-mask": prefill_call(
        attn_mask=meta(4096, dtype=torch.float32), key_ranges=meta(4, 4096, 2, dtype=torch.int32)
    ),
    "decode-ranges": paged_call(ONE_QUERY, key_ranges=meta(4, 1, 2, dtype=torch.int64)),
    "mla": mla_call(),
    "mla-everything": mla_call(stored=E4M3, batch_invariant=True, softcap=30.0, **DRAFT),
}
OLDER = ("A100", "L40", "RTX 5090")
CALLS = {
    **{name: ("H100", call) for name, call in ON_HOPPER.items()},
    **{f"everything-{gpu}": (gpu, paged_call(**EVERYTHING | DRAFT)) for gpu in OLDER},
    **{f"256-{gpu}": (gpu, paged_call(dim=256)) for gpu in OLDER},
}


def write_config(dtype=torch.bfloat16, stored=None, dim=128):
    rows, cache = meta(9, 8, dim, dtype=dtype), meta(9, 16, 8, dim, dtype=stored or dtype)
    return write_cache.plan(CacheWrite(rows, rows, cache, cache, meta(9, dtype=torch.int32))).config


def append_config(dtype=torch.bfloat16, stored=None, dim=128, **options):
    rows, cache, table = meta(9, 8, dim, dtype=dtype), meta(9, 16, 8, dim, dtype=stored or dtype), meta(9, dim // 2)
    call = Append(rows, rows, rows, cache, cache, table, table, seq_lens=meta(9, dtype=torch.int32), **options)
    return append.plan(call).config


def merge_config(dtype=torch.bfloat16, dim=128):
    return merge.plan(Merge(*[meta(9, 8, dim, dtype=dtype), meta(9, 8, dtype=torch.float32)] * 2)).config


def sass_of(cubin):
    with NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output(
            [pytest.importorskip("triton").knobs.nvidia.nvdisasm.path, file.name], text=True, stderr=subprocess.DEVNULL
        )


@cache
def assert_compiles_cleanly(config, gpu):
    cubin, log = compiler.compile_kernel(config, compiler.target_for(gpu.capability))
    if getattr(
        config, "gather", config.name in ("decode", "mla")
    ):  # a descriptor in an odd register is an illegal instruction
        assert {int(register) % 2 for register in re.findall(r"LDGSTS.*desc\[UR(\d+)", sass_of(cubin))} <= {0}, config
    local_bytes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    assert set(local_bytes) == {"0"}, f"{config}\n{log}"
    assert not re.search(r"warning|serializ|C75\d\d", log), f"{config}\n{log}"
    static_bytes = max(map(int, re.findall(r"(\d+) bytes smem", log)), default=0)
    assert config.shared_bytes + static_bytes <= gpu.shared_bytes, config


@pytest.mark.parametrize("name", CALLS)
def test_kernels_fit_and_neither_spill_nor_serialise(name):
    gpu, call = CALLS[name]
    for launch in make_plan(call, GPUS[gpu]).launches:
        assert_compiles_cleanly(launch.config, GPUS[gpu])


BACKWARD = {
    **{f"{dim}": {"dim": dim} for dim in (40, 64, 128, 224, 256)},
    "128-softcap": {"softcap": 30.0},
    "72-scores": {"dim": 72, **SCORE_OPTIONS},
    "192-128-scores": {"dim": 192, "v_dim": 128, **SCORE_OPTIONS},
    "64-bool": {"dim": 64, "attn_mask": meta(4096, 4096, dtype=torch.bool)},
    "128-bias-dropout": {"attn_mask": meta(4096, 4096), "dropout_p": 0.1},
    "24-256-ranges": {"dim": 24, "v_dim": 256, "key_ranges": meta(4, 4096, 2, dtype=torch.int32)},
}


@pytest.mark.parametrize("name", BACKWARD)
def test_so_does_the_backward_kernel(name):
    assert_compiles_cleanly(backward.make_config(prefill_call(**BACKWARD[name])), GPUS["H100"])


@pytest.mark.each_torch
@pytest.mark.parametrize("gpu", ["H100", "A100"])
def test_so_do_the_writes_and_merge(gpu):
    writes = write_config(), write_config(stored=E4M3), write_config(torch.float64, E5M2, dim=7)
    writes += append_config(stored=E4M3, interleaved=True), append_config(torch.float64, dim=7)
    for config in (*writes, merge_config(), merge_config(torch.float32, dim=7)):
        assert_compiles_cleanly(config, GPUS[gpu])


@pytest.mark.parametrize("dtype", classify.MASK_DTYPES)
def test_so_does_classify(dtype):
    assert_compiles_cleanly(classify.ClassifyConfig(mask_dtype=dtype), GPUS["H100"])


def test_python_and_cuda_agree_on_every_struct():
    attention = [
        launch.config
        for call in (paged_call(), paged_call(ONE_QUERY))
        for launch in make_plan(call, GPUS["H100"]).launches
    ]
    prefill, combining, decode, _ = attention
    sources = {"Combine": combining, "Decode": decode, "Write": write_config(), "Merge": merge_config()}
    sources |= dict.fromkeys(("Append", "Rotary"), append_config())
    sources |= {"Mla": make_plan(mla_call(), GPUS["H100"]).launches[0].config}
    sources |= dict.fromkeys(("Classify", "BlockStates"), classify.ClassifyConfig(mask_dtype=torch.bool))
    sources |= {"Backward": backward.make_config(prefill_call()), "": prefill}
    facts = {config: [] for config in sources.values()}
    for struct in structs.ALL:
        name = struct.__name__
        claims = facts[next(config for prefix, config in sources.items() if name.startswith(prefix))]
        claims.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        claims += [f"offsetof({name}, {field}) == {getattr(struct, field).offset}" for field, _ in struct._fields_]
    pointers = [f"score_mod.{name}" if name in problem.score_mod.TENSORS else name for name in problem.TENSOR_FIELDS]
    facts[combining] += [
        f"sizeof(CombineJob) == {combine.JOB_BYTES}",
        f"sizeof(PartialRow<Config>) == {combine.partial_row_bytes(128)}",
        f"sizeof(Tensors) == {8 * len(pointers)}",
        *(f"offsetof(Tensors, {name}) == {8 * i}" for i, name in enumerate(pointers)),
        *(f"int(Dtype::{str(dtype).removeprefix('torch.')}) == {i}" for i, dtype in enumerate(problem.DTYPES)),
    ]

    def compile_with(config, claims):
        checks = "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
        offsetof = "#define offsetof(type, field) __INTADDR__(&((type*)0)->field)\n"
        compiler.compile_source(config.source() + offsetof + checks, "compute_90a")

    for config, claims in facts.items():
        compile_with(config, claims)
    with pytest.raises(compiler.CompileError, match="static assertion failed"):
        compile_with(combining, ["offsetof(Tensors, k) == 0"])


@pytest.mark.parametrize("value", [1, 2, 3, 7, 16, 48, 71, 1000, 2**20 + 1, 2**30 - 1, 2**30])
def test_division_by_multiplication_is_exact(value):
    divisor = structs.divisor(value)
    last_multiple = (2**31 - 1) // value * value
    for n in (0, value - 1, value, last_multiple - 1, last_multiple, 2**31 - 1):
        assert n * divisor.magic >> divisor.shift == n // value

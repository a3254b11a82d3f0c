"""Compiled CUDA kernels are kept on disk, and what is kept is never stale or damaged."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.backends import run_python

pytest.importorskip("cuda.bindings", reason="CPU-only PyTorch comes without NVRTC")

from attn_ops._backends.cuda import compiler
from attn_ops._backends.cuda.kernel_cache import cached_image
from attn_ops._backends.cuda.kernels.combine import CombineConfig

CONFIG = CombineConfig(element=torch.float16, v_dim=64, threads=256, quads=1)


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """The configs compiled so far, with an empty cache."""
    monkeypatch.setenv("ATTN_OPS_CACHE_DIR", str(tmp_path / "cache"))
    seen, compile_kernel = [], compiler.compile_kernel
    monkeypatch.setattr(compiler, "compile_kernel", lambda *args: (seen.append(args), compile_kernel(*args))[1])
    return seen


def test_a_config_is_compiled_once(compiles):
    first = cached_image(CONFIG, "sm_90a")
    assert cached_image(CONFIG, "sm_90a") == first
    assert len(compiles) == 1
    assert cached_image(CONFIG, "sm_80") != first
    assert cached_image(replace(CONFIG, element=torch.bfloat16), "sm_90a") != first


def test_a_changed_header_is_compiled_again(compiles, tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "csrc"))
    before = cached_image(CONFIG, "sm_90a")
    header = compiler.SOURCES / "ptx" / "basics.cuh"
    header.write_text(header.read_text().replace("ex2.approx.ftz", "ex2.approx"))
    assert cached_image(CONFIG, "sm_90a") != before


DAMAGES = {
    "cut short": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "first byte": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "middle byte": lambda data: data[:2000] + bytes([data[2000] ^ 1]) + data[2001:],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_compiled_again_and_mended(compiles, tmp_path, damage):
    whole = cached_image(CONFIG, "sm_90a")
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert cached_image(CONFIG, "sm_90a") == whole == cached_image(CONFIG, "sm_90a")
    assert len(compiles) == 2


def test_another_kernels_file_is_not_taken(compiles, tmp_path):
    images = [cached_image(CONFIG, target) for target in ("sm_90a", "sm_80")]
    shutil.copy(*(tmp_path / "cache").iterdir())
    assert [cached_image(CONFIG, target) for target in ("sm_90a", "sm_80")] == images


@pytest.mark.gpu
def test_a_new_process_is_right_whichever_file_is_damaged(tmp_path):
    script = """
import os, pathlib, sys, torch, attn_ops
from support.cases import Call, Case

def in_a_new_process():
    if (child := os.fork()) == 0:
        Call(Case("paged", (1, 1), (9000, 5), "single"), torch.device("cuda", 0), "cpu").check("cuda")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

in_a_new_process()
first, second = pathlib.Path(os.environ["ATTN_OPS_CACHE_DIR"]).iterdir()
for path, size in ((first, 5000), (second, 0)):
    os.truncate(path, size)
    in_a_new_process()
"""
    run_python(script, ATTN_OPS_CACHE_DIR=str(tmp_path), PYTORCH_NVML_BASED_CUDA_CHECK="1", OMP_NUM_THREADS="1")


def test_a_folder_that_cannot_be_made_only_warns(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file, so that not even root can make the folder")
    with pytest.warns(UserWarning, match="ATTN_OPS_CACHE_DIR"):
        assert cached_image(CONFIG, "sm_90a").startswith(b"\x7fELF")


def test_a_read_only_folder_only_warns(compiles, monkeypatch):
    def refuse(*_):
        raise OSError(30, "Read-only file system")  # permissions would not stop root

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.warns(UserWarning, match="Read-only file system"):
        assert cached_image(CONFIG, "sm_90a").startswith(b"\x7fELF")
    assert len(compiles) == 1


def test_four_processes_share_a_cold_cache(compiles):
    script = f"""
import os, sys, torch
from attn_ops._backends.cuda import compiler
from attn_ops._backends.cuda.kernel_cache import cached_image
from attn_ops._backends.cuda.kernels.combine import CombineConfig
config = {CONFIG}
children = []
for _ in range(4):
    if (child := os.fork()) == 0:
        cubin = cached_image(config, "sm_90a")
        os._exit(cubin != compiler.compile_kernel(config, "sm_90a")[0])
    children.append(child)
sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True, timeout=120)
    assert cached_image(CONFIG, "sm_90a").startswith(b"\x7fELF")
    assert not compiles

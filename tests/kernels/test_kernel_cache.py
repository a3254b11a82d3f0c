"""Compiled CUDA kernels are kept on disk, and what is kept is never stale."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("cuda.bindings", reason="CPU-only PyTorch comes without NVRTC")

from attn_ops._backends.cuda import compiler
from attn_ops._backends.cuda.configs import Build

BUILD = Build(torch.float16, 64)


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """The builds compiled so far, with an empty cache."""
    monkeypatch.setenv("ATTN_OPS_CACHE_DIR", str(tmp_path / "cache"))
    seen, compile_kernel = [], compiler.compile_kernel
    monkeypatch.setattr(compiler, "compile_kernel", lambda *args: (seen.append(args), compile_kernel(*args))[1])
    return seen


def test_a_build_is_compiled_once(compiles):
    first = compiler.cached_cubin(BUILD, "sm_90a")
    assert compiler.cached_cubin(BUILD, "sm_90a") == first
    assert len(compiles) == 1
    assert compiler.cached_cubin(BUILD, "sm_80") != first
    assert compiler.cached_cubin(Build(torch.bfloat16, 64), "sm_90a") != first


def test_a_changed_header_is_compiled_again(compiles, tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "csrc"))
    before = compiler.cached_cubin(BUILD, "sm_90a")
    header = compiler.SOURCES / "ptx" / "basics.cuh"
    header.write_text(header.read_text().replace("ex2.approx.ftz", "ex2.approx"))
    assert compiler.cached_cubin(BUILD, "sm_90a") != before


def test_a_folder_that_cannot_be_made_only_warns(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file, so that not even root can make the folder")
    with pytest.warns(UserWarning, match="ATTN_OPS_CACHE_DIR"):
        assert compiler.cached_cubin(BUILD, "sm_90a").startswith(b"\x7fELF")


def test_a_read_only_folder_only_warns(compiles, monkeypatch):
    def refuse(*_):
        raise OSError(30, "Read-only file system")  # permissions would not stop root

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.warns(UserWarning, match="Read-only file system"):
        assert compiler.cached_cubin(BUILD, "sm_90a").startswith(b"\x7fELF")
    assert len(compiles) == 1


def test_four_processes_share_a_cold_cache(compiles):
    script = """
import os, sys, torch
from attn_ops._backends.cuda import compiler, configs
children = []
for _ in range(4):
    if (child := os.fork()) == 0:
        cubin = compiler.cached_cubin(configs.Build(torch.float16, 64), "sm_90a")
        os._exit(cubin != compiler.compile_kernel(configs.Build(torch.float16, 64), "sm_90a")[0])
    children.append(child)
sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True, timeout=120)
    assert compiler.cached_cubin(BUILD, "sm_90a").startswith(b"\x7fELF")
    assert not compiles

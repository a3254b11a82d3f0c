"""`ATTN_OPS_CONFIG` and `ATTN_OPS_DUMP_DIR`, on the Triton backend."""

import pytest
from support.backends import run_python
from support.cases import Call, Case

from attn_ops._ops.run import memo_for

pytestmark = pytest.mark.each_torch

forward = pytest.importorskip("attn_ops._backends.triton.forward.plan")


def test_an_overridden_tile_is_built_and_its_grid_covers_every_row(device, monkeypatch, request):
    loaded, load = [], forward.load
    monkeypatch.setattr(forward, "load", lambda *key: loaded.append(key[1]) or load(*key))
    monkeypatch.setenv("ATTN_OPS_CONFIG", "triton_attend_tiles.tile=32,triton_attend_tiles.block=32")
    memo_for.cache_clear()
    request.addfinalizer(memo_for.cache_clear)
    Call(Case("prefill", (70,), (70,), "dense"), device).check("triton")
    assert [(config.tile, config.block) for config in loaded] == [(32, 32)]


BUILD_MERGE = """
import triton.language as tl
from triton.backends.compiler import GPUTarget
from attn_ops._backends.triton import merge, runtime
runtime.build(merge.merge_rows, merge.MergeConfig(dtype=tl.float16), GPUTarget("cuda", 90, 32))
"""


def test_a_build_is_dumped(tmp_path):
    run_python(BUILD_MERGE, TRITON_INTERPRET="0", ATTN_OPS_DUMP_DIR=str(tmp_path))
    files = {path.suffix: path.read_bytes() for path in tmp_path.glob("triton_merge_rows-*")}
    assert b".entry attn_ops_triton_merge_rows" in files[".ptx"]
    assert files[".cubin"].startswith(b"\x7fELF")

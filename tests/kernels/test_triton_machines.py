"""The Triton backend on older GPUs, and on machines where Triton cannot build."""

import pytest
import torch
from support.backends import run_python

triton_backend = pytest.importorskip("attn_ops._backends.triton")

from triton.runtime import build  # noqa: E402

from attn_ops._backends.gpu import Gpu  # noqa: E402
from attn_ops._backends.triton.runtime import naming_remedies  # noqa: E402
from attn_ops._calls.backward import Backward  # noqa: E402
from attn_ops._problem import prefill_problem  # noqa: E402

COMPILER, FOLDER = "install gcc and python3-dev, or name a compiler in CC", "set TRITON_CACHE_DIR"
FAULTS = {
    "no_compiler": ({"PATH": "{empty}"}, COMPILER),
    "missing_compiler": ({"CC": "{empty}/gcc"}, COMPILER),
    "failing_compiler": ({"CC": "false"}, COMPILER),
    "unwritable_cache": ({"TRITON_CACHE_DIR": f"{__file__}/cache"}, FOLDER),
}


@pytest.fixture(params=FAULTS)
def remedy(request, monkeypatch, tmp_path):
    """Sets up a fault, on an empty cache. Gives the words that its error must have."""
    changes, words = FAULTS[request.param]
    monkeypatch.delenv("CC", raising=False)
    for name, value in ({"TRITON_CACHE_DIR": "{empty}"} | changes).items():
        monkeypatch.setenv(name, value.format(empty=tmp_path))
    return words


def test_tritons_own_errors_get_a_remedy(remedy, monkeypatch):
    if hasattr(build, "_find_compiler"):  # later releases remember the first one that they find
        monkeypatch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)
    with pytest.raises(RuntimeError, match=remedy), naming_remedies():
        build.compile_module_from_src("", "launcher")


NAMED_CALL = """
import sys, pytest, torch, attn_ops
q = torch.zeros(1, 8, 1, 64, dtype=torch.float16, device="cuda")
with pytest.raises(RuntimeError, match=sys.argv[1]):
    attn_ops.prefill(q, q, q, backend="triton")
"""


@pytest.mark.gpu
def test_a_call_that_names_the_backend_raises_the_remedy(remedy):
    run_python(NAMED_CALL, remedy)


@pytest.mark.parametrize(
    ("kind", "dtype", "widest"),
    [("attention", torch.float16, 256), ("backward", torch.float32, 128)],
)
def test_heads_too_wide_for_64_kb_are_declined(device, monkeypatch, kind, dtype, widest):
    def reason(dim):
        p = prefill_problem(*torch.zeros(3, 1, 8, 1, dim, dtype=dtype, device=device))
        return triton_backend.KERNELS[kind].decline(p if kind == "attention" else Backward(p, None))

    assert reason(widest + 8) is None
    monkeypatch.setattr(triton_backend, "device_gpu", lambda device: Gpu((7, 5), 40, 64 << 10, 4 << 20))
    assert reason(widest) is None
    assert f"before sm_80 it takes head sizes up to {widest}" in reason(widest + 8)

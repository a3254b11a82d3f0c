"""What every test shares: the environment, the Hypothesis profile, and the `device` and `backend` fixtures."""

import atexit
import gc
import importlib.util
import os
import shutil
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

# Triton reads this when it is imported.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if HAS_TRITON and not HAS_GPU:
    from support import quick_interpreter  # noqa: F401

# Inductor's disk cache ignores changes to an op's schema, so each run starts without one. Workers inherit the folder.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(prefix="attn-ops-inductor-")
    atexit.register(shutil.rmtree, os.environ["TORCHINDUCTOR_CACHE_DIR"], ignore_errors=True)
else:
    torch.set_num_threads(1)

# Left unset, Inductor would move Triton's cache into its own folder, and every run would build every kernel again.
os.environ.setdefault("TRITON_CACHE_DIR", os.path.expanduser("~/.triton/cache"))

# Tests that want these set them.
os.environ.pop("ATTN_OPS_BACKEND", None)
os.environ.pop("ATTN_OPS_CHECK", None)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
    # On a GPU each step of shrinking may cost a kernel build.
    phases=[Phase.explicit, Phase.generate] + ([] if HAS_GPU else [Phase.shrink]),
)
settings.load_profile("seeded")

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name != "test_triton_builds.py")


def pytest_collection_finish():
    """Every full garbage collection would otherwise walk all of PyTorch's and transformers' modules."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def device():
    """The GPU where there is one, and otherwise the CPU."""
    return torch.device("cuda", torch.cuda.current_device()) if HAS_GPU else torch.device("cpu")


@pytest.fixture(
    scope="session",
    params=["torch", pytest.param("triton", marks=needs_triton), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def backend(request):
    """Each backend's name. Without a GPU Triton is interpreted, and gets bf16 dots and casts to bf16 or fp8 wrong."""
    return request.param


@pytest.fixture
def process_backend(backend, monkeypatch):
    """`backend`, named for the whole process: `write_cache` and `merge` have no argument for it."""
    monkeypatch.setenv("ATTN_OPS_BACKEND", backend)
    return backend


@pytest.fixture(autouse=True)
def _release_gpu_memory():
    """Workers share one GPU, so none may sit on what a large test left in its allocator."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()

"""vLLM's engine in this process, on the GPU or else the CPU. That changes the process, so run this folder alone."""

# ruff: noqa: E402

import atexit
import os
import shutil
import tempfile

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
FOLDER = tempfile.mkdtemp(prefix="attn-ops-vllm-")
atexit.register(shutil.rmtree, FOLDER, ignore_errors=True)
os.environ |= {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CACHE_ROOT": FOLDER,
    "VLLM_CONFIG_ROOT": FOLDER,
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    # Nothing leaves the machine.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
if not HAS_GPU:
    import on_cpu  # noqa: F401

import vllm
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.v1.executor.uniproc_executor import UniProcExecutor

registry._run_in_subprocess = lambda function: function()  # a child would lack these changes
UniProcExecutor._distributed_args = lambda self: (f"file://{tempfile.mkdtemp(dir=FOLDER)}/store", 0, 0)  # opens no port


def pytest_runtest_setup(item):
    if HAS_GPU and not item.get_closest_marker("gpu"):
        pytest.skip("runs on vLLM's CPU platform: set CUDA_VISIBLE_DEVICES to the empty string")


@pytest.fixture
def start_engine():
    """Takes a model's folder, and the engine's other arguments."""
    engines = []

    def start(folder, **arguments):
        engines.append(vllm.LLM(str(folder), attention_backend="CUSTOM", **{"skip_tokenizer_init": True} | arguments))
        return engines[-1]

    yield start
    for engine in engines:  # left to the garbage collector, it would take the next engine's process group down
        engine.llm_engine.engine_core.shutdown()
    vllm.distributed.cleanup_dist_env_and_memory()
    type(current_platform)._global_graph_pool = None  # PyTorch cannot reuse a pool whose graphs are gone
    torch.compiler.reset()

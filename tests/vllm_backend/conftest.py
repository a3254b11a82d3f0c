"""vLLM's GPU wheel, made to run on the CPU. That changes the whole process, so this folder is run alone."""

# ruff: noqa: E402

import atexit
import os
import shutil
import tempfile

import pytest
import torch

if torch.cuda.is_available():
    pytest.exit("These tests run on the CPU: set CUDA_VISIBLE_DEVICES to the empty string")

FOLDER = tempfile.mkdtemp(prefix="attn-ops-vllm-")
atexit.register(shutil.rmtree, FOLDER, ignore_errors=True)
os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps its own Triton kernels, which the interpreter runs
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CACHE_ROOT": FOLDER,
    "VLLM_CONFIG_ROOT": FOLDER,
    # Nothing leaves the machine.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}

import vllm.platforms
import vllm.utils.torch_utils

vllm.platforms.builtin_platform_plugins["cpu"] = lambda: "cpu_platform.AnyBackendPlatform"
vllm.platforms._current_platform = None
vllm.utils.torch_utils.PIN_MEMORY = False

from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.models import registry
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.sample.ops import topk_topp_sampler

registry._run_in_subprocess = lambda function: function()  # a child would lack the platform
UniProcExecutor._distributed_args = lambda self: (f"file://{tempfile.mkdtemp(dir=FOLDER)}/store", 0, 0)  # opens no port
mla_attention.get_mla_prefill_backend = lambda config: lambda **settings: None  # it needs a GPU, and we never call it
topk_topp_sampler.HAS_TRITON = False  # its kernel does not run in the interpreter

"""Importing this makes vLLM's GPU wheel run on the CPU."""

# ruff: noqa: E402

import os

import torch

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then keeps its own Triton kernels, which the interpreter runs

import vllm.platforms
import vllm.utils.torch_utils

vllm.platforms.builtin_platform_plugins["cpu"] = lambda: "cpu_platform.AnyBackendPlatform"
vllm.platforms._current_platform = None
vllm.utils.torch_utils.PIN_MEMORY = False

from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.sample.ops import topk_topp_sampler

mla_attention.get_mla_prefill_backend = lambda config: lambda **settings: None  # it needs a GPU, and we never call it
topk_topp_sampler.HAS_TRITON = False  # its kernel does not run in the interpreter

# The CPU worker's one call into vLLM's compiled CPU library, which only binds memory to a NUMA node.
torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
torch.library.impl("_C::init_cpu_memory_env", "CompositeExplicitAutograd", lambda nodes: None)
for name in ("silu_and_mul", "gelu_tanh_and_mul"):  # layers look these up, and then don't call them
    torch.library.define(f"_C::{name}", "(Tensor(a!) out, Tensor input) -> ()")

"""Small random models in vLLM's own engine on the CPU, against transformers' eager attention. Both are in float32."""

import pytest
import torch
import vllm
from small_models import (
    FAMILIES,
    VOCABULARY,
    generate,
    load_model,
    logprobs_of_engine,
    logprobs_of_transformers,
    random_prompts,
    save_model,
)


@pytest.mark.parametrize("family", FAMILIES)
@torch.compiler.set_stance("force_eager")  # some of vLLM's helpers would compile themselves
def test_chunked_and_cached_prompts_give_the_logits_of_transformers(family, start_engine, tmp_path):
    if family == "gpt_oss" and not vllm.__version__.startswith("0.26."):
        pytest.skip("this release's experts need vLLM's compiled CPU library; test_layers.py has the sinks")
    save_model(tmp_path, family)
    engine = start_engine(
        tmp_path,
        dtype="float32",
        max_model_len=128,
        max_num_seqs=4,
        max_num_batched_tokens=32,
        max_logprobs=VOCABULARY,
        enable_chunked_prefill=True,
        enable_prefix_caching=True,
        block_size=16,
        kv_cache_memory_bytes=1 << 22,
        enforce_eager=True,
        # Norms and activations run as PyTorch operations.
        compilation_config={"mode": 0, "custom_ops": ["none"]},
        kernel_config={"ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}},
    )
    shared, *tails = random_prompts(50, 1, 9, 20)
    results = generate(engine, [tails[0], shared + tails[1]], 3) + generate(engine, [shared + tails[2], tails[1]], 3)
    assert [result.num_cached_tokens for result in results] == [0, 0, 48, 0]
    expected = logprobs_of_transformers(load_model(tmp_path, torch.float32, "cpu"), results)
    torch.testing.assert_close(logprobs_of_engine(results), expected, atol=1e-3, rtol=0)

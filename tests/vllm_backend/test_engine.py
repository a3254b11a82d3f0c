"""Small random models in vLLM's own engine, against transformers' eager attention. Both are in float32."""

import pytest
import torch
import transformers
import vllm
from vllm.distributed import cleanup_dist_env_and_memory

VOCABULARY, NEW_TOKENS = 128, 3
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # so that attention is far from uniform
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": None, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 24}
MODELS = {
    "qwen3": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 20, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gpt_oss": GROUPED | {"sliding_window": 20, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 2},
}

# The CPU worker's one call into vLLM's compiled CPU library, which only binds memory to a NUMA node.
torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
torch.library.impl("_C::init_cpu_memory_env", "CompositeExplicitAutograd", lambda nodes: None)
for name in ("silu_and_mul", "gelu_tanh_and_mul"):  # layers look these up, and then don't call them
    torch.library.define(f"_C::{name}", "(Tensor(a!) out, Tensor input) -> ()")


@pytest.fixture
def start_engine(tmp_path):
    engines = []

    def start(model):
        model.save_pretrained(tmp_path)
        engine = vllm.LLM(
            str(tmp_path),
            attention_backend="CUSTOM",
            dtype="float32",
            skip_tokenizer_init=True,
            max_model_len=128,
            max_num_seqs=4,
            max_num_batched_tokens=32,
            max_logprobs=VOCABULARY,
            enable_chunked_prefill=True,
            enable_prefix_caching=True,
            block_size=16,
            kv_cache_memory_bytes=1 << 20,
            enforce_eager=True,
            # Norms and activations run as PyTorch operations.
            compilation_config={"mode": 0, "custom_ops": ["none"]},
            kernel_config={"ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}},
        )
        engines.append(engine)
        return engine

    with torch.compiler.set_stance("force_eager"):  # some of vLLM's helpers would compile themselves
        yield start
    for engine in engines:  # left to the garbage collector, it would take the next engine's process group down
        engine.llm_engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()


@pytest.mark.parametrize("name", MODELS)
def test_chunked_and_cached_prompts_give_the_logits_of_transformers(name, start_engine):
    if name == "gpt_oss" and not vllm.__version__.startswith("0.26."):
        pytest.skip("this release's experts need vLLM's compiled CPU library; test_layers.py has the sinks")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    reference = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    engine = start_engine(reference)

    shared, *tails = (torch.randint(VOCABULARY, (length,)).tolist() for length in (50, 1, 9, 20))
    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=VOCABULARY)
    results = []
    for prompts in ([tails[0], shared + tails[1]], [shared + tails[2], tails[1]]):
        results += engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    assert [result.num_cached_tokens for result in results] == [0, 0, 48, 0]

    for result in results:
        (answer,) = result.outputs
        ours = torch.tensor([[step[token].logprob for token in range(VOCABULARY)] for step in answer.logprobs])
        logits = reference(torch.tensor([[*result.prompt_token_ids, *answer.token_ids[:-1]]])).logits
        torch.testing.assert_close(ours, logits[0, -NEW_TOKENS:].log_softmax(-1), atol=1e-3, rtol=0)

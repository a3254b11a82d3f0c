"""Small random models with their families' real head sizes, and their log-probabilities from each side."""

import torch
import transformers
import vllm

VOCABULARY = 128
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # so that attention is far from uniform
}
GROUPED, WINDOWED = {"num_key_value_heads": 2}, {"num_key_value_heads": 2, "sliding_window": 20}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": None, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
FAMILIES = {
    "qwen3": GROUPED | {"head_dim": 128},
    "gemma2": WINDOWED | {"head_dim": 256, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 144},
    "gpt_oss": WINDOWED | {"head_dim": 64, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 2, "initializer_range": 0.1},
}


def save_model(folder, family, kind=transformers.AutoModelForCausalLM, **settings):
    """Its weights are bfloat16, so that every dtype has the same ones."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | settings)
    kind.from_config(config, attn_implementation="eager").bfloat16().save_pretrained(folder)


def load_model(folder, dtype, device, kind=transformers.AutoModelForCausalLM, attention="eager"):
    return kind.from_pretrained(folder, dtype=dtype, attn_implementation=attention).to(device)


def random_prompts(*lengths):
    return [torch.randint(VOCABULARY, (length,)).tolist() for length in lengths]


def generate(engine, prompts, new_tokens):
    sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=VOCABULARY)
    return engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


def logprobs_of_engine(results):
    """[new tokens of all the requests, VOCABULARY]"""
    steps = [step for result in results for step in result.outputs[0].logprobs]
    return torch.tensor([[step[token].logprob for token in range(VOCABULARY)] for step in steps])


@torch.no_grad()
def logprobs_of_transformers(model, results):
    """The same, after the tokens that the engine chose."""
    rows = []
    for result in results:
        answer = result.outputs[0].token_ids
        tokens = torch.tensor([[*result.prompt_token_ids, *answer[:-1]]], device=model.device)
        rows.append(model(tokens).logits[0, -len(answer) :])
    return torch.cat(rows).float().log_softmax(-1).cpu()

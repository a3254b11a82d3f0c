"""Eager `generate` in transformers at batch 1, which the host bounds: python -m benchmarks.generate"""

import time
from statistics import median, quantiles
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from attn_ops.integrations.transformers import register

LLAMA_1B = dict(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
)
CONTENDERS = ("attn_ops", "sdpa")
PROMPT, NEW_TOKENS, ROUNDS = 512, 16, 21


def random_model(sizes: dict[str, Any], device: str) -> Any:
    register()
    with torch.device(device):
        return AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16).eval()


def seconds(model: Any, attention: str, prompt: int) -> float:
    model.set_attn_implementation(attention)
    ids = torch.randint(model.config.vocab_size, (1, prompt), device=model.device)
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    start = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist()
    return time.perf_counter() - start


def table_row(name: str, model: Any, prompts: list[int]) -> str:
    """A round for each prompt length. The host's pace drifts, so a ratio is taken within each round."""
    turns = (CONTENDERS[:: (-1) ** index] for index in range(len(prompts)))
    rounds = [{who: seconds(model, who, prompt) for who in order} for prompt, order in zip(prompts, turns, strict=True)]
    rates = " | ".join(f"{NEW_TOKENS / median(each[who] for each in rounds):.1f}" for who in CONTENDERS)
    low, middle, high = quantiles([each["sdpa"] / each["attn_ops"] for each in rounds])
    return f"| {name} | {rates} | {middle:.3f} | {low:.3f} to {high:.3f} |"


def main() -> None:
    model = random_model(LLAMA_1B, "cuda")
    for who in 2 * CONTENDERS:
        seconds(model, who, PROMPT)
    print(f"{torch.cuda.get_device_name()}\n\n| tokens/s | attn_ops | sdpa | ratio | middle half of the rounds |")
    print("|---|--:|--:|--:|--:|")
    print(table_row("lengths that both have met", model, ROUNDS * [PROMPT]), flush=True)
    print(table_row("new lengths", model, [PROMPT + NEW_TOKENS * step for step in (1, 2, 3)]))


if __name__ == "__main__":
    main()

"""vLLM's own engine on the GPU, in bfloat16. It must be as near to transformers' float32 as its bfloat16 is."""

from collections import Counter

import pytest
import torch
import transformers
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
from support.accuracy import assert_same_bits
from transformers.masking_utils import eager_mask
from transformers.models.qwen3.modeling_qwen3 import eager_attention_forward
from vllm.config import PoolerConfig

import attn_ops
from attn_ops._backends.cuda.loader import load_kernel
from attn_ops._ops.run import memo_for

pytestmark = pytest.mark.gpu

STEP_TOKENS, NEW_TOKENS = 128, 12
SIZES = {"cudagraph_capture_sizes": [2, 6, 32, STEP_TOKENS]}  # so every step has a graph, and most are padded
MODES = {
    "eager": {"mode": 0, "cudagraph_mode": "NONE"},
    "full": SIZES | {"mode": 0, "cudagraph_mode": "FULL"},
    "piecewise": SIZES | {"cudagraph_mode": "PIECEWISE", "backend": "eager"},
    "default": SIZES,  # Inductor, with full graphs for decodes and piecewise ones for the rest
}
ENGINE = {
    "dtype": "bfloat16",
    "max_model_len": 1024,
    "max_num_seqs": 6,  # with 8, vLLM would build a large kernel for sampling
    "max_num_batched_tokens": STEP_TOKENS,
    "max_logprobs": VOCABULARY,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.01,  # only this much need be free
}


@pytest.fixture
def serve(start_engine, tmp_path, monkeypatch):
    """Starts an engine on the saved model. It must run in the given mode, and build no kernel after its warm-up."""
    calls = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.update([name]) or original(*args, **kwargs))

    def serve(mode, requests, **arguments):
        memo_for.cache_clear()
        load_kernel.cache_clear()
        # Some of vLLM's helpers would compile themselves in any mode.
        with torch.compiler.set_stance("force_eager" if mode in ("eager", "full") else "default"):
            compilation = {"enforce_eager": mode == "eager", "compilation_config": dict(MODES[mode])}
            engine = start_engine(tmp_path, **ENGINE | compilation | arguments)
            kernels = load_kernel.cache_info().currsize
            calls.clear()
            results = requests(engine)
        assert 0 < kernels == load_kernel.cache_info().currsize
        assert bool(calls["replay"]) == (mode != "eager")
        assert bool(calls["paged_into"] or calls["prefill"]) == (mode != "full")
        return results

    monkeypatch.setenv("ATTN_OPS_BACKEND", "cuda")  # so that no other backend stands in
    count(torch.cuda.CUDAGraph, "replay")
    count(attn_ops, "paged_into")
    count(attn_ops, "prefill")
    return serve


def chat(engine):
    """Prompts of several chunks beside decodes, more requests than run at once, and a prefix that is cached."""
    torch.manual_seed(0)
    shared, *others = random_prompts(300, 9, 1, 17, 900)
    results = generate(engine, [shared + others[0], *others[1:]], NEW_TOKENS)
    prompts = [shared + tail for tail in random_prompts(1, 40, 200)] + random_prompts(*range(5, 80, 9))
    results += generate(engine, prompts, NEW_TOKENS)
    assert all(result.num_cached_tokens >= 256 for result in results[4:7])
    return results


def assert_as_close(ours, exact, in_bfloat16):
    """Two roundings of one model have errors of the same size, give or take a fifth."""
    error, their_error = ((t.float() - exact).square().mean().sqrt().item() for t in (ours, in_bfloat16))
    print(f"root-mean-square error: {error:.4f}, and of transformers in bfloat16: {their_error:.4f}")
    assert error <= 1.2 * their_error


def assert_agrees(results, folder, device, **loading):
    models = (load_model(folder, dtype, device, **loading) for dtype in (torch.float32, torch.bfloat16))
    assert_as_close(logprobs_of_engine(results), *(logprobs_of_transformers(model, results) for model in models))


@pytest.mark.parametrize("mode", ["eager", "full", "piecewise"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_each_mode(family, mode, serve, tmp_path, device):
    save_model(tmp_path, family)
    assert_agrees(serve(mode, chat), tmp_path, device)


def test_vllms_default_compilation(serve, tmp_path, device):
    save_model(tmp_path, "qwen3")
    assert_agrees(serve("default", chat), tmp_path, device)


def test_alibi(serve, tmp_path, device):
    save_model(tmp_path, "bloom", hidden_size=256, initializer_range=0.1)
    assert_agrees(serve("full", chat), tmp_path, device)


def test_an_fp8_cache(serve, tmp_path, device):
    def attend_to_fp8(module, q, k, v, *args, **kwargs):
        k, v = (t.to(torch.float8_e4m3fn).to(t.dtype) for t in (k, v))
        return eager_attention_forward(module, q, k, v, *args, **kwargs)

    transformers.AttentionInterface.register("fp8_cache", attend_to_fp8)
    transformers.AttentionMaskInterface.register("fp8_cache", eager_mask)
    save_model(tmp_path, "qwen3")
    assert_agrees(serve("full", chat, kv_cache_dtype="fp8"), tmp_path, device, attention="fp8_cache")


def test_layers_that_share_a_cache(serve, tmp_path, device):
    layers = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    heads = {"num_key_value_heads": 2, "head_dim": 128, "global_head_dim": 128, "sliding_window": 20}
    save_model(tmp_path, "gemma4_text", hidden_size_per_layer_input=0, **layers, **heads)
    loading = {"enable_weights_track": False}  # vLLM gives those layers a norm for keys, which is unused and not saved
    assert_agrees(serve("full", chat, model_loader_extra_config=loading), tmp_path, device)


def chat_with_drafts(engine):
    """Also gives the share of drafted tokens that were accepted."""
    results = chat(engine)
    counts = {metric.name: getattr(metric, "value", None) for metric in engine.get_metrics()}
    return results, counts["vllm:spec_decode_num_accepted_tokens"] / counts["vllm:spec_decode_num_draft_tokens"]


def test_a_draft_model(serve, tmp_path, device):
    """The model drafts for itself, so a drafter that attends rightly has nearly all of its tokens accepted."""
    save_model(tmp_path, "qwen3")
    drafter = {"method": "draft_model", "model": str(tmp_path), "attention_backend": "CUSTOM"}
    drafter["num_speculative_tokens"] = 3
    results, accepted = serve("piecewise", chat_with_drafts, speculative_config=drafter, disable_log_stats=False)
    assert accepted > 0.8
    assert_agrees(results, tmp_path, device)


def test_drafts_of_uneven_lengths_in_full_graphs(serve, tmp_path, device):
    save_model(tmp_path, "qwen3")
    ngrams = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    results, accepted = serve("full", chat_with_drafts, speculative_config=ngrams, disable_log_stats=False)
    assert accepted < 1  # so the cache had rejected keys
    assert_agrees(results, tmp_path, device)


def test_an_encoder_on_long_texts_and_on_hundreds_of_tiny_ones(serve, tmp_path, device):
    def embed(engine):
        inputs = [[{"prompt_token_ids": prompt} for prompt in batch] for batch in batches]
        results = [engine.encode(batch, pooling_task="token_embed", use_tqdm=False) for batch in inputs]
        return torch.cat([result.outputs.data for batch in results for result in batch]).cpu()

    @torch.no_grad()
    def expected(dtype):
        model = load_model(tmp_path, dtype, device, transformers.AutoModel)
        inputs = [torch.tensor(batch, device=device) for batch in batches]
        rows = torch.cat([model(tokens).last_hidden_state.flatten(0, 1) for tokens in inputs])
        return torch.nn.functional.normalize(rows.float(), dim=-1).cpu()

    save_model(tmp_path, "bert", transformers.AutoModel, hidden_size=256, initializer_range=0.1)
    transformers.BertTokenizer().save_pretrained(tmp_path)  # pooling asks for one, and does not use it
    batches = [random_prompts(500, 500), random_prompts(*[3] * 300)]
    sizes = {"max_model_len": 512, "max_num_seqs": 300, "max_num_batched_tokens": 1024}
    ours = serve("eager", embed, skip_tokenizer_init=False, pooler_config=PoolerConfig(task="token_embed"), **sizes)
    assert_as_close(ours, expected(torch.float32), expected(torch.bfloat16))


def test_batch_invariance(serve, tmp_path, monkeypatch):
    """This comes last, because vLLM replaces some of PyTorch's GPU kernels for good."""

    def requests(engine):
        prompts = random_prompts(700, 1, 60, 200)
        return generate(engine, prompts, NEW_TOKENS), [generate(engine, [each], NEW_TOKENS)[0] for each in prompts]

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    save_model(tmp_path, "qwen3")
    whole = {"enable_chunked_prefill": False, "enable_prefix_caching": False, "max_num_batched_tokens": 1024}
    together, alone = serve("eager", requests, **whole)
    assert_same_bits(logprobs_of_engine(together), logprobs_of_engine(alone))
    assert_agrees(together, tmp_path, "cpu")

"""The Llama example, against transformers and against SDPA."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from support.backends import run_python
from support.models import SMOLLM2, model_folder, python

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "examples"))

import llama  # noqa: E402
from llama_model import Config, load_llama, random_llama, read_config  # noqa: E402
from llama_server import Request, Server  # noqa: E402

LLAMA_3_8B_LAYERS = Config(
    vocabulary=2048, layers=2, hidden=4096, intermediate=14336, heads=32, kv_heads=8, head_size=128, rope_theta=5e5
)


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def random_prompts(model, lengths):
    return [torch.randint(model.config.vocabulary, (length,)).tolist() for length in lengths]


def generate(model, prompts, steps, eager=True, **settings):
    server = Server(model, max(map(len, prompts)) + steps, eager=eager, **settings)
    assert server.captured == (model.device == "cuda")
    for k_cache, v_cache in server.cache.layers:  # so that reading a slot that was never written shows
        k_cache.fill_(torch.nan)
        v_cache.fill_(torch.nan)
    requests = [Request(prompt, steps) for prompt in prompts]
    server.waiting.extend(requests)
    assert [len(list(server.stream(request))) for request in requests] == [steps] * len(prompts)
    return requests


@pytest.mark.gpu
def test_inference_needs_no_c_compiler_and_no_writable_home(tmp_path):
    script = """
import runpy, shutil, sys, attn_ops
from support.snippets import ROOT, run_snippets

assert not any(map(shutil.which, ("cc", "gcc", "clang")))
names = run_snippets("README.md")
assert names["out"].isfinite().all()
halves = attn_ops.prefill_with_lse(*[names["q"][None]] * 3) * 2
assert attn_ops.merge(*halves)[0].equal(halves[0])
sys.path.insert(0, str(ROOT / "examples"))
assert runpy.run_path(ROOT / "examples" / "llama.py")["main"](["--eager"]) == 0
assert not [name for name in sys.modules if name.startswith("attn_ops._backends.triton")]
"""
    (home := tmp_path / "home").write_text("a file, so that not even root can write under it")
    unset = dict.fromkeys(("CC", "ATTN_OPS_CACHE_DIR", "XDG_CACHE_HOME", "TRITON_CACHE_DIR"), "")
    run_python(script, PATH=str(tmp_path), HOME=str(home), **unset)


def test_runs_as_a_script(tmp_path):
    """On a GPU a new process spends its time on kernels, so compiling the model is left to a test below."""
    on_gpu = torch.cuda.is_available()
    child = python(ROOT / "examples" / "llama.py", "--batch", "2", *["--eager"] * on_gpu, cwd=tmp_path)
    assert child.returncode == 0, child.stdout + child.stderr
    assert "The logits match SDPA's" in child.stdout
    assert ("(eager, from CUDA graphs)" if on_gpu else "(compiled)") in child.stdout
    assert ("Compiling the decode step (--eager skips this)" in child.stdout) != on_gpu


def test_batches_continuously_in_chunks_and_streams(monkeypatch):
    model = random_llama(Config(), "cpu", torch.float32)
    server, steps = Server(model, 32, batch=2, chunk=8, eager=True), []
    extend = server.cache.extend
    monkeypatch.setattr(server.cache, "extend", lambda counts: steps.append(counts) or extend(counts))
    requests = [Request(prompt, n) for prompt, n in zip(random_prompts(model, [3, 14, 9]), [3, 4, 1], strict=True)]
    server.waiting.extend(requests)
    assert next(server.stream(requests[0])) == requests[0].answer[0]
    assert len(steps) == 1
    assert list(server.stream(requests[1])) == requests[1].answer
    assert steps == [{0: 3, 1: 5}, {0: 1, 1: 7}, {0: 1, 1: 2}, {1: 1, 2: 7}, {1: 1, 2: 2}, {1: 1}]
    assert server.cache.free_pages == 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_exit_status_tells_right_from_wrong(monkeypatch, dtype):
    arguments = ["--device", "cpu", "--eager", "--tokens", "4", "--dtype", dtype]
    assert llama.main(arguments) == 0
    paged = torch.ops.attn.paged

    def one_key_short(q, k_cache, v_cache, block_table, seq_lens, *rest, **options):
        return paged(q, k_cache, v_cache, block_table, (seq_lens - 1).clamp(min=0), *rest, **options)

    monkeypatch.setattr(torch.ops.attn, "paged", one_key_short)
    assert llama.main(arguments) == 1


@pytest.mark.cpu_only
def test_smollm2_gives_the_greedy_tokens_of_transformers(transformers):
    folder = model_folder(SMOLLM2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = tokenizer(llama.PROMPTS)["input_ids"]
    assert len(set(map(len, prompts))) == 3
    requests = generate(load_llama(folder, "cpu", torch.float32), prompts, 32, batch=3, chunk=16)

    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    reference.requires_grad_(False)
    for request in requests:  # an answer is the greedy one if each of its tokens is the likeliest after those before it
        logits = reference(torch.tensor([request.prompt + request.answer[:-1]]), logits_to_keep=32).logits
        assert request.answer == logits[0].argmax(-1).tolist()


@pytest.mark.cpu_only
def test_answers_a_chat_prompt(transformers, capsys):
    arguments = ["--device", "cpu", "--eager", "--tokens", "12", "--prompt", "What is the capital of France?"]
    assert llama.main([str(model_folder(SMOLLM2)), *arguments]) == 0
    printed = capsys.readouterr().out
    assert "Paris" in printed
    assert "<|im_end|>" not in printed


def test_sharded_untied_checkpoint_with_llama3_rope(transformers, tmp_path):
    # With a context of 64, some of the 16 frequencies are kept, some blended and some slowed.
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 64}
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        initializer_range=0.15,
        rope_parameters=rope | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    )
    reference = transformers.LlamaForCausalLM(config).requires_grad_(False)
    reference.save_pretrained(tmp_path, max_shard_size="100KB")
    model = load_llama(tmp_path, "cpu", torch.float32)
    (request,) = generate(model, random_prompts(model, [90]), 8)
    expected = reference(torch.tensor([request.prompt + request.answer[:-1]])).logits[0, -8:]
    torch.testing.assert_close(torch.stack(request.logits), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type is 'linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ({"attention_bias": True}, "attention_bias is True"),
    ],
)
def test_refuses_what_it_does_not_implement(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(NotImplementedError, match=message):
        read_config(tmp_path / "config.json")


def assert_replays_match_sdpa(model, backend, eager=True):
    """In 8 steps, all but the shortest sequence move on to a new page. Two take the places of two that have left."""
    prompts = random_prompts(model, [1, 13, 126, 1021])
    requests = generate(model, prompts, 8, eager, backend=backend, batch=2, chunk=512)
    error, sdpa_error = llama.logit_errors(model, requests)
    print(f"{backend}: error {error:.2e}, and SDPA's {sdpa_error:.2e}")
    assert error <= 2 * sdpa_error


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_graph_replays_match_sdpa_at_the_shape_of_llama_3_8b(backend):
    model = random_llama(LLAMA_3_8B_LAYERS, "cuda", torch.bfloat16)
    assert_replays_match_sdpa(model, backend, eager=backend == "triton")  # whose own kernels take long enough to build


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_graph_replays_match_sdpa_on_real_weights(backend):
    """ATTN_OPS_TEST_MODEL names another model or a folder, which needs no tokenizer."""
    pytest.importorskip("safetensors")
    model = load_llama(model_folder(os.environ.get("ATTN_OPS_TEST_MODEL") or SMOLLM2), "cuda", torch.bfloat16)
    del model.layers[2:]  # enough to meet real keys and queries
    assert_replays_match_sdpa(model, backend)

"""Small random models against transformers' eager attention, in each way that a model is run."""

import copy
import pickle
from functools import cache, partial

import pytest
import torch
from support.models import SMOLLM2, model_folder
from support.recording import problems  # noqa: F401
from support.snippets import snippets_of
from torch._dynamo.testing import CompileCounter

transformers = pytest.importorskip("transformers")

from architectures.compare import compare  # noqa: E402
from transformers.generation import continuous_batching  # noqa: E402

from attn_ops.integrations.transformers import _masks, register  # noqa: E402

LAYERS, LENGTH, WINDOW, VOCABULARY = 2, 12, 5, 64
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # so that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
WINDOWED = GROUPED | {"sliding_window": WINDOW}
SETTINGS = {
    "llama": GROUPED,
    "qwen2": WINDOWED | {"use_sliding_window": True, "max_window_layers": 1},
    "mistral": WINDOWED,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9, "tie_word_embeddings": False},
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "batched_mm"},
    "bert": {},
    "modernbert": {"local_attention": 6, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    "phimoe": WINDOWED | {"num_local_experts": 2},  # only its mask knows of the window
    "llama4_text": GROUPED | {"attention_chunk_size": WINDOW, "intermediate_size_mlp": 32, "moe_layers": []},
    "t5": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": LAYERS},
    "bart": {"decoder_layers": LAYERS, "decoder_attention_heads": 4, "init_std": 0.2},
    "bloom": {},
    "falcon": {},
}
DECODERS = ["llama", "qwen2", "mistral", "gemma2", "gpt_oss"]
KINDS = {"bert": "MaskedLM", "modernbert": "MaskedLM", "t5": "Seq2SeqLM", "bart": "Seq2SeqLM"}

TOKENS = torch.randint(3, VOCABULARY, (3, LENGTH), generator=torch.Generator().manual_seed(0))
RIGHT = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [8], [2]])).long()
PADDINGS = {"none": torch.ones_like(RIGHT), "left": RIGHT.flip(1), "right": RIGHT}
HOLES = PADDINGS["none"].index_fill(1, torch.tensor([3, 9]), 0)
PACKED_LENGTHS = [7, 1, 4]
PACKED_POSITIONS = torch.cat([torch.arange(length) for length in PACKED_LENGTHS])[None]
INTERFACES = (transformers.AttentionInterface, transformers.AttentionMaskInterface)
GREEDY = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def build(name, implementation, **changes):
    torch.manual_seed(0)
    settings = SIZES | SETTINGS[name] | changes
    experts = settings.pop("experts_implementation", "eager")
    auto = getattr(transformers, f"AutoModelFor{KINDS.get(name, 'CausalLM')}")
    config = transformers.AutoConfig.for_model(name, **settings)
    return auto.from_config(config, attn_implementation=implementation, experts_implementation=experts).eval()


@cache
def models(name, **changes):
    """Ours and eager, with the same weights."""
    return build(name, "attn_ops", **changes), build(name, "eager", **changes)


@pytest.fixture(autouse=True)
def calls(problems):  # noqa: F811
    register()
    torch.compiler.reset()
    with torch.no_grad():
        yield problems


def features(calls):
    """Which of the options that cost most these calls used."""
    return {name for call in calls for name in ("attn_mask", "key_ranges") if getattr(call, name) is not None}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def assert_same_logits(ours, eager, padding=None, **inputs):
    real = ... if padding is None else padding.bool()
    inputs = inputs if padding is None else inputs | {"attention_mask": padding}
    assert_close(ours(TOKENS, **inputs).logits[real], eager(TOKENS, **inputs).logits[real])


def assert_same_generation(ours, eager, padding, **options):
    generated = [model.generate(TOKENS, attention_mask=padding, **GREEDY, **options) for model in (ours, eager)]
    assert_close(*(torch.stack(result.logits) for result in generated))


def logits_one_by_one(eager, tokens):
    return torch.cat([eager(piece).logits for piece in tokens.split(PACKED_LENGTHS, dim=1)], dim=1)


def compiled(model, backend="aot_eager"):
    return torch.compile(model, fullgraph=True, backend=backend)


@pytest.mark.each_torch
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert", "phimoe", "falcon"])
def test_forward(name, padding, calls):
    assert_same_logits(*models(name), PADDINGS[padding])
    assert len(calls) == LAYERS
    assert not features(calls)


def test_decoder_made_bidirectional(calls):
    assert_same_logits(*models("llama", is_causal=False))
    assert_same_logits(*models("mistral", is_causal=False), RIGHT)
    assert len(calls) == 2 * LAYERS


def test_cross_attention(calls):
    assert_same_generation(*models("bart", decoder_start_token_id=1, forced_eos_token_id=None), RIGHT)
    assert len(calls) == LAYERS + 2 * LAYERS * GREEDY["max_new_tokens"]


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("name", DECODERS)
def test_packed_by_positions(name, use_cache, calls):
    ours, eager = models(name)
    packed = ours(TOKENS, position_ids=PACKED_POSITIONS, use_cache=use_cache)
    assert_close(packed.logits, logits_one_by_one(eager, TOKENS))
    assert len(calls) == LAYERS


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("padding", [None, "none", "right"])
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_packed_by_positions_whatever_the_padding(name, padding, start, calls):
    ours, eager = models(name)
    mask = PADDINGS.get(padding)
    real = torch.ones_like(TOKENS).bool() if mask is None else mask.bool()
    logits = ours(TOKENS, mask, position_ids=(PACKED_POSITIONS + start) * real).logits
    pieces = (t.split(PACKED_LENGTHS, dim=1) for t in (TOKENS, real, PACKED_POSITIONS + start))
    alone = [eager(tokens, mask, position_ids=at).logits for tokens, mask, at in zip(*pieces, strict=True)]
    assert_close(logits[real], torch.cat(alone, dim=1)[real])
    assert features(calls) == ({"key_ranges"} if padding == "right" else set())


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize(
    "positions",
    [torch.arange(LENGTH) // 4, torch.zeros(LENGTH, dtype=torch.long), torch.tensor([0, 1, 2, 0, 1, 3] * 2)],
    ids=["repeat", "constant", "skip"],
)
def test_other_positions_pack_nothing(name, positions):
    assert_same_logits(*models(name), position_ids=positions[None])


def test_each_row_is_packed_or_not_by_itself():
    ours, eager = models("llama")
    positions = torch.stack([PACKED_POSITIONS[0], torch.arange(LENGTH) // 4, torch.arange(LENGTH)])
    logits = ours(TOKENS, position_ids=positions).logits
    assert_close(logits[:1], logits_one_by_one(eager, TOKENS[:1]))
    assert_close(logits[1:], eager(TOKENS[1:], position_ids=positions[1:]).logits)


def test_positions_are_read_again_in_each_forward_pass():
    ours, eager = models("bert")
    positions = PACKED_POSITIONS.clone()
    ours(TOKENS, position_ids=positions)
    assert_same_logits(ours, eager, position_ids=positions.copy_(torch.arange(LENGTH)))


def test_a_decoders_positions_do_not_cut_the_encoders_states():
    ours, eager = models("bert", is_decoder=True, add_cross_attention=True)
    inputs = {"encoder_hidden_states": torch.randn(3, LENGTH, SIZES["hidden_size"])}
    packed = ours.bert(TOKENS, position_ids=PACKED_POSITIONS, **inputs)[0]
    assert_close(packed, torch.cat([eager.bert(piece, **inputs)[0] for piece in TOKENS.split(PACKED_LENGTHS, 1)], 1))


@pytest.mark.parametrize("name", [*DECODERS, "bert"])
def test_packed_by_the_flattening_collator(name, calls):
    ours, eager = models(name)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": piece.tolist()} for piece in TOKENS[0].split(PACKED_LENGTHS)])
    assert_close(ours(**batch).logits, logits_one_by_one(eager, TOKENS[:1]))
    assert len(calls) == LAYERS


@pytest.mark.each_torch
@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", DECODERS)
def test_generate(name, padding, kind, calls):
    assert_same_generation(*models(name), PADDINGS[padding], cache_implementation=kind)
    assert len(calls) == LAYERS * GREEDY["max_new_tokens"]
    assert not features(calls)


def logits_in_steps(forward, config, kind, padding, steps, tokens=TOKENS):
    """Feeds the tokens through a cache, `steps` at a time."""
    static = kind == "static"
    past = transformers.StaticCache(config, LENGTH + 4) if static else transformers.DynamicCache(config=config)
    logits, end = [], 0
    for piece in tokens.split(steps, dim=1):
        end += piece.shape[1]
        mask = None if padding is None else padding[:, :end]
        logits.append(forward(piece, attention_mask=mask, past_key_values=past).logits)
    return torch.cat(logits, dim=1)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
def test_chunks_through_a_cache_while_its_window_fills(name, kind, calls):
    ours, eager = models(name)
    steps = [2, 1, 4, 1, 4]
    assert_close(logits_in_steps(ours, ours.config, kind, None, steps), eager(TOKENS).logits)
    assert len(calls) == LAYERS * len(steps)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss"])  # full layers, sliding ones, and both
def test_static_cache_in_one_graph(name, calls):
    """The masks are made inside the graph."""
    ours, eager = models(name)
    step = compiled(ours, "aot_eager" if name == "llama" else "eager")
    padding, steps = PADDINGS["left"], [LENGTH - 3, 1, 1, 1]

    def forward(tokens, **inputs):
        return (step if tokens.shape[1] == 1 else ours)(tokens, **inputs)

    logits = logits_in_steps(forward, ours.config, "static", padding, steps)
    assert_close(logits[padding.bool()], eager(TOKENS, attention_mask=padding).logits[padding.bool()])
    assert len(calls) == LAYERS * len(steps)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generate_compiles_no_more_graphs_than_with_eager(name, calls):
    """The masks are made outside the graph. A sliding cache counts in a Python int, which costs it more than one."""
    graphs, logits = [], []
    for model in map(copy.deepcopy, models(name)):
        torch.compiler.reset()
        counter = CompileCounter()
        config = transformers.CompileConfig(fullgraph=True, backend=lambda *graph, count=counter: count(*graph))
        config.mode, config._compile_all_devices = None, True
        options = GREEDY | {"cache_implementation": "static", "compile_config": config}
        logits.append(torch.stack(model.generate(TOKENS, attention_mask=PADDINGS["left"], **options).logits))
        graphs.append(counter.frame_count)
    assert_close(*logits)
    assert 1 <= graphs[0] <= graphs[1]
    assert len(calls) == LAYERS * GREEDY["max_new_tokens"]


@pytest.mark.each_torch
@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["qwen2", "gpt_oss"])
def test_packed_in_one_graph(name, calls):
    ours, eager = models(name)
    packed = compiled(ours, "eager")(TOKENS, position_ids=PACKED_POSITIONS, use_cache=False)
    assert_close(packed.logits, logits_one_by_one(eager, TOKENS))
    assert len(calls) == LAYERS
    assert not features(calls)


@pytest.mark.cpu_only
def test_padded_encoder_in_one_graph(calls):
    ours, eager = models("bert")
    ours = compiled(ours)
    for padding in (RIGHT, HOLES):
        assert_same_logits(ours, eager, padding)
    assert len(calls) == 2 * LAYERS


@pytest.fixture
def batching_anywhere(monkeypatch):
    """For free memory, transformers would ask psutil, which may be missing, or a GPU that other tests are using."""
    for module in (continuous_batching.cache, continuous_batching.continuous_api):  # the caller has moved
        monkeypatch.setattr(module, "get_device_and_memory_breakdown", lambda: (None, 2**28, 0, 0), raising=False)
    for version in (2, 3):  # it would switch to one that is installed
        monkeypatch.setattr(continuous_batching.continuous_api, f"is_flash_attn_{version}_available", lambda **_: False)
    for interface in INTERFACES:  # the guide's recipe replaces an entry in each
        monkeypatch.setattr(interface, "_global_mapping", dict(interface._global_mapping))


def generate_batch(model, prompts, steps):
    """Recent releases let generate_batch use only their own names, so this borrows one, as the guide does."""
    model = copy.deepcopy(model)
    if "auto_switch_to_flash" in transformers.ContinuousBatchingConfig.__dataclass_fields__:
        for interface in INTERFACES:
            interface.register("paged|eager", interface()["attn_ops"])
        model.set_attn_implementation("paged|eager")
    # With 8 tokens a step, prompts are cut into chunks, and share steps with decoding.
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=8, return_logprobs=True)
    generation = transformers.GenerationConfig(max_new_tokens=steps, do_sample=False, eos_token_id=-1)
    return list(model.generate_batch(prompts, generation, batching).values())


@pytest.mark.each_torch
@pytest.mark.cpu_only
@pytest.mark.parametrize("name", [*DECODERS, "phimoe"])
def test_generate_batch(name, calls, batching_anywhere):
    ours, eager = models(name)
    prompts = [row[:length].tolist() for row, length in zip(TOKENS, [LENGTH, 3, 7], strict=True)]
    results = generate_batch(ours, prompts, 5)
    assert len(calls) >= LAYERS * 5
    for prompt, result in zip(prompts, results, strict=True):
        logits = eager(torch.tensor([prompt + result.generated_tokens[:-1]])).logits[0, -5:]
        best = logits.log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        assert_close(torch.tensor(result.logprobs), best.values)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "bert"])
def test_holes(name, calls):
    assert_same_logits(*models(name), HOLES)
    assert [call.attn_mask.shape for call in calls] == [(3, 1, 1, LENGTH)] * LAYERS


def test_generating_after_right_padding_makes_holes(calls):
    padding = RIGHT[[0, 1, 1]]  # a padded query whose window held no key would have no right answer
    assert_same_generation(*models("qwen2"), padding, cache_implementation="static")
    assert len(calls) == LAYERS * GREEDY["max_new_tokens"]


@pytest.mark.cpu_only
def test_holes_in_a_graph(calls):
    ours, eager = models("qwen2")
    assert_same_logits(compiled(ours, "eager"), eager, HOLES)
    assert len(calls) == LAYERS


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_users_own_mask(dtype, calls):
    ours, eager = models("gemma2")
    seen = (torch.rand(3, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)
    bias = seen.float().log()
    logits = ours(TOKENS, attention_mask=seen if dtype == torch.bool else bias).logits
    assert_close(logits, eager(TOKENS, attention_mask=bias).logits)
    assert len(calls) == LAYERS


def test_chunked_attention(calls):
    ours, eager = models("llama4_text")
    assert_same_logits(ours, eager, PADDINGS["left"])
    assert_same_generation(ours, eager, PADDINGS["left"])
    assert features(calls) == {"key_ranges"}
    assert_same_logits(compiled(ours, "eager"), eager, PADDINGS["left"])


@pytest.mark.each_torch
@pytest.mark.cpu_only
def test_an_image_in_eager_and_compiled_code(calls):
    text = SIZES | WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}
    vision = dict.fromkeys(("hidden_size", "intermediate_size", "num_attention_heads", "image_size"), 2)
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"patch_size": 1, "num_hidden_layers": 0},
        mm_tokens_per_image=4,
        image_token_index=1,
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    is_image = ((torch.arange(LENGTH) // 4) == 1).expand(3, -1)
    inputs = {"token_type_ids": is_image.long(), "pixel_values": torch.randn(3, 3, 2, 2), "use_cache": False}
    inputs |= {"input_ids": TOKENS.masked_fill(is_image, 1), "position_ids": torch.arange(LENGTH)[None]}
    model.set_attn_implementation("eager")
    wanted = model(**inputs).logits
    model.set_attn_implementation("attn_ops")
    assert_close(model(**inputs).logits, wanted)
    assert features(calls) == {"key_ranges"}
    assert_close(torch.compile(model, backend="eager")(**inputs).logits, wanted)
    assert len(calls) == 2 * LAYERS
    assert "attn_mask" in features(calls[LAYERS:])  # so the mask was made inside a graph


def test_position_bias(calls):
    assert_same_generation(*models("t5", decoder_start_token_id=1), RIGHT)
    assert len(calls) == LAYERS + 2 * LAYERS * GREEDY["max_new_tokens"]


@pytest.mark.cpu_only
@pytest.mark.each_torch
@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "data2vec-vision", "qwen2_vl"])
def test_a_sample_of_all_architectures(name):
    """Selected keys; a mask that the model extends; a table of classes; a packed vision tower."""
    verdict = compare(name, with_sdpa=False)
    assert verdict.ours == "runs on the ops" and "differs" not in verdict.detail and not verdict.unproven, verdict


def test_bidirectional_layers_that_call_themselves_causal():
    config = transformers.BridgeTowerTextConfig(hidden_size=8, num_attention_heads=2)
    module = transformers.models.bridgetower.modeling_bridgetower.BridgeTowerSelfAttention(config, is_causal=True)
    q, v = torch.zeros(1, 1, 3, 8), torch.arange(3.0).view(1, 1, 3, 1)
    assert transformers.AttentionInterface()["attn_ops"](module, q, q, v, None)[0].flatten().tolist() == [1, 1, 1]


def test_a_vision_tower_that_calls_itself_causal():
    """With no padded patch it has no mask."""
    config = transformers.Phi4MultimodalVisionConfig(**SIZES, image_size=8, patch_size=2, attn_implementation="eager")
    model = transformers.Phi4MultimodalVisionModel(config).eval()
    pixels = torch.randn(2, 3, 8, 8)
    wanted = model(pixels).last_hidden_state
    model.config._attn_implementation = "attn_ops"
    assert_close(model(pixels).last_hidden_state, wanted)


@pytest.mark.each_torch
def test_cross_attention_that_calls_itself_causal():
    text = {"embed_dim": 16, "attention_heads": 2}
    config = transformers.Kosmos2Config(text_config=text, vision_config=SIZES, attn_implementation="eager")
    projection = transformers.models.kosmos2.modeling_kosmos2.Kosmos2ImageToTextProjection(config).eval()
    features = torch.randn(2, LENGTH, config.vision_config.hidden_size)
    wanted, _ = projection(features)
    config._attn_implementation = "attn_ops"
    assert_close(projection(features)[0], wanted)


def test_a_bidirectional_window_wider_than_the_keys_is_no_mask():
    """Muse Glimmer's assistant counts on that: without a cache, it makes its mask for only some of its keys."""
    config = transformers.MistralConfig(sliding_window=LENGTH + 1, attn_implementation="attn_ops")
    make = partial(transformers.masking_utils.create_bidirectional_sliding_window_mask, config)
    assert make(torch.zeros(3, LENGTH, 1), None) is None
    assert make(torch.zeros(3, LENGTH, 1), RIGHT) is not None
    assert make(torch.zeros(3, LENGTH + 3, 1), None) is not None


@pytest.mark.each_torch
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma4_audio", {"subsampling_conv_channels": [8, 4], "attention_chunk_size": 2, "attention_context_left": 3}),
        ("nemotron_asr_streaming_encoder", {"num_mel_bins": 8, "sliding_window": 3, "default_num_lookahead_tokens": 1}),
    ],
)
def test_models_that_take_their_mask_for_a_bool(name, settings):
    """Eager inverts their masks, so the default implementation is the reference."""
    config = transformers.AutoConfig.for_model(name, **SIZES | settings | {"num_hidden_layers": 1})
    model = transformers.AutoModel.from_config(config).eval()
    inputs = torch.randn(2, 4 * LENGTH, 8), RIGHT[:2].repeat_interleave(4, dim=1).bool()
    wanted = model(*inputs).last_hidden_state
    model.config._attn_implementation = "attn_ops"
    assert_close(model(*inputs).last_hidden_state, wanted)


def test_without_a_mask_a_bidirectional_layer_has_no_window():
    q, v = torch.zeros(1, 1, 3, 8), torch.arange(3.0).view(1, 1, 3, 1)
    out, _ = transformers.AttentionInterface()["attn_ops"](None, q, q, v, None, is_causal=False, sliding_window=1)
    assert out.flatten().tolist() == [1, 1, 1]


def test_layers_that_share_a_steps_mask_keep_their_own_options():
    attend, mask = transformers.AttentionInterface()["attn_ops"], transformers.AttentionMaskInterface()["attn_ops"]
    q, (k, v), band = torch.randn(1, 2, 1, 8), torch.randn(2, 1, 2, 5, 8), mask(1, 1, 5, 4)
    sinks = torch.randn(2, 2)
    for options in ({"scaling": 2.0}, {}, {"softcap": 0.5}, {"s_aux": sinks[0]}, {"s_aux": sinks[1]}, {}):
        assert torch.equal(attend(None, q, k, v, band, **options)[0], attend(None, q, k, v, None, **options)[0])


def test_offsets_are_refused_with_a_cache_that_holds_tokens():
    ours, _ = models("llama")
    past, offsets = ours(TOKENS[:1, :3]).past_key_values, torch.tensor([0, 4], dtype=torch.int32)
    with pytest.raises(NotImplementedError, match="one that holds tokens"):
        ours(TOKENS[:1, 3:7], past_key_values=past, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_jit_trace_without_padding_still_reads_its_mask():
    ours, eager = (build("llama", name).requires_grad_(False) for name in ("attn_ops", "eager"))
    padding = PADDINGS["left"]
    traced = torch.jit.trace(lambda mask: ours(TOKENS, mask, use_cache=False).logits, torch.ones_like(padding))
    assert_close(traced(padding)[padding.bool()], eager(TOKENS, padding).logits[padding.bool()])


def test_offsets_with_padding(calls):
    ours, eager = models("llama")
    offsets = torch.tensor([0, 7, 8, LENGTH], dtype=torch.int32)
    padding = (torch.arange(LENGTH) < LENGTH - 1)[None]
    logits = ours(TOKENS[:1], padding, PACKED_POSITIONS, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    assert_close(logits[padding], logits_one_by_one(eager, TOKENS[:1])[padding])
    assert features(calls) == {"key_ranges"}


@pytest.mark.parametrize(
    ("overlay", "option"),
    [
        ({"or_mask_function": lambda batch, head, query, key: (query == 7) & (key == 9)}, "attn_mask"),
        ({"and_mask_function": lambda batch, head, query, key: (query != LENGTH - 1) | (key != 2)}, "attn_mask"),
        ({"and_mask_function": lambda batch, head, query, key: key >= query // 2}, "key_ranges"),
        ({"block_sequence_ids": torch.tensor([[-1] * 4 + [0] * 3 + [-1] * 5]).expand(3, -1)}, "key_ranges"),
        ({"block_sequence_ids": torch.tensor([[-1, 0, -1] * 4]).expand(3, -1)}, "attn_mask"),
    ],
)
@pytest.mark.parametrize("readable", [True, False])
def test_overlays_give_the_eager_mask(overlay, option, readable, monkeypatch):
    monkeypatch.setattr(_masks, "ENTRIES_AT_ONCE", 5 * TOKENS.numel())  # compare 5 rows at a time
    monkeypatch.setattr(_masks, "can_read_values", lambda device: readable)
    create, embeddings = transformers.masking_utils.create_causal_mask, torch.zeros(3, LENGTH, 1)
    band, wanted = (create(model.config, embeddings, RIGHT, None, **overlay) for model in models("llama"))
    assert features([band]) == {option if readable else "attn_mask"}
    assert torch.equal(band, wanted)


def test_a_mask_is_built_only_when_a_model_computes_with_it():
    q, v = torch.zeros(1, 1, 3, 8), torch.arange(3.0).view(1, 1, 3, 1)
    mask = transformers.AttentionMaskInterface()["attn_ops"](1, 3, 3).to("cpu")
    assert mask.built is None
    mask[..., 2, 0] = -torch.inf
    out, _ = transformers.AttentionInterface()["attn_ops"](None, q, q, v, mask)
    assert out.flatten().tolist() == [0, 0.5, 1.5]


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"attention_mask": torch.ones(3, 1, LENGTH, LENGTH, dtype=torch.long)}, TypeError, "must be bool"),
        ({"output_attentions": True}, NotImplementedError, "output_attentions"),
        ({"indices": TOKENS}, NotImplementedError, "passes indices"),
        ({"head_mask": TOKENS}, NotImplementedError, "passes head_mask"),
    ],
)
def test_refuses_what_would_go_wrong(inputs, error, message):
    with pytest.raises(error, match=message):
        models("llama")[0](TOKENS, **inputs)


@pytest.mark.parametrize(
    ("keys", "mask", "message"), [(6, None, "no mask to align"), (4, torch.ones(1, 4), r"has shape \[1, 4\]")]
)
def test_refuses_masks_that_say_too_little(keys, mask, message):
    q, k = torch.zeros(1, 1, 4, 8), torch.zeros(1, 1, keys, 8)
    with pytest.raises(NotImplementedError, match=message):
        transformers.AttentionInterface()["attn_ops"](None, q, k, k, mask, is_causal=True)


def test_batching_function_refuses_other_calls():
    q = torch.zeros(1, 1, 4, 8)
    with pytest.raises(ValueError, match="is for generate_batch"):
        transformers.AttentionInterface()["paged|attn_ops"](None, q, q, q, None)


def test_model_with_attention_of_its_own_gets_the_eager_mask(calls):
    assert_same_generation(*models("bloom"), PADDINGS["left"])
    assert not calls


@pytest.mark.parametrize("alibi", [False, True])
def test_model_with_a_table_of_attention_classes(alibi, calls):
    ours = pickle.loads(pickle.dumps(build("falcon", "attn_ops", alibi=alibi)))
    assert_same_generation(ours, build("falcon", "sdpa", alibi=alibi), PADDINGS["left"])  # eager adds ALiBi twice
    assert len(calls) == LAYERS * GREEDY["max_new_tokens"]


def gradients(model, **inputs):
    model = copy.deepcopy(model).train()
    with torch.enable_grad():
        model(TOKENS, labels=TOKENS.masked_fill(RIGHT == 0, -100), **inputs).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_pytorch_trains_heads_that_are_too_wide(name, calls):
    ours, eager = models(name, head_dim=264, initializer_range=0.05)
    with pytest.warns(UserWarning, match="too wide"):
        assert_close(*(gradients(model, attention_mask=RIGHT) for model in (ours, eager)))
    assert not calls
    assert_same_logits(ours, eager, RIGHT)
    assert len(calls) == LAYERS


def test_position_bias_gets_its_gradient(calls):
    assert_close(
        *(gradients(m, attention_mask=RIGHT) for m in models("t5", decoder_start_token_id=1, dropout_rate=0.0))
    )
    assert len(calls) == 3 * LAYERS


@pytest.mark.parametrize("name", [*DECODERS, "bert"])
def test_training_step(name, calls):
    changes = {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0} if name == "bert" else {}
    assert_close(*(gradients(model, attention_mask=RIGHT) for model in models(name, **changes)))
    assert len(calls) == LAYERS


def test_packed_training_step_with_checkpointing():
    ours, eager = map(copy.deepcopy, models("qwen2"))
    ours.gradient_checkpointing_enable()
    assert_close(*(gradients(model, position_ids=PACKED_POSITIONS, use_cache=False) for model in (ours, eager)))


def test_dropout_follows_the_seed(calls):
    def step(seed):
        torch.manual_seed(seed)
        return gradients(model)["model.layers.0.self_attn.q_proj.weight"]

    model = build("llama", "attn_ops", attention_dropout=0.5)
    assert torch.equal(step(1), step(1))
    assert not torch.allclose(step(1), step(2))
    assert len(calls) == 4 * LAYERS


@pytest.mark.cpu_only
def test_guide(calls, batching_anywhere):
    names = {}
    for snippet in snippets_of("docs/transformers.md"):
        calls.clear()
        exec(snippet.replace(SMOLLM2, str(model_folder(SMOLLM2))), names)
        assert calls, snippet
    assert "Paris" in names["text"]
    assert [result.generated_tokens for result in names["results"].values()] == [names["new_tokens"][0].tolist()]


@pytest.mark.cpu_only
def test_smollm2_gives_the_greedy_text_of_sdpa(calls):
    folder = model_folder(SMOLLM2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    prompts = ["The capital of France is", "Here is a short poem about the sea, written for a child:"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="attn_ops", dtype=torch.float32
    )
    ours = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    model.set_attn_implementation("sdpa")
    theirs = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    assert tokenizer.batch_decode(ours) == tokenizer.batch_decode(theirs)
    assert len(calls) == 24 * model.config.num_hidden_layers


def on_gpu(name, layers=LAYERS):
    """Ours in float16, at a head size that the CUDA kernels take, and eager in float32 on the CPU."""
    ours, exact = models(name, head_dim=64, num_hidden_layers=layers, initializer_range=0.1)
    return copy.deepcopy(ours).to("cuda", torch.float16), exact


def assert_close_in_float16(ours, exact):
    assert (ours.float().cpu() - exact).norm() < 0.02 * exact.norm()


def assert_generates_in_float16(ours, exact, **options):
    """Against the logits for the tokens that it chose, since rounding may change a choice."""
    padding, steps = PADDINGS["left"], GREEDY["max_new_tokens"]
    result = ours.generate(TOKENS.to("cuda"), attention_mask=padding.to("cuda"), **GREEDY, **options)
    padding = torch.cat([padding, padding.new_ones(3, steps - 1)], dim=1)
    positions = (padding.cumsum(1) - 1).clamp(min=0)
    expected = exact(result.sequences[:, :-1].cpu(), attention_mask=padding, position_ids=positions).logits
    assert_close_in_float16(torch.stack(result.logits, dim=1), expected[:, -steps:])


@pytest.mark.gpu
def test_gpu_generates_with_a_window_and_a_cap(calls):
    assert_generates_in_float16(*on_gpu("gemma2"))
    assert len(calls) == LAYERS * GREEDY["max_new_tokens"]


@pytest.mark.gpu
def test_gpu_generates_from_cuda_graphs(calls):
    """With a static cache, generate compiles its step in "reduce-overhead" mode."""
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    config = transformers.CompileConfig(fullgraph=True)
    assert_generates_in_float16(*on_gpu("llama", layers=1), cache_implementation="static", compile_config=config)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    assert 2 <= len(calls) < GREEDY["max_new_tokens"]  # a replay makes no call


@pytest.mark.gpu
def test_gpu_packs_by_positions(calls):
    ours, exact = on_gpu("llama")
    packed = ours(TOKENS.to("cuda"), position_ids=PACKED_POSITIONS.to("cuda"), use_cache=False)
    assert_close_in_float16(packed.logits, logits_one_by_one(exact, TOKENS))
    assert len(calls) == LAYERS


@pytest.mark.gpu
def test_gpu_takes_holes_and_packing_with_padding(calls):
    ours, exact = on_gpu("llama")
    real = HOLES.bool()
    logits = ours(TOKENS.to("cuda"), HOLES.to("cuda"), position_ids=PACKED_POSITIONS.to("cuda")).logits
    pieces = zip(TOKENS.split(PACKED_LENGTHS, 1), HOLES.split(PACKED_LENGTHS, 1), strict=True)
    assert_close_in_float16(logits[real], torch.cat([exact(*piece).logits for piece in pieces], dim=1)[real])
    assert features(calls) == {"attn_mask", "key_ranges"}


@pytest.mark.gpu
def test_gpu_generates_a_batch(calls, batching_anywhere):
    ours, exact = on_gpu("llama")
    prompt = TOKENS[0].tolist()
    result, _ = generate_batch(ours, [prompt, prompt[:3]], 5)
    logits = exact(torch.tensor([prompt + result.generated_tokens[:-1]])).logits[0, -5:]
    expected = logits.log_softmax(-1)[range(5), result.generated_tokens]
    torch.testing.assert_close(torch.tensor(result.logprobs), expected, atol=0.03, rtol=0)
    assert len(calls) >= LAYERS * 5

"""vLLM's own attention layers and step metadata on our backend, against the oracle."""

from itertools import accumulate, product
from math import prod

import pytest
import torch
import transformers
from support import oracle
from support.accuracy import assert_same_bits
from support.plans import GPUS, mla_call, paged_call, prefill_call
from vllm.config import CUDAGraphMode, get_current_vllm_config, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import registry
from vllm.v1.attention.selector import _cached_get_attn_backend, get_attn_backend

import attn_ops
from attn_ops._backends.cuda.plan import make_plan
from attn_ops.integrations.vllm import register
from attn_ops.integrations.vllm._attention import AttnOpsMLAImpl
from attn_ops.integrations.vllm._metadata import warm_up_steps

HEADS, KV_HEADS, DIM, PAGE_SIZE, SCALE = 4, 2, 64, 16, 0.2
TABLE = torch.tensor([[7, 2, 9], [4, 8, 1], [3, 6, 5]], dtype=torch.int32)
# Each sequence's new tokens: prompts; a chunk, a draft and a decode together; and decodes alone.
STEPS = [[20, 1, 17], [19, 4, 1], [1, 1, 1]]
WHOLE_PROMPTS = {"enable_chunked_prefill": False, "enable_prefix_caching": False, "max_num_batched_tokens": 48}


@pytest.fixture
def configure(tmp_path, request):
    """Takes the engine's arguments, and makes the config current until the test ends."""

    def configure(model_settings=(), **changes):
        transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **dict(model_settings)).save_pretrained(tmp_path)
        arguments = {"dtype": "float32", "max_model_len": 48, "max_num_seqs": 3, "max_num_batched_tokens": 40} | changes
        engine = EngineArgs(str(tmp_path), attention_backend="CUSTOM", skip_tokenizer_init=True, **arguments)
        config = engine.create_engine_config()
        current = set_current_vllm_config(config)
        current.__enter__()
        request.addfinalizer(lambda: current.__exit__(None, None, None))
        return config

    _cached_get_attn_backend.cache_clear()
    torch.manual_seed(0)
    return configure


def new_layer(kind=Attention, prefix="layers.0", **settings):
    cache_config = get_current_vllm_config().cache_config
    layer = kind(HEADS, DIM, SCALE, num_kv_heads=KV_HEADS, cache_config=cache_config, prefix=prefix, **settings)
    if kind is Attention:  # every byte is 255, which is NaN in each dtype
        size = 2 * DIM * layer.kv_cache_torch_dtype.itemsize
        raw = torch.full((10, PAGE_SIZE, KV_HEADS, size), 255, dtype=torch.uint8)
        layer.kv_cache = raw.view(layer.kv_cache_torch_dtype).transpose(1, 2)
    return layer


def describe_step(counts, lengths, causal=True, padding=0):
    """As vLLM pads a step for a CUDA graph: with empty sequences, and with rows that have no slot."""
    positions = [(b, p) for b, count in enumerate(counts) for p in range(lengths[b] - count, lengths[b])]
    slots = [int(TABLE[b, p // PAGE_SIZE]) * PAGE_SIZE + p % PAGE_SIZE for b, p in positions] + [-1] * padding
    offsets = torch.tensor([0, *accumulate(counts + [0] * padding)], dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=offsets,
        query_start_loc_cpu=offsets,
        seq_lens=torch.tensor(lengths + [0] * padding, dtype=torch.int32),
        num_reqs=len(counts) + padding,
        num_actual_tokens=len(slots),
        max_query_len=max(counts),
        max_seq_len=max(lengths),
        block_table_tensor=torch.cat([TABLE[: len(counts)], TABLE.new_zeros(padding, 3)]),
        slot_mapping=torch.tensor(slots),
        causal=causal,
    )


def build(layer, step):
    builder = layer.attn_backend.get_builder_cls()(None, [layer.layer_name], get_current_vllm_config(), "cpu")
    return builder.build(0, step)


@torch.inference_mode()
def run(layer, metadata, slots, rows):
    """`rows` are `[T, H + 2 Hk, D]`. As in a model, q, k and v are views of one projection."""
    with set_forward_context(metadata, get_current_vllm_config(), slot_mapping={layer.layer_name: slots}):
        return layer(*(t.flatten(1) for t in split(rows))).view(-1, HEADS, DIM)


def split(rows):
    return rows.split([HEADS, KV_HEADS, KV_HEADS], 1)


def random_rows(count):
    return torch.randn(count, HEADS + 2 * KV_HEADS, DIM)


def assert_close(out, expected):
    torch.testing.assert_close(out, expected.float(), atol=1e-4, rtol=1e-4)


def assert_steps_are_right(layer, steps=STEPS, causal=True, padding=0, stored=lambda k, v: (k, v), **options):
    seen = [random_rows(0)] * len(TABLE)
    for counts in steps:
        rows = random_rows(sum(counts) + padding + 2)  # the last two are past num_actual_tokens
        for b, new in enumerate(rows[: sum(counts)].split(counts)):
            seen[b] = torch.cat([seen[b], new])
        step = describe_step(counts, [len(tokens) for tokens in seen[: len(counts)]], causal, padding)
        out = run(layer, build(layer, step), step.slot_mapping, rows)
        for result, tokens in zip(out[: sum(counts)].split(counts), seen, strict=False):
            q, k, v = split(tokens)
            expected, _ = oracle.attend(q[-len(result) :], *stored(k, v), scale=SCALE, causal=causal, **options)
            assert_close(result, expected)


SLOPES, SINKS = torch.tensor([0.5, 0.25, 0.1, 0.05]), torch.tensor([3.0, 0.0, -2.0, 5.0], dtype=torch.bfloat16)
OPTIONS = {  # the layer's, and the oracle's
    "plain": ({}, {}),
    "window": ({"per_layer_sliding_window": 5}, {"window_left": 4}),
    "softcap": ({"logits_soft_cap": 1.5}, {"softcap": 1.5}),
    "alibi": ({"alibi_slopes": SLOPES.tolist()}, {"slopes": SLOPES}),
    "sinks": ({"sinks": torch.nn.Parameter(SINKS), "per_layer_sliding_window": 8}, {"sinks": SINKS, "window_left": 7}),
    "not causal": ({"per_layer_sliding_window": 5}, {"causal": False, "window_left": 4, "window_right": 4}),
}


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("name", OPTIONS)
def test_mixed_steps_match_the_oracle(name, padding, configure):
    configure()
    settings, options = OPTIONS[name]
    assert_steps_are_right(new_layer(**settings), padding=padding, **options)


@pytest.mark.parametrize(
    ("name", "dtype", "scales"),
    [("fp8", torch.float8_e4m3fn, (0.5, 2.0)), ("fp8_e5m2", torch.float8_e5m2, ([0.25, 4.0], [2.0, 0.5]))],
)
def test_fp8_caches_use_the_layers_scales(name, dtype, scales, configure):
    def stored(*tensors):
        pairs = zip(tensors, (layer._k_scale.view(-1), layer._v_scale.view(-1)), strict=True)
        return [oracle.dequantize(oracle.quantize(t, scale, dtype), scale) for t, scale in pairs]

    configure(kv_cache_dtype=name)
    layer = new_layer()
    layer._k_scale, layer._v_scale = map(torch.tensor, scales)
    assert_steps_are_right(layer, stored=stored)


def test_an_fp8_latent_cache_has_one_scale_for_keys_and_values(configure):
    """The engine's tests cover the rest of MLA."""
    configure()
    unused = dict.fromkeys(["q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim"])
    unused |= dict.fromkeys(["kv_b_proj", "alibi_slopes", "sliding_window"])
    sizes = {"num_heads": HEADS, "num_kv_heads": 1, "head_size": DIM, "kv_lora_rank": 48}
    impl, layer = AttnOpsMLAImpl(scale=SCALE, kv_cache_dtype="fp8", **sizes, **unused), new_layer()
    q, k, step = torch.randn(20, HEADS, DIM), torch.randn(20, 1, DIM), describe_step([20], [20])
    cache, scale = torch.full((10, PAGE_SIZE, DIM), 255, dtype=torch.uint8), layer._k_scale.fill_(0.25)
    impl.do_kv_cache_update(k[:, 0, :48], k[..., 48:], cache, step.slot_mapping, "fp8", scale)
    out, _ = impl.forward_mqa(q.split(48, -1), cache.view(torch.float8_e4m3fn), build(layer, step), layer)
    k = oracle.dequantize(oracle.quantize(k, scale[None], torch.float8_e4m3fn), scale[None])
    assert_close(out, oracle.attend(q, k, k[..., :48], scale=SCALE)[0])


def test_a_layer_that_shares_a_cache_reads_the_other_layers_keys(configure):
    configure()
    owner, sharer = new_layer(), new_layer(prefix="layers.1", kv_sharing_target_layer_name="layers.0")
    sharer.kv_cache = owner.kv_cache
    step, first, second = describe_step([20], [20]), random_rows(20), random_rows(20)
    run(owner, build(owner, step), step.slot_mapping, first)
    expected, _ = oracle.attend(split(second)[0], *split(first)[1:], scale=SCALE)
    out = run(sharer, build(sharer, step), step.slot_mapping, second)
    assert_close(out, expected)


@pytest.mark.parametrize("window", [None, 5])
def test_encoder_layers_attend_both_ways(window, configure):
    configure()
    layer = new_layer(EncoderOnlyAttention, per_layer_sliding_window=window)
    bound = -1 if window is None else window - 1
    assert_steps_are_right(layer, STEPS[:1], causal=False, padding=1, window_left=bound, window_right=bound)


def test_metadata_of_a_full_graph_follows_its_buffers_to_a_mixed_batch(configure):
    """A replay runs no Python, so what was built for three decodes must serve two sequences with three tokens."""
    configure().compilation_config.cudagraph_mode = CUDAGraphMode.FULL
    layer, captured, replayed = new_layer(), describe_step([1, 1, 1], [1, 1, 1]), describe_step([2, 1, 0], [2, 1, 0])
    metadata, rows = build(layer, captured), random_rows(3)
    captured.query_start_loc.copy_(replayed.query_start_loc)
    captured.seq_lens.copy_(replayed.seq_lens)
    expected = torch.cat([oracle.attend(*split(tokens), scale=SCALE)[0] for tokens in rows.split([2, 1])])
    out = run(layer, metadata, replayed.slot_mapping, rows)
    assert_close(out, expected)


def test_the_engines_dummy_run_builds_every_kernel_and_writes_no_page(configure, monkeypatch):
    """This counts the builds that Triton would make."""
    from attn_ops._backends.triton.runtime import load

    monkeypatch.setenv("ATTN_OPS_BACKEND", "triton")
    configure(max_num_seqs=2, max_num_batched_tokens=24)
    layer, at_first = new_layer(logits_soft_cap=1.5), load.cache_info().currsize
    before = layer.kv_cache.clone()
    assert not run(layer, None, None, random_rows(2)).any()
    assert_same_bits(layer.kv_cache, before)
    built = load.cache_info().currsize
    assert_steps_are_right(layer, [[23], [1], [1, 1], [2, 7]], softcap=1.5)
    assert at_first < built == load.cache_info().currsize


LAYERS = {  # from q's leading shape and the number of sequences to a call
    "grouped": lambda queries, batch: paged_call(queries, batch),
    "latent, 16 heads": lambda queries, batch: mla_call(queries, batch, heads=16),
    "latent, 128 heads": lambda queries, batch: mla_call(queries, batch, heads=128),
    "encoder": lambda queries, batch: prefill_call((prod(queries),), batch=batch, causal=False),
}


@pytest.mark.parametrize("mode", [CUDAGraphMode.FULL_AND_PIECEWISE, CUDAGraphMode.FULL])
def test_warm_up_meets_the_cuda_kernels_of_every_step(mode, configure):
    def kernels(call, steps):
        calls = (call((tokens,) if packed else (batch, 1), batch) for tokens, batch, packed in steps)
        return {launch.config for each in calls for launch in make_plan(each, GPUS["H100"]).launches}

    config = configure(max_num_seqs=1024, max_num_batched_tokens=16384)
    config.compilation_config.cudagraph_mode = mode
    warm_up = [(step.num_actual_tokens, len(step.seq_lens), step.packed) for step in warm_up_steps(config, 16, "meta")]
    sizes = product((1, 3, 40, 257, 1024), (0, 1, 3, 100, 1000, 5000, 15000))
    served = [(batch + more, batch, more > 0 or mode == CUDAGraphMode.FULL) for batch, more in sizes]
    for name, call in LAYERS.items():
        assert kernels(call, served) <= kernels(call, warm_up), name


@pytest.mark.parametrize("invariant", [False, True])
def test_vllms_switch_asks_the_ops_for_batch_invariance(invariant, configure, monkeypatch):
    def spy(*arguments, **options):
        asked.add(options["batch_invariant"])
        paged_into(*arguments, **options)

    asked, paged_into = set(), attn_ops.paged_into
    monkeypatch.setattr(attn_ops, "paged_into", spy)
    configure(**WHOLE_PROMPTS)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    assert_steps_are_right(new_layer())
    assert asked == {invariant}


@pytest.mark.parametrize("splitter", ["enable_chunked_prefill", "enable_prefix_caching"])
def test_batch_invariance_is_refused_where_prompts_may_be_split(splitter, configure, monkeypatch):
    configure(**WHOLE_PROMPTS | {splitter: True})
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ValueError, match=f"batch invariance needs.*{splitter}=False"):
        new_layer()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"head_size": 520}, "head_size not supported"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
        ({"kv_cache_dtype": "float16"}, "in the model's dtype, torch.bfloat16"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_sparse": True}, "sparse not supported"),
        ({"use_mla": True}, "MLA not supported"),
        ({"attn_type": "encoder_decoder"}, "attention type"),
        ({"model": {"canvas_length": 8}}, "differ by request"),
        ({"model": {"rswa_window": 8}}, "differ by request"),
    ],
)
def test_what_is_not_covered_is_refused_at_start_up(change, reason, configure):
    layer = {"head_size": DIM, "dtype": torch.bfloat16, "kv_cache_dtype": "auto"} | change
    configure(layer.pop("model", {}))
    with pytest.raises(ValueError, match=reason):
        get_attn_backend(**layer)


def test_another_plug_in_keeps_the_name(monkeypatch):
    monkeypatch.setitem(registry._ATTN_OVERRIDES, registry.AttentionBackendEnum.CUSTOM, "other.Backend")
    register()
    assert registry.AttentionBackendEnum.CUSTOM.get_path() == "other.Backend"

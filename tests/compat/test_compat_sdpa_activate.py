"""Unmodified models under `activate()`: small and random, against themselves outside it."""

import pytest
import torch
import torch.nn.functional as F
from support.recording import problems  # noqa: F401
from support.snippets import run_snippets
from support.traced_calls import fresh_compiler  # noqa: F401
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as imported_early
from torch.utils.checkpoint import checkpoint

from attn_ops.compat.sdpa import activate

# ruff: noqa: F811

Q = torch.randn(2, 2, 6, 8, generator=torch.Generator().manual_seed(0))
PADDING = torch.arange(6) >= torch.tensor([[6], [4]])


def unet():
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    image, text = torch.randn(2, 4, 4, 4), torch.randn(2, 6, 8)
    return model, lambda: model(image, 3, text, encoder_attention_mask=~PADDING).sample, 8


def dit():
    model = pytest.importorskip("diffusers").DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=12, num_layers=2, sample_size=8, num_embeds_ada_norm=10
    )
    image, labels = torch.randn(2, 4, 8, 8), torch.tensor([1, 2])
    return model, lambda: model(image, labels, labels).sample, 2


def vit():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=8, patch_size=2, initializer_range=0.3))
    image = torch.randn(2, 3, 8, 8)
    return model, lambda: model(image).pooler_output, 2


def encoder_layer():
    model, x = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), torch.randn(2, 6, 16)
    return model, lambda: model(x, src_key_padding_mask=PADDING), 1


def decoder_layer():
    model, (x, memory) = nn.TransformerDecoderLayer(16, 2, 16), torch.randn(2, 6, 2, 16)
    causal = nn.Transformer.generate_square_subsequent_mask(6)
    return model, lambda: model(x, memory, causal, memory_key_padding_mask=PADDING, tgt_is_causal=True), 2


def multihead_attention():
    model, x = nn.MultiheadAttention(16, 2, batch_first=True), torch.randn(2, 6, 16)
    return model, lambda: model(x, x, x, need_weights=False)[0], 1


def output_and_gradients(model, forward):
    out = forward()
    weights = torch.linspace(-1, 1, out.numel()).view(out.shape)
    return out, torch.autograd.grad(out, list(model.parameters()), weights, materialize_grads=True)


@pytest.mark.cpu_only
@pytest.mark.parametrize("build", [unet, dit, vit, encoder_layer, decoder_layer, multihead_attention])
def test_models_give_the_same_outputs_and_gradients(build, problems):
    torch.manual_seed(0)
    model, forward, attentions = build()
    wanted = output_and_gradients(model.eval(), forward)
    assert not problems
    with activate():
        torch.testing.assert_close(output_and_gradients(model, forward), wanted, atol=1e-4, rtol=1e-4)
    assert len(problems) == attentions


def by_name():
    return None, lambda: F.scaled_dot_product_attention(Q, Q, Q, is_causal=True), 1


@pytest.mark.each_torch
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("build", "mode"),
    [(by_name, torch.no_grad), (encoder_layer, torch.no_grad), (multihead_attention, torch.inference_mode)],
)
def test_inference_leaves_pytorchs_fast_path_and_returns_to_it(build, mode, compiled, problems):
    model, forward, _ = build()
    if model is not None:
        model.eval()
    if compiled:
        forward = torch.compile(forward, backend="aot_eager", fullgraph=True)
    with mode():
        wanted = forward()
        for times in (1, 2):
            with activate():
                torch.testing.assert_close(forward(), wanted)
            assert torch.equal(forward(), wanted)
            assert len(problems) == times


@pytest.mark.each_torch
@pytest.mark.cpu_only
def test_the_compilers_disk_cache_keeps_the_two_apart(problems):
    """torch.compile's graph is the same inside and outside."""

    def compile_and_run():
        torch.compiler.reset()
        return torch.compile(lambda q: imported_early(q, q, q), fullgraph=True)(Q)

    with activate():
        out = compile_and_run()
    torch.testing.assert_close(out, compile_and_run())
    assert len(problems) == 1


def state():
    fast_path = torch.backends.mha.get_fastpath_enabled()
    return F.scaled_dot_product_attention, nn.MultiheadAttention.forward, fast_path, torch.compiler.config.cache_key_tag


@pytest.mark.each_torch
def test_it_nests_and_restores_after_an_error(problems, recwarn):
    before = state()
    with pytest.raises(KeyError), activate():
        with activate():
            imported_meanwhile = F.scaled_dot_product_attention
        imported_early(Q, Q, Q)
        imported_meanwhile(Q, Q, Q)
        raise KeyError
    assert state() == before
    imported_early(Q, Q, Q)
    imported_meanwhile(Q, Q, Q)
    assert len(problems) == 2 and not recwarn.list


def test_a_checkpoint_runs_the_ops_again(problems):
    q = Q.clone().requires_grad_()
    with activate():
        (grad,) = torch.autograd.grad(checkpoint(imported_early, q, q, q, use_reentrant=False).sum(), q)
    torch.testing.assert_close(grad, torch.autograd.grad(imported_early(q, q, q).sum(), q)[0])
    assert len(problems) == 2


@pytest.mark.each_torch
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_pytorch_keeps_what_the_ops_cannot_run(problems):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    pieces = [Q[0, 0], Q[0, 1, :4]]
    nested = torch.nested.nested_tensor(pieces)
    jagged = torch.nested.nested_tensor(pieces, layout=torch.jagged).unflatten(-1, (2, 4)).transpose(1, 2)

    def results():
        q = Q.clone().requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):
            (grad,) = torch.autograd.grad(F.scaled_dot_product_attention(q, q, q).square().sum(), q, create_graph=True)
        with torch.no_grad():
            by_layer, by_function = layer(nested), F.scaled_dot_product_attention(jagged, jagged, jagged)
        return torch.autograd.grad(grad.square().sum(), q), by_layer.unbind(), by_function.unbind()

    wanted = results()
    with activate():
        torch.testing.assert_close(results(), wanted)
        with pytest.raises(RuntimeError, match="same dtype"):
            imported_early(Q, Q.double(), Q)
    assert not problems


def test_guide(problems):
    run_snippets("docs/sdpa.md")
    assert len(problems) == 3


@pytest.mark.gpu
def test_gpu_trains_under_autocast(problems):
    """The backward pass, and so the checkpoint's second forward pass, runs in a thread of its own."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, 2, 16, dropout=0.0, batch_first=True).cuda()
    x, grad = torch.randn(2, 2, 200, 128, device="cuda")

    def results():
        out = checkpoint(layer, x, use_reentrant=False)
        return out, *torch.autograd.grad(out, layer.self_attn.in_proj_weight, grad)

    wanted = results()
    with activate(), torch.autocast("cuda", torch.float16):
        for ours, exact in zip(results(), wanted, strict=True):
            assert (ours - exact).norm() < 0.05 * exact.norm()
    assert [problem.q.dtype for problem in problems] == [torch.float16] * 2

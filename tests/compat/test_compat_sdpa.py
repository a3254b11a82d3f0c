"""The SDPA drop-in against PyTorch's own function."""

import re

import pytest
import torch
from support.recording import problems  # noqa: F401
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.utils._python_dispatch import TorchDispatchMode

from attn_ops.compat.sdpa import scaled_dot_product_attention as ours

# ruff: noqa: F811

DIM = 8


def inputs(q=(2, 4, 5), k=(2, 4, 7), v=None, mask=None, token_major=False, dtype=torch.float64, mask_dtype=None):
    """Shapes leave out the head size."""
    torch.manual_seed(0)
    tensors = [torch.randn(*shape, DIM, dtype=dtype) for shape in (q, k, v or k)]
    if token_major:
        tensors = [t.transpose(1, 2).contiguous().transpose(1, 2) for t in tensors]
    if mask is not None:
        tensors.append(torch.rand(mask) < 0.6 if mask_dtype == torch.bool else torch.randn(mask, dtype=dtype))
    return [t.requires_grad_(t.is_floating_point()) for t in tensors]


def assert_same(tensors, attend=ours, **options):
    out, wanted = attend(*tensors, **options), theirs(*tensors, **options)
    torch.testing.assert_close(out, wanted)
    leaves, grad = [t for t in tensors if t.requires_grad], torch.randn_like(wanted)
    torch.testing.assert_close(*(torch.autograd.grad(t, leaves, grad) for t in (out, wanted)))
    return out, wanted


@pytest.mark.parametrize("token_major", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("queries", [1, 4, 7, 11])
def test_causal_is_top_left_and_the_result_is_laid_out_as_q(queries, is_causal, token_major, problems):
    out, _ = assert_same(inputs((2, 4, queries), token_major=token_major), is_causal=is_causal, scale=0.7)
    assert (out.transpose(1, 2) if token_major else out).is_contiguous()
    assert len(problems) == 1


@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "enable_gqa"),
    [
        ((5,), (7,), None, (5, 7), False),
        ((3, 5), (3, 7), None, (3, 1, 7), False),
        ((4, 5), (2, 7), None, None, True),
        ((2, 4, 5), (2, 2, 7), None, (2, 4, 5, 7), True),
        ((2, 4, 5), (2, 1, 7), None, None, False),
        ((2, 4, 5), (1, 4, 7), (2, 1, 7), (4, 1, 7), False),
        ((1, 1, 5), (2, 4, 7), None, None, False),
        ((2, 4, 5), (7,), None, (1, 1), False),
        ((2, 3, 4, 5), (2, 3, 2, 7), None, (3, 1, 5, 7), True),
        ((2, 3, 4, 5), (3, 4, 7), (2, 1, 4, 7), (1, 1, 4, 5, 7), False),
    ],
)
def test_leading_dimensions_broadcast(q, k, v, mask, enable_gqa, problems):
    out, _ = assert_same(inputs(q, k, v, mask), enable_gqa=enable_gqa)
    assert out.is_contiguous()
    assert len(problems) == 1


@pytest.mark.parametrize("token_major", [False, True])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float64])
@pytest.mark.parametrize("mask", [(5, 7), (2, 1, 1, 7), (4, 5, 7), (2, 4, 5, 7), (2, 1, 5, 1)])
def test_masks(mask, mask_dtype, token_major, problems):
    assert_same(inputs(mask=mask, mask_dtype=mask_dtype, token_major=token_major))
    assert len(problems) == 1


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({"token_major": True, "mask": (2, 1, 1, 7)}, {}),
        ({"token_major": True, "k": (2, 2, 3)}, {"enable_gqa": True, "is_causal": True}),
        ({}, {"is_causal": True}),
        ({"mask": (2, 4, 5, 7)}, {}),
        ({"q": (3, 5), "k": (3, 7), "mask": (5, 7)}, {}),
    ],
)
def test_ordinary_calls_are_views_and_one_op(layout, options):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), options=None):
            seen.append(op)
            return op(*args, **options or {})

    seen, tensors = [], inputs(**layout)
    with torch.no_grad(), Record():
        ours(*tensors, **options)
    assert [op for op in seen if not op.is_view] == [torch.ops.attn.prefill.default]


def test_autocast_takes_mixed_dtypes(problems):
    q, k, v, mask = inputs(mask=(5, 7), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        out, wanted = (attend(q, k.bfloat16(), v.half(), mask) for attend in (ours, theirs))
    torch.testing.assert_close(out, wanted, atol=0.03, rtol=0.03)
    assert len(problems) == 1


def test_dropout_drops_and_rescales_weights(problems):
    q, v = torch.zeros(2, 4, 64, 64), torch.eye(64).expand(2, 4, 64, 64)
    weights = ours(q, q, v, dropout_p=0.25) * 48
    torch.testing.assert_close(weights, (weights > 0).float())
    assert 0.73 < weights.mean() < 0.77
    assert not torch.equal(weights[0, 0], weights[0, 1])
    assert len(problems) == 1


Q, K, V = (t.detach().float() for t in inputs())


@pytest.mark.parametrize(
    ("tensors", "options"),
    [
        ((Q, K.double(), V), {}),
        ((Q.long(), K.long(), V.long()), {}),
        ((Q, K[..., :4], V), {}),
        ((Q, K[:, :2], V[:, :2]), {}),
        ((Q, K[:, :3], V[:, :3]), {"enable_gqa": True}),
        ((Q[0, 0, 0], K, V), {}),
        ((Q, K, V, torch.ones(5, 7, dtype=torch.long)), {}),
        ((Q, K, V, torch.ones(5, 6)), {}),
        ((Q[0, 0], K[0, 0], V[0, 0], torch.ones(5, 7)), {"is_causal": True}),
        ((Q, K, V), {"is_causal": None}),
        ((Q, K, V), {"dropout_p": 2.0}),
        ((Q, None, V), {}),
    ],
)
def test_bad_input_gets_pytorchs_error(tensors, options):
    with pytest.raises((RuntimeError, TypeError)) as wanted:
        theirs(*tensors, **options)
    with pytest.raises(wanted.type, match=re.escape(str(wanted.value).split(" must be ")[-1])):
        ours(*tensors, **options)


@pytest.mark.parametrize(
    ("tensors", "options"),
    [
        ((Q, K[:, :, :0], V[:, :, :0]), {}),
        ((Q, K, V), {"dropout_p": 1.0}),
        ([t.repeat(1, 1, 1, 33) for t in (Q, K, V)], {}),
        ((Q, K, V, causal_lower_right(5, 7)), {}),
        ([t.to("meta") for t in (Q, K, V)], {}),
    ],
)
def test_pytorch_runs_what_the_ops_cannot(tensors, options, problems):
    torch.testing.assert_close(ours(*tensors, **options), theirs(*tensors, **options))
    assert not problems


@pytest.mark.each_torch
@pytest.mark.cpu_only
def test_one_graph_serves_any_length(problems):
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(inputs(mask=(5, 7)), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(inputs((2, 4, 9), (2, 4, 12), mask=(9, 12)), compiled)
    assert len(problems) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("token_major", [False, True])
@pytest.mark.parametrize("queries", [100, 300])
def test_gpu_causal_is_top_left(queries, token_major, problems):
    exact = [t.detach().repeat(1, 1, 1, 8) for t in inputs((2, 4, queries), (2, 4, 200))]
    halves = [t.to("cuda", torch.float16) for t in exact]
    if token_major:
        halves = [t.transpose(1, 2).contiguous().transpose(1, 2) for t in halves]
    torch.testing.assert_close(
        ours(*halves, is_causal=True).cpu().double(), theirs(*exact, is_causal=True), atol=0.02, rtol=0
    )
    assert len(problems) == 1

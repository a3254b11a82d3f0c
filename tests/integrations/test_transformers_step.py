"""The layers of a decode step share what the first prepared. Each must still get the result of its own arguments."""

import pickle

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention

pytest.importorskip("transformers")

from attn_ops.integrations.transformers._attention import attend
from attn_ops.integrations.transformers._band import Band

pytestmark = pytest.mark.each_torch


def layer(device, heads=4, **changes):
    key, value = torch.randn(2, 2, 2, 5, 16, device=device)
    return {"query": torch.randn(2, heads, 1, 16, device=device), "key": key, "value": value, "scaling": 0.5} | changes


def right(query, key, value, scaling, mask=None):
    return scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=True).transpose(1, 2)


@pytest.fixture
def band(device):
    """After the first layer."""
    band = Band((2, 1, 1, 5), torch.float32, device, causal=True)
    attend(None, attention_mask=band, **layer(device))
    assert band.step
    return band


CHANGES = {
    "values": lambda device: {},
    "scale": lambda device: {"scaling": 0.25},
    "heads": lambda device: {"heads": 2},
    "strides": lambda device: {"value": torch.randn(2, 5, 2, 16, device=device).transpose(1, 2)},
    "offset": lambda device: {"key": torch.randn(3, 2, 5, 16, device=device)[1:]},
    "negated": lambda device: {"key": torch.randn(2, 2, 5, 16, dtype=torch.cfloat, device=device).conj().imag},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_layer_may_differ(change, band, device):
    first, later = band.step, layer(device, **CHANGES[change](device))
    torch.testing.assert_close(attend(None, attention_mask=band, **later)[0], right(**later))
    assert (band.step is first) == (change in ("values", "offset"))


def test_a_later_layer_gets_its_gradient(band, device):
    later = layer(device)
    query = later["query"].requires_grad_()
    outs = attend(None, attention_mask=band, **later)[0], right(**later)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), query) for out in outs))


def test_a_write_to_the_keys_cannot_spoil_the_sinks_gradient(band, device):
    later = layer(device, s_aux=torch.zeros(4, device=device, requires_grad=True))
    out, _ = attend(None, attention_mask=band, **later)
    later["key"].mul_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_mask_can_still_be_pickled(band, device):
    later = layer(device)
    out, _ = attend(None, attention_mask=pickle.loads(pickle.dumps(band)), **later)
    torch.testing.assert_close(out, right(**later))


def test_a_later_layers_tangent_is_not_dropped(band, device):
    later = layer(device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        later["key"] = forward_ad.make_dual(later["key"], later["value"])
        attend(None, attention_mask=band, **later)


def test_a_later_layer_can_be_traced(band, device):
    traced = make_fx(lambda q, k, v: attend(None, q, k, v, band, scaling=0.5)[0])(*[*layer(device).values()][:3])
    *tensors, scaling = layer(device).values()
    torch.testing.assert_close(traced(*tensors), right(*tensors, scaling))


def test_a_mask_that_the_model_writes_to_counts_from_then_on(band, device):
    band[..., 0] = -torch.inf
    later = layer(device)
    torch.testing.assert_close(attend(None, attention_mask=band, **later)[0], right(**later, mask=band.tensor()))


def test_the_layers_of_a_prompt_share_a_step_unless_their_positions_pack_it(device):
    band, positions = Band((2, 1, 5, 5), torch.float32, device, causal=True), torch.arange(5, device=device)[None]
    steps = []
    for length in (5, 3, 5):
        later, sequence = layer(device, query=torch.randn(2, 4, 5, 16, device=device)), positions // length
        out, _ = attend(None, attention_mask=band, position_ids=positions % length, **later)
        torch.testing.assert_close(out, right(**later, mask=(sequence == sequence.T).tril()))
        steps.append(band.step)
    assert steps[0] is steps[2] is not None

"""What `FlopCounterMode` counts, against what it counts for the same products in plain PyTorch."""

import pytest
import torch
from support.traced_calls import ATTENTION_OPS, DIM, HEADS, make_call
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import attn_ops

pytestmark = pytest.mark.each_torch


def count(function, *args, **options):
    with FlopCounterMode(display=False) as counter:
        function(*args, **options)
    return counter.get_total_flops()


def products(q_lens, k_lens):
    q, k = (torch.empty(HEADS, max(lens), DIM) for lens in (q_lens, k_lens))
    return count(lambda: [q[:, :a] @ k[:, :b].mT @ k[:, :b] for a, b in zip(q_lens, k_lens, strict=True)])


@pytest.mark.parametrize("causal", [False, True])
def test_prefill_counts_two_products_and_its_backward_pass_five(causal):
    q = torch.randn(1, 64, 2, 64, requires_grad=True)
    assert count(attn_ops.prefill, q, q, q, causal=causal) == 2_097_152
    assert count(attn_ops.prefill(q, q, q, causal=causal).sum().backward) == 2_097_152 // 2 * 5


def test_a_mask_lowers_no_count_and_its_gradient_adds_two_products():
    q, bias = torch.randn(1, 64, 2, 64), torch.full((64, 64), -torch.inf, requires_grad=True)
    assert count(attn_ops.prefill, q, q, q, attn_mask=bias) == 2_097_152
    assert count(attn_ops.prefill(q, q, q, attn_mask=bias).sum().backward) == 2_097_152 // 2 * 7


def test_gqa_and_unequal_head_sizes():
    q, k, v = (torch.randn(shape, requires_grad=True) for shape in ((2, 3, 4, 16), (2, 5, 2, 16), (2, 5, 2, 8)))
    scores = 2 * 3 * 5 * 4
    assert count(attn_ops.prefill, q, k, v) == 2 * scores * (16 + 8)
    assert count(attn_ops.prefill(q, k, v).sum().backward) == 2 * scores * (3 * 16 + 2 * 8)


@pytest.mark.parametrize("op", [op for op in ATTENTION_OPS if "prefill" not in op])
def test_a_cache_counts_by_its_lengths(op, device):
    args = make_call(op, device).args
    assert count(getattr(attn_ops, op), *args) == products([1] * 3, args[-1].tolist())


def test_packed_sequences_count_each_by_itself():
    call = make_call("prefill-options", "cpu")
    lens = call.args[3].diff().tolist()
    assert count(attn_ops.prefill, *call.args, **call.options) == products(lens, lens)


def test_without_values_a_cache_counts_as_full():
    args = make_call("decode", "cpu").args
    wanted = products([1] * 3, [args[1].shape[1]] * 3)
    assert count(attn_ops.decode, *(t.to("meta") for t in args)) == wanted
    with FakeTensorMode() as mode:
        assert count(attn_ops.decode, *map(mode.from_tensor, args)) == wanted

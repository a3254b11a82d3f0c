"""Views that callers really pass give what contiguous copies would."""

from dataclasses import replace

import pytest
import torch
from support.cases import Call, Case

# One sequence for a decode kernel and one for a prefill kernel.
PAGED = Case("paged", (1, 20), (70, 45), group=2, kv_heads=2)
PREFILL = replace(PAGED, op="prefill", q_lens=(3, 40), k_lens=(3, 40))


def test_slices_of_a_fused_qkv(backend, device):
    call = Call(PREFILL, device)
    q, k, v = torch.cat([call.arguments[name] for name in "qkv"], dim=1).split([4, 2, 2], dim=1)
    call.assert_right(*call.run(backend, q=q, k=k, v=v))


def test_views_from_element_1(backend, device):
    layouts = dict.fromkeys(("q_layout", "k_layout", "v_layout", "vector_layout"), "from_element_1")
    Call(replace(PREFILL, **layouts), device).check(backend)


def test_alignment_is_looked_at_on_every_call(backend, device):
    """These two calls differ only in their addresses."""
    Call(PAGED, device).check(backend)
    Call(replace(PAGED, q_layout="from_element_1"), device).check(backend)


@pytest.mark.parametrize("dim", [0, 1, 2], ids=["sequences", "tokens", "heads"])
def test_stride_0(backend, device, dim):
    call = Call(replace(PREFILL, q_form="dense", q_lens=(20, 20), k_lens=(40, 40)), device)
    views = {name: call.arguments[name].narrow(dim, 0, 1).expand_as(call.arguments[name]) for name in "qkv"}
    call.q, call.k, call.v = (views[name].flatten(0, 1).cpu() for name in "qkv")
    call.assert_right(*call.run(backend, **views))


def test_stride_0_in_index_tensors(backend, device):
    call = Call(replace(PAGED, k_lens=(45, 45)), device)
    table, lengths = call.arguments["block_table"], call.arguments["seq_lens"]
    call.k, call.v = call.k[:45].repeat(2, 1, 1), call.v[:45].repeat(2, 1, 1)
    call.assert_right(*call.run(backend, block_table=table[:1].expand_as(table), seq_lens=lengths[:1].expand(2)))


def test_sliced_table_and_lengths(backend, device):
    call = Call(PAGED, device)
    table = torch.nn.functional.pad(call.arguments["block_table"], (1, 0), value=-1)
    lengths = call.vector([70, -1, 45, -1])
    call.assert_right(*call.run(backend, block_table=table[:, 1:], seq_lens=lengths[::2]))


@pytest.mark.parametrize("fp8", [None, torch.float8_e4m3fn], ids=str)
def test_x_packed_keys_with_transposed_values(backend, device, fp8):
    Call(replace(PAGED, k_layout="x_packed", v_layout="transposed", fp8=fp8), device).check(backend)


def test_values_that_are_a_view_of_the_keys(backend, device):
    call = Call(replace(PAGED, head_sizes=(192, 128)), device)
    call.v = call.k[..., :128]
    call.assert_right(*call.run(backend, v_cache=call.arguments["k_cache"][..., :128]))

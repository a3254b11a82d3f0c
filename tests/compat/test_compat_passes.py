"""flash-attn 2.8's forward and backward functions, called as ring attention calls them."""

from contextlib import nullcontext

import pytest
import torch
from support.compat import DIM, KV_HEADS, Maker, assert_equal, assert_near, attend_each, gradients_of, paged_rows

import attn_ops
from attn_ops.compat.flash_attn import flash_attn_interface as interface

# dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap and alibi_slopes
PLAIN, CAUSAL = ((0.0, None, causal, -1, -1, 0.0, None) for causal in (False, True))


def test_the_names_that_users_import():
    assert interface.USE_TRITON_ROCM is False
    for name in ("forward", "backward", "varlen_forward", "varlen_backward"):
        assert getattr(interface, f"_wrapped_flash_attn_{name}") is getattr(interface, f"_flash_attn_{name}")
    assert [interface.round_multiple(x, 8) for x in (0, 1, 8, 9)] == [0, 8, 8, 16]
    t = torch.arange(8).view(2, 4)
    assert interface.maybe_contiguous(t) is t and interface.maybe_contiguous(None) is None
    assert interface.maybe_contiguous(t.T).is_contiguous()


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_a_ring_of_blocks_gives_the_gradients_of_the_whole(device, mode):
    """The second block has fewer keys than there are queries, so some of its rows are empty."""
    m = Maker(device)
    with mode():
        (q, dout), (k, v) = m.normal(2, 2, 9, 4, DIM), m.normal(2, 2, 20, KV_HEADS, DIM)
        blocks = [(k[:, :12], v[:, :12], PLAIN), (k[:, 12:], v[:, 12:], CAUSAL)]
        results = [interface._flash_attn_forward(q, k, v, *options, False) for k, v, options in blocks]
        out, lse = attn_ops.merge(*(t for out, lse, *_ in results for t in (out, lse.transpose(1, 2))))
        found = []
        for *block, options in blocks:
            found.append([torch.full_like(t, torch.nan) for t in (q, *block)])
            delta = interface._flash_attn_backward(dout, q, *block, out, lse.mT, *found[-1], *options, False)

    _, block_lse, weights, rng_state = results[1]
    assert block_lse[..., 0].isposinf().all() and block_lse[..., 1:].isfinite().all()
    assert (weights.numel(), rng_state.shape, rng_state.dtype) == (0, (2,), torch.int64)
    assert_near(out.flatten(0, 1), attend_each(q, k, v)[0])
    dq, dk, dv = zip(*found, strict=True)
    wanted = gradients_of(lambda *inputs: attend_each(*inputs)[0], (q.clone(), k.clone(), v.clone()), dout.clone())
    for got, gradient in zip((sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)), wanted, strict=True):
        assert_near(got, gradient)
    assert_near(delta, torch.nn.functional.pad((dout.double() * out).sum(-1).mT, (0, 128 - 9)))


def test_the_packed_backward_pass_repeats_the_forward_passs_dropout(device):
    m, q_lens, k_lens = Maker(device), (5, 3), (7, 12)
    (q, dout), (k, v), slopes = m.normal(2, 8, 4, DIM), m.normal(2, 19, KV_HEADS, DIM), m.slopes(4)
    arguments = m.offsets(q_lens), m.offsets(k_lens), 5, 12, 0.25, 0.2, True, 6, -1, 3.0, slopes
    out, lse, weights, rng_state = interface._flash_attn_varlen_forward(q, k, v, *arguments, return_softmax=True)
    found = [torch.empty_like(t) for t in (q, k, v)]
    delta = interface._flash_attn_varlen_backward(dout, q, k, v, out, lse, *found, *arguments, False, rng_state)

    def reference(q, k, v):
        kept = [(weights[b, :, : q_lens[b], : k_lens[b]].cpu() >= 0) / 0.75 for b in range(2)]
        rules = dict(scale=0.2, window_left=6, softcap=3.0, dropout=kept)
        return attend_each(q.split(q_lens), k.split(k_lens), v.split(k_lens), slopes, **rules)[0]

    assert (weights < 0).any()
    assert_near(out, reference(q, k, v))
    for got, gradient in zip(found, gradients_of(reference, (q, k, v), dout), strict=True):
        assert_near(got, gradient)
    assert delta.shape == (4, 8 + 2 * 128)
    assert_near(delta[:, [0, 1, 2, 3, 4, 133, 134, 135]], 0.75 * (dout.double() * out).sum(-1).T)
    with pytest.raises(ValueError, match="rng_state is None"):
        interface._flash_attn_varlen_backward(dout, q, k, v, out, lse, *found, *arguments, False)


@pytest.mark.parametrize("paged", [False, True])
def test_keys_run_from_leftpad_to_seqused(device, paged):
    m, q_lens, k_lens, starts, used = Maker(device), (2, 3), (9, 20), [3, 1], [6, 18]
    q, (k, v) = m.normal(5, 4, DIM), m.normal(2, 29, KV_HEADS, DIM)
    live = ([rows[a:b] for rows, a, b in zip(t.split(k_lens), starts, used, strict=True)] for t in (k, v))
    wanted, wanted_lse = attend_each(q.split(q_lens), *live)
    options = dict(leftpad_k=m.ints(starts), seqused_k=m.ints(used))
    if paged:
        table, pages = m.table(k_lens, 16)
        k, v = (paged_rows(t.split(k_lens), table, pages, 16).to(device) for t in (k, v))
        options["block_table"] = m.ints(table)
    lengths = m.offsets(q_lens), m.offsets(k_lens), 3, 20
    out, lse, *_ = interface._flash_attn_varlen_forward(q, k, v, *lengths, *CAUSAL, **options)
    assert_near(out, wanted)
    assert_near(lse, wanted_lse.T)


def test_a_bad_gradient_buffer_is_refused_before_any_is_filled(device):
    q = Maker(device).normal(1, 3, 2, DIM)
    out, lse, *_ = interface._flash_attn_forward(q, q, q, *PLAIN, False)
    dq = q.clone()
    with pytest.raises(ValueError, match="dv has shape"):
        interface._flash_attn_backward(q, q, q, q, out, lse, dq, None, q[:, :1], *PLAIN, False)
    with pytest.raises(ValueError, match="softmax_lse has shape"):
        interface._flash_attn_backward(q, q, q, q, out, lse.mT, dq, None, None, *PLAIN, False)
    assert_equal(dq, q)

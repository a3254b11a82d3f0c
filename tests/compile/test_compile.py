"""Every op under opcheck and Inductor."""

import pytest
import torch
from support.traced_calls import CALLS, DIM, HEADS, Maker, assert_same, fresh_compiler, make_call  # noqa: F401
from torch._dynamo.utils import counters

import attn_ops

pytestmark = pytest.mark.each_torch


def compile_once(function):
    """With dynamic shapes. A call that needs a second graph raises."""
    return torch._dynamo.config.patch(error_on_recompile=True)(torch.compile(function, fullgraph=True, dynamic=True))


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, device):
    call = make_call(name, device)
    torch.library.opcheck(getattr(torch.ops.attn, call.op).default, call.args, call.options)


@pytest.mark.parametrize("name", CALLS)
def test_one_dynamic_graph_equals_eager(name, device):
    """Through the public function, which must trace too."""
    calls = [make_call(name, device, batch) for batch in (3, 5)]
    function = getattr(attn_ops, calls[0].op)
    # Without this, sizes that happen to be equal in the first call are taken to be equal in all.
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        compiled = compile_once(function)
        for call in calls:
            assert_same(call.outcome(compiled), call.outcome(function))


def test_lengths_and_windows_do_not_recompile(device):
    def attend(q, k, v, offsets, window_left):
        return torch.ops.attn.prefill(q, k, v, offsets, window_left=window_left, scale=q.shape[-1] ** -0.5)

    m = Maker(device)
    compiled = compile_once(attend)
    for length in (7, *range(2, 41)):  # the first is no other size, or it would be tied to that one
        args = (m.queries(length), m.keys(length), m.keys(length), m.indices([0, length]), (length + 4) % 13 - 1)
        assert_same(compiled(*args), attend(*args))


def test_float_options_may_change_between_calls(device):
    def attend(scale, softcap):
        return attn_ops.paged(*args, scale=scale, softcap=softcap)

    args = make_call("paged", device).args
    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    for floats in ((0.1, 20.0), (0.3, 5.0)):
        assert_same(compiled(*floats), attend(*floats))


@pytest.mark.parametrize("dynamic", [False, True])
def test_fake_has_the_real_layout(dynamic, device):
    def attend(q, k, v):
        out, lse = attn_ops.prefill_with_lse(q.transpose(1, 2), k, v)
        return out.reshape(-1, HEADS * DIM) * 2, lse.reshape(-1) * 2

    q, k, v = make_call("prefill", device).args
    q = q.transpose(1, 2).contiguous()
    assert_same(torch.compile(attend, fullgraph=True, dynamic=dynamic)(q, k, v), attend(q, k, v))


def test_autocast_compiles(device):
    q, k, v = (t.float() for t in make_call("prefill", device).args)
    with torch.autocast(device.type, torch.bfloat16):
        out = torch.compile(attn_ops.prefill, fullgraph=True)(q, k, v)
    assert_same(out, attn_ops.prefill(q.bfloat16(), k.bfloat16(), v.bfloat16()))


@pytest.mark.parametrize(
    ("name", "position", "spoil"),
    [
        ("prefill", 1, lambda k: k.float()),
        ("decode", 3, lambda lengths: lengths[:2].clone()),
        ("paged", 0, lambda q: q[:, :3].clone()),
        ("paged_into", 0, lambda out: out[:1].clone()),
        ("write_cache", 3, lambda v_cache: v_cache[:, :8].clone()),
        ("merge", 1, lambda lse: lse.half()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_keep_their_message(name, position, spoil, device):
    args = list(make_call(name, device).args)
    args[position] = spoil(args[position])
    function = getattr(attn_ops, name)
    with pytest.raises((TypeError, ValueError)) as eager:
        function(*args)
    with pytest.raises(Exception) as compiled:
        torch.compile(function, fullgraph=True)(*args)
    assert str(eager.value) in str(compiled.value)


@pytest.mark.gpu
def test_reduce_overhead_replays_one_graph(device):
    def step(q, k, v, k_cache, v_cache, slots, table, lengths):
        attn_ops.write_cache(k, v, k_cache, v_cache, slots)
        return attn_ops.paged(q, k_cache, v_cache, table, lengths)

    m = Maker(device)
    buffer = torch.stack(m.caches())
    expected_buffer, caches, table = buffer.clone(), (buffer[0], buffer[1]), m.table()
    for cache in caches:
        torch._dynamo.mark_static_address(cache)
    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    counters.clear()
    with torch.no_grad():
        for position in range(12, 20):
            rows = (m.queries(m.batch), m.keys(m.batch), m.keys(m.batch))
            indices = (table[:, position // 16] * 16 + position % 16, table, m.indices([position + 1] * m.batch))
            assert_same(compiled(*rows, *caches, *indices), step(*rows, *expected_buffer, *indices))
    assert_same(buffer, expected_buffer)
    assert counters["stats"]["unique_graphs"] == 1
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert counters["inductor"]["cudagraph_recorded_non_static_inputs"] > 0, "no graph was recorded"

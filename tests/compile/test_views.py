"""Caches and outputs that are views of one buffer, under Inductor: written in place, or refused with the remedy."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import pytest
import torch
from support.traced_calls import DIM, HEADS, KV_HEADS, PAGE_SIZE, Maker, assert_same, fresh_compiler  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode

import attn_ops
from attn_ops._ops import run

pytestmark = pytest.mark.each_torch

MIB = 1 << 20
LAYERS = 2
PAGE = (PAGE_SIZE, KV_HEADS, DIM)


class Layout(NamedTuple):
    """`outside` takes a flat buffer and a layer to the compiled function's inputs, and `inside` those to its caches."""

    outside: Callable
    inside: Callable


def layers(buffer):
    return buffer.view(LAYERS, 2, -1, *PAGE)


def halves(buffer, layer):
    return buffer.view(2, LAYERS, -1)[:, layer].unbind()


def x_packed(k, v):
    return k.view(-1, KV_HEADS, DIM // 8, PAGE_SIZE, 8), v.view(-1, KV_HEADS, DIM, PAGE_SIZE)


def x_packed_as_ours(k, v):
    return [(k.permute(0, 3, 1, 2, 4), v.permute(0, 3, 1, 2))]


LAYOUTS = {
    "sliced inside": Layout(lambda b, layer: [layers(b)], lambda kv: [(kv[n, 0], kv[n, 1]) for n in range(LAYERS)]),
    "sliced outside": Layout(lambda b, layer: [h.view(-1, *PAGE) for h in halves(b, layer)], lambda k, v: [(k, v)]),
    "sliced outside and inside": Layout(lambda b, layer: [layers(b)[layer]], lambda kv: [(kv[0], kv[1])]),
    "every layer sliced outside": Layout(
        lambda b, layer: layers(b).flatten(0, 1).unbind(), lambda *c: [(c[0], c[1]), (c[2], c[3]), (c[1], c[0])]
    ),
    "interleaved by page": Layout(lambda b, layer: [b.view(LAYERS, -1, 2, *PAGE)[layer]], lambda kv: [kv.unbind(1)]),
    "heads first": Layout(
        lambda b, layer: [h.view(-1, KV_HEADS, PAGE_SIZE, DIM) for h in halves(b, layer)],
        lambda k, v: [(k.transpose(1, 2), v.transpose(1, 2))],
    ),
    "x-packed": Layout(lambda b, layer: x_packed(*halves(b, layer)), x_packed_as_ours),
    "x-packed outside": Layout(lambda b, layer: x_packed_as_ours(*x_packed(*halves(b, layer)))[0], lambda *c: [c]),
    "x-packed inside": Layout(
        lambda b, layer: [b.view(LAYERS, 2, -1)[layer]], lambda kv: x_packed_as_ours(*x_packed(kv[0], kv[1]))
    ),
    "keys only": Layout(lambda b, layer: [b.view(LAYERS, -1, *PAGE)[layer]], lambda k: [(k, None)]),
}
SHARED_BUFFERS = list(LAYOUTS)[:3]


def make_buffer(size, dtype, device):
    """Finite values with a prime period, so that a copy from any wrong offset shows."""
    values = torch.randn(100_003, device=device).to(torch.float8_e4m3fn if dtype == torch.uint8 else dtype)
    return values.view(torch.uint8).repeat(size // values.nbytes + 1)[:size].view(dtype)


def write_cache(q, k, v, k_cache, v_cache, slots, table, lengths, **options):
    attn_ops.write_cache(k, v, k_cache, v_cache, slots, **options)
    return q, lengths


def append(q, k, v, k_cache, v_cache, slots, table, lengths, **options):
    """Any table will do, and a view leaves Inductor no code to generate."""
    tables = [q.view(-1, 8)] * 2
    return attn_ops.append(q, k, v, k_cache, v_cache, *tables, seq_lens=lengths, block_table=table, **options)


def make_step(layout, write=write_cache, **options):
    def step(inputs, q, k, v, slots, table, lengths):
        outs = []
        for k_cache, v_cache in layout.inside(*inputs):
            rows = q, k, None if v_cache is None else v
            queries, seq_lens = write(*rows, k_cache, v_cache, slots, table, lengths, **options)
            v_cache = k_cache[..., : DIM // 2] if v_cache is None else v_cache
            outs.append(attn_ops.paged(queries, k_cache, v_cache, table, seq_lens, **options))
        return outs

    return step


def step_args(device):
    """Each sequence's last key is one that the step writes."""
    m = Maker(device)
    table, lengths = m.table(), m.lengths()
    last = (lengths - 1).long()
    slots = table[torch.arange(m.batch, device=device), last // PAGE_SIZE] * PAGE_SIZE + last % PAGE_SIZE
    return m.queries(m.batch), m.keys(m.batch), m.keys(m.batch), slots, table, lengths


def with_peak_memory(function, device):
    """The function's result, and the most bytes that it held at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return function(), torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = function()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return result, max(accumulate(event.nbytes() for event in events))


def extra_memory_of_right_steps(step, outside, buffer, dynamic=False, order=(1, 0, 1)):
    """One compiled function serves each layer in turn, as when a model's block is compiled."""
    compiled, expected_buffer = torch.compile(step, fullgraph=True, dynamic=dynamic), buffer.clone()
    for layer in order[:-1]:
        args = step_args(buffer.device)
        assert_same(compiled(outside(buffer, layer), *args), step(outside(expected_buffer, layer), *args))
    args = step_args(buffer.device)
    outs, extra = with_peak_memory(lambda: compiled(outside(buffer, order[-1]), *args), buffer.device)
    assert_same(outs, step(outside(expected_buffer, order[-1]), *args))
    assert torch.equal(buffer.view(torch.int64), expected_buffer.view(torch.int64))
    return extra


def assert_in_place(name, device, dynamic, size=128 * MIB, dtype=torch.float16, **options):
    layout, buffer = LAYOUTS[name], make_buffer(size, dtype, device)
    assert extra_memory_of_right_steps(make_step(layout, **options), layout.outside, buffer, dynamic) < 16 * MIB


both_shapes = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
both_writes = pytest.mark.parametrize("write", [write_cache, append])


@both_shapes
@pytest.mark.parametrize("name", LAYOUTS)
def test_cache_is_written_in_place(name, dynamic, device):
    with torch.no_grad():
        assert_in_place(name, device, dynamic, size=(512 if name in SHARED_BUFFERS else 128) * MIB)


@both_shapes
@pytest.mark.parametrize("name", SHARED_BUFFERS)
def test_uint8_cache_is_written_in_place_in_inference_mode(name, dynamic, device):
    scales = {"k_scale": torch.full((1,), 0.5, device=device), "v_scale": torch.full((1,), 2.0, device=device)}
    with torch.inference_mode():
        assert_in_place(name, device, dynamic, dtype=torch.uint8, cache_dtype=torch.float8_e4m3fn, **scales)


@pytest.mark.parametrize("name", [*SHARED_BUFFERS, "x-packed"])
def test_fp8_cache_is_written_in_place(name, device):
    assert_in_place(name, device, dynamic=False, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("name", "dynamic", "mode"),
    [
        ("sliced inside", True, torch.no_grad),
        ("sliced outside", True, torch.inference_mode),
        ("sliced outside and inside", False, torch.inference_mode),
        ("x-packed outside", False, torch.no_grad),
        ("keys only", False, torch.no_grad),
    ],
)
def test_append_writes_in_place(name, dynamic, mode, device):
    with mode():
        assert_in_place(name, device, dynamic, write=append)


def test_inference_mode_may_begin_inside(device):
    layout = LAYOUTS["sliced outside"]
    step, buffer = torch.inference_mode()(make_step(layout)), make_buffer(128 * MIB, torch.float16, device)
    assert extra_memory_of_right_steps(step, layout.outside, buffer) < 16 * MIB


@both_shapes
def test_views_of_out_are_written_in_place(dynamic, device):
    def step(out, q, k, v, slots, table, lengths):
        attn_ops.paged_into(out[0, 1:4].view(-1, HEADS, DIM), q, k_cache, v_cache, table, lengths)
        attn_ops.paged_into(out[1, 4:10:2].unflatten(1, (HEADS, DIM)), q, v_cache, k_cache, table, lengths)

    k_cache, v_cache = Maker(device).caches()
    buffer = make_buffer(128 * MIB, torch.float16, device)
    extra = extra_memory_of_right_steps(step, lambda b, n: b.view(LAYERS, 2, -1, HEADS * DIM)[n], buffer, dynamic)
    assert extra < 16 * MIB


def test_out_may_be_made_inside(device):
    def attend(q, *rest):
        out = torch.stack([q, q]).transpose(0, 1).reshape(-1, HEADS, DIM)  # a copy, which is then viewed
        attn_ops.paged_into(out[::2], q, *rest)
        return out

    m = Maker(device)
    args = (m.queries(m.batch), *m.caches(), m.table(), m.lengths())
    assert_same(torch.compile(attend, fullgraph=True)(*args), attend(*args))


@pytest.mark.parametrize(
    ("name", "compiled"), [("sliced outside", False), ("sliced outside and inside", True), ("separate", True)]
)
@both_writes
def test_keys_and_values_share_a_launch(write, name, compiled, device, monkeypatch):
    separate = Layout(lambda b, layer: [t.clone() for t in layers(b)[layer]], lambda k, v: [(k, v)])
    layout, writes = LAYOUTS.get(name, separate), []
    step = make_step(layout, write)
    monkeypatch.setattr(run, "increment_version", writes.append)
    inputs = layout.outside(make_buffer(MIB, torch.float16, device), 1)
    (torch.compile(step, fullgraph=True) if compiled else step)(inputs, *step_args(device))
    assert [len(caches) for caches in writes] == [2]


def test_dispatch_modes_see_the_public_ops(device):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **(kwargs or {}))

    layout, args, seen = LAYOUTS["sliced outside"], step_args(device), []
    inputs = layout.outside(make_buffer(MIB, torch.float16, device), 1)
    with Record():
        make_step(layout)(inputs, *args)
    assert seen == [torch.ops.attn.write_cache.default, torch.ops.attn.paged.default]


@both_shapes
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_interleaved_views_made_outside_are_refused(mode, dynamic, device):
    layout = Layout(lambda b, layer: b.view(LAYERS, -1, 2, *PAGE)[layer].unbind(1), lambda k, v: [(k, v)])
    with mode(), pytest.raises(Exception, match="Pass the buffer itself, and make the views inside"):
        buffer = make_buffer(MIB, torch.float16, device)
        extra_memory_of_right_steps(make_step(layout), layout.outside, buffer, dynamic)


def test_values_sliced_from_keys_outside_are_refused(device):
    def step(k_cache, v_cache, q, k, v, slots, table, lengths):
        attn_ops.write_cache(k, None, k_cache, None, slots)
        return attn_ops.paged(q, k_cache, v_cache, table, lengths)

    k_cache = Maker(device).caches()[0]
    with pytest.raises(Exception, match="Pass the buffer itself, and make the views inside"):
        torch.compile(step, fullgraph=True)(k_cache, k_cache[..., :32], *step_args(device))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@both_writes
def test_dtype_view_made_inside_is_refused(write, mode, device):
    layout = Layout(lambda b, layer: [layers(b)[layer]], lambda kv: [kv.view(torch.float8_e4m3fn).unbind()])
    with mode(), pytest.raises(Exception, match="pass a uint8 cache as it is, with cache_dtype"):
        extra_memory_of_right_steps(make_step(layout, write), layout.outside, make_buffer(MIB, torch.uint8, device))


def changed_pages(inputs, q, k, v, *indices, write=write_cache):
    k_cache, v_cache = inputs
    before = k_cache.clone()
    write(q, k, v, k_cache, v_cache, *indices)
    return k_cache[:20] != before[:20]


@pytest.mark.parametrize(("write", "dynamic"), [(write_cache, False), (write_cache, True), (append, False)])
def test_keeping_old_contents_is_refused_at_a_storage_offset(write, dynamic, device):
    buffer, step = make_buffer(MIB, torch.float16, device), partial(changed_pages, write=write)
    with pytest.raises(Exception, match="clone the old contents outside the compiled code"):
        extra_memory_of_right_steps(step, LAYOUTS["sliced outside"].outside, buffer, dynamic)


def test_keeping_old_contents_warns_of_the_copy(device):
    """This is also the proof that the tests above would notice a copy."""
    buffer = make_buffer(128 * MIB, torch.float16, device)
    with pytest.warns(UserWarning, match="copies its whole buffer on every call"):
        extra = extra_memory_of_right_steps(changed_pages, LAYOUTS["sliced outside"].outside, buffer, order=(0, 1, 0))
    assert extra >= 32 * MIB

"""DTensor rules and the guide's recipe, on two gloo processes. Every check compares with the unsharded op."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
from support.backends import run_python
from support.ranks import HAS_GLOO, Checks, assert_checks_pass
from support.snippets import run_snippets

import attn_ops

if not HAS_GLOO:
    pytest.skip("PyTorch was built without gloo", allow_module_level=True)

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

from attn_ops.integrations.dtensor import register

pytestmark = [pytest.mark.each_torch, pytest.mark.cpu_only]

B, S, H, HK, D, PAGE = 4, 6, 8, 4, 8, 4
CHECKS = Checks()
check = CHECKS.add


@cache
def mesh(*shape):
    register()
    return init_device_mesh("cpu", shape or (2,))


def spread(t, *placements, on=()):
    """Every rank has drawn the same `t`, so nothing is sent."""
    placements = [Shard(placement) if isinstance(placement, int) else placement for placement in placements]
    return distribute_tensor(t.detach().clone(), mesh(*on), placements or [Replicate()], src_data_rank=None)


def silently(function, *args, **options):
    with CommDebugMode() as mode:
        result = function(*args, **options)
    assert mode.get_total_counts() == 0
    return result


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def assert_same(sharded, whole, *axes):
    for ours, expected in zip(sharded, whole, strict=True):
        assert ours.placements == tuple(map(Shard, axes))
        torch.testing.assert_close(ours.full_tensor(), expected)


def qkv(kv_heads=HK):
    return torch.randn(B, S, H, D), torch.randn(B, S, kv_heads, D), torch.randn(B, S, kv_heads, D)


def plain_options():
    return {"sinks": torch.randn(H), "alibi_slopes": torch.rand(B, H), "seq_starts": torch.tensor([0, 1, 2, 3])}


@check("heads", "batch")
def prefill(kind):
    axis, inputs, options = 2 if kind == "heads" else 0, qkv(), plain_options() | {"window_left": 3}
    mixed = options | {"sinks": spread(options["sinks"], 0 if kind == "heads" else Replicate())}
    results = silently(attn_ops.prefill_with_lse, *(spread(t, axis) for t in inputs), **mixed)
    assert_same(results, attn_ops.prefill_with_lse(*inputs, **options), axis)


@check()
def packed_prefill():
    inputs, offsets = [t.flatten(0, 1) for t in qkv()], torch.tensor([0, 5, 5, 24])
    out = silently(attn_ops.prefill, *(spread(t, 1) for t in inputs), offsets)
    assert_same([out], [attn_ops.prefill(*inputs, offsets)], 1)


@check("one", "several")
def replicated_kv_heads(count):
    q, k, v = qkv(1 if count == "one" else HK)
    assert_same([silently(attn_ops.prefill, spread(q, 2), spread(k), v)], [attn_ops.prefill(q, k, v)], 2)


@check("2x1", "1x2")
def two_dimensional_mesh(shape):
    inputs, options, on = qkv(), plain_options(), tuple(map(int, shape.split("x")))
    out = silently(attn_ops.prefill, *(spread(t, 0, 2, on=on) for t in inputs), **options)
    assert_same([out], [attn_ops.prefill(*inputs, **options)], 0, 2)


@check("heads", "batch")
def decode(kind):
    (q, k, v), lengths = qkv(), torch.tensor([6, 0, 3, 1])
    q_axis, cache_axis = (1, 2) if kind == "heads" else (0, 0)
    sharded = spread(q[:, 0], q_axis), spread(k, cache_axis), spread(v, cache_axis)
    results = silently(attn_ops.decode_with_lse, *sharded, lengths)
    assert_same(results, attn_ops.decode_with_lse(q[:, 0], k, v, lengths), q_axis)


def paged_step():
    """Each half of the batch has its pages in its own half of the pool."""
    table, lengths = torch.tensor([[3, 0], [2, -1], [5, 7], [4, 6]]), torch.tensor([7, 2, 5, 8])
    slots = table[torch.arange(B), (lengths - 1) // PAGE] * PAGE + (lengths - 1) % PAGE
    rows = [t[:, 0] for t in qkv()]
    return rows, [torch.randn(8, PAGE, HK, D) for _ in "kv"], table, lengths, slots


def write_and_attend(q, k, v, k_cache, v_cache, table, lengths, slots, paged=attn_ops.paged, **scales):
    attn_ops.write_cache(k, v, k_cache, v_cache, slots, **scales)
    return paged(q, k_cache, v_cache, table, lengths, **scales)


@check("heads", "batch", "heads-fp8", "batch-compiled")
def write_then_paged(kind):
    (rows, caches, *indices), scales = paged_step(), {}
    if "fp8" in kind:
        caches = [t.to(torch.float8_e4m3fn).view(torch.uint8) for t in caches]
        scales = {"k_scale": torch.rand(HK) + 0.5, "v_scale": torch.tensor([2.0]), "cache_dtype": torch.float8_e4m3fn}
    row_axis, cache_axis = (1, 2) if "heads" in kind else (0, 0)
    sharded = [spread(t, row_axis) for t in rows] + [spread(t, cache_axis) for t in caches]
    if "compiled" in kind:
        out = write_and_attend(*sharded, *indices, paged=compiled(attn_ops.paged))
    else:
        out = silently(write_and_attend, *sharded, *indices, **scales)
    assert_same([out], [write_and_attend(*rows, *caches, *indices, **scales)], row_axis)
    assert_same(sharded[3:], caches, cache_axis)


@check()
def paged_into_from_a_replicated_pool():
    (q, _, _), caches, table, lengths, _ = paged_step()
    table, lengths, out = table.flip(0), lengths.flip(0), spread(torch.zeros_like(q), 0)
    silently(attn_ops.paged_into, out, spread(q, 0), *map(spread, caches), spread(table, 0), lengths)
    assert_same([out], [attn_ops.paged(q, *caches, table, lengths)], 0)


@check()
def another_ranks_pages_are_bad_values():
    rows, caches, table, lengths, slots = paged_step()
    q, k, v, *caches = (spread(t, 0) for t in (*rows, *caches))
    with pytest.raises(ValueError, match=r"block_table\[0, 0\]"):
        attn_ops.paged(q, *caches, table.flip(0), lengths.flip(0))
    with pytest.raises(ValueError, match=r"slots\[0\]"):
        attn_ops.write_cache(k, v, *caches, slots.flip(0))


@check()
def append():
    rows, caches, table, lengths, _ = paged_step()
    rest = {"cos": torch.randn(99, 2), "sin": torch.randn(99, 2), "seq_lens": lengths - 1, "block_table": table}
    sharded = [spread(t, 1) for t in rows] + [spread(t, 2) for t in caches]
    q, new_lengths = silently(attn_ops.append, *sharded, **rest)
    assert_same([q], attn_ops.append(*rows, *caches, **rest)[:1], 1)
    assert_same(sharded[3:], caches, 2)
    assert torch.equal(new_lengths.full_tensor(), lengths)
    with pytest.raises(NotImplementedError, match="only sharded heads"):
        attn_ops.append(*(spread(t, 0) for t in (*rows, *caches)), **rest)


@check()
def merge():
    parts = [*attn_ops.prefill_with_lse(*qkv()), *attn_ops.prefill_with_lse(*qkv())]
    assert_same(silently(attn_ops.merge, *(spread(t, 1) for t in parts)), attn_ops.merge(*parts), 1)


def attend_in_halves(q, k, v, sinks):
    first = attn_ops.prefill_with_lse(q, k[:, :3], v[:, :3], causal=False, sinks=sinks)
    return attn_ops.merge(*first, *attn_ops.prefill_with_lse(q, k[:, 3:], v[:, 3:], causal=False))


@check("heads", "batch", "heads-one-kv-head", "heads-compiled")
def gradients(kind):
    """Ranks share the sinks of a batch split, and a single KV head: their gradients are sums over ranks."""
    whole = [t.requires_grad_() for t in (*qkv(1 if "one" in kind else HK), torch.randn(H))]
    axis = 2 if "heads" in kind else 0
    placements = [axis, *[Replicate() if "one" in kind else axis] * 2, Replicate()]
    sharded = [spread(t, placement).requires_grad_() for t, placement in zip(whole, placements, strict=True)]
    grad_out, grad_lse = torch.randn(B, S, H, D), torch.randn(B, S, H)
    results = (compiled(attend_in_halves) if "compiled" in kind else attend_in_halves)(*sharded)
    if "compiled" in kind or "one" in kind:
        ours = torch.autograd.grad(results, sharded, [spread(grad_out, axis), spread(grad_lse, axis)])
    else:  # a gradient may arrive in any placement
        ours = torch.autograd.grad(results, sharded, [spread(grad_out, 1), spread(grad_lse)])
    expected = torch.autograd.grad(attend_in_halves(*whole), whole, [grad_out, grad_lse])
    torch.testing.assert_close([t.full_tensor() for t in ours], list(expected))


@check("heads", "batch")
def masks(kind):
    """Ranks share a mask that is broadcast along their split, so its gradient is a sum over ranks."""
    axis = 2 if kind == "heads" else 0
    for shape, placement in (((H, S, S), 0 if kind == "heads" else Replicate()), ((B, 1, 1, S), Replicate())):
        inputs, mask, grad_out = qkv(), torch.randn(shape, requires_grad=True), torch.randn(B, S, H, D)
        sharded = spread(mask, placement).requires_grad_()
        out = silently(attn_ops.prefill, *(spread(t, axis) for t in inputs), attn_mask=sharded)
        assert_same([out], [expected := attn_ops.prefill(*inputs, attn_mask=mask)], axis)
        (ours,) = silently(torch.autograd.grad, out, sharded, spread(grad_out, axis))
        torch.testing.assert_close(ours.full_tensor(), *torch.autograd.grad(expected, mask, grad_out))


@check()
def refusals():
    q, k, v = qkv()
    heads = [spread(t, 2) for t in (q, k, v)]
    rows, caches, table, lengths, slots = paged_step()
    by_batch = [spread(t, 0) for t in (*rows, *caches)]
    refused = {
        "q has placements": lambda: attn_ops.prefill(spread(q, 1), k, v),
        "q is a plain tensor": lambda: attn_ops.prefill(q, *heads[1:]),
        "k has placements": lambda: attn_ops.prefill(heads[0], spread(k, 0), v),
        "v has placements": lambda: attn_ops.prefill(*heads[:2], DTensor.from_local(v, mesh(), [Partial()])),
        "k is on": lambda: attn_ops.prefill(heads[0], spread(k, 0, 2, on=(1, 2)), v),
        "k has size 3": lambda: attn_ops.prefill(spread(q[:, :, :6], 2), k[:, :, :3], v[:, :, :3]),
        "too few dimensions": lambda: attn_ops.prefill(heads[0], k.flatten(), v),
        "each must be one of": lambda: attn_ops.prefill(*by_batch[:3], torch.tensor([0, B])),
        "dropout_p was given with DTensors": lambda: attn_ops.prefill(*heads, dropout_p=0.1),
        "dropout_p was given": lambda: attn_ops.prefill(spread(q, 2).requires_grad_(), k, v, dropout_p=0.1),
        "no backward pass": lambda: attn_ops.decode(spread(q, 2).requires_grad_(), k, v, lengths % S).sum().backward(),
        "sinks is a plain tensor": lambda: attn_ops.prefill(*heads, sinks=torch.zeros(H, requires_grad=True)),
        "out has placements": lambda: attn_ops.paged_into(spread(rows[0]), by_batch[0], *caches, table, lengths),
        "both or neither": lambda: attn_ops.paged(by_batch[0], by_batch[3], caches[1], table, lengths),
        "v_cache is a plain tensor": lambda: attn_ops.write_cache(*by_batch[1:4], caches[1], slots),
        "slots has 2 entries": lambda: attn_ops.write_cache(*by_batch[1:], slots[:2]),
    }
    for message, call in refused.items():
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
            call()


@check()
def guide():
    names = run_snippets("docs/distributed.md")

    # Unequal slices; the last query's window misses the first slice, and the first query stands before the second.
    (q, k, v), options = (
        qkv(),
        {"window_left": 1, "softcap": 2.0, "alibi_slopes": torch.rand(H), "sinks": torch.rand(H)},
    )
    mine = slice(0, 4) if dist.get_rank() == 0 else slice(4, S)
    out = names["attend_to_sharded_keys"](q[:, 2:], k[:, mine], v[:, mine], mine.start, S, **options)
    torch.testing.assert_close(out, attn_ops.prefill(q[:, 2:], k, v, **options))


def test_checks_pass_on_two_ranks(tmp_path):
    assert_checks_pass(__file__, 2, tmp_path)


def test_importing_the_package_loads_no_integration():
    heavy = {"transformers", "torch.distributed.tensor"}
    run_python(f"import sys, attn_ops, attn_ops.integrations; assert not {heavy} & set(sys.modules)")

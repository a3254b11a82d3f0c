"""`attn_mask`, forward and backward, beyond what the properties draw.

On a GPU each dtype, head size, kind of mask and score option costs builds. So most cases differ only in other ways.
"""

from dataclasses import replace

import pytest
import torch
from support.accuracy import assert_same_bits
from support.backends import HAS_GPU, TAKES, capture, extra_bytes, on_gpu_kernels, skip_if_interpreted
from support.cases import Call, Case, poisoned_allocations
from support.gradients import Training
from torch.nn.functional import scaled_dot_product_attention

import attn_ops


def masked(queries, keys, pattern="blocks", batch=2, **changes):
    base = Case("prefill", (queries,) * batch, (keys,) * batch, "dense", causal=False, attn_mask=pattern)
    return replace(base, **changes)


def additive(*sizes, **changes):
    return masked(*sizes, **{"mask_dtype": torch.float16} | changes)


# Lengths whose rows of entries are 16-byte aligned, and odd ones.
ROWS, KEYS, ODD_ROWS, ODD_KEYS = (704, 1040, 651, 931) if HAS_GPU else (40, 176, 35, 157)
HEADS = {"group": 3, "kv_heads": 2} if HAS_GPU else {"group": 2}
BOUNDS = {"window_left": KEYS // 2, "window_right": 40, "seq_starts": (KEYS // 3, 0), "seq_ends": (KEYS, KEYS - 30)}
CASES = {
    "bool": masked(ROWS, KEYS, **HEADS),
    "odd_lengths": masked(ODD_ROWS, ODD_KEYS, mask_dims="bqk", seed=1),
    "additive": additive(ROWS, KEYS, mask_dims="hqk", mask_form="dropped", sinks=torch.float64, **HEADS),
    "lowest": additive(ODD_ROWS, ODD_KEYS, mask_dtype=torch.bfloat16, mask_lowest=True, mask_dims="bqk", causal=True),
    "padding": masked(ROWS, KEYS, "padding", mask_dims="bk", mask_form="expanded", seed=2),
    "in_bounds": additive(ROWS, KEYS, mask_dims="qk", **BOUNDS),
    "more_queries_than_keys": masked(KEYS, 48, "random", mask_dims="qk", causal=True, scale=-0.1),
    "few_queries": masked(2, 40_000 if HAS_GPU else 700, mask_dims="bk", group=2, seed=3),
}
# Too slow for Triton's interpreter, where the properties draw their like.
GPU_CASES = {
    "one_row": masked(1, 1040, "random", kv_heads=3),
    "one_key": additive(300, 1, "random", mask_dims="bq"),
    "a_short_chunk": masked(130, 20_000, batch=1, mask_dims="qk", seed=1),
    "many_blocks": masked(300, 9008, batch=1, kv_heads=2, batch_invariant=True, seed=2),
    "many_tiles": masked(9008, 304, batch=1, group=2, batch_invariant=True, seed=2),
    "a_wide_group": masked(70, 528, "random", group=71, batch=1),
    "many_sequences": masked(197, 197, "padding", batch=70, kv_heads=3, mask_dims="bk"),
    "causal": masked(1040, 1040, causal=True, mask_dims="qk", **HEADS),
    "positions": additive(ROWS, KEYS, causal=True, q_positions=(0, -100), seed=4),
    "key_ranges": masked(ROWS, KEYS, key_ranges="documents", mask_dims="bqk", **HEADS),
    "score_options": additive(ROWS, KEYS, softcap=1.5, alibi="batch", **HEADS),
    "half_lowest": additive(ROWS, KEYS, mask_lowest=True, mask_dims="bqk"),
    "single": additive(ROWS, KEYS, mask_dtype=torch.float32, mask_lowest=True, mask_dims="hqk", kv_heads=2),
    "odd_single": additive(ODD_ROWS, ODD_KEYS, mask_dtype=torch.float32, mask_layout="from_element_1"),
    "double": additive(ROWS, KEYS, mask_dtype=torch.float64, mask_lowest=True, mask_dims="qk"),
    "head_size_128": masked(ROWS, KEYS, head_sizes=(128, 128), dtype=torch.bfloat16, **HEADS),
    "head_size_256": additive(ROWS, KEYS, head_sizes=(256, 256), dtype=torch.bfloat16, mask_dtype=torch.bfloat16),
    "float32": additive(ODD_ROWS, KEYS, dtype=torch.float32, mask_dtype=torch.float32, mask_lowest=True),
    **{
        f"{kind.__name__}_{layout}": kind(ODD_ROWS, KEYS, "random", mask_layout=layout, kv_heads=2)
        for kind in (masked, additive)
        for layout in ("from_element_1", "odd_rows", "wide_rows", "head_major", "reversed", "every_other")
    },
}
NAMES = [*CASES, *(pytest.param(name, marks=pytest.mark.gpu) for name in GPU_CASES)]


def need_support(backend, case):
    takes = TAKES[backend]
    if not takes.takes_mask(case) or case.dtype not in takes.dtypes:
        pytest.skip(f"{backend} leaves this mask to Triton")
    return case


@pytest.mark.parametrize("name", NAMES)
def test_results_match_the_oracle(backend, device, name):
    Call(need_support(backend, (CASES | GPU_CASES)[name]), device).check(backend)


@pytest.mark.parametrize("name", NAMES)
def test_gradients_match_the_oracle(backend, device, name):
    Training(need_support(backend, (CASES | GPU_CASES)[name]), device).check(backend)


@pytest.mark.parametrize("dims", ["", "b", "h", "q", "k", "bh", "bq", "bk", "hq", "hk", "qk", "bhq", "bhk", "bhqk"])
def test_every_way_to_broadcast(backend, device, dims):
    if dims not in ("h", "bk", "hq"):
        skip_if_interpreted(backend, "each call takes a second")
    sizes, form = (150, 272) if HAS_GPU else (5, 16), ("ones", "dropped", "expanded")[len(dims) % 3]
    case = additive(*sizes, "random", mask_dims=dims, mask_form=form, group=2, kv_heads=1 + HAS_GPU)
    Training(need_support(backend, case), device).check(backend)


def test_with_dropout(backend, device):
    Training(need_support(backend, additive(ROWS, KEYS, batch=1)), device, dropout_p=0.3).check(backend)


@pytest.mark.parametrize(("queries", "keys"), [(0, 4), (4, 0)])
def test_an_empty_call_has_a_gradient_of_zeros(device, queries, keys):
    q, k = (torch.ones(2, length, 1, 8, device=device) for length in (queries, keys))
    bias = torch.ones(2, 1, 1, 1, device=device, requires_grad=True)
    attn_ops.prefill(q, k, k, attn_mask=bias).sum().backward()
    assert_same_bits(bias.grad, torch.zeros_like(bias))


def test_explain_covers_the_masks_gradient(device):
    explanation = attn_ops.explain("prefill_mask_backward", **Call(CASES["additive"], device).arguments)
    assert explanation.backend == ("triton" if HAS_GPU else "torch")
    with pytest.raises(ValueError, match="only an additive one has a gradient"):
        attn_ops.explain("prefill_mask_backward", **Call(CASES["bool"], device).arguments)


def test_a_row_of_the_lowest_number_gives_the_mean_and_a_hidden_row_zeros(backend, device):
    call = Call(need_support(backend, additive(3, 48, batch=1, mask_dtype=torch.float32)), device)
    mask, v = call.arguments["attn_mask"], call.arguments["v"].requires_grad_()
    mask[..., 0, :], mask[..., 1:, :] = torch.finfo(mask.dtype).min, -torch.inf
    out, lse = call.run(backend)
    torch.testing.assert_close(out[:, 0], v.mean(1))
    assert not out[:, 1:].any() and lse[:, 0].isfinite().all() and lse[:, 1:].isneginf().all()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), v)[0], torch.full_like(v, 1 / 48))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float64])
def test_it_means_what_it_does_to_sdpa(dtype):
    call = Call(masked(9, 14, "random", dtype=torch.float64, mask_dtype=dtype, group=2, kv_heads=2), "cpu")
    q, k, v = (call.arguments[name].transpose(1, 2) for name in "qkv")
    wanted = scaled_dot_product_attention(q, k, v, call.arguments["attn_mask"], enable_gqa=True)
    torch.testing.assert_close(call.run("torch")[0], wanted.transpose(1, 2))


@pytest.mark.parametrize("kind", [masked, pytest.param(additive, marks=pytest.mark.gpu)])
def test_hidden_blocks_are_not_read(backend, device, kind):
    """Reading one would bring in its NaN, even at a weight of 0. Seen keys lie on both sides of them."""
    if backend == "torch":
        pytest.skip("it reads every key in reach")
    edge = 512 if HAS_GPU else 64  # no block is larger
    call = Training(need_support(backend, kind(edge // 2 + 3, 5 * edge, "random", batch=1)), device)
    hidden = slice(edge, 4 * edge)
    call.arguments["attn_mask"][..., hidden] = False if kind is masked else -torch.inf
    call.arguments["q"].nan_to_num_()
    call.given = [t.nan_to_num() for t in call.given]
    clean = call.differentiate(backend)
    for name in "kv":
        call.arguments[name][:, edge * 2 : edge * 3] = torch.nan
    with poisoned_allocations():
        assert_same_bits(call.differentiate(backend), clean)
    assert not clean[2][:, hidden].any() and not clean[3][:, hidden].any()


@on_gpu_kernels
@pytest.mark.parametrize("name", ["bool", "additive", "few_queries"])
def test_a_captured_call_serves_other_masks_and_gives_the_same_bits(backend, device, name):
    case = need_support(backend, CASES[name])
    call, other = (Training(replace(case, seed=seed), device) for seed in (5, 6))
    call.differentiate(backend)  # autograd's thread needs its context before a capture
    replay = capture(lambda: call.differentiate(backend))
    for mine, theirs in zip(*([*c.arguments.values(), *c.given] for c in (call, other)), strict=True):
        if isinstance(mine, torch.Tensor):
            mine.copy_(theirs)
    assert_same_bits(replay(), other.differentiate(backend))


@on_gpu_kernels
@pytest.mark.parametrize("shape", [(4096, 4096), (2, 1, 4096, 4096), (8, 4096, 4096)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16], ids=str)
def test_extra_memory_is_under_a_quarter_of_the_masks(backend, device, shape, dtype):
    need_support(backend, CASES["bool"])
    q, mask = torch.ones(2, 4096, 8, 64, dtype=torch.half, device=device), torch.ones(shape, dtype=dtype, device=device)
    out, lse = attn_ops.prefill_with_lse(q, q, q, causal=False)
    ops, results = torch.ops.attn, (out, None, out, lse)

    def extra(op, *inputs, **options):
        return extra_bytes(lambda: op(*inputs, q, q, q, causal=False, backend=backend, **options))

    for call in ((ops.prefill_with_lse,), (ops._prefill_backward, *results)):
        assert extra(*call, attn_mask=mask.expand(2, 8, 4096, 4096)) - extra(*call) <= mask.nbytes // 4
    if dtype != torch.bool:
        assert extra(ops._prefill_mask_backward, *results, attn_mask=mask) <= mask.nbytes // 4


@on_gpu_kernels
def test_a_mask_of_over_4_gib(backend, device):
    need_support(backend, CASES["bool"])
    queries, keys = 1040, 2**22 + 16
    mask = torch.zeros(queries, keys, dtype=torch.bool, device=device)
    chosen = torch.randint(keys, (queries,), device=device)
    mask[torch.arange(queries), chosen] = True
    q, v = (torch.randn(1, length, 1, 64, dtype=torch.half, device=device) for length in (queries, keys))
    out = attn_ops.prefill(q, v, v, causal=False, attn_mask=mask, backend=backend)
    torch.testing.assert_close(out, v[:, chosen])

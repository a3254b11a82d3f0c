"""The gradients of prefill against the oracle, with and without dropout."""

from dataclasses import replace

import pytest
import torch
from conftest import needs_triton
from hypothesis import given
from hypothesis import strategies as st
from support.accuracy import assert_same_bits
from support.backends import TAKES, capture, dtypes_of, on_gpu_kernels, skip_if_interpreted
from support.cases import Case, poisoned_allocations
from support.gradients import Training
from support.strategies import cases, examples, variants
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attn_ops
from attn_ops._backends.torch.backward import differentiate
from attn_ops._calls.backward import Results
from attn_ops._problem import prefill_problem

SIZES = TAKES["triton"].head_sizes
NARROW_VARIANTS = [variant for variant in variants(8, "prefill") if max(SIZES[variant % len(SIZES)]) <= 256]
RUNS = [
    *(("torch", variant) for variant in NARROW_VARIANTS),
    *(pytest.param("triton", variant, marks=needs_triton) for variant in NARROW_VARIANTS),
    *(pytest.param("cuda", variant, marks=pytest.mark.gpu) for variant in NARROW_VARIANTS),
]

RAGGED = Case("prefill", (70, 0, 9, 3), (140, 3, 2, 0), margins=(3, 1), group=2, kv_heads=2)
DENSE = Case("prefill", (70, 70), (131, 131), "dense", group=3)
BOUNDED = replace(DENSE, causal=False, window_left=40, window_right=5, seq_starts=(80, 0), seq_ends=(131, 90))
EDGES = {
    "ragged": replace(RAGGED, sinks=torch.float32),
    "bounded": BOUNDED,
    "positions": replace(DENSE, q_positions=(-30, 2**40), scale=-0.1, index_dtype=torch.int64),
    "head size 128": replace(RAGGED, head_sizes=(128, 128), group=1),
    "head size 256": replace(RAGGED, head_sizes=(256, 256), group=1),
    "one key": Case("prefill", (1,), (1,), "dense"),
    "no keys": Case("prefill", (2, 1), (0, 0), sinks=torch.float32),
    "no queries": Case("prefill", (0,), (4,)),
    "key ranges beside keys that no query has": Case(
        "prefill", (0, 8), (73, 28), margins=(0, 20), head_sizes=(80, 80), causal=False, key_ranges="wild"
    ),
    "no sequences": Case("prefill", (), (), margins=(2, 0)),
    # Few keys and many rows, so that each block of keys is split. Some splits of the second sequence are empty.
    "split": Case("prefill", (300, 1), (20, 20), group=7, causal=False),
}


@pytest.mark.parametrize(("backend", "variant"), RUNS)
@examples(gpu=10, cpu=3)
@given(data=st.data())
def test_gradients_match_the_oracle(backend, device, variant, data):
    case = data.draw(cases(backend, variant))
    # Dropout causes a build, so the variant settles it.
    dropout_p = data.draw(st.sampled_from([0.1, 0.5, 0.9])) if variant % 2 else 0.0
    Training(case, device, dropout_p, through_lse=data.draw(st.booleans())).check(backend)


ONE_HOT = Case("prefill", (4,), (2,), "dense", group=128, head_sizes=(96, 96), causal=False, scores="falling", seed=29)
FEW_KEYS = {
    "one-hot": ONE_HOT,
    "biased": replace(ONE_HOT, q_lens=(4,) * 3, k_lens=(2,) * 3, kv_heads=2, window_left=1, alibi="heads", seed=77),
    "capped": replace(RAGGED, k_lens=(16, 3, 17, 0), head_sizes=(40, 72), softcap=1.5, seq_starts=(1, 0, 2, 0)),
    "masked": replace(DENSE, k_lens=(9, 9), causal=False, attn_mask="random", mask_dtype=torch.float16),
}


@pytest.mark.parametrize(("name", "dropout_p"), [*((name, 0.0) for name in FEW_KEYS), ("capped", 0.3)])
def test_few_keys_do_not_get_the_rounding_of_out(backend, device, name, dropout_p):
    """In the first two, hundreds of rows give one key nearly all their weight, and its gradient is tiny."""
    Training(FEW_KEYS[name], device, dropout_p, through_lse=False).check(backend)


@pytest.mark.parametrize("name", EDGES)
def test_edges(backend, device, name):
    Training(EDGES[name], device).check(backend)


def test_rounding_does_not_add_up_over_rows_that_all_weigh_one_key(backend, device):
    """The gradients of q and k are 0 here. Dropout's gain makes `out` inexact."""
    call = Training(Case("prefill", (9,), (1,), "dense", group=71, causal=False), device, 0.3, through_lse=False)
    _, grad_q, grad_k, _ = call.differentiate(backend)
    assert grad_q.abs().max() < 1e-4 and grad_k.abs().max() < 1e-3


def test_every_option_at_once_in_awkward_layouts(backend, device):
    scores = {"softcap": 1.5, "alibi": "batch", "sinks": torch.float64, "scale": 0.5}
    layouts = {"q_layout": "odd_rows", "k_layout": "from_element_1", "v_layout": "every_other"}
    dtype = torch.float32 if torch.float32 in TAKES[backend].dtypes else torch.float16
    Training(replace(BOUNDED, head_sizes=(7, 33), dtype=dtype, **scores, **layouts), device, 0.3).check(backend)


def test_the_torch_backend_sums_over_chunks(device, monkeypatch):
    monkeypatch.setattr("attn_ops._backends.torch.attention.SCORES_AT_ONCE", 2000)
    Training(replace(BOUNDED, dtype=torch.float64), device, 0.3).check("torch")


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_long_sequences(device, head_size):
    case = Case("prefill", (1500, 700), (1500, 700), group=2, kv_heads=4, head_sizes=(head_size,) * 2)
    Training(replace(case, batch_invariant=True), device).check("auto")
    Training(replace(case, kv_heads=1), device).check("auto")  # split


def test_huge_scores_give_finite_gradients(backend, device):
    call = Training(replace(DENSE, q_lens=(9,), k_lens=(9,), scale=3e8), device)
    call.given = [t * 2**-10 for t in call.given]
    _, _, _, grad_v = call.differentiate(backend)
    assert grad_v.isfinite().all()


def test_an_expanded_gradient_equals_a_contiguous_one(backend, device):
    call = Training(replace(DENSE, q_lens=(9, 9), k_lens=(9, 9)), device)
    call.given = [t[:1, :1].expand(t.shape) for t in call.given]
    expanded = call.differentiate(backend)
    call.given = [t.contiguous() for t in call.given]
    assert_same_bits(expanded, call.differentiate(backend))


def test_gradients_repeat_and_with_batch_invariant_ignore_neighbours(backend, device):
    skip_if_interpreted(backend, "programs run in a fixed order")
    call = Training(replace(EDGES["split"], q_lens=(300, 200), batch_invariant=True), device, through_lse=False)
    both = call.differentiate(backend)
    assert_same_bits(call.differentiate(backend), both)
    first = {name: call.arguments[name][:2] for name in ("cu_seqlens_q", "cu_seqlens_k")}
    first |= {name: call.arguments[name][: 300 if name == "q" else 20] for name in "qkv"}
    call.arguments |= first
    call.given = [t[:300] for t in call.given]
    alone = call.differentiate(backend)
    assert_same_bits(alone, [t[: len(part)] for t, part in zip(both, alone, strict=True)])


@on_gpu_kernels
def test_a_captured_backward_serves_other_lengths(backend, device):
    call, other = (Training(Case("prefill", lens, lens, group=2), device) for lens in ((100, 30, 70), (0, 199, 1)))
    call.differentiate(backend)  # autograd's thread needs its context before a capture
    replay = capture(lambda: call.differentiate(backend))
    for mine, theirs in zip(*(tree_leaves([c.arguments, c.given]) for c in (call, other)), strict=True):
        if isinstance(mine, torch.Tensor):
            mine.copy_(theirs)
    assert_same_bits(replay(), other.differentiate(backend))


@pytest.mark.gpu
def test_65536_sequences(device):
    """With one key each, v's gradient is the sum of its group's."""
    q, k, v = (torch.randn(65536, heads, 64, device=device).half().requires_grad_() for heads in (2, 1, 1))
    grad_out = torch.randn_like(q)
    with poisoned_allocations():
        attn_ops.prefill(q, k, v, torch.arange(65537, device=device)).backward(grad_out)
    torch.testing.assert_close(v.grad, grad_out.sum(1, keepdim=True))
    assert q.grad.abs().max() < 1e-3 and k.grad.abs().max() < 1e-3


@on_gpu_kernels
def test_peak_memory_is_under_three_times_the_inputs(backend, device):
    """The cuda backend also sums dq in float32."""
    q, k, v = (torch.ones(1, 32768, heads, 64, dtype=torch.half, device=device).requires_grad_() for heads in (4, 1, 1))
    grad_out = torch.ones_like(q)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attn_ops.prefill(q, k, v, backend=backend).backward(grad_out)
    dq_sums = 4 * q.numel() if backend == "cuda" else 0
    assert torch.cuda.max_memory_allocated() - before < 3 * (q.nbytes + k.nbytes + v.nbytes) + dq_sums


def test_the_torch_backend_never_holds_all_scores(monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
            return result

    monkeypatch.setattr("attn_ops._backends.torch.attention.SCORES_AT_ONCE", 1 << 16)
    x, options = torch.randn(1, 1024, 1, 8), {"dropout_p": 0.1, "dropout_seed": torch.tensor(1)}
    results = Results(x, None, *attn_ops.prefill_with_lse(x, x, x, **options))
    with Largest() as largest:
        differentiate(prefill_problem(x, x, x, **options), results)
    assert largest.elements == 1 << 16


def test_gradients_come_back_through_autocast(backend, device):
    call = Training(replace(DENSE, q_lens=(9,), k_lens=(20,)), device)
    wanted = call.differentiate(backend)
    call.arguments |= {name: call.arguments[name].float() for name in "qkv"}
    with torch.autocast(device.type, dtypes_of(backend)[0]):
        out, *gradients = call.differentiate(backend)
    assert_same_bits((out, *gradients), (wanted[0], *(t.float() for t in wanted[1:])))

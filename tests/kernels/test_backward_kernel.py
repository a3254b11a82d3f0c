"""The CUDA backward kernel, where its tiles, its order of jobs and its ordered additions show."""

from dataclasses import replace

import pytest
import torch
from support.cases import Case, poisoned_allocations
from support.gradients import Training

import attn_ops
from attn_ops._backends.choice import decline
from attn_ops._calls.backward import Backward, Results
from attn_ops._problem import prefill_problem

pytestmark = pytest.mark.gpu

# Each sequence has several blocks or tiles, or none, and the third has rows that see no key.
RAGGED = Case("prefill", (300, 0, 421, 65, 7), (530, 9, 257, 0, 7), margins=(3, 70), group=2, kv_heads=2)
DENSE = Case("prefill", (333, 333), (700, 700), "dense", group=3, causal=False)
MASKS = {
    "ragged": RAGGED,
    "unsplit": replace(RAGGED, batch_invariant=True),
    "full": replace(RAGGED, causal=False, sinks=torch.float32),
    "window": replace(DENSE, window_left=150, window_right=70, seq_starts=(400, 0), seq_ends=(700, 390)),
    "window of one": replace(DENSE, causal=True, window_left=0, q_positions=(-100, 500), scale=-0.1),
    "several bands": Case("prefill", (2300, 1100), (2300, 1100), kv_heads=3),
    "many sequences": Case("prefill", (130, 1, 0, 70) * 20, (130, 200, 3, 70) * 20, group=2, kv_heads=2),
    "strides": replace(DENSE, q_layout="odd_rows", k_layout="head_major", v_layout="from_element_1"),
}
BUILDS = {
    "40": {"head_sizes": (40, 40)},
    "72": {"head_sizes": (72, 72), "dtype": torch.bfloat16},
    "96-alibi": {"head_sizes": (96, 96), "alibi": "batch"},
    "136": {"head_sizes": (136, 136), "alibi": "heads"},
    "192-128": {"head_sizes": (192, 128), "softcap": 2.0, "dtype": torch.bfloat16},
    "64-softcap": {"softcap": 2.0},
    "7-33": {"head_sizes": (7, 33)},
    "100-20": {"head_sizes": (100, 20), "dtype": torch.bfloat16},
    "24-256": {"head_sizes": (24, 256)},
    "128-136": {"head_sizes": (128, 136)},
    "250-64": {"head_sizes": (250, 64)},
    "128-both": {"head_sizes": (128, 128), "softcap": 2.0, "alibi": "heads", "dtype": torch.bfloat16},
}

# Masks. Rows of 656 entries are aligned, and so is a lone row. "blocks" hides whole tiles, and some early rows.
BLOCKS = Case("prefill", (610,) * 2, (656,) * 2, "dense", group=2, kv_heads=2, causal=False, attn_mask="blocks")
ATTN_MASKS = (
    replace(BLOCKS, mask_dims="bqk", batch_invariant=True),
    replace(BLOCKS, causal=True, seq_starts=(300, 0), sinks=torch.float32),
    replace(BLOCKS, attn_mask="padding", mask_dims="bk", mask_form="expanded", mask_lowest=True),
    replace(BLOCKS, q_lens=(70, 70), k_lens=(333, 333), attn_mask="random", mask_dims="k"),
    replace(BLOCKS, q_lens=(150, 150), attn_mask="random", mask_dims="hqk", mask_lowest=True, window_left=300),
    Case("prefill", (8300,), (304,), "dense", causal=False, attn_mask="blocks"),  # more tiles than one search covers
    Case("prefill", (70,), (5008,), "dense", causal=False, attn_mask="blocks"),
)
UNALIGNED = {"mask_layout": "from_element_1"}
MASK_BUILDS = {
    "bool-64": {},
    "bool-128": {"head_sizes": (128, 128)},
    "bool-256": {"head_sizes": (256, 256)},
    "bool-64-unaligned": UNALIGNED,
    "float16-64": {"mask_dtype": torch.float16},
    "bfloat16-128": {"mask_dtype": torch.bfloat16, "head_sizes": (128, 128), "dtype": torch.bfloat16},
    "bfloat16-192": {"mask_dtype": torch.bfloat16, "head_sizes": (192, 128), "alibi": "heads"},
    "bfloat16-72-unaligned": {"mask_dtype": torch.bfloat16, "head_sizes": (72, 72), **UNALIGNED},
    "float32-64-softcap": {"mask_dtype": torch.float32, "softcap": 2.0},
}
KEY_RANGES = (
    replace(RAGGED, key_ranges="random", sinks=torch.float32),
    replace(MASKS["window"], key_ranges="wild", index_dtype=torch.int64, vector_layout="every_other"),
    Case("prefill", (4200, 700), (500, 900), causal=False, key_ranges="documents", batch_invariant=True),
    Case("prefill", (2300,), (2300,), key_ranges="documents"),
)
ONE_KEY = Case("prefill", (9, 9), (1, 1), "dense", group=71, causal=False)


def gradients_of(q, k, v, grad_out, *offsets, **options):
    """Only the backward kernel is built: the forward pass is the torch backend's."""
    out, lse = attn_ops.prefill_with_lse(q, k, v, *offsets, **options, backend="torch")
    arguments = grad_out, None, out, lse, q, k, v, *offsets
    return lambda: torch.ops.attn._prefill_backward(*arguments, **options, backend="cuda")[:3]


def check(case, device, dropout_p=0.0):
    call = Training(case, device, dropout_p, to_mask=False)
    out, lse = attn_ops.prefill_with_lse(**call.arguments, backend="torch")
    assert decline("cuda", Backward(prefill_problem(**call.arguments), Results(*call.given, out, lse))) is None
    with poisoned_allocations():
        gradients = torch.ops.attn._prefill_backward(*call.given, out, lse, **call.arguments, backend="cuda")
    call.assert_gradients_right((out, *gradients[: len(call.names)]))


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("name", MASKS)
def test_masks_and_lengths(device, name, head_size):
    check(replace(MASKS[name], head_sizes=(head_size, head_size)), device)


@pytest.mark.parametrize("name", BUILDS)
def test_head_sizes_and_score_modifications(device, name):
    for mask in ("unsplit", "window"):
        check(replace(MASKS[mask], **BUILDS[name]), device)


@pytest.mark.parametrize("name", MASK_BUILDS)
def test_attn_mask(device, name):
    for case in ATTN_MASKS:
        check(replace(case, **MASK_BUILDS[name]), device)


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_key_ranges(device, head_size):
    for case in KEY_RANGES:
        check(replace(case, head_sizes=(head_size, head_size)), device)


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_dropout(device, head_size):
    for case in (RAGGED, MASKS["window"], ONE_KEY):
        check(replace(case, head_sizes=(head_size, head_size)), device, 0.3)


def test_every_option_at_once(device):
    options = {"key_ranges": "documents", "mask_dtype": torch.float16, "softcap": 2.0, "alibi": "batch"}
    for case in ATTN_MASKS[:5]:
        check(replace(case, head_sizes=(96, 96), **options), device, 0.3)


def test_keys_outside_every_sequence_get_zeros(device):
    q, k, v, grad_out = torch.randn(4, 600, 2, 64, device=device).half()
    k[:200] = k[330:] = v[:200] = v[330:] = torch.nan
    whole = gradients_of(q, k, v, grad_out, torch.tensor([200, 330], device=device))
    alone = gradients_of(*(t[None, 200:330] for t in (q, k, v, grad_out)))
    with poisoned_allocations():
        for got, wanted in zip(whole(), alone(), strict=True):
            assert torch.equal(got, torch.nn.functional.pad(wanted[0], (0, 0, 0, 0, 200, 270)))


@pytest.mark.parametrize("hiding", ["nothing", "causal", "attn_mask", "key_ranges"])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_100_repeats_give_the_same_bits_while_two_streams_share_the_gpu(device, head_size, hiding):
    """A kernel that needed all its CTAs to run at once could hang here."""
    q, k, v, grad_out = (torch.randn(2, 2500, h, head_size, device=device).half() for h in (8, 4, 4, 8))
    blocks = torch.rand(20, 20, device=device) < 0.4
    first = torch.arange(2500, device=device).expand(2, -1) // 700 * 700
    options = {
        "attn_mask": blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)[:2500, :2500],
        "key_ranges": torch.stack([first, first + 700], -1),
    }
    used = {hiding: options[hiding]} if hiding in options else {}
    gradients = gradients_of(q, k, v, grad_out, causal=hiding == "causal", **used)
    first, streams = gradients(), [torch.cuda.Stream(priority=priority) for priority in (0, -1)]
    for _ in range(10):
        repeats = []
        torch.cuda.synchronize()
        for stream in streams * 5:
            with torch.cuda.stream(stream):
                repeats.append(gradients())
        torch.cuda.synchronize()
        for repeat in repeats:
            assert all(map(torch.equal, repeat, first))

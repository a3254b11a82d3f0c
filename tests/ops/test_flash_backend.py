"""`backend="flash"` keeps the contract.

Version 3 runs for real where it is installed. For version 2 there are two doubles with its signatures: one calls
PyTorch's copy of its kernels, and one spells out on the CPU what its source does, faults included.
"""

import sys
from dataclasses import replace
from importlib.util import find_spec
from inspect import signature
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from support import oracle
from support.accuracy import assert_same_bits
from support.backends import HAS_GPU, capture
from support.cases import Call, Case
from support.compat import no_flash_attn  # noqa: F401

import attn_ops
from attn_ops._backends import flash
from attn_ops.compat import flash_attn

PACKED = Case(
    "prefill", (70, 0, 150, 9, 4), (200, 5, 30, 0, 4), margins=(3, 5), group=2, kv_heads=2, dtype=torch.bfloat16
)
DENSE = replace(PACKED, q_form="dense", q_lens=(70, 70), k_lens=(200, 200))
TALL = replace(DENSE, q_lens=(200, 200), k_lens=(9, 9))
PLAIN = {
    "packed": PACKED,
    "packed, not causal": replace(PACKED, causal=False, scale=0.05),
    "shared offsets": replace(PACKED, k_lens=PACKED.q_lens, index_dtype=torch.int64, vector_layout="every_other"),
    "one query in all": replace(PACKED, q_lens=(0, 1), k_lens=(4, 9), margins=(0, 0)),
    "dense": replace(DENSE, head_sizes=(128, 128), k_layout="fused", v_layout="head_major"),
    "dense, one query": replace(DENSE, q_lens=(1, 1)),
    "dense, empty rows": TALL,
    "unaligned": replace(DENSE, q_layout="from_element_1", k_layout="odd_rows", v_layout="transposed"),
}
WINDOWED = {
    "window": replace(DENSE, window_left=20, dtype=torch.float16),
    "window past the keys": replace(PACKED, q_lens=(60, 3), k_lens=(2, 3), causal=False, window_right=20),
    "window to the left only": replace(PACKED, causal=False, window_left=3),
}
SOFTCAP = {"softcap": replace(PACKED, softcap=2.0)}
ALIBI = {"alibi": replace(PACKED, alibi="batch"), "alibi, not causal": replace(DENSE, alibi="heads", causal=False)}


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def install(name, kernel):
    """A module whose two functions have version 2's signatures, and pass their arguments to `kernel` by name."""

    def imitate(original):
        def function(*arguments, **options):
            bound = signature(original).bind(*arguments, **options)
            bound.apply_defaults()
            assert bound.arguments["return_attn_probs"]
            return *kernel(SimpleNamespace(**{"cu_seqlens_q": None} | bound.arguments)), None

        function.__signature__ = signature(original)
        return function

    sys.modules[name] = SimpleNamespace(
        __spec__=None,
        flash_attn_func=imitate(flash_attn.flash_attn_func),
        flash_attn_varlen_func=imitate(flash_attn.flash_attn_varlen_func),
    )


def pytorchs_copy(a):
    assert not a.softcap and a.alibi_slopes is None  # it is built without them
    lengths = None, None, a.q.shape[1], a.k.shape[1]
    if a.cu_seqlens_q is not None:
        lengths = a.cu_seqlens_q, a.cu_seqlens_k, a.max_seqlen_q, a.max_seqlen_k
    options = dict(scale=a.softmax_scale, window_size_left=a.window_size[0], window_size_right=a.window_size[1])
    return torch.ops.aten._flash_attention_forward(a.q, a.k, a.v, *lengths, 0.0, a.causal, False, **options)[:2]


def spelled_out(a):
    assert all(t.stride(-1) == 1 and t.data_ptr() % 16 == 0 and t.stride(-2) % 8 == 0 for t in (a.q, a.k, a.v))
    out, lse = torch.full_like(a.q, torch.nan), torch.full(a.q.shape[:-1], torch.nan)
    if a.cu_seqlens_q is None:
        places, most_keys = [(b, b) for b in range(len(a.q))], a.k.shape[1]
    else:
        assert a.cu_seqlens_q.dtype == a.cu_seqlens_k.dtype == torch.int32 and a.max_seqlen_q > 1
        spans = ([slice(*span) for span in pairwise(t.tolist())] for t in (a.cu_seqlens_q, a.cu_seqlens_k))
        places, most_keys = zip(*spans, strict=True), a.max_seqlen_k
    left, right = (bound if bound < most_keys else -1 for bound in a.window_size)
    right = 0 if a.causal else most_keys if right < 0 <= left else right
    for b, (rows, keys) in enumerate(places):
        q, k, v = a.q[rows], a.k[keys], a.v[keys]
        slopes = None if a.alibi_slopes is None else a.alibi_slopes[b if a.alibi_slopes.ndim == 2 else ...]
        mask = dict(causal=False, window_left=left, window_right=right)
        own_out, own_lse = oracle.attend(q, k, v, scale=a.softmax_scale, softcap=a.softcap, slopes=slopes, **mask)
        if slopes is not None and (left, right) == (-1, 0):
            own_lse += slopes * oracle.positions(len(q), len(k))[:, None]
        out[rows], lse[rows] = own_out + 0 * v.sum(), own_lse.nan_to_num(torch.inf, neginf=torch.inf)
    return out, lse.transpose(-1, -2)


@pytest.fixture
def hopper(no_flash_attn, monkeypatch):  # noqa: F811
    """Without flash-attn, and with the CPU passing for an H100."""
    monkeypatch.setattr(flash, "_capability", lambda device: (9, 0))


@each(PLAIN | WINDOWED | SOFTCAP | ALIBI)
def test_version_2_as_its_source_reads(hopper, case):
    install("flash_attn", spelled_out)
    Call(case, "cpu").check("flash")


@pytest.mark.gpu
@pytest.mark.usefixtures("no_flash_attn")
@each(PLAIN | WINDOWED)
def test_version_2_on_pytorchs_copy_of_its_kernels(device, case):
    install("flash_attn", pytorchs_copy)
    Call(case, device).check("flash")


needs_version_3 = pytest.mark.skipif(
    not (HAS_GPU and torch.cuda.get_device_capability() == (9, 0))
    or not any(map(find_spec, ["flash_attn_interface", "fa3_fwd_interface"])),
    reason="needs FlashAttention-3 and a Hopper GPU",
)


@needs_version_3
@each(PLAIN | SOFTCAP | {"192/128": replace(PACKED, head_sizes=(192, 128))})
def test_version_3(device, case):
    Call(case, device).check("flash")


@pytest.fixture(params=["version 2", pytest.param("version 3", marks=needs_version_3)])
def any_version(request):
    if request.param == "version 2":
        request.getfixturevalue("no_flash_attn" if HAS_GPU else "hopper")
        install("flash_attn", pytorchs_copy if HAS_GPU else spelled_out)


def test_compiled(any_version, device):
    call = Call(PACKED, device)
    torch.compiler.reset()
    compiled = torch.compile(attn_ops.prefill_with_lse, fullgraph=True)
    assert_same_bits(compiled(**call.arguments, backend="flash"), call.launch("flash"))


def test_gradients_come_from_our_own_backward_pass(any_version, device):
    call = Call(DENSE, device)
    v = call.arguments["v"].requires_grad_()
    got, wanted = (torch.autograd.grad(call.launch(backend)[0].sum(), v) for backend in ("flash", "auto"))
    torch.testing.assert_close(got, wanted, atol=0.02, rtol=0.02)


def test_a_nan_spoils_its_own_sequence_and_no_other(any_version, device):
    call = Call(PACKED, device)
    call.arguments["v"][call.slots[call.keys(2)].to(device)] = torch.nan
    call.assert_right(*call.launch("flash"), spoiled=[2])
    assert all(t[call.rows(2)][-1].isnan().all() for t in call.launch("flash"))


@pytest.mark.gpu
def test_one_graph_serves_any_offsets(any_version, device):
    first, second = (Call(replace(PACKED, q_lens=lens, k_lens=lens), device) for lens in [(1, 1, 298), (260, 40, 0)])
    first.launch("flash")
    replay = capture(lambda: first.launch("flash"))
    for name in ("q", "k", "v", "cu_seqlens_q"):
        first.arguments[name].copy_(second.arguments[name])
    second.assert_right(*replay())


def test_bad_offsets_reach_the_kernels_rising_and_inside_the_tensor():
    assert flash._safe_offsets(torch.tensor([-5, 7, 3, 2**40]), 10).tolist() == [0, 7, 7, 10]


def test_version_3_comes_first_where_it_can_run(hopper, monkeypatch):
    def record(version):
        return lambda a: versions.append(version) or spelled_out(a)

    versions = []
    install("flash_attn", record(2))
    install("flash_attn_interface", record(3))
    flags = {"FLASHATTENTION_DISABLE_FP16": True, "FLASHATTENTION_DISABLE_SOFTCAP": False}
    sys.modules["flash_attn_config"] = SimpleNamespace(__spec__=None, CONFIG={"build_flags": flags})
    for changes in ({"softcap": 2.0}, {"dtype": torch.float16}, {"alibi": "heads"}):
        Call(replace(DENSE, **changes), "cpu").launch("flash")
    monkeypatch.setattr(flash, "_capability", lambda device: (8, 0))
    Call(DENSE, "cpu").launch("flash")
    assert versions == [3, 2, 2, 2]


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({"op": "decode"}, {}, "only prefill"),
        ({"dtype": torch.float32}, {}, "float32"),
        ({"head_sizes": (192, 128)}, {}, "192/128"),
        ({"head_sizes": (320, 320)}, {}, "320/320"),
        ({"sinks": torch.float32}, {}, "sinks"),
        ({"seq_starts": (0, 1)}, {}, "seq_starts"),
        ({"seq_ends": (5, 5)}, {}, "seq_ends"),
        ({"q_positions": (0, 0)}, {}, "q_positions"),
        ({}, {"dropout_p": 0.1}, "dropout"),
        ({}, {"batch_invariant": True}, "batch_invariant"),
        ({}, {"scale": -1.0}, "positive scale"),
        ({}, {"causal": False, "window_right": 20}, "more queries than keys"),
    ],
    ids=str,
)
def test_declines_what_it_cannot_honour(hopper, changes, options, reason):
    install("flash_attn", spelled_out)
    with pytest.raises(NotImplementedError, match=reason):
        Call(replace(TALL, **changes), "cpu").launch("flash", **options)


def test_auto_never_takes_it(hopper):
    install("flash_attn", spelled_out)
    explanation = attn_ops.explain("prefill", **Call(DENSE, "cpu").arguments)
    assert explanation.backend == "torch" and "it can run the call" in explanation.declined["flash"]


@pytest.mark.usefixtures("no_flash_attn")
def test_says_what_is_wrong_with_the_installation(tmp_path, monkeypatch):
    call = Call(DENSE, "cpu")
    with pytest.raises(NotImplementedError, match=r"not installed.*pip install.*attn-ops\[flash\]"):
        call.launch("flash")

    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["flash_attn"]
    with pytest.raises(NotImplementedError, match=r"fails to load \(undefined symbol"):
        call.launch("flash")

    install("flash_attn", spelled_out)
    with pytest.raises(NotImplementedError, match="q is on cpu"):
        call.launch("flash")
    sys.modules["flash_attn"].flash_attn_varlen_func = lambda q, k, v: None
    with pytest.raises(NotImplementedError, match="too old"):
        call.launch("flash")

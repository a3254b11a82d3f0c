"""A wrong shape, dtype, device or option is refused by name, alike by the real op and the fake, before any write."""

from random import random

import pytest
import torch
from support.accuracy import assert_same_bits
from torch._subclasses import FakeTensorMode

import attn_ops

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Spec:
    """A tensor that is yet to be made on some device."""

    def __init__(self, dtype, *shape, expanded=False):
        self.dtype, self.shape, self.expanded = dtype, shape, expanded

    def make(self, device):
        value = random() if self.dtype.is_floating_point else 0
        shape = [1] * len(self.shape) if self.expanded else self.shape
        return torch.full(shape, value, device=device).to(self.dtype).expand(self.shape)


def half(*shape, **how):
    return Spec(torch.float16, *shape, **how)


def single(*shape):
    return Spec(torch.float32, *shape)


def index(*shape):
    return Spec(torch.int32, *shape)


def mask(*shape):
    return Spec(torch.bool, *shape)


def caches(dtype):
    return {"k_cache": Spec(dtype, 5, 16, 2, 64), "v_cache": Spec(dtype, 5, 16, 2, 64)}


PAGED = {"q": half(3, 4, 64), **caches(torch.float16), "block_table": index(3, 2), "seq_lens": index(3)}
GOOD = {
    "prefill": {"q": half(3, 7, 4, 64), "k": half(3, 9, 2, 64), "v": half(3, 9, 2, 64)},
    "decode": {"q": half(5, 4, 64), **caches(torch.float16), "seq_lens": index(5)},
    "paged": PAGED,
    "paged_into": {"out": half(3, 4, 64), **PAGED},
    "write_cache": {"k": half(3, 2, 64), "v": half(3, 2, 64), **caches(torch.float16), "slots": index(1)},
    "merge": {"out_a": half(3, 4, 64), "lse_a": single(3, 4), "out_b": half(3, 4, 64), "lse_b": single(3, 4)},
}
PACKED = {"q": half(7, 4, 64), "k": half(9, 2, 64), "v": half(9, 2, 64), "cu_seqlens_q": index(4)}

# The op, what differs from a good call, the error, and how its message starts: the argument and what it was.
BAD = [
    ("prefill", {"q": index(3, 7, 4, 64)}, TypeError, "q has dtype torch.int32"),
    ("prefill", {"q": half(7, 4, 64)}, ValueError, "q has shape [7, 4, 64]"),
    ("prefill", {"q": half(3, 7, 5, 64)}, ValueError, "q has 5 heads"),
    ("prefill", {"q": half(3, 7, 0, 64)}, ValueError, "q has 0 heads"),
    ("prefill", {"k": half(3, 9, 0, 64), "v": half(3, 9, 0, 64)}, ValueError, "q has 4 heads"),
    ("prefill", {"q": half(3, 7, 4, 577), "k": half(3, 9, 2, 577)}, ValueError, "q has head size 577"),
    ("prefill", {"q": half(3, 7, 4, 0), "k": half(3, 9, 2, 0)}, ValueError, "q has head size 0"),
    ("prefill", {"k": single(3, 9, 2, 64)}, TypeError, "k has dtype torch.float32"),
    ("prefill", {"k": half(2, 9, 2, 64)}, ValueError, "k has shape [2, 9, 2, 64]"),
    ("prefill", {"k": half(3, 9, 2, 32)}, ValueError, "k has head size 32"),
    ("prefill", {"v": Spec(E4M3, 3, 9, 2, 64)}, TypeError, "v has dtype torch.float8_e4m3fn"),
    ("prefill", {"v": half(3, 8, 2, 64)}, ValueError, "v has shape [3, 8, 2, 64]"),
    ("prefill", {"v": half(3, 9, 2, 513)}, ValueError, "v has head size 513"),
    ("prefill", {"cu_seqlens_q": index(4)}, ValueError, "q has shape [3, 7, 4, 64]"),
    ("prefill", {"attn_mask": index(7, 9)}, TypeError, "attn_mask has dtype torch.int32"),
    ("prefill", {"attn_mask": mask(9, 7)}, ValueError, "attn_mask has shape [9, 7]"),
    ("prefill", {"attn_mask": mask(3, 7, 9)}, ValueError, "attn_mask has shape [3, 7, 9]"),
    ("prefill", {"attn_mask": half(3, 2, 7, 9)}, ValueError, "attn_mask has shape [3, 2, 7, 9]"),
    ("prefill", {"attn_mask": mask(1, 3, 4, 7, 9)}, ValueError, "attn_mask has shape [1, 3, 4, 7, 9]"),
    ("prefill", PACKED | {"attn_mask": mask(7, 9)}, ValueError, "attn_mask was given with cu_seqlens_q"),
    ("prefill", {"cu_seqlens_k": index(4)}, ValueError, "cu_seqlens_k was given"),
    ("prefill", PACKED | {"cu_seqlens_q": single(4)}, TypeError, "cu_seqlens_q has dtype torch.float32"),
    ("prefill", PACKED | {"cu_seqlens_q": index(0)}, ValueError, "cu_seqlens_q has shape [0]"),
    ("prefill", PACKED | {"cu_seqlens_q": index(1, 4)}, ValueError, "cu_seqlens_q has shape [1, 4]"),
    ("prefill", PACKED | {"cu_seqlens_k": index(3)}, ValueError, "cu_seqlens_k has shape [3]"),
    ("prefill", PACKED | {"k": half(3, 9, 2, 64)}, ValueError, "k has shape [3, 9, 2, 64]"),
    ("prefill", {"seq_ends": index(2)}, ValueError, "seq_ends has shape [2]"),
    ("prefill", {"seq_starts": mask(3)}, TypeError, "seq_starts has dtype torch.bool"),
    ("prefill", {"q_positions": index(3, 7)}, ValueError, "q_positions has shape [3, 7]"),
    ("prefill", {"alibi_slopes": half(4)}, TypeError, "alibi_slopes has dtype torch.float16"),
    ("prefill", {"alibi_slopes": single(2, 4)}, ValueError, "alibi_slopes has shape [2, 4]"),
    ("prefill", {"sinks": index(4)}, TypeError, "sinks has dtype torch.int32"),
    ("prefill", {"sinks": single(2)}, ValueError, "sinks has shape [2]"),
    ("prefill", {"scale": float("nan")}, ValueError, "scale is nan"),
    ("prefill", {"softcap": -1.0}, ValueError, "softcap is -1.0"),
    ("prefill", {"softcap": float("inf")}, ValueError, "softcap is inf"),
    ("prefill", {"window_left": -2}, ValueError, "window_left is -2"),
    ("prefill", {"window_right": -2}, ValueError, "window_right is -2"),
    ("prefill", {"dropout_p": 1.0}, ValueError, "dropout_p is 1.0"),
    ("prefill", {"dropout_p": -0.1}, ValueError, "dropout_p is -0.1"),
    ("prefill", {"dropout_seed": index(1)}, TypeError, "dropout_seed has dtype torch.int32"),
    ("prefill", {"dropout_seed": Spec(torch.int64, 2)}, ValueError, "dropout_seed has shape [2]"),
    ("prefill", {"backend": "fastest"}, ValueError, "backend is 'fastest'"),
    ("decode", {"q": half(4, 64)}, ValueError, "q has shape [4, 64]"),
    ("decode", {"q": half(3, 4, 64)}, ValueError, "k_cache has shape [5, 16, 2, 64]"),
    ("decode", {"seq_lens": index(4)}, ValueError, "seq_lens has shape [4]"),
    ("decode", {"seq_lens": Spec(torch.int16, 5)}, TypeError, "seq_lens has dtype torch.int16"),
    ("paged", {"k_cache": half(16, 2, 64)}, ValueError, "k_cache has shape [16, 2, 64]"),
    ("paged", {"k_cache": half(5, 16, 2, 4, 8)}, ValueError, "k_cache has head size 32"),
    ("paged", {"k_cache": half(5, 0, 2, 64), "v_cache": half(5, 0, 2, 64)}, ValueError, "k_cache has shape [5, 0,"),
    ("paged", {"v_cache": half(5, 2, 16, 64)}, ValueError, "v_cache has shape [5, 2, 16, 64]"),
    ("paged", {"v_cache": half(5, 16, 2, 8, 8)}, ValueError, "v_cache has shape [5, 16, 2, 8, 8]"),
    ("paged", caches(torch.bfloat16), TypeError, "k_cache has dtype torch.bfloat16"),
    ("paged", {"v_cache": Spec(E4M3, 5, 16, 2, 64)}, TypeError, "v_cache has dtype torch.float8_e4m3fn"),
    ("paged", caches(torch.uint8), TypeError, "cache_dtype is None"),
    ("paged", caches(torch.uint8) | {"cache_dtype": torch.int8}, TypeError, "cache_dtype is torch.int8"),
    ("paged", caches(E4M3) | {"cache_dtype": E5M2}, TypeError, "cache_dtype is torch.float8_e5m2"),
    ("paged", {"k_scale": single(1)}, ValueError, "k_scale was given for a torch.float16 cache"),
    ("paged", caches(E4M3) | {"k_scale": half(1)}, TypeError, "k_scale has dtype torch.float16"),
    ("paged", caches(E4M3) | {"v_scale": single(4)}, ValueError, "v_scale has shape [4]"),
    ("paged", {"block_table": single(3, 2)}, TypeError, "block_table has dtype torch.float32"),
    ("paged", {"block_table": index(2, 2)}, ValueError, "block_table has shape [2, 2]"),
    ("paged", {"block_table": index(3)}, ValueError, "block_table has shape [3]"),
    ("paged", {"key_ranges": single(3, 2)}, TypeError, "key_ranges has dtype torch.float32"),
    ("paged", {"key_ranges": index(3, 1, 2)}, ValueError, "key_ranges has shape [3, 1, 2]"),
    ("paged", {"draft_mask": index(3, 4)}, TypeError, "draft_mask has dtype torch.int32"),
    ("paged", {"draft_mask": mask(3, 65)}, ValueError, "draft_mask has shape [3, 65]"),
    ("paged", {"draft_mask": mask(3, 1, 4)}, ValueError, "draft_mask has shape [3, 1, 4]"),
    ("paged", {"draft_mask": mask(3, 4), "causal": False}, ValueError, "draft_mask was given with causal=False"),
    ("paged", {"draft_mask": mask(3, 4), "alibi_slopes": single(4)}, ValueError, "draft_mask was given with alibi"),
    ("paged", {"draft_mask": mask(3, 4), "q_positions": index(3)}, ValueError, "draft_mask was given with q_positions"),
    ("paged_into", {"out": single(3, 4, 64)}, TypeError, "out has dtype torch.float32"),
    ("paged_into", {"out": half(3, 256)}, ValueError, "out has shape [3, 256]"),
    ("paged_into", {"out": half(3, 4, 64, expanded=True)}, ValueError, "out has strides [0, 0, 0]"),
    ("paged_into", {"window_left": -5}, ValueError, "window_left is -5"),
    ("write_cache", {"v": None}, ValueError, "v is None"),
    ("write_cache", {"v_cache": None}, ValueError, "v_cache is None"),
    ("write_cache", {"k": index(3, 2, 64)}, TypeError, "k has dtype torch.int32"),
    ("write_cache", {"k": half(1, 3, 2, 64)}, ValueError, "k has shape [1, 3, 2, 64]"),
    ("write_cache", {"k": half(3, 4, 64)}, ValueError, "k has shape [3, 4, 64]"),
    ("write_cache", {"v": single(3, 2, 64)}, TypeError, "v has dtype torch.float32"),
    ("write_cache", {"v": half(2, 2, 64)}, ValueError, "v has shape [2, 2, 64]"),
    ("write_cache", caches(torch.float32), TypeError, "k_cache has dtype torch.float32"),
    ("write_cache", caches(torch.uint8), TypeError, "cache_dtype is None"),
    ("write_cache", {"k_cache": half(5, 16, 2, 64, expanded=True)}, ValueError, "k_cache has strides [0, 0, 0, 0]"),
    ("write_cache", {"v_cache": half(5, 16, 2, 64, expanded=True)}, ValueError, "v_cache has strides [0, 0, 0, 0]"),
    ("write_cache", {"v_cache": half(4, 16, 2, 64)}, ValueError, "v_cache has shape [4, 16, 2, 64]"),
    ("write_cache", {"v_scale": single(1)}, ValueError, "v_scale was given for a torch.float16 cache"),
    ("write_cache", {"slots": single(3)}, TypeError, "slots has dtype torch.float32"),
    ("write_cache", {"slots": index(4)}, ValueError, "slots has shape [4]"),
    ("merge", {"out_a": index(3, 4, 64)}, TypeError, "out_a has dtype torch.int32"),
    ("merge", {"out_a": half()}, ValueError, "out_a has shape []"),
    ("merge", {"out_b": single(3, 4, 64)}, TypeError, "out_b has dtype torch.float32"),
    ("merge", {"out_b": half(3, 4, 32)}, ValueError, "out_b has shape [3, 4, 32]"),
    ("merge", {"lse_a": half(3, 4)}, TypeError, "lse_a has dtype torch.float16"),
    ("merge", {"lse_b": single(4, 3)}, ValueError, "lse_b has shape [4, 3]"),
]


def make(specs, device):
    return {name: spec.make(device) if isinstance(spec, Spec) else spec for name, spec in specs.items()}


def refusal(op, arguments, error):
    with pytest.raises(error) as caught:
        getattr(attn_ops, op)(**arguments)
    return str(caught.value)


@pytest.mark.parametrize("op", GOOD)
def test_the_calls_that_the_bad_ones_start_from_are_good(op):
    real, fake = (getattr(attn_ops, op)(**make(GOOD[op], device)) for device in ("cpu", "meta"))
    torch.testing.assert_close(real, fake, check_device=False)


@pytest.mark.parametrize(("op", "changes", "error", "start"), BAD, ids=[f"{row[0]}: {row[3]}" for row in BAD])
def test_a_bad_argument_is_named(device, op, changes, error, start):
    specs = GOOD[op] | changes
    arguments = make(specs, device)
    tensors = [t for t in arguments.values() if isinstance(t, torch.Tensor)]
    before = [t.cpu().clone() for t in tensors]

    message = refusal(op, arguments, error)
    assert message.startswith(start)
    assert ", but " in message  # and then what is needed
    assert refusal(op, arguments, error) == message  # a refused call is not remembered as checked
    assert_same_bits(tensors, before)

    assert refusal(op, make(specs, "meta"), error) == message
    with FakeTensorMode():
        assert refusal(op, make(specs, "cpu"), error) == message


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("decode", "seq_lens"),
        ("paged", "block_table"),
        ("paged", "k_cache"),
        ("write_cache", "slots"),
        ("merge", "lse_b"),
    ],
)
def test_a_tensor_left_on_the_cpu_is_named(device, op, name):
    arguments = make(GOOD[op], device)
    message = refusal(op, arguments | {name: arguments[name].cpu()}, ValueError)
    assert message.startswith(f"{name} is on cpu")
    assert str(device) in message


def test_a_tensor_on_another_device_is_named():
    arguments = make(GOOD["decode"], "cpu") | {"seq_lens": index(5).make("meta")}
    assert refusal("decode", arguments, ValueError).startswith("seq_lens is on meta, but must be on q's device, cpu")


@pytest.mark.parametrize(("op", "option"), [("prefill", "draft_mask"), ("decode", "seq_ends"), ("paged", "dropout_p")])
def test_an_option_of_another_op_is_refused(op, option):
    assert option in refusal(op, make(GOOD[op], "cpu") | {option: None}, TypeError)

"""A wrong keyword or Python type, at the functions of `attn_ops`."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from support.traced_calls import assert_same, fresh_compiler, make_call  # noqa: F401

import attn_ops
from attn_ops._ops.schemas import ARGUMENT_TYPES

pytestmark = pytest.mark.each_torch

OPS = [op for op in ARGUMENT_TYPES if not op.startswith("_")]
WRONG = [
    ("prefill", {"is_causal": True}, "prefill has no option 'is_causal'. Use causal"),
    ("paged_with_lse", {"softmax_scale": 1.0}, "paged_with_lse has no option 'softmax_scale'. Use scale"),
    ("decode", {"window_size": (3, 0)}, "'window_size'. Use window_left and window_right"),
    ("paged_into", {"dropout_p": 0.1}, "'dropout_p'. dropout_p is for prefill"),
    ("prefill", {"k_descale": None}, "'k_descale'. k_scale is for decode and paged"),
    ("prefill", {"return_lse": True}, "The functions ending in _with_lse"),
    ("prefill", {"casual": True}, "'casual'. It takes q, k, v, cu_seqlens_q, cu_seqlens_k, scale, causal,"),
    ("prefill", {"scale": "1"}, "scale is '1', but must be a number or None"),
    ("prefill", {"scale": torch.ones(2)}, "scale is a tensor of shape [2], but must be a number or None"),
    ("prefill", {"softcap": None}, "softcap is None, but must be a number"),
    ("prefill", {"window_left": 3.0}, "window_left is 3.0, but must be an integer"),
    ("prefill", {"window_left": (3, 0)}, "window_left is of type tuple, but must be an integer"),
    ("prefill", {"causal": "no"}, "causal is 'no', but must be True or False"),
    ("prefill", {"backend": None}, "backend is None, but must be a string"),
    ("prefill", {"dropout_seed": 7}, "dropout_seed is 7, but must be a tensor or None"),
    ("paged", {"cache_dtype": "fp8"}, "cache_dtype is 'fp8', but must be a torch.dtype or None"),
    ("write_cache", {"k_scale": 1.0}, "k_scale is 1.0, but must be a tensor or None"),
]


@pytest.mark.parametrize(("op", "options", "message"), WRONG, ids=[message for *_, message in WRONG])
def test_a_wrong_option_is_named(op, options, message):
    for function in (getattr(attn_ops, op), partial(attn_ops.explain, op)):
        with pytest.raises(TypeError, match=re.escape(message)):
            function(*make_call(op, "cpu").args, **options)


def test_an_integer_past_64_bits_is_named():
    with pytest.raises(ValueError, match=f"window_left is {2**63}, but must fit in 64 bits"):
        attn_ops.prefill(*make_call("prefill", "cpu").args, window_left=2**63)


def test_explain_names_a_missing_argument():
    with pytest.raises(TypeError, match="decode is missing a required argument: 'k_cache'"):
        attn_ops.explain("decode", torch.zeros(1, 1, 8))


@pytest.mark.parametrize("op", OPS)
def test_anything_else_in_place_of_a_tensor_is_named(op):
    args = make_call(op, "cpu").args
    for i, (name, kind) in zip(range(len(args)), ARGUMENT_TYPES[op].items(), strict=False):
        for wrong in [[3], np.ones(3), 3] + [None] * (kind == "Tensor"):
            with pytest.raises(TypeError, match=f"^{name} is .*, but must be a tensor"):
                getattr(attn_ops, op)(*args[:i], wrong, *args[i + 1 :])


def test_dropout_mask_names_a_wrong_type():
    seed, shape = torch.tensor(1), (1, 1, 2, 2)
    for args, name in (((1, 0.1, shape), "seed"), ((seed, None, shape), "dropout_p"), ((seed, 0.1, 4), "shape")):
        with pytest.raises(TypeError, match=f"^{name} is"):
            attn_ops.dropout_mask(*args)


def test_compiling_gives_the_same_message():
    with pytest.raises(Exception, match=r"prefill has no option 'is_causal'\. Use causal"):
        torch.compile(attn_ops.prefill, backend="eager", fullgraph=True)(
            *make_call("prefill", "cpu").args, is_causal=True
        )


@pytest.mark.parametrize(
    "convert", [torch.tensor, np.array, lambda x: np.array(x)[()]], ids=["tensor", "array", "scalar"]
)
def test_what_converts_to_a_number_is_taken_and_is_not_blamed_for_other_errors(convert):
    (q, k, v), options = make_call("prefill", "cpu").args, {"scale": 0.25, "window_left": 3, "causal": False}
    converted = {name: convert(value) for name, value in options.items()}
    assert_same(attn_ops.prefill(q, k, v, **converted), attn_ops.prefill(q, k, v, **options))
    with pytest.raises(ValueError, match=r"^v has shape"):
        attn_ops.prefill(q, k, v[:1], **converted)


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize(
    ("op", "name"),
    [("prefill", "scale"), ("prefill_with_lse", "dropout_p"), ("paged", "softcap"), ("decode", "window_left")],
)
def test_a_number_that_requires_grad_is_refused(op, name):
    function, p = partial(getattr(attn_ops, op), *make_call(op, "cpu").args), torch.nn.Parameter(torch.tensor(0.25))
    refused = partial(pytest.raises, TypeError, match=f"^{name} is a tensor that requires grad")
    for value in (p, 2 * p):
        with refused():
            function(**{name: value})
    with refused():
        torch.func.jvp(lambda x: function(**{name: x}), (p.detach(),), (p.detach(),))
    with torch.no_grad():
        function(**{name: p})


def test_a_number_that_requires_grad_is_refused_in_compiled_code():
    args, p = make_call("prefill", "cpu").args, torch.nn.Parameter(torch.tensor(0.25))
    with pytest.raises(TypeError, match="scale is a tensor that requires grad"):
        torch.compile(lambda: attn_ops.prefill(*args, scale=2 * p), backend="eager")()


def test_through_torch_ops_pytorch_warns_of_the_lost_gradient():
    always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        with pytest.warns(UserWarning, match="requires_grad=True to a scalar"):
            torch.ops.attn.prefill(*make_call("prefill", "cpu").args, scale=torch.ones((), requires_grad=True))
    finally:
        torch.set_warn_always(always)

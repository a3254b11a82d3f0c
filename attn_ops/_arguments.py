"""Errors for a wrong keyword or Python type, which the dispatcher would report by printing the schema.

The dispatcher stays the judge of what converts, so these checks run only once a call has failed, or in torch.compile.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attn_ops._ops.schemas import ARGUMENT_TYPES
from attn_ops._ops.shortcut import NOT_TAKEN, take_shortcut
from attn_ops._options import OPTIONS

# Our word for each of other libraries'.
_OUR_WORDS = {
    their: ours
    for ours, theirs in {
        "causal": "is_causal",
        "scale": "softmax_scale sm_scale scaling",
        "window_left and window_right": "window window_size sliding_window",
        "window_left": "window_size_left",
        "window_right": "window_size_right",
        "softcap": "logits_soft_cap logit_cap attn_logit_softcapping",
        "sinks": "sink s_aux learnable_sink",
        "seq_starts": "cache_leftpad leftpad_k",
        "dropout_p": "dropout attention_dropout",
        "k_scale": "k_descale",
        "v_scale": "v_descale",
        "cache_dtype": "kv_cache_dtype",
        "cu_seqlens_q": "cu_seqlens cu_seq_q query_start_loc qo_indptr",
        "cu_seqlens_k": "cu_seq_k",
        "seq_lens": "cache_seqlens context_lens",
        "block_table": "block_tables page_table",
    }.items()
    for their in theirs.split()
}
_HINTS = {
    **dict.fromkeys(
        ("return_lse", "return_softmax_lse", "return_attn_probs"), "The functions ending in _with_lse give lse"
    ),
    **dict.fromkeys(("max_seqlen_q", "max_seqlen_k", "max_seqlen", "max_seq_len"), "No maximum length is needed"),
    "enable_gqa": "GQA follows from the numbers of heads",
    "out": "paged_into writes into a buffer",
}


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, (float, int)) or hasattr(value, "__float__") or hasattr(value, "__index__")


# For each type of a schema: what a value must be, and a test that passes at least all that the dispatcher converts.
_TYPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "Tensor": ("a tensor", lambda value: isinstance(value, Tensor) or hasattr(value, "__torch_function__")),
    "float": ("a number", _is_number),
    "SymInt": ("an integer", lambda value: not isinstance(value, float) and _is_number(value)),
    "bool": ("True or False", lambda value: value is None or _is_number(value) or hasattr(value, "__bool__")),
    "str": ("a string", lambda value: isinstance(value, (str, bytes))),
    "ScalarType": ("a torch.dtype", lambda value: isinstance(value, (torch.dtype, int))),
}
_NUMBERS = {name for name, option in OPTIONS.items() if option.type.rstrip("?") in ("float", "SymInt", "bool")}
_PLAIN = (float, int, bool, type(None))


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if value is None or isinstance(value, (float, int, str)):
        return repr(value)
    return f"of type {type(value).__name__}"


def check_type(name: str, value: Any, schema_type: str) -> None:
    optional = schema_type.endswith("?")
    needed, fits = _TYPES[schema_type.rstrip("?")]
    if not (optional and value is None) and not fits(value):
        raise TypeError(f"{name} is {_describe(value)}, but must be {needed}{' or None' * optional}") from None
    if schema_type == "SymInt" and type(value) is int and not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} is {value}, but must fit in 64 bits") from None


def _unknown_option(op: str, name: str) -> str:
    ours = _OUR_WORDS.get(name, name)
    if ours.split()[0] in ARGUMENT_TYPES[op]:
        hint = f"Use {ours}"
    elif ours in OPTIONS:
        hint = f"{ours} is for {' and '.join(OPTIONS[ours].ops)}"
    else:
        hint = _HINTS.get(name) or f"It takes {', '.join(ARGUMENT_TYPES[op])}"
    return f"{op} has no option {name!r}. {hint}"


def check_arguments(op: str, args: tuple, options: Mapping[str, Any]) -> None:
    types = ARGUMENT_TYPES[op]
    for name, value in (*zip(types, args, strict=False), *options.items()):
        if name not in types:
            raise TypeError(_unknown_option(op, name)) from None
        check_type(name, value, types[name])


def _refuse_derivative(name: str, value: Any) -> None:
    """The dispatcher turns a tensor into a number before any kernel can see it."""
    if not isinstance(value, Tensor):
        return
    if (value.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(value).tangent is not None:
        remedy = "Multiply q by it and pass scale=1.0, or detach it" if name == "scale" else "Detach it"
        raise TypeError(f"{name} is a tensor that requires grad, but must be a number, and gets no gradient. {remedy}")


_OVERLOADS = {op: getattr(torch.ops.attn, op).default for op in ARGUMENT_TYPES}


def call(op: str, args: tuple, options: Mapping[str, Any]) -> Any:
    if (results := take_shortcut(op, args, options)) is not NOT_TAKEN:
        return results
    for name in options:
        if name in _NUMBERS and type(options[name]) not in _PLAIN:
            _refuse_derivative(name, options[name])
    if torch.compiler.is_dynamo_compiling():  # which reports a failed op itself
        check_arguments(op, args, options)
        return _OVERLOADS[op](*args, **options)
    try:
        return _OVERLOADS[op](*args, **options)
    except (RuntimeError, AttributeError, TypeError, ValueError):  # None gets past the dispatcher as a tensor
        check_arguments(op, args, options)
        raise

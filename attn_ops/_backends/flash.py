"""Prefill through the user's own flash-attn: version 3 on Hopper if it can run the call, and otherwise version 2."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_ops._backends.support import Support
from attn_ops._problem import Fit, Problem

# Best first: the version, its module, and the module that lists what its build left out.
CANDIDATES = (
    (3, "flash_attn_interface", "flash_attn_config"),
    (3, "fa3_fwd_interface", "fa3_fwd_config"),
    (2, "flash_attn", None),
)
HOW_TO_INSTALL = "install it with: pip install --no-build-isolation 'attn-ops[flash]'"
MOST_SEQUENCES = 65535  # version 2 gives them a dimension of its grid


class Library(NamedTuple):
    version: int
    dense: Callable
    packed: Callable
    left_out: frozenset[str]  # such as FP16 or LOCAL


def _left_out(config: str | None) -> frozenset[str]:
    try:
        flags = import_module(config).CONFIG["build_flags"] if config else {}
    except ImportError:
        return frozenset()
    return frozenset(flag.partition("_DISABLE_")[2] for flag, is_set in flags.items() if is_set)


def _load(version: int, name: str, config: str | None) -> Library | str | None:
    """The library, or why it is of no use, or None if it is not there."""
    try:
        module = import_module(name)
        dense, packed = module.flash_attn_func, module.flash_attn_varlen_func
    except (ImportError, OSError, AttributeError) as error:  # most often a build for another PyTorch
        missing = isinstance(error, ModuleNotFoundError) and error.name == name
        return None if missing else f"{name} fails to load ({error})"
    if dense.__module__.startswith("attn_ops."):
        return f"{name} is attn_ops.compat's stand-in"
    if not {"softcap", "return_attn_probs"} <= signature(packed).parameters.keys():
        return f"{name} is too old"
    return Library(version, dense, packed, _left_out(config))


def _capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and torch.version.cuda else None


def _why_no_version(p: Problem) -> str | None:
    if (_capability(p.q.device) or (0, 0)) < (8, 0):
        return f"it needs tensors on an NVIDIA GPU of sm_80 or later, and q is on {p.q.device}"
    if p.q.dtype not in (torch.float16, torch.bfloat16):
        return f"it takes float16 and bfloat16, and q is {p.q.dtype}"
    if p.score_scale <= 0:
        return "it needs a positive scale"
    if p.batch > MOST_SEQUENCES:
        return f"it takes at most {MOST_SEQUENCES} sequences"
    if not p.packed and p.max_q_len > p.capacity and p.reach_right != 0 and max(p.window_left, p.reach_right) >= 0:
        return "it bounds a window by the number of keys, which is wrong for more queries than keys unless causal"
    return None


def _why_not(library: Library, p: Problem) -> str | None:
    if library.version == 3 and _capability(p.q.device) != (9, 0):
        return "needs a Hopper GPU"
    if library.version == 3 and p.alibi_slopes is not None:
        return "has no alibi_slopes"
    unequal = library.version == 3 and (p.dim, p.v_dim) == (192, 128)
    if not unequal and (p.dim != p.v_dim or p.dim > 256 or p.dim % 8):
        return f"does not take the head sizes (D/Dv) {p.dim}/{p.v_dim}"
    needs = {
        "FP16": p.q.dtype == torch.float16,
        "LOCAL": p.window_left >= 0 or p.reach_right > 0,
        "SOFTCAP": p.softcap > 0,
        "VARLEN": p.packed,
        "HDIMDIFF192": unequal,
        f"HDIM{min(size for size in (64, 96, 128, 192, 256) if size >= p.dim)}": True,
    }
    if missing := [feature for feature, needed in needs.items() if needed and feature in library.left_out]:
        return f"was built with DISABLE_{missing[0]}"
    return None


def _choose(p: Problem) -> Library | str:
    """The library that runs the call, or the reason that none does."""
    if p.op != "prefill":
        return f"it serves only prefill, and this is {p.op}"
    found = [_load(*candidate) for candidate in CANDIDATES]
    libraries = [library for library in found if isinstance(library, Library)]
    reasons = [reason for reason in found if isinstance(reason, str)]
    if not libraries:
        return "; ".join([*(reasons or ["flash-attn is not installed"]), HOW_TO_INSTALL])
    if reason := _why_no_version(p):
        return reason
    for library in libraries:
        if not (reason := _why_not(library, p)):
            return library
        reasons.append(f"version {library.version} {reason}")
    return "; ".join(reasons)


def _aligned(t: Tensor) -> Tensor:
    """The kernels load 16 bytes at a time, and don't check that they can."""
    fits = t.stride(-1) == 1 and t.data_ptr() % 16 == 0 and all(n and n % 8 == 0 for n in t.stride()[:-1])
    return t if fits else t.clone(memory_format=torch.contiguous_format)


def _move_faults_to_keys(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """A hidden value is multiplied by 0, so its NaN spreads. A NaN key spoils only the rows that see it."""
    faulty = ~v.isfinite().all(-1, keepdim=True)
    return k.masked_fill(faulty, torch.nan), v.masked_fill(faulty, 0)


def _safe_offsets(offsets: Tensor, total: int) -> Tensor:
    """Rising and inside the tensor, whatever they were."""
    return offsets.clamp(0, total).cummax(0).values.int()


def _options(p: Problem, most_keys: int) -> dict[str, Any]:
    left, right = (min(bound, 2**30) for bound in (p.window_left, p.reach_right))
    options: dict[str, Any] = {"softmax_scale": p.score_scale, "softcap": p.softcap, "return_attn_probs": True}
    if p.alibi_slopes is not None:
        options["alibi_slopes"] = p.alibi_slopes.clone(memory_format=torch.contiguous_format)
        # The plain causal kernel adds slope * j, which shifts lse. A window that hides nothing gets another kernel.
        if right == 0 and not 0 <= left < most_keys:
            left = most_keys - 1
    return options | {"causal": right == 0, "window_size": (left, right)}


@torch.no_grad()
def _launch(library: Library, p: Problem, out: Tensor, lse: Tensor | None) -> None:
    k, v = p.k, p.v
    # Whole blocks of values are read: those behind a window, and in version 3 the start of the next sequence.
    if p.window_left >= 0 or (p.packed and library.version == 3):
        k, v = _move_faults_to_keys(k, v)
    q, k, v = map(_aligned, (p.q, k, v))

    outside = None
    if p.cu_seqlens_q is None or p.cu_seqlens_k is None:
        their_out, their_lse, *_ = library.dense(q, k, v, **_options(p, p.capacity))
        out.copy_(their_out)
    else:
        offsets = _safe_offsets(p.cu_seqlens_q, p.tokens), _safe_offsets(p.cu_seqlens_k, p.capacity)
        # The totals stand in for the longest lengths, which are on the device. Version 2 takes a longest of 1 to mean
        # that every sequence has one query, and cuts a window down to the most keys, so that must cover the queries.
        most_queries, most_keys = max(p.tokens, 2), max(p.tokens, p.capacity)
        their_out, their_lse, *_ = library.packed(q, k, v, *offsets, most_queries, most_keys, **_options(p, most_keys))
        rows = torch.arange(p.tokens, device=q.device)[:, None]
        outside = (rows < offsets[0][0]) | (rows >= offsets[0][-1])  # [T, 1]: flash-attn leaves these unwritten
        torch.where(outside[..., None], their_out.new_zeros(()), their_out, out=out)

    if lse is not None:
        # Theirs has heads first, and is an infinity of either sign both for an empty row and for a row of NaN.
        their_lse = their_lse.transpose(-1, -2)
        empty = their_lse.isinf() if outside is None else their_lse.isinf() | outside
        lse.copy_(their_lse).masked_fill_(empty, -torch.inf).masked_fill_(out[..., 0].isnan(), torch.nan)


def _decline(p: Problem) -> str | None:
    choice = _choose(p)
    return choice if isinstance(choice, str) else None


def _prepare(p: Problem) -> Fit:
    choice = _choose(p)
    assert isinstance(choice, Library), choice
    return lambda p: partial(_launch, choice)


# Its dropout cannot follow `dropout_seed`, and it divides its work by the batch, so it is not `batch_invariant`.
_FEATURES = {"scale", "causal", "window_left", "window_right", "softcap", "alibi_slopes", "dropout_seed"}
KERNELS = {"attention": Support(_FEATURES, _prepare, _decline)}

"""What a backend declares about its kernels."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from attn_ops._calls import Call


def _no_reason(call: Call) -> None:
    return None


def unsupported(call: Call, features: Collection[str]) -> str | None:
    """Why kernels with these features cannot run the call, if it uses any other."""
    others = [name for name in call.features() if name not in features]
    return f"it does not support {', '.join(others)}" if others else None


class Support(NamedTuple):
    """A backend's kernels for one kind of call. Each function takes a call that has passed its checks.

    For attention that is the call's outline.
    """

    features: Collection[str]  # a call that uses any other is declined
    prepare: Callable[[Any], Callable]  # compiles and loads. It gives a `Fit` for attention, and otherwise a launch
    decline: Callable[[Any], str | None] = _no_reason  # any further reason that they cannot run it
    slow_because: Callable[[Any], str | None] = _no_reason  # why `auto` prefers Triton, where that can run it

"""A repeated attention call, run from its tensors' addresses alone.

In a model the host's caches are cold at each layer, so there a call costs what code it touches. This way it is not
lowered, and touches little but the allocator and the driver.
"""

from collections.abc import Callable, Mapping
from itertools import count
from operator import itemgetter
from typing import Any

from torch import Tensor

from attn_ops._calls import Call
from attn_ops._ops.environment import none_is_set
from attn_ops._ops.values import values_are_checked
from attn_ops._problem import AddressLaunch, Problem

ByAddress = Callable[[list[int]], Tensor | None]

_has_usual_settings = none_is_set("ATTN_OPS_BACKEND", "ATTN_OPS_CHECK")


def _places(lower: Callable[..., Call], args: tuple, options: Mapping[str, Any]) -> dict[str, Any]:
    """The problem's arguments, with each tensor as its place among the op's tensors."""
    places = count()
    values = [next(places) if isinstance(value, Tensor) else value for value in (*args, *options.values())]
    return vars(lower(*values[: len(args)], **dict(zip(options, values[len(args) :], strict=True))))


def attend_by_address(
    lower: Callable[..., Call], args: tuple, options: Mapping[str, Any], p: Call, prepared: Any
) -> ByAddress | None:
    """If the call needs no more: a function of the addresses that gives the output, or None once a setting differs."""
    if not isinstance(p, Problem) or p.with_lse or p.out is not None or p.dropout_p:
        return None
    launch, new_out, _ = prepared
    if not isinstance(launch, AddressLaunch) or values_are_checked(p.q) or not _has_usual_settings():
        return None
    inputs, start = itemgetter(*map(_places(lower, args, options).get, launch.inputs)), launch.start
    shares_memory = p.k.data_ptr() == p.v.data_ptr()

    def attend(addresses: list[int]) -> Tensor | None:
        if (addresses[1] == addresses[2]) is not shares_memory or not _has_usual_settings():
            return None
        out = new_out()
        start(*inputs(addresses), out.data_ptr(), 0)
        return out

    return attend

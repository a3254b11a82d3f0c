"""A small step of inference is bound by the host, so its first layer leaves the others all but the op's call."""

from operator import itemgetter
from types import NoneType
from typing import Any

from torch import Tensor

import attn_ops
from attn_ops._torch_private import (
    count_dispatch_modes,
    forward_ad_level,
    ops_are_rerouted,
    tensor_guard,
    untracked_view,
)

_heads_after_tokens = itemgetter(0, 2, 1, 3)


def needs_no_tracking(*tensors: Tensor) -> bool:
    """Whether nothing would miss the ops that make their views."""
    are_plain = all(type(t) is Tensor and not t.requires_grad for t in tensors)
    return are_plain and not ops_are_rerouted() and forward_ad_level() < 0


class Step:
    """One layer's attention, for tensors `[B, heads, S, D]` that need no tracking. It holds none of them."""

    __slots__ = ("are_alike", "layouts", "options", "settings")

    def __init__(self, tensors: tuple[Tensor, Tensor, Tensor], settings: tuple, options: dict[str, Any]) -> None:
        self.are_alike, self.settings, self.options = tensor_guard(tensors), settings, options
        self.layouts = [_heads_after_tokens(each) for t in tensors for each in (t.shape, t.stride())]

    def __reduce__(self) -> tuple:
        return NoneType, ()  # a guard cannot be pickled, so a copy of the mask starts without a step

    def fits(self, query: Tensor, key: Tensor, value: Tensor, settings: tuple) -> bool:
        is_watched = count_dispatch_modes() or forward_ad_level() >= 0  # the guard sees to the rest
        return not is_watched and settings == self.settings and self.are_alike(query, key, value)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        q_shape, q_strides, k_shape, k_strides, v_shape, v_strides = self.layouts
        return attn_ops.prefill(
            untracked_view(query, q_shape, q_strides),
            untracked_view(key, k_shape, k_strides),
            untracked_view(value, v_shape, v_strides),
            **(self.options if sinks is None else self.options | {"sinks": sinks}),
        )

"""Tells that a call's arguments are like an earlier one's, in a fraction of the time that a signature takes."""

from collections.abc import Callable, Container, Mapping
from itertools import compress
from math import gcd
from operator import itemgetter
from typing import Any

from torch import Tensor

from attn_ops._torch_private import tensor_guard

Guard = Callable[[tuple, Mapping[str, Any]], list[int] | None]


def are_aligned(*values: Any) -> bool:
    """Only such tensors pass a guard, so only such may make one."""
    return not any(t.data_ptr() % 16 for t in values if isinstance(t, Tensor))


def make_guard(args: tuple, options: Mapping[str, Any], growing: Container[int] = (), axis: int = 0) -> Guard:
    """It gives the tensors' addresses, if the arguments have the types, dispatch keys and signature of these.

    The `growing` ones, by their places among the tensors, are compared as `tensor_guard` says. It holds no tensor.
    """
    names, values = [*options], (*args, *options.values())
    is_other = [not isinstance(value, Tensor) for value in values]
    tensors_of = itemgetter(*(at for at, other in enumerate(is_other) if not other))
    others, are_alike = [*compress(values, is_other)], tensor_guard(tensors_of(values), growing, axis)
    types, address = [*map(type, values)], Tensor.data_ptr

    def guard(args: tuple, options: Mapping[str, Any]) -> list[int] | None:
        values = (*args, *options.values())
        if [*map(type, values)] != types or [*options] != names or [*compress(values, is_other)] != others:
            return None
        tensors = tensors_of(values)
        if not are_alike(*tensors):
            return None
        addresses = [*map(address, tensors)]
        return None if gcd(*addresses) % 16 else addresses

    return guard

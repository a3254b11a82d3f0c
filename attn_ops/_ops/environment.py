"""Environment variables, which every call reads anew."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any


def reader(name: str) -> Callable[[], str | None]:
    """`os.environ.get` takes a microsecond to find that a variable is unset, so this asks the dict behind it first."""
    environ: Any = os.environ
    variables, key = environ._data, environ.encodekey(name)
    return lambda: environ.get(name) if key in variables else None


def none_is_set(*names: str) -> Callable[[], bool]:
    environ: Any = os.environ
    return partial(environ._data.keys().isdisjoint, [*map(environ.encodekey, names)])

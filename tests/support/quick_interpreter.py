"""Spares Triton's interpreter the work that takes most of its time, and that changes no result."""

from dataclasses import replace
from functools import cache

from triton.runtime import interpreter

# It works out overflow checks that only a debug build asserts.
builder = interpreter.interpreter_builder
builder.options = replace(builder.options, sanitize_overflow=False)

# At each call of a device function it patches the whole language again, as that function's module sees it. Nothing
# undoes that before the launch ends.
patched_modules = set()
launch = interpreter.GridExecutor.__call__


def launch_afresh(self, *args, **options):
    patched_modules.clear()
    return launch(self, *args, **options)


def call(self, *args, **options):
    if self.fn.__module__ not in patched_modules:
        patched_modules.add(self.fn.__module__)
        interpreter._patch_lang(self.fn)
    return self.rewrite()(*args, **options)


interpreter.GridExecutor.__call__ = launch_afresh
interpreter.InterpretedFunction.__call__ = call

# It builds a table of every dtype for each value that it makes.
numpy_dtype = interpreter._get_np_dtype
known_dtype = cache(numpy_dtype)
interpreter._get_np_dtype = lambda dtype: numpy_dtype(dtype) if dtype.scalar.is_ptr() else known_dtype(dtype.scalar)

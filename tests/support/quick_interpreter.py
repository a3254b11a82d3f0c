"""Spares Triton's interpreter the work that takes most of its time, and that changes no result."""

from dataclasses import replace
from functools import cache

import triton
from triton.runtime import interpreter

# It works out overflow checks that only a debug build asserts.
builder = interpreter.interpreter_builder
builder.options = replace(builder.options, sanitize_overflow=False)

# This release patches the whole language again at each call of a device function, and never undoes it.
if triton.__version__.startswith("3.6."):
    patch_once = cache(interpreter._patch_lang)

    def call(self, *args, **options):
        patch_once(self.fn)
        return self.rewrite()(*args, **options)

    interpreter.InterpretedFunction.__call__ = call

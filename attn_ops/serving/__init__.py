"""What a server needs around the ops: a paged cache, CUDA graphs of its steps, and kernels built in advance."""

from attn_ops.serving._cache import PagedKVCache
from attn_ops.serving._graphs import DecodeGraphs
from attn_ops.serving._kernels import compile_kernels
from attn_ops.serving._pages import OutOfPagesError
from attn_ops.serving._prefixes import SharedPrefixes
from attn_ops.serving._step import Step

__all__ = ["DecodeGraphs", "OutOfPagesError", "PagedKVCache", "SharedPrefixes", "Step", "compile_kernels"]

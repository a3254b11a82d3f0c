"""How TMA sees q, k and v: the boxes that one copy brings, in panels of 64 columns."""

from math import prod
from typing import NamedTuple

from torch import Tensor

from attn_ops._problem import Problem, key_strides


class TensorMap(NamedTuple):
    """Innermost dimension first. Elements are 16-bit; strides are in bytes and leave out the innermost."""

    tensor: str  # the problem's
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


def _tensor_map(tensor: str, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> TensorMap:
    """The stride of a dimension of size 1 may be anything, which the driver would refuse."""
    if 1 in sizes:
        strides = tuple([stride if size > 1 else 16 for stride, size in zip(strides, sizes[1:], strict=True)])
    return TensorMap(tensor, sizes, strides, box)


def page_octets(cache: Tensor) -> int:
    """The page stride in runs of 8 keys, or 0 if such runs do not lie evenly across the whole cache."""
    strides = key_strides(cache)
    octets, rest = divmod(strides.page, 8 * strides.token) if strides.token else (0, 0)
    return 0 if rest or octets * cache.shape[0] + cache.shape[1] >= 2**31 else octets


def query_map(p: Problem, heads: int, tokens: int) -> TensorMap:
    seq, token, head, _ = p.token_strides(p.q)
    *rows, all_heads, dim = p.q.shape
    sizes = (dim, all_heads, p.max_q_len, 1 if p.packed else rows[0])
    return _tensor_map("q", sizes, (2 * head, 2 * token, 2 * seq), (64, heads, tokens, 1))


def key_map(p: Problem, tensor: str, keys: int, interleaved: bool) -> TensorMap:
    """An `interleaved` box holds all the panels of its keys, 8 keys at a time."""
    cache = getattr(p, tensor)
    shape, strides, size = cache.shape, cache.stride(), cache.itemsize
    pages, page_size, kv_heads, *row = (1, *shape) if len(shape) == 3 else shape
    page, token, head = (0, *strides[:2]) if len(shape) == 3 else strides[:3]
    dim, token, head = prod(row) * size // 2, token * size, head * size  # fp8 goes as 16-bit pairs
    if not interleaved:
        return _tensor_map(tensor, (dim, page_size, kv_heads, pages), (token, head, page * size), (64, keys, 1, 1))
    sizes = (64, 8, dim // 64, (pages - 1) * page_octets(cache) + page_size // 8, kv_heads)
    return _tensor_map(tensor, sizes, (token, 128, 8 * token, head), (64, 8, dim // 64, keys // 8, 1))

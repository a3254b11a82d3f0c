"""How TMA sees q, k and v: the boxes that one copy brings, in panels of 64 columns."""

from typing import NamedTuple

from torch import Tensor

from attn_ops._problem import KeyStrides, Problem, key_dim, key_strides


class TensorMap(NamedTuple):
    """Innermost dimension first. Elements are 16-bit; strides are in bytes and leave out the innermost."""

    tensor: str  # the problem's
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


def _tensor_map(tensor: str, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> TensorMap:
    """Strides are in elements here. That of a dimension of size 1 may be anything, which the driver would refuse."""
    return TensorMap(
        tensor, sizes, tuple(2 * n if size > 1 else 16 for n, size in zip(strides, sizes[1:], strict=True)), box
    )


def page_octets(cache: Tensor) -> int:
    """The page stride in runs of 8 keys, or 0 if such runs do not lie evenly across the whole cache."""
    strides = key_strides(cache)
    octets, rest = divmod(strides.page, 8 * strides.token) if strides.token else (0, 0)
    return 0 if rest or octets * cache.shape[0] + cache.shape[1] >= 2**31 else octets


def query_map(p: Problem, heads: int, tokens: int) -> TensorMap:
    seq, token, head, _ = p.token_strides(p.q)
    sizes = (p.dim, p.heads, p.max_q_len, 1 if p.packed else p.batch)
    return _tensor_map("q", sizes, (head, token, seq), (64, heads, tokens, 1))


def key_map(p: Problem, tensor: str, keys: int, interleaved: bool) -> TensorMap:
    """An `interleaved` box holds all the panels of its keys, 8 keys at a time."""
    cache = getattr(p, tensor)
    pairs = 2 // cache.element_size()  # fp8 goes as 16-bit pairs
    dim, strides = key_dim(cache) // pairs, KeyStrides(*(n // pairs for n in key_strides(cache)))
    if not interleaved:
        sizes = (dim, p.page_size, p.kv_heads, p.pages)
        return _tensor_map(tensor, sizes, (strides.token, strides.head, strides.page), (64, keys, 1, 1))
    octets = (p.pages - 1) * page_octets(cache) + p.page_size // 8
    return _tensor_map(
        tensor,
        (64, 8, dim // 64, octets, p.kv_heads),
        (strides.token, 64, 8 * strides.token, strides.head),
        (64, 8, dim // 64, keys // 8, 1),
    )

"""The calls that store keys and values in a cache."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from attn_ops._calls import describe, features_of


class Write:
    """What the calls that store keys and values have in common."""

    backend = "auto"

    k: Tensor
    v: Tensor | None
    k_cache: Tensor
    v_cache: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    cache_dtype: torch.dtype | None

    def signature(self) -> Hashable:
        return tuple(describe(self.__dict__.values()))

    def features(self) -> list[str]:
        return features_of(vars(self), self.stored_dtype)

    @property
    def lead(self) -> Tensor:
        return self.k

    @property
    def caches(self) -> tuple[Tensor, ...]:
        return (self.k_cache,) if self.v_cache is None else (self.k_cache, self.v_cache)

    @property
    def kv_heads(self) -> int:
        return self.k_cache.shape[2]

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.cache_dtype or self.k_cache.dtype


@dataclass
class CacheWrite(Write):
    """`write_cache`'s arguments, in its order."""

    kind = "write_cache"

    k: Tensor
    v: Tensor | None
    k_cache: Tensor
    v_cache: Tensor | None
    slots: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    cache_dtype: torch.dtype | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.slots.numel() and self.k_cache.numel())

    def row_strides(self, t: Tensor) -> tuple[int, ...]:
        return (0, *t.stride())


@dataclass
class Append(Write):
    """`append`'s arguments, in its order. The properties are meaningful once `check_append` has passed."""

    kind = "append"

    q: Tensor | None
    k: Tensor
    v: Tensor | None
    k_cache: Tensor
    v_cache: Tensor | None
    cos: Tensor | None = None
    sin: Tensor | None = None
    slots: Tensor | None = None
    positions: Tensor | None = None
    seq_lens: Tensor | None = None
    block_table: Tensor | None = None
    cu_seqlens: Tensor | None = None
    interleaved: bool = False
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    cache_dtype: torch.dtype | None = None

    @property
    def is_empty(self) -> bool:
        return 0 in (self.tokens, self.k_cache.numel(), self.capacity) or (self.slots is None and not self.batch)

    @property
    def tokens(self) -> int:
        return self.k.shape[0] * (self.k.shape[1] if self.k.ndim == 4 else 1)

    @property
    def batch(self) -> int:
        """0 with slots."""
        return 0 if self.seq_lens is None else self.seq_lens.shape[0]

    @property
    def is_dense(self) -> bool:
        """Whether k's first dimension counts sequences, and not tokens."""
        return self.slots is None and self.cu_seqlens is None

    @property
    def tokens_each(self) -> int:
        """Of a dense call's sequences; otherwise all tokens."""
        return self.k.shape[1] if self.k.ndim == 4 else 1 if self.is_dense else self.k.shape[0]

    @property
    def capacity(self) -> int:
        return self.k_cache.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])

    def row_strides(self, t: Tensor) -> tuple[int, ...]:
        """(sequence, token, head, column) strides of q, k or v."""
        return t.stride() if t.ndim == 4 else (t.stride(0), 0, *t.stride()[1:]) if self.is_dense else (0, *t.stride())


WriteLaunch = Callable[[CacheWrite], None]
AppendLaunch = Callable[[Append, Tensor, Tensor], None]  # (append, rotated q, new lengths); both are contiguous

"""The description of one workload, and how much work it is."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import torch

MLA_VALUE_DIM = 512


@dataclass(frozen=True)
class Case:
    name: str  # family/label
    kind: Literal["prefill", "decode", "mixed"]  # packed keys; pages and one query a sequence; pages and any number
    q_lens: tuple[int, ...]
    k_lens: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page_size: int = 16
    dtype: torch.dtype = torch.bfloat16
    fp8: bool = False  # an e4m3 cache
    mla: bool = False  # the values are the first 512 elements of the keys
    causal: bool = True
    window_left: int = -1
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    batch_invariant: bool = False
    # Another way to hand the same work to attn_ops. The peers' calls don't change.
    form: Literal["usual", "dense", "packed", "wide-table", "contiguous", "x-packed", "tree"] = "usual"
    baseline: "Case | None" = None  # if given, attn_ops is compared with itself on that case, and not with the peers

    @property
    def batch(self) -> int:
        return len(self.q_lens)

    @property
    def uniform(self) -> bool:
        return len(set(zip(self.q_lens, self.k_lens, strict=True))) == 1

    @property
    def family(self) -> str:
        return self.name.partition("/")[0]

    @property
    def value_dim(self) -> int:
        return MLA_VALUE_DIM if self.mla else self.dim

    @property
    def flops(self) -> int:
        """Two products, of a multiply and an add each, for every query and each key that it sees."""
        pairs = 0
        for q_len, k_len in zip(self.q_lens, self.k_lens, strict=True):
            for position in range(k_len - q_len, k_len):
                pairs += (position + 1 if self.causal else k_len) - self._first_key(position)
        return 2 * self.heads * (self.dim + self.value_dim) * pairs

    @property
    def bytes_moved(self) -> int:
        """Queries, and the keys and values that any of them sees, read once, and the output written once."""
        lengths = zip(self.q_lens, self.k_lens, strict=True)
        keys = sum(k_len - self._first_key(k_len - q_len) for q_len, k_len in lengths)
        both_dims = self.dim + self.value_dim
        cached = keys * self.kv_heads * (self.dim if self.mla else both_dims)
        return cached * (1 if self.fp8 else self.dtype.itemsize) + (
            sum(self.q_lens) * self.heads * both_dims * self.dtype.itemsize
        )

    def describe(self) -> str:
        """For a case whose name doesn't give its shape."""
        cache = f"pages of {self.page_size}" + ", fp8" * self.fp8
        queries = " + ".join(f"{count}x{q_len}" for q_len, count in Counter(self.q_lens).items())
        return f"h{self.heads}:{self.kv_heads} d{self.dim}, {cache}; {queries} queries on up to {max(self.k_lens)} keys"

    def _first_key(self, position: int) -> int:
        return max(0, position - self.window_left) if self.window_left >= 0 else 0

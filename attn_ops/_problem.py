"""The description of an attention call.

Every attention op lowers to the same three questions: where a sequence's queries are, where its keys are, and which
keys a row sees. Dense keys and contiguous caches are paged caches with one page a sequence; packed keys are one
shared page.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attn_ops._calls import describe, features_of
from attn_ops._options import Options

OpName = Literal["prefill", "decode", "paged"]


class KeyStrides(NamedTuple):
    """In elements. Element d of a key lies at `d // chunk_size * chunk + d % chunk_size * dim`."""

    page: int
    token: int
    head: int
    chunk: int
    dim: int
    chunk_size: int


def key_strides(keys: Tensor) -> KeyStrides:
    """For packed `[Tk, Hk, D]`, paged `[pages, page_size, Hk, D]` or x-packed `[pages, page_size, Hk, D/x, x]`."""
    if keys.ndim == 5:
        page, token, head, chunk, dim = keys.stride()
    else:
        page, token, head, dim = (0, *keys.stride())[-4:]
        chunk = 0
    return KeyStrides(page, token, head, chunk, dim, chunk_size=keys.shape[-1])


def key_dim(keys: Tensor) -> int:
    return keys.shape[3] * keys.shape[4] if keys.ndim == 5 else keys.shape[-1]


def lse_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Problem(Options):
    """An attention call's arguments, as given. The properties are meaningful once `check_attention` has passed."""

    kind = "attention"

    op: OpName
    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    block_table: Tensor | None = None
    seq_lens: Tensor | None = None
    out: Tensor | None = None  # the caller's buffer, with any strides; without one the output is new and contiguous
    with_lse: bool = False

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.__dict__ = arguments  # the rest are the class's defaults, so an option costs only the calls that use it

    def replace(self, **changes: Any) -> "Problem":
        return Problem(vars(self) | changes)

    def signature(self) -> tuple:
        arguments = self.__dict__
        return ((*arguments,), *describe(arguments.values()))

    def features(self) -> list[str]:
        return features_of(vars(self), self.stored_dtype)

    def tensors(self) -> dict[str, Tensor]:
        return {name: t for name, t in vars(self).items() if isinstance(t, Tensor)}

    @property
    def lead(self) -> Tensor:
        return self.q

    @property
    def is_empty(self) -> bool:
        return 0 in (self.tokens, self.batch, self.pages, self.capacity)

    # Queries

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def max_q_len(self) -> int:
        """Every sequence's query count; when packed, the count of all tokens, which only bounds each one's."""
        shape = self.q.shape
        return shape[0] if self.cu_seqlens_q is not None else shape[1] if len(shape) == 4 else 1

    @property
    def tokens(self) -> int:
        return self.max_q_len if self.packed else self.batch * self.max_q_len

    @property
    def heads(self) -> int:
        return self.q.shape[-2]

    @property
    def dim(self) -> int:
        return self.q.shape[-1]

    @property
    def out_shape(self) -> tuple[int, ...]:
        *rows, _ = self.q.shape  # slicing a shape is slower
        return (*rows, self.v_dim)

    def token_strides(self, t: Tensor) -> tuple[int, ...]:
        """(sequence, token, ...) strides of a tensor whose leading dimensions are q's: q, out, lse or a mask."""
        if self.cu_seqlens_q is not None:
            return (0, *t.stride())
        return t.stride() if self.q.ndim == 4 else (t.stride(0), 0, *t.stride()[1:])

    # Keys

    @property
    def kv_heads(self) -> int:
        return self.v.shape[-2]

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def v_dim(self) -> int:
        return self.v.shape[-1]

    @property
    def pages(self) -> int:
        return self.v.shape[0] if self.v.ndim == 4 else 1

    @property
    def page_size(self) -> int:
        return self.v.shape[-3]

    @property
    def capacity(self) -> int:
        """The most keys that one sequence can have."""
        return self.page_size * (1 if self.block_table is None else self.block_table.shape[1])

    @property
    def is_latent(self) -> bool:
        """Whether each value is the first elements of its key, in the same memory."""
        steps = zip(self.v.shape[:-1], self.v.stride(), self.k.stride(), strict=False)
        same_rows = self.k.data_ptr() == self.v.data_ptr() and all(size == 1 or v == k for size, v, k in steps)
        return same_rows and self.v.stride(-1) == self.k.stride(-1)

    @property
    def stored_dtype(self) -> torch.dtype:
        """What the bytes of k and v mean."""
        return self.cache_dtype or self.k.dtype

    # Scores

    @property
    def score_scale(self) -> float:
        return self.dim**-0.5 if self.scale is None else self.scale

    @property
    def reach_right(self) -> int:
        """How far past its own position a row sees, causality included; -1 for no bound."""
        return 0 if self.causal else self.window_right

    @property
    def broadcast_mask(self) -> Tensor:
        """A given `attn_mask` as a view `[B, H, Sq, Sk]` with size 1 wherever it is broadcast, by size or by stride."""
        assert self.attn_mask is not None
        mask = self.attn_mask[(None,) * (4 - self.attn_mask.ndim)]
        return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def prefill_problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    **options: Any,
) -> Problem:
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    if cu_seqlens_k is not None:  # each argument makes the signature longer
        options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return Problem({"op": "prefill", "q": q, "k": k, "v": v, **options})


def decode_problem(q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, **options: Any) -> Problem:
    return Problem({"op": "decode", "q": q, "k": k_cache, "v": v_cache, "seq_lens": seq_lens, **options})


def paged_problem(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    **options: Any,
) -> Problem:
    if cu_seqlens_q is not None:
        options["cu_seqlens_q"] = cu_seqlens_q
    return Problem(
        {"op": "paged", "q": q, "k": k_cache, "v": v_cache, "block_table": block_table, "seq_lens": seq_lens, **options}
    )


def paged_into_problem(out: Tensor, *args: Any, **options: Any) -> Problem:
    return paged_problem(*args, out=out, **options)


LOWERINGS: dict[str, Callable[..., Problem]] = {
    "prefill": prefill_problem,
    "decode": decode_problem,
    "paged": paged_problem,
}


@dataclass(eq=False, slots=True)
class AddressLaunch:
    """A launch that reads nothing from a call but addresses. `start` takes those of `inputs`, then out's and lse's."""

    inputs: tuple[str, ...]
    start: Callable[..., None]

    def __call__(self, p: Problem, out: Tensor, lse: Tensor | None) -> None:
        addresses = map(Tensor.data_ptr, map(p.__dict__.__getitem__, self.inputs))
        self.start(*addresses, out.data_ptr(), 0 if lse is None else lse.data_ptr())


# What a backend prepares for a signature. A launch outlives its call, so it must hold no tensor.
Launch = Callable[[Problem, Tensor, Tensor | None], None]  # (problem, out, lse); lse is contiguous
Fit = Callable[[Problem], Launch]  # what is prepared for an outline: it gives each of its signatures a launch

"""What every contender is given, and what it gives back."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from llama_model import Llama
from torch import Tensor

import attn_ops

PAGE_SIZE = 16
# A static cache for 64 x 8k tokens and 32 layers would take 69 GB, so layer i uses buffer i % 4. Even at batch 1,
# the other three buffers and four layers' weights pass through L2 between two reads of one.
CACHE_BUFFERS = 4

Caches = Sequence[tuple[Tensor, Tensor]]  # each [pages, page_size, Hk, D]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # (q, k_cache, v_cache) -> q's shape


class Runner(NamedTuple):
    reset: Callable[[], object]  # back to before the first step; not timed
    step: Callable[[int], Tensor]  # the step's number -> logits [B, vocabulary]
    form: str = ""  # which of its kernels it runs, where it had a choice


class Workload:
    """Sequences that hold `lengths` tokens, and gain `counts` in each step.

    The `tokens` `[steps, T]` that they gain are fixed, so that logits can be compared. A prompt is one step of one
    empty sequence.
    """

    def __init__(self, model: Llama, lengths: list[int], counts: list[int], steps: int) -> None:
        self.model, self.config, self.device, self.dtype = model, model.config, model.device, model.norm.weight.dtype
        self.lengths, self.counts, self.is_prompt = lengths, counts, lengths == [0]
        self.tokens = torch.randint(self.config.vocabulary, (steps, sum(counts)), device=self.device)
        self.page_counts = [-(-(n + steps * count) // PAGE_SIZE) for n, count in zip(lengths, counts, strict=True)]
        self.capacity = max(self.page_counts) * PAGE_SIZE
        self.history = [(k.normal_(), v.normal_()) for k, v in self.new_caches(sum(lengths))]
        self.cos, self.sin = model.rotary_tables(self.capacity)
        self.offsets = self.ints(accumulate(counts, initial=0))
        self.last_rows = self.offsets[1:] - 1

    def ints(self, values: Iterable[int], device: str | None = None) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=device or self.device)

    def runs(self, starts: Iterable[int], counts: Iterable[int]) -> Tensor:
        """The numbers from each start on, end to end."""
        return torch.cat([torch.arange(start, start + n) for start, n in zip(starts, counts, strict=True)]).to(
            self.device
        )

    def new_caches(self, *leading: int) -> Caches:
        shape = (*leading, self.config.kv_heads, self.config.head_size)
        zeros = partial(torch.zeros, shape, dtype=self.dtype, device=self.device)
        return [(zeros(), zeros()) for _ in range(CACHE_BUFFERS)]

    def write_history(self, caches: Caches, slots: Tensor) -> None:
        for (k, v), (k_cache, v_cache) in zip(self.history, caches, strict=True):
            attn_ops.write_cache(k, v, k_cache, v_cache, slots)

    def forward(self, tokens: Tensor, positions: Tensor, slots: Tensor, caches: Caches, attend: Attend) -> Tensor:
        """Everyone rotates and writes with `append`: one launch, where PyTorch takes many."""

        def attention(k_cache: Tensor, v_cache: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, _ = attn_ops.append(q, k, v, k_cache, v_cache, self.cos, self.sin, slots, positions)
            return attend(q, k_cache, v_cache)

        attentions = [partial(attention, *caches[i % len(caches)]) for i in range(self.config.layers)]
        return self.model(tokens, attentions, self.last_rows)

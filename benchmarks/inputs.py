"""Random tensors for a case."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Case


def offsets(counts: Tensor) -> Tensor:
    """`[B]` counts as `[B + 1]` int32 running totals."""
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()


class Inputs:
    """q is `[T, H, D]`. k and v are `[Tk, Hk, D]` for prefill, and otherwise `[pages, page_size, Hk, D]`, shuffled."""

    def __init__(self, case: Case, device: str) -> None:
        self.case = case
        self.seq_lens = torch.tensor(case.k_lens, dtype=torch.int32, device=device)
        self.cu_seqlens_q = offsets(torch.tensor(case.q_lens, device=device))
        self.cu_seqlens_k = self.cu_seqlens_q if case.k_lens == case.q_lens else offsets(self.seq_lens)

        rows = [sum(case.k_lens)]
        if case.kind != "prefill":
            self.page_counts = (self.seq_lens + case.page_size - 1) // case.page_size
            counts = [-(-k_len // case.page_size) for k_len in case.k_lens]  # on the host, so that nothing waits
            used = torch.arange(max(counts), device=device) < self.page_counts[:, None]  # [B, width]
            self.page_ids = torch.randperm(sum(counts), dtype=torch.int32, device=device)
            self.block_table = self.page_ids.new_zeros(used.shape).masked_scatter_(used, self.page_ids)
            rows = [len(self.page_ids), case.page_size]

        stored = torch.float8_e4m3fn if case.fp8 else case.dtype
        self.q = torch.randn(sum(case.q_lens), case.heads, case.dim, dtype=case.dtype, device=device)
        self.k = torch.randn(*rows, case.kv_heads, case.dim, dtype=case.dtype, device=device).to(stored)
        self.v = self.k[..., : case.value_dim] if case.mla else torch.randn_like(self.k, dtype=case.dtype).to(stored)

    @cached_property
    def options(self) -> dict[str, Any]:
        """The keywords for attn_ops, less those at their defaults."""
        case, device = self.case, self.q.device
        options: dict[str, Any] = {}
        if not case.causal:
            options["causal"] = False
        if case.window_left >= 0:
            options["window_left"] = case.window_left
        if case.softcap:
            options["softcap"] = case.softcap
        if case.alibi:
            options["alibi_slopes"] = torch.exp2(torch.arange(1, case.heads + 1, device=device) * (-8 / case.heads))
        if case.sinks:  # large enough to matter beside 4k keys, whose lse is near 9
            options["sinks"] = torch.linspace(6, 9, case.heads, device=device)
        if case.batch_invariant:
            options["batch_invariant"] = True
        if case.form == "tree":  # a chain, which is causal: the peers get no mask, and must give the same result
            nodes = torch.arange(case.q_lens[0], device=device)
            options["draft_mask"] = nodes <= nodes.repeat(case.batch)[:, None]
        return options

    def keys_and_values(self, sequences: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of the given keys of the given sequences. The two indices broadcast to `[...]`: `[..., Hk, D]`."""
        if self.case.kind == "prefill":
            index: tuple[Tensor, ...] = (self.cu_seqlens_k[sequences] + keys,)
        else:
            index = self.block_table[sequences, keys // self.case.page_size].long(), keys % self.case.page_size
        # Indexed as 8-byte words, which is quick and works for fp8.
        k, v = (t.view(torch.int64)[index].view(t.dtype) for t in (self.k, self.v))
        return k, v

    def unpaged(self) -> tuple[Tensor, Tensor]:
        """A copy of all keys and values in order, `[Tk, Hk, D]`."""
        sequences = torch.repeat_interleave(self.seq_lens.long(), output_size=sum(self.case.k_lens))
        keys = torch.arange(len(sequences), device=sequences.device) - self.cu_seqlens_k[sequences]
        return self.keys_and_values(sequences, keys)

    def dense(self) -> list[Tensor]:
        """q, k and v of a uniform prefill case as `[B, S, heads, D]` views."""
        return [t.view(self.case.batch, -1, *t.shape[1:]) for t in (self.q, self.k, self.v)]

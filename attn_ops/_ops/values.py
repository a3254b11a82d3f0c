"""Checks of the values in index tensors. They read the tensors, so on a GPU they run only on request."""

import torch
from torch import Tensor

from attn_ops._calls.writes import Append
from attn_ops._ops.environment import reader
from attn_ops._problem import Problem
from attn_ops._sequences import read_sequences
from attn_ops._tokens import locate_tokens, new_lengths

_check_setting = reader("ATTN_OPS_CHECK")


def values_are_checked(t: Tensor) -> bool:
    if t.is_cpu:
        return True
    # A graph being captured cannot be read from.
    return _check_setting() == "1" and not (t.is_cuda and torch.cuda.is_current_stream_capturing())


def refuse_first(name: str, t: Tensor, bad: Tensor, needed: str) -> None:
    if bad.any():
        entry = bad.nonzero()[0].tolist()
        raise ValueError(f"{name}{entry} is {t[tuple(entry)].item()}, but must be {needed}")


def _check_offsets(name: str, offsets: Tensor, total: int, packed: str) -> None:
    refuse_first(name, offsets, (offsets < 0) | (offsets > total), f"from 0 to the {total} tokens in {packed}")
    refuse_first(name, offsets, offsets.diff(prepend=offsets[:1]) < 0, "no less than the entry before it")


def _check_live_pages(p: Problem, table: Tensor) -> None:
    bad = (table < 0) | (table >= p.pages)
    if not bad.any():
        return
    live = torch.tensor([(s.live.start, s.live.stop) for s in read_sequences(p)], device=table.device)  # [B, 2]
    page_starts = torch.arange(table.shape[1], device=table.device) * p.page_size
    bad &= (page_starts + p.page_size > live[:, :1]) & (page_starts < live[:, 1:])
    refuse_first("block_table", table, bad, f"the id of one of the cache's {p.pages} pages, as it holds live keys")


def check_attention_values(p: Problem) -> None:
    if p.cu_seqlens_q is not None:
        _check_offsets("cu_seqlens_q", p.cu_seqlens_q, p.tokens, "q")
    if p.cu_seqlens_k is not None:
        _check_offsets("cu_seqlens_k", p.cu_seqlens_k, p.capacity, "k")
    if p.seq_lens is not None:
        bad = (p.seq_lens < 0) | (p.seq_lens > p.capacity)
        refuse_first("seq_lens", p.seq_lens, bad, f"from 0 to the capacity, {p.capacity}")
    if p.block_table is not None:
        _check_live_pages(p, p.block_table)


def check_slots(slots: Tensor, k_cache: Tensor) -> None:
    count = k_cache.shape[0] * k_cache.shape[1]
    refuse_first("slots", slots, slots.long() >= count, f"below the cache's {count} slots, or negative to skip")


def check_append_values(a: Append) -> None:
    if a.slots is not None:
        check_slots(a.slots, a.k_cache)
    if a.cu_seqlens is not None:
        _check_offsets("cu_seqlens", a.cu_seqlens, a.tokens, "k")
    if a.seq_lens is not None:
        after, needed = new_lengths(a, a.seq_lens), f"such that the new tokens fit in the capacity, {a.capacity}"
        refuse_first("seq_lens", a.seq_lens, (after < 0) | (after > a.capacity), needed)
    tokens = locate_tokens(a)
    if (lost := tokens.due & (tokens.slots < 0)).any():
        sequence, pages = int(tokens.sequences[lost][0]), a.k_cache.shape[0]
        raise ValueError(f"block_table[{sequence}] must give one of the cache's {pages} pages for each new token")
    if a.cos is not None and (bad := tokens.due & ((tokens.positions < 0) | (tokens.positions >= len(a.cos)))).any():
        entry = f"{'seq_lens' if a.positions is None else 'positions'}[{int(tokens.sequences[bad][0])}]"
        raise ValueError(
            f"{entry} puts a token at position {int(tokens.positions[bad][0])}, but cos and sin have {len(a.cos)} rows"
        )

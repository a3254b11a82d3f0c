"""Cascade attention: a prefix that forks share is read once for all of them, and merged with each one's own keys."""

from typing import Any, Unpack

import torch
from torch import Tensor

from attn_ops._api import CacheOptions, merge, paged, paged_with_lse
from attn_ops.serving._cache import PagedKVCache
from attn_ops.serving._step import Step

THRESHOLDS = 24  # 1, 2, 4, ... pages
NO_LIMIT = 2**31

# A prefix comes before every query, and its call puts the queries of many sequences into one. So it can only serve
# options that don't ask where a query stands, or whose it is.
_FOR_BOTH = ("scale", "softcap", "k_scale", "v_scale", "cache_dtype", "backend")
_FOR_OWN_KEYS = ("causal", "window_right", "sinks", "draft_mask")
_OFF = {"window_left": -1, "batch_invariant": False}


def _can_share(name: str, value: Any) -> bool:
    return name in _FOR_BOTH or name in _FOR_OWN_KEYS or value is None or (name in _OFF and value == _OFF[name])


def _common_pages(block_table: Tensor, full_pages: Tensor) -> Tensor:
    """`[B]`: how many of its first `full_pages` each sequence shares with the one before it."""
    rows, columns = (torch.arange(size, device=block_table.device) for size in block_table.shape)
    limit = torch.minimum(full_pages, full_pages.roll(1)) * (rows > 0)
    same = (block_table == block_table.roll(1, 0)) & (columns < limit[:, None])
    return same.cumprod(1).sum(1)


def _best_groups(common: Tensor) -> tuple[Tensor, Tensor]:
    """Runs of neighbours. For each sequence, `[B]`: the first of its run, and the pages that the whole run shares.

    Joining every pair with a page in common would let a short system prompt hide the long documents after it. So
    neighbours join only from a threshold up, and the threshold is the one that saves the most reads.
    """
    rows, powers = (torch.arange(size, device=common.device) for size in (common.shape[0], THRESHOLDS))
    joined = common >= (torch.ones_like(powers) << powers)[:, None]  # [thresholds, B]
    firsts = torch.where(joined, 0, rows).cummax(1).values
    limits = torch.where(joined, common, NO_LIMIT)
    pages = limits.scatter_reduce(1, firsts, limits, "amin").gather(1, firsts)
    pages = torch.where(pages == NO_LIMIT, 0, pages)  # a run of one
    best = (pages * joined).sum(1).argmax(0, keepdim=True)
    return firsts.index_select(0, best)[0], pages.index_select(0, best)[0]


class SharedPrefixes:
    """The pages that neighbours in `step` share. Make one in each forward pass, and use it for every layer.

    They are found on the device, from the block table, so one CUDA graph serves any forks. `lengths` `[B]` is the
    number of keys that each sequence reads together with its neighbours.
    """

    def __init__(self, cache: PagedKVCache, step: Step) -> None:
        self._step, self._page_size = step, cache.layers[0][0].shape[1]
        offsets = step.cu_seqlens_q
        if offsets is None:
            offsets = torch.arange(step.seq_lens.shape[0] + 1, dtype=torch.int32, device=step.seq_lens.device)
        full_pages = (step.seq_lens - offsets.diff()) // self._page_size  # before the first query
        firsts, pages = _best_groups(_common_pages(step.block_table, full_pages))
        self.lengths = (pages * self._page_size).int()
        # In the prefix's call, a run's last sequence has all its queries, and the others have no queries or keys.
        self._run_offsets = torch.cat([offsets[firsts], offsets[-1:]])
        self._run_lengths = self.lengths * (self._run_offsets.diff() > 0)

    def paged(self, q: Tensor, k_cache: Tensor, v_cache: Tensor, **options: Unpack[CacheOptions]) -> Tensor:
        """What `attn_ops.paged` gives for this step, up to rounding. q is `[T, H, D]`.

        With a left window, ALiBi, `seq_starts`, `q_positions`, `key_ranges` or `batch_invariant`, it is that very call.
        """
        step = self._step
        if q.ndim != 3 or q.shape[0] != step.slots.shape[0]:
            raise ValueError(f"q has shape {list(q.shape)}, but must be [T, H, D] with T = {step.slots.shape[0]}")
        if k_cache.shape[1:2] != (self._page_size,):
            raise ValueError(f"k_cache has shape {list(k_cache.shape)}, but the cache has pages of {self._page_size}")
        tensors = q, k_cache, v_cache, step.block_table
        if not all(_can_share(name, value) for name, value in options.items()):
            return paged(*tensors, step.seq_lens, step.cu_seqlens_q, **options)
        for_own: dict[str, Any] = {**options, "seq_starts": self.lengths}
        for_prefix: dict[str, Any] = {name: value for name, value in options.items() if name in _FOR_BOTH}
        own = paged_with_lse(*tensors, step.seq_lens, step.cu_seqlens_q, **for_own)
        prefix = paged_with_lse(*tensors, self._run_lengths, self._run_offsets, causal=False, **for_prefix)
        return merge(*prefix, *own)[0]

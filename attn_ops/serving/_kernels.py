"""Kernels built before the first request.

A build follows from dtypes, head sizes, layout, options and a call's rough size, never from a sequence's length. So
calls that are all padding, over a ladder of sizes, build what real ones will use.
"""

from typing import Unpack

import torch

from attn_ops._api import CacheOptions, paged, write_cache
from attn_ops.serving._cache import PagedKVCache

LONGEST_CALL = 8192  # tokens; longer calls launch the same kernels


def _shapes(cache: PagedKVCache) -> list[tuple[int, int]]:
    """(sequences, tokens): decode steps, and steps with more and more tokens to a sequence."""
    most_tokens = max(min(cache._max_step_tokens, LONGEST_CALL), cache._max_sequences)
    batches = {1, min(2, cache._max_sequences), cache._max_sequences}
    extra_tokens = [0, *(1 << power for power in range(most_tokens.bit_length()))]
    decodes = {(1 << power, 1 << power) for power in range(cache._max_sequences.bit_length())}
    return sorted(decodes | {(batch, min(batch + extra, most_tokens)) for batch in batches for extra in extra_tokens})


def compile_kernels(
    cache: PagedKVCache,
    *,
    heads: int,
    dtype: torch.dtype | None = None,
    progress: bool = True,
    **options: Unpack[CacheOptions],
) -> None:
    """Build and load the kernels that `write_cache` and `paged` need for this cache's steps. No page is touched.

    `heads` and `dtype` are the queries'; `dtype` is the cache's unless given, as it must be for fp8. `options` are
    those of `paged`, less any with an entry for each sequence. Of a `draft_mask`, only the last size matters,
    and of `key_ranges` only that it is given.
    """
    from tqdm.auto import tqdm

    k_cache, v_cache = cache.layers[0]
    if dtype is None and k_cache.element_size() == 1:
        raise TypeError(f"dtype is None, but a {k_cache.dtype} cache needs that of the queries")
    k_scale, v_scale, cache_dtype = options.get("k_scale"), options.get("v_scale"), options.get("cache_dtype")
    with cache._buffers.idle():
        for batch, tokens in tqdm(_shapes(cache), "Compiling attention kernels", unit="shape", disable=not progress):
            step = cache._buffers.view(batch, tokens, packed=tokens > batch)
            q = k_cache.new_zeros((tokens, heads, k_cache.shape[-1]), dtype=dtype)
            k, v = (q.new_zeros((tokens, *t.shape[2:])) for t in (k_cache, v_cache))
            if (mask := options.get("draft_mask")) is not None:
                options["draft_mask"] = mask.new_zeros((tokens, mask.shape[-1]))
            if (ranges := options.get("key_ranges")) is not None:
                options["key_ranges"] = ranges.new_zeros((tokens, 2))
            if cache._latent:
                write_cache(k, None, k_cache, None, step.slots, k_scale, None, cache_dtype)
            else:
                write_cache(k, v, k_cache, v_cache, step.slots, k_scale, v_scale, cache_dtype)
            paged(q, k_cache, v_cache, step.block_table, step.seq_lens, step.cu_seqlens_q, **options)

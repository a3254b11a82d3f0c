"""The paged cache: its tensors, its sequences, and the checks on what callers ask of them."""

from array import array
from collections import abc
from copy import deepcopy
from itertools import chain
from operator import index
from typing import Any

import torch
from torch import Tensor

from attn_ops._torch_private import mark_static_address
from attn_ops.serving._latent import LatentLayers
from attn_ops.serving._pages import Moves, PagePool, Sequence
from attn_ops.serving._step import Step, StepBuffers, upload

MOST_SLOTS = 2**31  # they are int32


class PagedKVCache:
    """Every layer's keys and values, in pages that sequences take as they grow. Use it from one thread and stream.

    `layers[i]` is `(k_cache, v_cache)`, each `[pages, page_size, kv_heads, head size]` in `dtype`, which may be fp8.
    It holds up to `max_sequences` sequences of up to `max_length` tokens. One step adds up to `max_step_tokens`,
    which by default allows one whole sequence, or a token for each.

    With `latent`, only the keys are stored, and `v_cache` is `k_cache[..., :v_head_size]`. With `window_left`, which
    `paged` must be given too, each `extend` gives back the pages that its tokens no longer see.
    """

    def __init__(
        self,
        *,
        layers: int,
        kv_heads: int,
        head_size: int,
        pages: int,
        max_sequences: int,
        max_length: int,
        dtype: torch.dtype,
        device: torch.device | str,
        page_size: int = 16,
        v_head_size: int | None = None,
        max_step_tokens: int | None = None,
        latent: bool = False,
        window_left: int = -1,
    ) -> None:
        v_head_size = head_size if v_head_size is None else v_head_size
        max_step_tokens = max(max_length, max_sequences) if max_step_tokens is None else max_step_tokens
        sizes = {"layers": layers, "kv_heads": kv_heads, "head_size": head_size, "v_head_size": v_head_size}
        sizes |= {"pages": pages, "page_size": page_size, "max_sequences": max_sequences, "max_length": max_length}
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{name} is {size}, but must be at least 1")
        if max_step_tokens < max_sequences:
            raise ValueError(
                f"max_step_tokens is {max_step_tokens}, but must be max_sequences = {max_sequences} or more"
            )
        if index(window_left) < -1:
            raise ValueError(f"window_left is {window_left}, but must be 0 or more, or -1 for no bound")
        if latent and v_head_size > head_size:
            raise ValueError(f"v_head_size is {v_head_size}, but with latent must be at most head_size = {head_size}")
        if pages * page_size > MOST_SLOTS:
            raise ValueError(f"pages x page_size is {pages * page_size}, but the limit is 2**31")

        def new_cache(size: int) -> Tensor:  # a storage of its own is safe to compile
            return torch.zeros(pages, page_size, kv_heads, size, dtype=dtype, device=device)

        self._max_sequences, self._max_length, self._max_step_tokens = max_sequences, max_length, max_step_tokens
        self._pool = PagePool(pages, page_size, index(window_left))
        self._sequences: dict[int, Sequence] = {}
        self._free_rows = list(range(max_sequences))
        self._added = 0
        self._latent, self._v_head_size = latent, v_head_size
        stored_sizes = [head_size] if latent else [head_size, v_head_size]
        with torch.inference_mode(False):  # tensors made in that mode could not be written outside it
            self._attach([tuple(map(new_cache, stored_sizes)) for _ in range(layers)])

    def _attach(self, stored: list[tuple[Tensor, ...]]) -> None:
        """Takes each layer's tensors, and makes the step's buffers beside them."""
        for t in chain(*stored):
            mark_static_address(t)
        self.layers: abc.Sequence[tuple[Tensor, Tensor]] = (
            LatentLayers([k_cache for (k_cache,) in stored], self._v_head_size)
            if self._latent
            else tuple((k_cache, v_cache) for k_cache, v_cache in stored)
        )
        self._device = stored[0][0].device
        sizes = self._max_sequences, self._max_length, self._pool.page_size, self._max_step_tokens
        self._buffers = StepBuffers(*sizes, self._device)

    def _stored(self) -> list[tuple[Tensor, ...]]:
        return [layer[:1] if self._latent else layer for layer in self.layers]

    def __getstate__(self) -> dict[str, Any]:
        """Without the step's buffers, which are views that pickle would separate. It also cannot load fp8."""
        state = {name: value for name, value in vars(self).items() if name not in ("_buffers", "_device")}
        state["layers"] = [tuple(t.view(torch.uint8) if t.itemsize == 1 else t for t in ts) for ts in self._stored()]
        return state | {"_dtype": self.layers[0][0].dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored, dtype = state.pop("layers"), state.pop("_dtype")
        vars(self).update(state)
        for sequence in self._sequences.values():
            sequence.uploaded = 0
        with torch.inference_mode(False):
            self._attach([tuple(t if t.dtype == dtype else t.view(dtype) for t in ts) for ts in stored])

    def __copy__(self) -> "PagedKVCache":
        """Deep too: two caches cannot hand out the same pages."""
        return deepcopy(self)

    @property
    def free_pages(self) -> int:
        return len(self._pool.free)

    def length(self, sequence: int) -> int:
        return self._find(sequence).length

    def add(self) -> int:
        """Start an empty sequence. Returns its number, which is never used again."""
        if not self._free_rows:
            raise RuntimeError(f"the cache already has max_sequences = {self._max_sequences}; free one first")
        sequence, self._added = self._added, self._added + 1
        self._sequences[sequence] = Sequence(self._free_rows.pop(), [])
        return sequence

    def fork(self, sequence: int) -> int:
        """Start a sequence with the same tokens. The two share pages, and one that writes to a page gets a copy."""
        parent, child = self._find(sequence), self.add()
        self._pool.share(parent, self._sequences[child])
        self._buffers.outdate_step_of(parent)
        return child

    def extend(self, counts: abc.Mapping[int, int]) -> Step:
        """Make room for `{sequence: new tokens}`. Run the returned step before changing the cache again.

        Raises `OutOfPagesError` if they do not all fit. No error changes the cache, or the step before.
        """
        growth = [(self._find(sequence), index(tokens)) for sequence, tokens in counts.items()]
        for sequence, (found, tokens) in zip(counts, growth, strict=True):
            if not 0 < tokens <= self._max_length - found.length:
                raise ValueError(
                    f"sequence {sequence} has {found.length} tokens and was given {tokens} more, but must be given "
                    f"at least 1 and stay within max_length = {self._max_length}"
                )
        if (total := sum(counts.values())) > self._max_step_tokens:
            raise ValueError(f"the step has {total} tokens, but max_step_tokens is {self._max_step_tokens}")
        pool = self._pool
        behind = [page for found, _ in growth for page in pool.behind_window(found)] if pool.window_left >= 0 else []
        pool.check_room(growth, behind)

        if behind:
            for found, _ in growth:
                pool.release_behind_window(found)
        slots, moves = array("i"), Moves()
        for found, tokens in growth:
            found.step_start = found.length
            pool.grow(found, tokens, slots, moves)
        self._move(moves)
        return self._buffers.write(growth, slots)

    def truncate(self, sequence: int, length: int) -> None:
        """Keep only the first `length` tokens, as when a draft is rejected.

        Raises `ValueError`, and changes nothing, if the window of the next token would reach a released page.
        """
        found, pool = self._find(sequence), self._pool
        if not 0 <= index(length) <= found.length:
            raise ValueError(f"length is {length}, but must be from 0 to sequence {sequence}'s {found.length}")
        if pool.first_in_window(length) < min(found.released, pool.page_count(length)):
            released = found.released * pool.page_size
            raise ValueError(
                f"length is {length}, but must be 0 or at least {released + pool.window_left}: the pages of sequence "
                f"{sequence}'s first {released} tokens were released, and window_left is {pool.window_left}"
            )
        pool.shrink(found, index(length))
        self._buffers.outdate_step_of(found)

    def accept(self, paths: abc.Mapping[int, abc.Iterable[int]]) -> None:
        """After a tree draft has run, keep `{sequence: indices among its last step's tokens}`, and drop the others.

        The kept keys and values move up, in the given order. No error changes the cache.
        """
        pool, moves = self._pool, Moves()
        plans = [self._plan_path(sequence, list(map(index, path))) for sequence, path in paths.items()]
        after_cut, dropped = [], []
        for found, length, sources in plans:
            kept = pool.page_count(length)
            dropped += found.pages[kept:]
            if sources:
                after_cut.append((Sequence(found.row, found.pages[:kept], length), len(sources)))
        pool.check_room(after_cut, dropped)

        for found, length, _ in plans:
            pool.shrink(found, length)
        for found, _, sources in plans:
            if sources:
                targets = array("i")
                pool.grow(found, len(sources), targets, moves)
                moves.sources.extend(sources)
                moves.targets += targets
            found.step_start = found.length
            self._buffers.outdate_step_of(found)
        self._move(moves)

    def _plan_path(self, sequence: int, path: list[int]) -> tuple[Sequence, int, list[int]]:
        """The sequence, how many of its tokens stay where they are, and the slots of those that must move."""
        found = self._find(sequence)
        drafted = found.length - found.step_start
        if len(set(path)) < len(path) or not all(0 <= node < drafted for node in path):
            raise ValueError(
                f"the path of sequence {sequence} is {path}, but must be distinct indices among the {drafted} tokens "
                "left of its last step"
            )
        staying = next((depth for depth, node in enumerate(path) if node != depth), len(path))
        sources = [self._pool.slot(found, found.step_start + node) for node in path[staying:]]
        return found, found.step_start + staying, sources

    def free(self, sequence: int) -> None:
        """End a sequence. Pages that no other shares become free."""
        self.truncate(sequence, 0)
        self._free_rows.append(self._sequences.pop(sequence).row)

    def _find(self, sequence: int) -> Sequence:
        try:
            return self._sequences[sequence]
        except KeyError:
            raise KeyError(f"sequence {sequence!r} was freed, or never added") from None

    def _move(self, moves: Moves) -> None:
        if moves.sources:
            sources, targets = upload(moves.sources + moves.targets, self._device).long().chunk(2)
            for cache in chain(*self._stored()):
                slots = cache.view(torch.uint8).flatten(0, 1)  # not every device can index fp8
                slots[targets] = slots[sources]


torch.serialization.add_safe_globals([PagedKVCache, PagePool, Sequence])

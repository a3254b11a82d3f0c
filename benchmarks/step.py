"""The rest of a decode step: the host's time for a write and for a new length, and the GPU's for an append.

Run `python -m benchmarks.step`. It prints microseconds a call, beside a baseline's, as a Markdown table.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, repeat

import torch
from torch import Tensor

import attn_ops
from attn_ops.compat.flash_attn import flash_attn_with_kvcache
from benchmarks.timing import Call, GraphTimer, HostTimer, take_turns

ROUNDS, REPEATS = 9, 20
BATCH, LENGTH, PAGE_SIZE, HEADS, KV_HEADS, DIM = 8, 1024, 16, 32, 8, 128


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class Step:
    """Each sequence gains its last token."""

    def __init__(self) -> None:
        self.q, (self.k, self.v) = _normal(BATCH, HEADS, DIM), _normal(2, BATCH, KV_HEADS, DIM)
        self.caches = _normal(2, BATCH * LENGTH // PAGE_SIZE, PAGE_SIZE, KV_HEADS, DIM).unbind()
        self.table = torch.randperm(len(self.caches[0]), dtype=torch.int32, device="cuda").view(BATCH, -1)
        self.seq_lens = self.table.new_full((BATCH,), LENGTH)
        self.slots = (self.table[:, -1].long() + 1) * PAGE_SIZE - 1
        self.rows = [cache.flatten(0, 1) for cache in self.caches]

    def write(self) -> Tensor:
        attn_ops.write_cache(self.k, self.v, self.caches[0], self.caches[1], self.slots)
        return self.caches[0]

    def index_copies(self) -> Tensor:
        self.rows[0].index_copy_(0, self.slots, self.k)
        return self.rows[1].index_copy_(0, self.slots, self.v)

    def write_and_attend(self) -> Tensor:
        return attn_ops.paged(self.q, self.write(), self.caches[1], self.table, self.seq_lens)

    def drop_in(self) -> Call:
        q, k, v = (t[:, None] for t in (self.q, self.k, self.v))
        (k_cache, v_cache), (cos, sin), before = self.caches, _normal(2, LENGTH, DIM // 2), self.seq_lens - 1
        return partial(flash_attn_with_kvcache, q, k_cache, v_cache, k, v, cos, sin, before, block_table=self.table)


def _attend_to(lengths: Iterator[int], queries: int, backend: str) -> Call:
    q, keys = _normal(1, queries, HEADS, DIM), _normal(1, 4 * LENGTH, KV_HEADS, DIM)
    return lambda: attn_ops.prefill(q, k := keys[:, : next(lengths)], k, backend=backend)


def _print_row(name: str, baseline: str, timer: Callable[[Call], GraphTimer | HostTimer], *calls: Call) -> None:
    for call in calls:
        call()
    ours, theirs = take_turns(dict(enumerate(map(timer, calls))), ROUNDS).values()
    print(f"| {name} | {ours:.1f} | {baseline} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


def main() -> None:
    print(f"{torch.cuda.get_device_name()}\n\n| | µs | baseline | µs | ratio |\n|---|--:|---|--:|--:|")
    step = Step()
    _print_row("host: `write_cache`", "two `index_copy_`", HostTimer, step.write, step.index_copies)
    for backend, queries in (("cuda", 1), ("cuda", 64), ("triton", 1)):
        calls = (_attend_to(lengths, queries, backend) for lengths in (count(LENGTH + 1), repeat(LENGTH)))
        _print_row(f"host: a new length, Sq = {queries}, `{backend}`", "a known one", HostTimer, *calls)
    _print_row(
        "GPU: `flash_attn_with_kvcache`, appending with rotary",
        "`write_cache` and `paged`",
        lambda call: GraphTimer([call], REPEATS),
        step.drop_in(),
        step.write_and_attend,
    )


if __name__ == "__main__":
    main()

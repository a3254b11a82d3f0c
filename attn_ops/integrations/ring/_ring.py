"""Which tokens each rank holds, and how tensors travel around the ring."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor


class Chunk(NamedTuple):
    rows: slice  # in its rank's shard
    positions: range  # in the whole sequence


def zigzag(lengths: Sequence[int]) -> list[tuple[Chunk, Chunk]]:
    """Each rank's two chunks. The first halves of the shards come in rank order, and the second halves in reverse."""
    sizes = [(n + 1) // 2 for n in lengths] + [n // 2 for n in reversed(lengths)]
    spans = [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    return [
        (Chunk(slice(0, sizes[rank]), spans[rank]), Chunk(slice(sizes[rank], n), spans[-1 - rank]))
        for rank, n in enumerate(lengths)
    ]


class Ring(NamedTuple):
    group: dist.ProcessGroup | None
    rank: int
    chunks: list[tuple[Chunk, Chunk]]  # of each rank

    @staticmethod
    def place_in(group: dist.ProcessGroup | None) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        if (rank := dist.get_rank(group)) < 0:
            raise ValueError(f"group does not have this process, rank {dist.get_rank()}, but must")
        return rank, dist.get_world_size(group)

    def pass_on(self, tensors: list[Tensor], owner: int) -> Callable[[], list[Tensor]]:
        """Starts to send `owner`'s contiguous `[B, S, ...]` tensors to the next rank, and to receive those of the
        owner before it. The result waits for them."""
        if (size := len(self.chunks)) == 1:
            return lambda: tensors
        length = self.chunks[owner - 1][1].rows.stop
        received = [t.new_empty(t.shape[0], length, *t.shape[2:]) for t in tensors]
        transfers = dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, t, group=self.group, group_peer=(self.rank + 1) % size) for t in tensors]
            + [dist.P2POp(dist.irecv, t, group=self.group, group_peer=(self.rank - 1) % size) for t in received]
        )

        def wait() -> list[Tensor]:
            while transfers:  # a transfer holds on to its tensor
                transfers.pop().wait()
            return received

        return wait

    def circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each rank's (rank, k, v), this one's first. The next are in flight while the caller works on them."""
        owner, held = self.rank, [k.contiguous(), v.contiguous()]
        for _ in self.chunks[1:]:
            arrival = self.pass_on(held, owner)
            try:
                yield owner, held[0], held[1]
            finally:  # an error must leave no transfer pending on the group
                owner, held = (owner - 1) % len(self.chunks), arrival()
        yield owner, held[0], held[1]

"""Which sequences hold which pages. All of it is on the host, and none of it touches a tensor."""

from array import array
from dataclasses import dataclass


class OutOfPagesError(RuntimeError):
    """A step needs more pages than are free. The cache is as it was: free a sequence, or ask for less."""


@dataclass(slots=True)
class Sequence:
    row: int  # of the device's table of all sequences
    pages: list[int]
    length: int = 0
    uploaded: int = 0  # how many of the first pages that row has right


class PagePool:
    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self.free = list(reversed(range(pages)))
        self.holders = [0] * pages
        self._count_slots()

    def _count_slots(self) -> None:
        self._slots = array("i", range(len(self.holders) * self.page_size))  # sliced for runs, with no loop in Python

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_slots"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._count_slots()

    def _take(self) -> int:
        page = self.free.pop()
        self.holders[page] = 1
        return page

    def check_room(self, growth: list[tuple[Sequence, int]]) -> None:
        """Raises unless every sequence can grow by its count."""
        needed = 0
        leaving: dict[int, int] = {}  # a shared page's last holder keeps it, and needs no copy
        for sequence, count in growth:
            needed += -(-(sequence.length + count) // self.page_size) - len(sequence.pages)
            if sequence.length % self.page_size and self.holders[last := sequence.pages[-1]] > 1:
                leaving[last] = leaving.get(last, 0) + 1
                needed += leaving[last] < self.holders[last]
        if needed > len(self.free):
            raise OutOfPagesError(f"the step needs {needed} more pages, but {len(self.free)} are free")

    def grow(self, sequence: Sequence, count: int, slots: array, copies: array) -> None:
        """Appends the new tokens' slots, and a source and a target if a shared page must be copied first."""
        pages, size = sequence.pages, self.page_size
        if used := sequence.length % size:
            if self.holders[shared := pages[-1]] > 1:
                self.holders[shared] -= 1
                pages[-1] = self._take()
                copies.extend((shared, pages[-1]))
                sequence.uploaded = min(sequence.uploaded, len(pages) - 1)
        else:
            pages.append(self._take())
        sequence.length += count
        while used + count > size:
            slots += self._slots[pages[-1] * size + used : (pages[-1] + 1) * size]
            used, count = 0, used + count - size
            pages.append(self._take())
        first = pages[-1] * size + used
        slots += self._slots[first : first + count]

    def share(self, parent: Sequence, child: Sequence) -> None:
        child.pages, child.length = parent.pages.copy(), parent.length
        for page in child.pages:
            self.holders[page] += 1

    def shrink(self, sequence: Sequence, length: int) -> None:
        kept = -(-length // self.page_size)
        for page in reversed(sequence.pages[kept:]):
            self.holders[page] -= 1
            if not self.holders[page]:
                self.free.append(page)
        del sequence.pages[kept:]
        sequence.length, sequence.uploaded = length, min(sequence.uploaded, kept)

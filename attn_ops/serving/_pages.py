"""Which sequences hold which pages. All of it is on the host, and none of it touches a tensor."""

from array import array
from collections import Counter
from dataclasses import dataclass


class OutOfPagesError(RuntimeError):
    """A step needs more pages than are free. The cache is as it was: free a sequence, or ask for less."""


@dataclass(slots=True)
class Sequence:
    row: int  # of the device's table of all sequences
    pages: list[int]
    length: int = 0
    step_start: int = 0  # where the tokens of its last step begin
    released: int = 0  # how many of the first pages fell behind the window, and are now -1
    uploaded: int = 0  # how many of the first pages that row has been given
    uploaded_released: int = 0  # and how many of those it knows to be released


class Moves:
    """Tokens to copy, by slot. Every source is read before any target is written."""

    def __init__(self) -> None:
        self.sources, self.targets = array("i"), array("i")


class PagePool:
    def __init__(self, pages: int, page_size: int, window_left: int) -> None:
        self.page_size, self.window_left = page_size, window_left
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

    def _give_back(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self.holders[page] -= 1
            if not self.holders[page]:
                self.free.append(page)

    def _run(self, page: int, start: int, stop: int) -> array:
        return self._slots[page * self.page_size + start : page * self.page_size + stop]

    def page_count(self, length: int) -> int:
        return -(-length // self.page_size)

    def slot(self, sequence: Sequence, position: int) -> int:
        return sequence.pages[position // self.page_size] * self.page_size + position % self.page_size

    def first_in_window(self, length: int) -> int:
        """Which of its pages is the first that a sequence's next token sees."""
        return 0 if self.window_left < 0 else max(length - self.window_left, 0) // self.page_size

    def behind_window(self, sequence: Sequence) -> list[int]:
        """The pages that it holds, and that no later token sees."""
        return sequence.pages[sequence.released : self.first_in_window(sequence.length)]

    def check_room(self, growth: list[tuple[Sequence, int]], given_back: list[int]) -> None:
        """Raises unless every sequence can grow by its count, once each page in `given_back` has lost a holder."""
        leaving = Counter(given_back)
        needed, free = 0, len(self.free) + sum(self.holders[page] == count for page, count in leaving.items())
        for sequence, count in growth:
            needed += self.page_count(sequence.length + count) - len(sequence.pages)
            # A shared page's last holder keeps it, and needs no copy.
            if sequence.length % self.page_size and self.holders[last := sequence.pages[-1]] - leaving.get(last, 0) > 1:
                leaving[last] += 1
                needed += 1
        if needed > free:
            raise OutOfPagesError(f"the step needs {needed} more pages, but {free} are free")

    def grow(self, sequence: Sequence, count: int, slots: array, moves: Moves) -> None:
        """Appends the new tokens' slots, and moves the old ones of a shared last page to a page of its own."""
        pages, size = sequence.pages, self.page_size
        if used := sequence.length % size:
            if self.holders[shared := pages[-1]] > 1:
                self.holders[shared] -= 1
                pages[-1] = self._take()
                moves.sources += self._run(shared, 0, used)
                moves.targets += self._run(pages[-1], 0, used)
                sequence.uploaded = min(sequence.uploaded, len(pages) - 1)
        else:
            pages.append(self._take())
        sequence.length += count
        while used + count > size:
            slots += self._run(pages[-1], used, size)
            used, count = 0, used + count - size
            pages.append(self._take())
        slots += self._run(pages[-1], used, used + count)

    def share(self, parent: Sequence, child: Sequence) -> None:
        child.pages, child.length = parent.pages.copy(), parent.length
        child.step_start, child.released = parent.step_start, parent.released
        for page in child.pages[child.released :]:
            self.holders[page] += 1

    def release_behind_window(self, sequence: Sequence) -> None:
        pages = self.behind_window(sequence)
        self._give_back(pages)
        sequence.pages[sequence.released : sequence.released + len(pages)] = [-1] * len(pages)
        sequence.released += len(pages)

    def shrink(self, sequence: Sequence, length: int) -> None:
        kept = self.page_count(length)
        self._give_back(sequence.pages[max(kept, sequence.released) :])
        del sequence.pages[kept:]
        sequence.length, sequence.step_start = length, min(sequence.step_start, length)
        sequence.released, sequence.uploaded = min(sequence.released, kept), min(sequence.uploaded, kept)
        sequence.uploaded_released = min(sequence.uploaded_released, kept)

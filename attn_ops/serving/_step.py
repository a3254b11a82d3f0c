"""A step's index tensors, and how they reach the device."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from attn_ops.serving._pages import Sequence


@dataclass(frozen=True, eq=False)
class Step:
    """Where the T new tokens of B sequences go, in the order they were named. The next `extend` overwrites it.

    All are int32, on the cache's device, and at the same addresses in every step.
    """

    block_table: Tensor  # [B, width]; -1 for a page that was released
    seq_lens: Tensor  # [B], the new tokens included
    slots: Tensor  # [T]
    positions: Tensor  # [T], each token's place in its sequence
    cu_seqlens_q: Tensor | None = None  # [B + 1]; None in a decode step, where each sequence has one new token


torch.export.register_dataclass(Step, serialized_type_name="attn_ops.serving.Step")
torch.serialization.add_safe_globals([Step])  # a saved program holds its example inputs


def upload(values: array, device: torch.device) -> Tensor:
    """One copy, with no wait. PyTorch's pinned allocator reuses a block only once the copy from it has run."""
    staged = torch.frombuffer(values, dtype=torch.int32)
    return staged.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else staged.to(device)


class StepBuffers:
    """Sections of one buffer, so that a step's changes are one list of places and values, and one scatter.

    Each sequence keeps its row of `table` for life, and the device gathers a step's rows into `block_table`. So a
    page's id is uploaded once, however the batch changes. Past the batch, lengths are 0 and slots -1.
    """

    def __init__(self, sequences: int, length: int, page_size: int, tokens: int, device: torch.device) -> None:
        width = -(-length // page_size)
        sizes = {"rows": sequences, "seq_lens": sequences, "cu_seqlens_q": sequences + 1}
        sizes |= {"slots": tokens, "positions": tokens, "table": sequences * width}
        *starts, end = accumulate((size + -size % 4 for size in sizes.values()), initial=0)  # 16-byte aligned
        self._buffer = torch.zeros(end, dtype=torch.int32, device=device)
        self._starts = dict(zip(sizes, starts, strict=True))
        self._sections = {name: self._buffer.narrow(0, self._starts[name], size) for name, size in sizes.items()}
        self._sections["slots"].fill_(-1)
        self._table = self._sections["table"].view(sequences, width)
        self._block_table = torch.zeros_like(self._table)
        self._counting = array("i", range(max(end, length)))  # sliced for runs of places and positions
        self._rows: list[int] = []
        self._busy = 0  # entries that a padded decode step could reach, and that the last step filled
        self.latest: Step | None = None

    def view(self, batch: int, tokens: int, packed: bool) -> Step:
        return Step(
            self._block_table[:batch],
            self._sections["seq_lens"][:batch],
            self._sections["slots"][:tokens],
            self._sections["positions"][:tokens],
            self._sections["cu_seqlens_q"][: batch + 1] if packed else None,
        )

    def write(self, growth: list[tuple[Sequence, int]], slots: array) -> Step:
        """The step in which each sequence has just grown by its count."""
        places, values, positions = array("i"), array("i"), array("i")

        def change(section: str, entries: list[int] | array, offset: int = 0) -> None:
            start = self._starts[section] + offset
            places.extend(self._counting[start : start + len(entries)])
            values.extend(entries)

        batch, tokens, (most_sequences, width) = len(growth), len(slots), self._table.shape
        for sequence, count in growth:
            positions += self._counting[sequence.length - count : sequence.length]
            if (known := sequence.uploaded_released) < sequence.released:
                stale = sequence.pages[known : min(sequence.released, sequence.uploaded)]
                change("table", stale, sequence.row * width + known)
                sequence.uploaded_released = sequence.released
            if sequence.uploaded < len(sequence.pages):
                change("table", sequence.pages[sequence.uploaded :], sequence.row * width + sequence.uploaded)
                sequence.uploaded = len(sequence.pages)
        if (rows := [sequence.row for sequence, _ in growth]) != self._rows:
            change("rows", rows)
        table_changed = bool(places)

        change("seq_lens", [sequence.length for sequence, _ in growth] + [0] * (self._busy - batch))
        change("slots", slots + array("i", [-1]) * (self._busy - tokens))
        change("positions", positions + array("i", [0]) * (self._busy - tokens))
        if packed := tokens > batch:
            change("cu_seqlens_q", [0, *accumulate(count for _, count in growth)])

        step = self.view(batch, tokens, packed)
        if places:
            changes = upload(places + values, self._buffer.device)
            self._buffer.index_put_((changes[: len(places)],), changes[len(places) :])
        if table_changed:
            torch.index_select(self._table, 0, self._sections["rows"][:batch], out=step.block_table)
        self._rows, self._busy, self.latest = rows, min(tokens, most_sequences), step
        return step

    def pad_packed(self, batch: int, tokens: int, padded_tokens: int) -> None:
        """Follows a packed step with empty sequences, and rows outside any. `write` has zeroed their lengths."""
        self._sections["cu_seqlens_q"][batch + 1 :].fill_(tokens)
        self._sections["slots"][tokens:padded_tokens].fill_(-1)
        self._sections["positions"][tokens:padded_tokens].zero_()

    def outdate_step_of(self, sequence: Sequence) -> None:
        """Its slots may now lie in pages that another sequence reads."""
        if sequence.row in self._rows:
            self.latest = None

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Inside, every view is all padding, so running it reads and writes no page."""
        saved = self._buffer.clone()
        self._buffer.zero_()
        self._sections["slots"].fill_(-1)
        try:
            yield
        finally:
            self._buffer.copy_(saved)

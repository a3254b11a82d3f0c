"""Greedy generation on torch.ops.attn, with continuous batching and chunked prefill over a paged cache."""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from llama_model import Llama
from torch import Tensor

from attn_ops.serving import DecodeGraphs, PagedKVCache, Step

PAGE_SIZE = 16


@dataclass
class Request:
    prompt: list[int]
    max_tokens: int
    stop_token: int | None = None
    answer: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)  # behind each token of the answer, kept for checking

    @property
    def done(self) -> bool:
        return len(self.answer) == self.max_tokens or self.answer[-1:] == [self.stop_token]


class Server:
    """Runs up to `batch` requests at once, of up to `max_length` tokens each, and up to `chunk` tokens in a step."""

    def __init__(
        self, model: Llama, max_length: int, batch: int = 4, chunk: int = 64, backend: str = "auto", eager: bool = False
    ) -> None:
        self.model, self.batch, self.chunk, self.backend = model, batch, chunk, backend
        self.waiting: deque[Request] = deque()
        self.running: dict[int, Request] = {}  # by the cache's sequence number, oldest first
        self.decoded_tokens, self.decode_seconds = 0, 0.0
        self.cos, self.sin = model.rotary_tables(max_length)
        self.cache = PagedKVCache(
            layers=len(model.layers),
            kv_heads=model.config.kv_heads,
            head_size=model.config.head_size,
            pages=batch * math.ceil(max_length / PAGE_SIZE),  # with fewer, `extend` could raise OutOfPagesError
            page_size=PAGE_SIZE,
            max_sequences=batch,
            max_length=max_length,
            max_step_tokens=max(chunk, batch),
            dtype=model.norm.weight.dtype,
            device=model.device,
        )
        # Only decode is compiled and captured: its time goes on launches, and a prefill's on arithmetic.
        decode = self.forward if eager else torch.compile(self.forward, fullgraph=True)
        sizes = [min(size, batch) for size in (2, 8, 32, batch)]
        if backend == "torch" and model.device == "cuda":  # it reads lengths on the host, so it cannot be captured
            sizes = []
        self.captured = bool(sizes) and model.device == "cuda"
        self.decode = DecodeGraphs(decode, self.cache, [torch.zeros(1, dtype=torch.int64)], batch_sizes=sizes)

    def forward(self, step: Step, tokens: Tensor) -> Tensor:
        """Logits `[B, vocabulary]` after each sequence's last token. `tokens` `[T]` lie end to end, unpadded."""

        def attention(k_cache: Tensor, v_cache: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, _ = torch.ops.attn.append(q, k, v, k_cache, v_cache, self.cos, self.sin, step.slots, step.positions)
            return torch.ops.attn.paged(
                q, k_cache, v_cache, step.block_table, step.seq_lens, step.cu_seqlens_q, backend=self.backend
            )

        last_rows = slice(None) if step.cu_seqlens_q is None else step.cu_seqlens_q[1:] - 1
        return self.model(tokens, [partial(attention, *kv) for kv in self.cache.layers], last_rows)

    def _schedule(self) -> dict[int, list[int]]:
        """Each sequence's next tokens. Older ones come first, so no prompt holds up an answer that has begun."""
        while self.waiting and len(self.running) < self.batch:
            self.running[self.cache.add()] = self.waiting.popleft()
        scheduled, room = {}, self.chunk
        for sequence, request in self.running.items():
            if tokens := (request.answer[-1:] or request.prompt[self.cache.length(sequence) :])[:room]:
                scheduled[sequence], room = tokens, room - len(tokens)
        return scheduled

    def advance(self) -> None:
        """Run one step: a token for each answer, and pieces of prompts in the room that is left."""
        start, scheduled = time.perf_counter(), self._schedule()
        step = self.cache.extend({sequence: len(tokens) for sequence, tokens in scheduled.items()})
        packed = torch.tensor([token for tokens in scheduled.values() for token in tokens], device=self.model.device)
        decoding = step.cu_seqlens_q is None
        logits = self.decode(step, packed) if decoding else self.forward(step, packed)
        for sequence, row, token in zip(scheduled, logits, logits.argmax(-1).tolist(), strict=True):
            request = self.running[sequence]
            if self.cache.length(sequence) >= len(request.prompt):
                request.answer.append(token)
                request.logits.append(row)
            if request.done:
                self.cache.free(sequence)
                del self.running[sequence]
        if decoding:
            self.decoded_tokens += len(scheduled)
            self.decode_seconds += time.perf_counter() - start

    def stream(self, request: Request) -> Iterator[int]:
        """A waiting or running request's tokens, as they come. The other requests advance meanwhile."""
        given = 0
        while given < len(request.answer) or not request.done:
            while given == len(request.answer):
                self.advance()
            yield request.answer[given]
            given += 1

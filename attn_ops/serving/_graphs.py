"""A step, replayed from CUDA graphs."""

import gc
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Generic, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from attn_ops._torch_private import pytree
from attn_ops.serving._cache import PagedKVCache
from attn_ops.serving._padding import PaddedCall
from attn_ops.serving._step import Step

Result = TypeVar("Result")


class _Recorder:
    """Captures into one memory pool. A replay may so overwrite any graph's result, which must be copied at once."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(self, call: Callable[[], Result]) -> Callable[[], Result]:
        collecting = gc.isenabled()
        with torch.cuda.device(self.device):
            self.stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self.stream):
                    call()  # libraries set up their workspace for a stream at first use, and it must outlive the pool
                graph = torch.cuda.CUDAGraph()
                gc.disable()  # freeing an older graph in the middle of a capture would break it
                with torch.cuda.graph(graph, self.pool, self.stream):
                    result = call()
            finally:
                if collecting:
                    gc.enable()
                torch.cuda.current_stream().wait_stream(self.stream)

        def replay() -> Result:
            graph.replay()
            return result

        return replay


class _Graph(NamedTuple, Generic[Result]):
    tokens: int
    packed: bool
    run: Callable[[], Result]


class DecodeGraphs(Generic[Result]):
    """`function(step, *inputs)`, captured now for each of `batch_sizes` and `token_counts`, and called in the same way.

    Each input has a row for each token, and `example_inputs` give their dtypes and the shapes of a row. The result is
    a tensor, or a tuple, list or dict of them, with a row for each token. No gradients are recorded. With a tuple of
    caches, `step` is a tuple of their steps.

    A decode step is padded to the next batch size, and any other to the next token count. It is then replayed, or
    without a GPU passed to `function`. A step past the largest goes to `function` as it is. No `write_cache` or
    `append` stores a padding row, as long as the function keeps the rows in their order.
    """

    def __init__(
        self,
        function: Callable[..., Result],
        cache: PagedKVCache | Sequence[PagedKVCache],
        example_inputs: Sequence[Tensor],
        *,
        batch_sizes: Iterable[int] = (),
        token_counts: Iterable[int] = (),
    ) -> None:
        self._single = isinstance(cache, PagedKVCache)
        caches = [cache] if isinstance(cache, PagedKVCache) else list(cache)
        if len(devices := {each._device for each in caches}) != 1:
            raise ValueError(f"the caches are on {len(devices)} devices, but must be on one")
        device, most_sequences = devices.pop(), min(each._max_sequences for each in caches)
        sizes = _checked_sizes("batch_sizes", batch_sizes, "max_sequences", most_sequences)
        most_tokens = min(each._max_step_tokens for each in caches)
        counts = _checked_sizes("token_counts", token_counts, "max_step_tokens", most_tokens)
        if isinstance(example_inputs, Tensor):
            raise TypeError("example_inputs is a tensor, but must be a list or tuple of them")
        self._function, self._buffers = function, [each._buffers for each in caches]
        self._tree_map = pytree().tree_map
        with torch.inference_mode(False):
            rows = max(sizes + counts, default=0)
            self._inputs = [t.new_zeros((rows, *t.shape[1:]), device=device) for t in example_inputs]

        # (tokens, sequences). A packed step has more tokens than sequences, and a decode step as many.
        shapes = [(size, size) for size in sizes] + [(n, min(n - 1, most_sequences)) for n in counts if n > 1]
        self._graphs: list[_Graph[Result]] = []
        recorder = _Recorder(device) if device.type == "cuda" else None
        with torch.no_grad(), ExitStack() as stack:
            for buffers in self._buffers:
                stack.enter_context(buffers.idle())
            for tokens, batch in sorted(shapes, reverse=True):  # smaller graphs then fit in the memory of the largest
                self._graphs.insert(0, self._capture(tokens, batch, recorder))

    def _capture(self, tokens: int, batch: int, recorder: _Recorder | None) -> _Graph[Result]:
        packed = tokens > batch
        steps = tuple(buffers.view(batch, tokens, packed) for buffers in self._buffers)
        arguments = steps[0] if self._single else steps, *(t[:tokens] for t in self._inputs)
        call = PaddedCall(partial(self._function, *arguments), [step.slots for step in steps])
        _check_result(call(), tokens, "tokens" if packed else "sequences")  # this compiles what a capture could not
        return _Graph(tokens, packed, recorder.record(call) if recorder else call)

    def __call__(self, step: Step | Sequence[Step], *inputs: Tensor) -> Result:
        first = self._check_steps([step] if isinstance(step, Step) else step)
        batch, tokens = first.seq_lens.shape[0], first.slots.shape[0]
        self._check_inputs(inputs, tokens)
        packed = tokens > batch
        graph = next((graph for graph in self._graphs if graph.packed == packed and graph.tokens >= tokens), None)
        with torch.no_grad():
            if graph is None:
                return self._function(step, *inputs)
            if packed:
                for buffers in self._buffers:
                    buffers.pad_packed(batch, tokens, graph.tokens)
            for buffer, given in zip(self._inputs, inputs, strict=True):
                buffer[:tokens].copy_(given)
            return self._tree_map(lambda t: t[:tokens].clone(), graph.run())

    def __getstate__(self) -> NoReturn:
        raise TypeError("DecodeGraphs cannot be copied, as it would still write the old cache. Make one for the new")

    def _check_steps(self, steps: Sequence[Step]) -> Step:
        """A graph reads the buffers that it was captured with. Returns the first step."""
        if len(steps) != len(self._buffers):
            raise TypeError(f"{len(steps)} steps were given, but there are {len(self._buffers)} caches")
        if any(step is not buffers.latest for step, buffers in zip(steps, self._buffers, strict=True)):
            raise ValueError(
                "step must be the one that this cache's last extend returned, and run before its sequences change"
            )
        shapes = [(step.seq_lens.shape[0], step.slots.shape[0]) for step in steps]
        if len(set(shapes)) > 1:
            raise ValueError(f"the steps have (sequences, tokens) of {shapes}, but must all have the same")
        return steps[0]

    def _check_inputs(self, inputs: tuple[Tensor, ...], tokens: int) -> None:
        """`copy_` would cast or broadcast in silence."""
        if len(inputs) != len(self._inputs):
            raise TypeError(f"{len(inputs)} inputs were given, but example_inputs had {len(self._inputs)}")
        for number, (buffer, given) in enumerate(zip(self._inputs, inputs, strict=True)):
            shape = (tokens, *buffer.shape[1:])
            if (given.shape, given.dtype, given.device) != (shape, buffer.dtype, buffer.device):
                raise ValueError(
                    f"input {number} is {given.dtype} {list(given.shape)} on {given.device}, "
                    f"but must be {buffer.dtype} {list(shape)} on {buffer.device}"
                )


def _checked_sizes(name: str, given: Iterable[int], limit_name: str, limit: int) -> list[int]:
    sizes = sorted(set(given))
    if not all(1 <= size <= limit for size in sizes):
        raise ValueError(f"{name} is {sizes}, but each must be from 1 to {limit_name} = {limit}")
    return sizes


def _check_result(result: object, rows: int, of: str) -> None:
    for leaf in pytree().tree_leaves(result):
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (rows,):
            found = f"shape {list(leaf.shape)}" if isinstance(leaf, Tensor) else type(leaf).__name__
            raise ValueError(f"function returned {found} for {rows} {of}, but must return a row for each")

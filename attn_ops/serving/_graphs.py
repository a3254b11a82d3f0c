"""A decode step, replayed from CUDA graphs."""

import gc
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Generic, NoReturn, TypeVar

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


class DecodeGraphs(Generic[Result]):
    """`function(step, *inputs)`, captured now for each of `batch_sizes`, and called in the same way.

    Each input has a row for each token, and `example_inputs` give their dtypes and the shapes of a row. The result is
    a tensor, or a tuple, list or dict of them, with a row for each sequence. No gradients are recorded.

    A decode step is padded to the next size and replayed, or without a GPU padded and passed to `function`. Any other
    step, and a batch past the largest size, goes to `function` as it is. Capture and padding write no page
    of any cache.
    """

    def __init__(
        self,
        function: Callable[..., Result],
        cache: PagedKVCache,
        example_inputs: Sequence[Tensor],
        *,
        batch_sizes: Iterable[int],
    ) -> None:
        sizes = sorted(set(batch_sizes))
        if not all(1 <= size <= cache._max_sequences for size in sizes):
            raise ValueError(
                f"batch_sizes is {sizes}, but each must be from 1 to max_sequences = {cache._max_sequences}"
            )
        if isinstance(example_inputs, Tensor):
            raise TypeError("example_inputs is a tensor, but must be a list or tuple of them")
        self._function, self._cache, self._sizes = function, cache, sizes
        self._tree_map = pytree().tree_map
        with torch.inference_mode(False):
            rows = max(sizes, default=0)
            self._inputs = [t.new_zeros((rows, *t.shape[1:]), device=cache._device) for t in example_inputs]

        self._runs: dict[int, Callable[[], Result]] = {}
        recorder = _Recorder(cache._device) if cache._device.type == "cuda" else None
        with torch.no_grad(), cache._buffers.idle():
            for size in reversed(sizes):  # smaller graphs then fit in the memory of the largest
                step = cache._buffers.view(size, size, False)
                call = PaddedCall(partial(function, step, *(t[:size] for t in self._inputs)), [step.slots])
                _check_result(call(), size)  # this compiles what a capture could not
                self._runs[size] = recorder.record(call) if recorder else call

    def __call__(self, step: Step, *inputs: Tensor) -> Result:
        self._check_arguments(step, inputs)
        batch = step.seq_lens.shape[0]
        size = next((size for size in self._sizes if size >= batch), None)
        with torch.no_grad():
            if size is None or step.cu_seqlens_q is not None:
                return self._function(step, *inputs)
            for buffer, given in zip(self._inputs, inputs, strict=True):
                buffer[:batch].copy_(given)
            return self._tree_map(lambda t: t[:batch].clone(), self._runs[size]())

    def __getstate__(self) -> NoReturn:
        raise TypeError("DecodeGraphs cannot be copied, as it would still write the old cache. Make one for the new")

    def _check_arguments(self, step: Step, inputs: tuple[Tensor, ...]) -> None:
        """A graph reads the buffers that it was captured with, and `copy_` would cast or broadcast in silence."""
        if step is not self._cache._buffers.latest:
            raise ValueError(
                "step must be the one that this cache's last extend returned, and run before its sequences change"
            )
        if len(inputs) != len(self._inputs):
            raise TypeError(f"{len(inputs)} inputs were given, but example_inputs had {len(self._inputs)}")
        for number, (buffer, given) in enumerate(zip(self._inputs, inputs, strict=True)):
            shape = (step.slots.shape[0], *buffer.shape[1:])
            if (given.shape, given.dtype, given.device) != (shape, buffer.dtype, buffer.device):
                raise ValueError(
                    f"input {number} is {given.dtype} {list(given.shape)} on {given.device}, "
                    f"but must be {buffer.dtype} {list(shape)} on {buffer.device}"
                )


def _check_result(result: object, batch: int) -> None:
    for leaf in pytree().tree_leaves(result):
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (batch,):
            found = f"shape {list(leaf.shape)}" if isinstance(leaf, Tensor) else type(leaf).__name__
            raise ValueError(f"function returned {found} for {batch} sequences, but must return a row for each")

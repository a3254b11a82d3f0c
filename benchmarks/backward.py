"""Forward plus backward on the prefill cases, and its peak memory: python -m benchmarks.backward"""

import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from math import ceil

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import ours
from benchmarks.case import Case
from benchmarks.cases import PREFILL, K, prefill
from benchmarks.inputs import Inputs
from benchmarks.peers import PEERS
from benchmarks.reference import WrongResult, check_error
from benchmarks.results import OURS, Row, reason
from benchmarks.run import Run, add_arguments, check_arguments
from benchmarks.timing import GraphTimer, take_turns
from benchmarks.worker import Watch

WORK = 3.5  # times the forward pass's: the customary count, of five matrix products in the backward pass
FLOPS_IN_A_GRAPH = 2e11  # small cases are repeated up to this
CASES = [replace(case, name=case.name.replace("prefill/", "train/")) for case in PREFILL]


def _flash_attention_2(inputs: Inputs) -> Tensor:
    """The copy inside PyTorch, on dense input where the case allows it."""
    if not inputs.case.uniform:
        return PEERS["fa2"].prepare(inputs)()
    q, k, v = (t.transpose(1, 2) for t in inputs.dense())
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=inputs.case.causal, enable_gqa=True).transpose(1, 2)


# Each makes its views anew, so that all of autograd's nodes belong to the stream that is being captured.
PEER_FORWARDS: dict[str, Callable[[Inputs], Tensor]] = {
    "fa2": _flash_attention_2,
    "cudnn": lambda inputs: PEERS["cudnn"].prepare(inputs)(),
    "fa4": lambda inputs: PEERS["fa4"].prepare(inputs)(),
}


class Workload:
    def __init__(self, case: Case, device: str = "cuda") -> None:
        self.inputs = Inputs(case, device)
        self.leaves = [t.requires_grad_() for t in (self.inputs.q, self.inputs.k, self.inputs.v)]
        self.grad_out = torch.randn_like(self.inputs.q)
        self.gradients: tuple[Tensor, ...] = ()  # of the latest step

    def step(self, who: str) -> Tensor:
        self.gradients = ()
        out = ours.prepare(self.inputs, who)() if who in OURS else PEER_FORWARDS[who](self.inputs)
        self.gradients = torch.autograd.grad(out, self.leaves, self.grad_out.view(out.shape))
        return self.gradients[0]


class Reference:
    """Float64 gradients for the last KV head of the last sequence, and for its query heads."""

    def __init__(self, load: Workload) -> None:
        self.case = case = load.inputs.case
        q, k, v = (self._part(t).requires_grad_() for t in load.leaves)
        grad_out, keys = self._part(load.grad_out), torch.arange(case.k_lens[-1], device=q.device)
        for rows in keys.split(2 * K):
            mask = keys <= rows[:, None] if case.causal else None
            scaled_dot_product_attention(q[:, rows], k, v, mask, enable_gqa=True).backward(grad_out[:, rows])
        self.expected = [t.grad for t in (q, k, v) if t.grad is not None]

    def _part(self, t: Tensor) -> Tensor:
        """`[heads, tokens, D]`."""
        return t.detach()[-self.case.k_lens[-1] :, -(t.shape[1] // self.case.kv_heads) :].transpose(0, 1).double()

    def error(self, gradients: tuple[Tensor, ...]) -> float:
        """The largest relative error among the three. NaN anywhere counts as infinite."""
        if not all(t.isfinite().all() for t in gradients):
            return torch.inf
        pairs = zip(gradients, self.expected, strict=True)
        return max(float((self._part(t) - expected).norm() / expected.norm()) for t, expected in pairs)


def _checked_timer(load: Workload, reference: Reference, who: str) -> GraphTimer:
    timer = GraphTimer([lambda: load.step(who)], ceil(FLOPS_IN_A_GRAPH / load.inputs.case.flops))
    for gradient in load.gradients:
        gradient.fill_(torch.nan)
    timer.result()
    check_error(reference.error(load.gradients))
    return timer


def _may_refuse(who: str, error: Exception) -> bool:
    if who == "cudnn":  # not every release of it has a backward pass for head size 256
        return not isinstance(error, WrongResult)
    return who in OURS and who != "auto" and isinstance(error, NotImplementedError)


def warm_up(case: Case, backend: str, device: str = "cuda", watch: Watch = nullcontext) -> None:
    load = Workload(case, device)
    with watch(backend):
        load.step(backend)


def measure(case: Case, contenders: Sequence[str], device: str = "cuda", watch: Watch = nullcontext) -> Row:
    torch.manual_seed(0)
    row, load, timers = Row(case.kind, int(WORK * case.flops), case.bytes_moved), Workload(case, device), {}
    reference = Reference(load)
    for who in contenders:
        try:
            if who in OURS or PEERS[who].takes(case):
                with watch(who):
                    timers[who] = _checked_timer(load, reference, who)
        except Exception as error:  # the others' times are still worth having
            (row.left_out if _may_refuse(who, error) else row.failed)[who] = reason(error)
    row.microseconds = take_turns(timers, rounds=3, watch=watch)
    return row


def peak_memory(tokens: int, watch: Watch = nullcontext, who: str = "auto") -> float:
    """All that a step allocates, out and the gradients included, over the bytes of q, k and v."""
    load = Workload(prefill("", [tokens]))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with watch(who):
        load.step(who)
    return (torch.cuda.max_memory_allocated() - before) / sum(t.nbytes for t in load.leaves)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.backward", description=__doc__)
    add_arguments(parser, list(PEER_FORWARDS), list(PEER_FORWARDS), ["train/", "memory"])
    parser.add_argument("--no-cudnn", action="store_true", help="it takes seconds to build its kernels")
    arguments = parser.parse_args(argv)
    wanted = check_arguments(parser, arguments, list(PEER_FORWARDS), [*(case.name for case in CASES), "memory"])
    arguments.who = [who for who in arguments.who if not (who == "cudnn" and arguments.no_cudnn)]
    cases = [case for case in CASES if case.name in wanted]
    with Run(arguments) as run:
        run.compile(warm_up, cases)
        run.measure(measure, cases)
        for who, tokens in product(run.contenders, (8 * K, 16 * K, 32 * K) if "memory" in wanted else ()):
            if ratio := run.attempt(f"peak memory of {who}", partial(peak_memory, who=who), tokens):
                run.results.training_memory_of(who)[str(tokens)] = ratio
    return run.status


if __name__ == "__main__":
    sys.exit(main())

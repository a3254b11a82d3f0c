"""The drop-in for SDPA beside PyTorch's own kernels and FlexAttention: python -m benchmarks.sdpa"""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from math import ceil
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from attn_ops.compat import sdpa
from benchmarks.backward import FLOPS_IN_A_GRAPH, WORK
from benchmarks.cases import K
from benchmarks.reference import TOLERANCE, WrongResult, check_error
from benchmarks.results import OURS, Row, reason
from benchmarks.run import Run, add_arguments, check_arguments
from benchmarks.sdpa_cases import CASES, ModelCall
from benchmarks.timing import GraphTimer, take_turns
from benchmarks.worker import Watch

KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
PEERS = [*KERNELS, "flex"]
FLOAT32_TOLERANCE = 2e-5  # which plain TF32 would miss by far


class Workload:
    """q, k and v are `[B, H, S, D]` views of token-major tensors, as a model's projections leave them."""

    def __init__(self, case: ModelCall, device: str = "cuda") -> None:
        torch.manual_seed(0)
        self.case, self.mask = case, case.mask(case).to(device) if case.mask else None
        lengths = case.q_lens[0], case.k_lens[0], case.k_lens[0], case.q_lens[0]
        *self.leaves, self.grad_out = (
            torch.randn(case.batch, length, case.heads, case.dim, device=device).to(case.dtype) for length in lengths
        )
        self.results: tuple[Tensor, ...] = ()  # of the latest step: out, and any gradients

    @property
    def flops(self) -> int:
        """Only for the keys that the mask shows."""
        mask = self.mask
        share = 1 if mask is None or mask.is_floating_point() else int(mask.count_nonzero()) / mask.numel()
        return int(self.case.flops * share * (WORK if self.case.backward else 1))

    def step(self, attend: Callable[..., Tensor]) -> Tensor:
        self.results = ()
        leaves = [t.detach().requires_grad_(self.case.backward) for t in self.leaves]
        out = attend(*(t.transpose(1, 2) for t in leaves)).transpose(1, 2)
        self.results = (out.detach(), *(torch.autograd.grad(out, leaves, self.grad_out) if self.case.backward else ()))
        return self.results[0]


class Reference:
    """Float64 results for the last head of the last sequence."""

    def __init__(self, load: Workload) -> None:
        q, k, v, grad_out = (t[-1, :, -1].double().requires_grad_() for t in (*load.leaves, load.grad_out))
        parts = []
        for rows in torch.arange(len(q), device=q.device).split(2 * K):
            mask = torch.arange(len(k), device=q.device) <= rows[:, None] if load.case.causal else None
            if load.mask is not None:
                mask = load.mask[-1, -1].expand(len(q), -1)[rows]
                mask = mask.double() if mask.is_floating_point() else mask
            parts.append(scaled_dot_product_attention(q[None, rows], k[None], v[None], mask)[0])
            parts[-1].backward(grad_out[rows].detach())
        self.expected = [torch.cat(parts).detach(), *(t.grad for t in (q, k, v) if t.grad is not None)]

    def check(self, results: tuple[Tensor, ...]) -> None:
        for t, expected in zip(results, self.expected, strict=False):
            error = float((t[-1, :, -1] - expected).norm() / expected.norm()) if t.isfinite().all() else torch.inf
            check_error(error, FLOAT32_TOLERANCE if t.dtype == torch.float32 else TOLERANCE)


def contender(load: Workload, who: str) -> Callable[..., Tensor] | None:
    """A function of q, k and v, if this contender is meant for the case."""
    case, mask = load.case, load.mask
    if who == "flex":  # for masks with blocks to skip; it is given its block mask for free
        if mask is None or mask.dtype != torch.bool or mask.shape[2] == 1:
            return None
        sizes = case.batch, None, case.q_lens[0], case.k_lens[0]
        each = mask[:, 0].expand(case.batch, -1, -1)
        blocks = create_block_mask(lambda b, h, i, j: each[b, i, j], *sizes, device=mask.device)
        return partial(torch.compile(flex_attention, dynamic=False), block_mask=blocks)
    if (who == "fa2" and mask is not None) or (who in ("fa2", "cudnn") and case.dtype == torch.float32):
        return None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if who in OURS:
            with patch.dict(os.environ, ATTN_OPS_BACKEND=who):
                return sdpa.scaled_dot_product_attention(q, k, v, mask, is_causal=case.causal)
        with sdpa_kernel(KERNELS[who]), warnings.catch_warnings(action="ignore"):  # a refusal's long reasons
            return scaled_dot_product_attention(q, k, v, mask, is_causal=case.causal)

    return attend


def _checked_timer(load: Workload, reference: Reference, attend: Callable[..., Tensor]) -> GraphTimer:
    timer = GraphTimer([partial(load.step, attend)], ceil(FLOPS_IN_A_GRAPH / load.flops))
    for t in load.results:
        t.fill_(torch.nan)
    timer.result()
    reference.check(load.results)
    return timer


def warm_up(case: ModelCall, backend: str, device: str = "cuda", watch: Watch = nullcontext) -> None:
    load = Workload(case, device)
    if attend := contender(load, backend):
        with watch(backend):
            load.step(attend)


def measure(case: ModelCall, contenders: Sequence[str], device: str = "cuda", watch: Watch = nullcontext) -> Row:
    load, timers = Workload(case, device), {}
    row, reference = Row(case.kind, load.flops, case.bytes_moved), Reference(load)
    for who in contenders:
        try:
            with watch(who):
                if attend := contender(load, who):
                    timers[who] = _checked_timer(load, reference, attend)
        except Exception as error:  # each of PyTorch's kernels refuses some head sizes
            refused = who != "auto" and not isinstance(error, WrongResult)
            (row.left_out if refused else row.failed)[who] = reason(error)
    row.microseconds = take_turns(timers, rounds=3, watch=watch)
    return row


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.sdpa", description=__doc__)
    add_arguments(parser, PEERS, PEERS, ["sdpa/", "sdpa-train/"])
    arguments = parser.parse_args(argv)
    wanted = check_arguments(parser, arguments, PEERS, [case.name for case in CASES])
    cases = [case for case in CASES if case.name in wanted]
    with Run(arguments) as run:
        run.compile(warm_up, cases)
        run.measure(measure, cases)
    return run.status


if __name__ == "__main__":
    sys.exit(main())

"""Float64 results for some rows of every sequence, so that only right answers are timed."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.case import Case
from benchmarks.inputs import Inputs

TOLERANCE = 1e-2  # bf16 rounding alone gives about 3e-3
KEYS_AT_ONCE = 1 << 15


class WrongResult(Exception):
    pass


def check_error(error: float, tolerance: float = TOLERANCE) -> None:
    if error > tolerance:
        raise WrongResult(f"its relative error is {error:.2g}, and the limit is {tolerance}")


def _groups(case: Case) -> Iterator[tuple[int, int, list[int]]]:
    """(q_len, k_len, sequences). Sequences of the same lengths go together: thousands, one by one, take seconds."""
    by_lengths = defaultdict(list)
    for sequence, lengths in enumerate(zip(case.q_lens, case.k_lens, strict=True)):
        by_lengths[lengths].append(sequence)
    for (q_len, k_len), sequences in by_lengths.items():
        step = max(1, KEYS_AT_ONCE // k_len)
        for start in range(0, len(sequences), step):
            yield q_len, k_len, sequences[start : start + step]


def _attend(inputs: Inputs, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
    """q is `[B, rows, H, D]` at `positions` `[B, rows]`, and k and v are `[B, keys, Hk, D]`."""
    case = inputs.case
    per_head = (case.kv_heads, -1, 1, 1)
    scores = torch.einsum("brhgd,bkhd->bhgrk", q.unflatten(2, (case.kv_heads, -1)), k) / case.dim**0.5
    behind = positions[:, None, None, :, None] - torch.arange(k.shape[1], device=q.device)  # p - j
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if case.alibi:
        scores -= inputs.options["alibi_slopes"].double().view(per_head) * behind.abs()
    if case.causal:
        scores.masked_fill_(behind < 0, -torch.inf)
    if case.window_left >= 0:
        scores.masked_fill_(behind > case.window_left, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    if case.sinks:
        lse = torch.logaddexp(lse, inputs.options["sinks"].double().view(per_head))
    return torch.einsum("bhgrk,bkhd->brhgd", (scores - lse).exp(), v).flatten(2, 3)


class Reference:
    """Covers 64 random rows of each sequence, or fewer when there are more than 128 sequences."""

    def __init__(self, inputs: Inputs) -> None:
        device = inputs.q.device
        rows_each = max(1, min(64, 8192 // inputs.case.batch))
        tokens, results = [], []
        for q_len, k_len, members in _groups(inputs.case):
            sequences = torch.tensor(members, device=device)[:, None]
            rows = torch.rand(len(members), q_len, device=device).argsort()[:, :rows_each]
            chosen = inputs.cu_seqlens_q[sequences] + rows
            k, v = inputs.keys_and_values(sequences, torch.arange(k_len, device=device))
            result = _attend(inputs, inputs.q[chosen].double(), k.double(), v.double(), rows + k_len - q_len)
            tokens.append(chosen.flatten())
            results.append(result.flatten(0, 1))
        self.tokens = torch.cat(tokens)  # [rows]
        self.expected = torch.cat(results)  # [rows, H, D]

    def error(self, out: Tensor) -> float:
        """The largest relative error in one head of one row. NaN counts as infinite."""
        found = out.flatten(0, -3)[self.tokens].double()
        errors = (found - self.expected).norm(dim=-1) / self.expected.norm(dim=-1)
        return float(errors.where(~errors.isnan(), torch.inf).max())

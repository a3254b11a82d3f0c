"""How close a result must be: within twice plain PyTorch's error in the same dtype, plus a floor."""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

ULPS = 4


class Expected(NamedTuple):
    """On the CPU, with all tokens in one dimension."""

    out: Tensor  # float64 [T, H, Dv]
    lse: Tensor  # float64 [T, H]
    plain_out: Tensor
    plain_lse: Tensor
    out_size: Tensor  # [T, H]: the magnitude whose last place counts; 0 for a row that sees no key
    score_ulp: Tensor  # [T, 1]: a unit in the last place of the token's scores and sums


def spans(numbers, most=12):
    """'0-3, 7' for [0, 1, 2, 3, 7]."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(words[:most]) + (", ..." if len(words) > most else "")


def _distance(a, b):
    """Zero between equal infinities, and infinite from a NaN."""
    return (a.double() - b).abs().masked_fill(a == b, 0).nan_to_num(torch.inf, torch.inf)


def _largest(t):
    return t.nan_to_num(0, 0).max().item() if t.numel() else 0.0


def _report(name, got, truth, error, allowed, name_tokens):
    off = error > allowed
    if not off.any():
        return []
    token, head = divmod((error - allowed).argmax().item(), off.shape[1])
    tokens, heads = (off.any(dim).nonzero().flatten().tolist() for dim in (1, 0))
    got_row, true_row = got[token, head].reshape(-1), truth[token, head].reshape(-1)
    wrong = (_distance(got_row, true_row) > allowed[token, head]).nonzero().flatten().tolist()
    return [
        f"{name}: {off.sum()} of {off.numel()} rows are off, with {got.isnan().sum()} NaN",
        f"  at {name_tokens(tokens)}; heads {spans(heads)}",
        f"  worst: {name_tokens([token])}, head {head}, elements {spans(wrong)}:"
        f" error {error[token, head]:.3g}, allowed {allowed[token, head]:.3g};"
        f" got {got_row[wrong[0]]:.6g} for {true_row[wrong[0]]:.6g}",
    ]


def faults(out, lse, expected, name_tokens=lambda tokens: f"tokens {spans(tokens)}"):
    """Lines that say which rows are off; none if all is well. `lse` may be None."""
    eps = torch.finfo(out.dtype).eps
    out = out.cpu().reshape(expected.out.shape)
    plain = _distance(expected.plain_out, expected.out).amax(-1)
    # Rows that average many keys are small, and get the worst relative error: large rows must not hide their faults.
    plain = (_largest(plain / expected.out_size) * expected.out_size).clamp(max=_largest(plain))
    allowed = 2 * plain + ULPS * (eps + expected.score_ulp) * expected.out_size
    lines = _report("out", out, expected.out, _distance(out, expected.out).amax(-1), allowed, name_tokens)
    if lse is not None:
        floor = eps + ULPS * (expected.score_ulp + torch.finfo(lse.dtype).eps * expected.lse.nan_to_num(0, 0, 0).abs())
        allowed = 2 * _largest(_distance(expected.plain_lse, expected.lse)) + floor
        lse = lse.cpu().reshape(expected.lse.shape)
        lines += _report("lse", lse, expected.lse, _distance(lse, expected.lse), allowed, name_tokens)
    return lines


def assert_same_bits(got, wanted, context=""):
    """For two tensors, or two tuples of them."""
    __tracebackhide__ = True
    if isinstance(got, Tensor):
        got, wanted = (got,), (wanted,)
    for number, (a, b) in enumerate(zip(got, wanted, strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), context
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
        differs = a.view(bits).cpu() != b.view(bits).cpu()
        if differs.any():
            where = " x ".join(f"[{spans(index.unique().tolist())}]" for index in differs.nonzero().T)
            gap = (a.cpu().double() - b.cpu().double())[differs].abs().max()
            raise AssertionError(
                f"tensor {number}: {differs.sum()} elements differ, by {gap:.3g}, in {where}\n{context}"
            )

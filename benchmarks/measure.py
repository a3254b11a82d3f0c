"""One case: prepare each contender, check its result, then time them all in turns."""

from collections.abc import Sequence
from contextlib import nullcontext
from math import ceil

import torch

from benchmarks import ours
from benchmarks.case import Case
from benchmarks.inputs import Inputs
from benchmarks.peers import PEERS
from benchmarks.reference import Reference, WrongResult, check_error
from benchmarks.results import OURS, Row, reason
from benchmarks.timing import GraphTimer, HostTimer, scratch_bytes, take_turns
from benchmarks.worker import Watch

BYTES_IN_ROTATION = 200 * 2**20  # four times an H100's L2, so that a call finds none of its inputs there
MOST_INPUT_SETS = 48


def _effort(case: Case) -> tuple[int, int]:
    """Rounds, and the fewest calls in a graph. The surveys look for large effects, and get less time."""
    return (3, 4) if case.family in ("sweep", "length") else (5, 8)


class _Workload:
    """A case's input sets, and the right answer for the last of them."""

    def __init__(self, case: Case, device: str) -> None:
        self.on_host = case.family == "host"
        count = 1 if self.on_host else min(MOST_INPUT_SETS, ceil(BYTES_IN_ROTATION / case.bytes_moved))
        self.input_sets = [Inputs(case, device) for _ in range(count)]
        self.reference = Reference(self.input_sets[-1])

    def checked_timer(self, who: str, fewest_calls: int) -> GraphTimer | HostTimer:
        calls = [ours.prepare(x, who) if who in OURS else PEERS[who].prepare(x) for x in self.input_sets]
        timer = HostTimer(calls[0]) if self.on_host else GraphTimer(calls, ceil(fewest_calls / len(calls)))
        check_error(self.reference.error(timer.result()))
        return timer


def _may_refuse(who: str, case: Case, error: Exception) -> bool:
    if who in OURS:  # a named backend may decline a call, but auto takes them all
        return who != "auto" and isinstance(error, NotImplementedError)
    return case.family in ("sweep", "traffic") and not isinstance(error, WrongResult)


def _takes(who: str, case: Case) -> bool:
    return who in OURS or (case.baseline is None and case.family != "cliff" and PEERS[who].takes(case))


def warm_up(case: Case, backend: str, device: str = "cuda", watch: Watch = nullcontext) -> None:
    """Leave the case's kernels in the disk cache."""
    for each in filter(None, (case, case.baseline)):
        torch.cuda.empty_cache()  # other processes share the GPU
        call = ours.prepare(Inputs(each, device), backend)
        with watch(backend):
            call()


def measure(case: Case, contenders: Sequence[str], device: str = "cuda", watch: Watch = nullcontext) -> Row:
    row = Row(case.kind, case.flops, case.bytes_moved, shape=case.describe() if case.family == "traffic" else "")
    contenders = [who for who in contenders if _takes(who, case)]
    if not contenders:
        return row
    torch.manual_seed(0)
    rounds, fewest_calls = _effort(case)
    workloads = {"case": _Workload(case, device)}
    if case.baseline is not None:
        workloads["baseline"] = _Workload(case.baseline, device)

    timers: dict[tuple[str, str], GraphTimer | HostTimer] = {}
    for who in contenders:
        try:
            with watch(who):
                checked = {(who, role): load.checked_timer(who, fewest_calls) for role, load in workloads.items()}
                if who in OURS:
                    row.scratch_bytes[who] = scratch_bytes(ours.prepare(workloads["case"].input_sets[0], who))
            timers |= checked
        except Exception as error:  # the others' times are still worth having
            (row.left_out if _may_refuse(who, case, error) else row.failed)[who] = reason(error)

    for (who, role), microseconds in take_turns(timers, rounds, lambda key: watch(key[0])).items():
        (row.microseconds if role == "case" else row.baseline_microseconds)[who] = microseconds
    return row

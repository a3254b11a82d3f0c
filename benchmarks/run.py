"""What the commands share: their flags, and a run that outlives any contender and saves as it goes."""

import argparse
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from threading import Thread
from typing import Any, Self

import torch

from benchmarks.case import Case
from benchmarks.peers import PEERS
from benchmarks.report import markdown, remarks
from benchmarks.results import OURS, Results, Row
from benchmarks.worker import Failure, Result, Worker


def add_arguments(parser: argparse.ArgumentParser, peers: list[str], default: list[str], families: list[str]) -> None:
    parser.add_argument("--cases", default="", metavar="REGEX", help="sought in the names: " + ", ".join(families))
    parser.add_argument("--who", default=",".join(["auto", *default]), help="a list from " + ",".join([*OURS, *peers]))
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to save the results, after each case")
    jobs = min(8, os.cpu_count() or 1)
    parser.add_argument("--jobs", type=int, default=jobs, metavar="N", help="processes that first compile our kernels")
    parser.add_argument(
        "--timeout", type=float, default=900, metavar="SECONDS", help="for a contender on a case, its build included"
    )


def check_arguments(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, peers: list[str], names: list[str]
) -> set[str]:
    """The names that --cases picks. --who becomes a list."""
    arguments.who = list(dict.fromkeys(arguments.who.split(",")))
    if unknown := [who for who in arguments.who if who not in (*OURS, *peers)]:
        parser.error(f"--who names {unknown[0]!r}, but the choices are {','.join([*OURS, *peers])}")
    try:
        wanted = set(filter(re.compile(arguments.cases).search, names))
    except re.error as error:
        parser.error(f"--cases is not a regular expression: {error}")
    if not wanted:
        families = dict.fromkeys(name.partition("/")[0] for name in names)
        parser.error(f"--cases matches nothing; names start with {', '.join(families)}")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not 0 < arguments.timeout <= 86400:
        parser.error("--timeout must be more than 0, and at most a day")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json must name a file in a folder that exists, not {arguments.json}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU, and PyTorch finds none")
    return wanted


def _versions(contenders: list[str]) -> dict[str, str]:
    cudnn = torch.backends.cudnn.version() or 0
    versions = {"torch": str(torch.__version__), "CUDA": str(torch.version.cuda)}
    versions["cuDNN"] = f"{cudnn // 10000}.{cudnn // 100 % 100}"
    for package in ("attn-ops", "triton", *(PEERS[who].package for who in contenders if who in PEERS)):
        with suppress(PackageNotFoundError):
            versions.setdefault(package, version(package))
    return versions


def _use_the_gpu() -> None:
    """Raises after a fault, and after a broken graph capture, which leaves the random generator unusable."""
    torch.randn(1, device="cuda").item()


class Run:
    """Progress goes to stderr, and the tables to stdout at the end, even of a run that is cut short."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.start, self.arguments = time.perf_counter(), arguments
        self.worker = Worker(_use_the_gpu, arguments.timeout)
        missing = [who for who in arguments.who if who in PEERS and not PEERS[who].is_installed()]
        self.contenders = [who for who in arguments.who if who not in missing]
        self.results = Results(torch.cuda.get_device_name(), _versions(self.contenders), missing)
        self.lost: defaultdict[str, dict[str, str]] = defaultdict(dict)  # by case: who faulted or hung on it, and how
        if missing:
            self._say(f"not installed, and left out: {', '.join(missing)}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._save()
        print(markdown(self.results), flush=True)
        self.worker.close()

    @property
    def status(self) -> int:
        return int(bool(self.results.failed) or any(row.failed for row in self.results.rows.values()))

    def compile(self, warm_up: Callable[..., None], cases: Sequence[Case]) -> None:
        """Fill the disk cache. Errors that a process survives are dropped, because measuring meets and reports them."""
        calls = [(case, who) for case in cases for who in self.contenders if who in OURS]
        jobs, pending = min(self.arguments.jobs, len(calls)), iter(calls)

        def drain() -> None:
            with closing(Worker(_use_the_gpu, self.arguments.timeout)) as worker:
                for case, backend in pending:
                    try:
                        worker.call(warm_up, case, backend)
                    except Failure as failure:
                        if failure.culprit:
                            self.lost[case.name][backend] = str(failure)

        if jobs > 1:
            threads = [Thread(target=drain, daemon=True) for _ in range(jobs)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            self._say("compiled")

    def measure(self, measure: Callable[..., Row], cases: Sequence[Case]) -> None:
        for case in cases:
            row = self.results.rows[case.name] = self._row(measure, case)
            row.failed |= self.lost[case.name]
            self._save()
            times = ", ".join(f"{who} {microseconds:.1f}" for who, microseconds in row.microseconds.items())
            self._say("\n".join([f"{case.name}: {times}", *remarks(case.name, row)]))

    def attempt(self, what: str, function: Callable[..., Result], *arguments: Any) -> Result | None:
        """A measurement that belongs to no case."""
        try:
            return self.worker.call(function, *arguments)
        except Failure as failure:
            self._fail(what, failure)
            return None

    def _row(self, measure: Callable[..., Row], case: Case) -> Row:
        """A contender that takes the process down is left out, and the case starts again."""
        lost = self.lost[case.name]
        while True:
            try:
                return self.worker.call(measure, case, [who for who in self.contenders if who not in lost])
            except Failure as failure:
                if not failure.culprit:
                    self._fail(f"case {case.name}", failure)
                    return Row(case.kind, case.flops, case.bytes_moved)  # so that the summary counts it as missing
                lost[failure.culprit] = str(failure)

    def _fail(self, what: str, failure: Failure) -> None:
        self.results.failed[what] = str(failure)
        self._say(f"measuring the {what} failed. {failure}")

    def _say(self, text: str) -> None:
        print(f"[{time.perf_counter() - self.start:3.0f} s] {text}", file=sys.stderr, flush=True)

    def _save(self) -> None:
        if self.arguments.json:
            self.results.save(self.arguments.json)

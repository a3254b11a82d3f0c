"""A child process to measure in, because a kernel that faults or hangs leaves its process without a GPU."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from benchmarks.results import reason

Result = TypeVar("Result")
Watch = Callable[[str], AbstractContextManager[object]]  # `with watch(who):` goes around a contender's work


class Failure(Exception):
    """`culprit` is the contender that cost the process its GPU, or "" if the failure is no contender's."""

    def __init__(self, why: str, culprit: str = "") -> None:
        super().__init__(why)
        self.culprit = culprit


def _serve(parent: Connection, probe: Callable[[], object]) -> None:
    @contextmanager
    def watch(who: str) -> Iterator[None]:
        parent.send(("running", who))
        try:
            yield
            probe()
        except Exception as error:
            try:
                probe()
            except Exception:
                parent.send(("lost", reason(error)))
                os._exit(1)  # past the handlers that would go on to the next contender
            raise
        finally:
            parent.send(("running", ""))

    probe()
    with suppress(EOFError):  # the parent is gone
        while True:
            function, arguments = parent.recv()
            try:
                with watch(""):
                    result = function(*arguments, watch=watch)
                parent.send(("returned", result))
            except Exception as error:
                parent.send(("raised", reason(error)))


class Worker:
    """One process, replaced when it dies, when `probe` raises in it, or after `timeout` s of silence."""

    def __init__(self, probe: Callable[[], object], timeout: float) -> None:
        self.probe, self.timeout = probe, timeout
        self._start()

    def _start(self) -> None:
        context = get_context("spawn")  # CUDA doesn't survive a fork
        self.child, parent = context.Pipe()
        self.process = context.Process(target=_serve, args=(parent, self.probe), daemon=True)
        self.process.start()
        parent.close()  # so that the child's death ends the pipe

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments, watch=...)` in the child. Raises `Failure`."""
        running = ""
        try:
            self.child.send((function, arguments))
            kind, value = self.child.recv()  # no time limit yet: the child may still be importing
            while kind == "running":
                running = value
                answered = self.child.poll(self.timeout)
                kind, value = self.child.recv() if answered else ("lost", f"No answer in {self.timeout:g} s")
        except (EOFError, OSError):
            self.process.join()
            kind, value = "lost", f"Its process ended with status {self.process.exitcode}"
        if kind == "returned":
            return value
        if kind == "lost":
            self.close()
            self._start()
        raise Failure(value, running)

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.child.close()

"""The benchmark's child process. The child imports this file, so it stays clear of PyTorch."""

import os
import time
from contextlib import closing, suppress

import pytest

from benchmarks.worker import Failure, Worker

pytestmark = pytest.mark.cpu_only


def probe():
    if "FAULTED" in os.environ:
        raise RuntimeError("the GPU is gone")


def pid(watch):
    return os.getpid()


def refuse():
    raise ValueError("no such\n   kernel")


def fault_later():
    os.environ["FAULTED"] = "1"


def fault():
    fault_later()
    raise RuntimeError("illegal address")


def crash():
    os._exit(7)


def hang():
    time.sleep(600)


def contest(second, watch):
    """As a case does, it goes on after a contender's exception."""
    for who, work in {"first": probe, "second": second, "third": probe}.items():
        with suppress(Exception), watch(who):
            work()
    return "finished"


def between_contenders(work, watch):
    with watch("first"):
        pass
    work()


@pytest.fixture(scope="module")
def worker():
    with closing(Worker(probe, timeout=60)) as worker:
        yield worker


def test_an_ordinary_exception_keeps_the_process(worker):
    before = worker.call(pid)
    assert worker.call(contest, refuse) == "finished"
    with pytest.raises(Failure, match=r"^ValueError: no such kernel$") as caught:
        worker.call(between_contenders, refuse)
    assert caught.value.culprit == ""
    assert worker.call(pid) == before != os.getpid()


@pytest.mark.parametrize(
    ("function", "work", "why", "culprit"),
    [
        (contest, fault, "RuntimeError: illegal address", "second"),
        (contest, fault_later, "RuntimeError: the GPU is gone", "second"),
        (contest, crash, "Its process ended with status 7", "second"),
        (between_contenders, fault, "RuntimeError: illegal address", ""),
    ],
)
def test_a_lost_process_names_its_culprit_and_is_replaced(worker, function, work, why, culprit):
    with pytest.raises(Failure) as caught:
        worker.call(function, work)
    assert (str(caught.value), caught.value.culprit) == (why, culprit)
    assert worker.call(contest, probe) == "finished"


def test_a_process_that_hangs_is_ended(worker, monkeypatch):
    stuck = worker.process
    with monkeypatch.context() as patch, pytest.raises(Failure, match=r"No answer in 0\.2 s"):
        patch.setattr(worker, "timeout", 0.2)
        worker.call(contest, hang)
    assert not stuck.is_alive()
    assert worker.call(contest, probe) == "finished"

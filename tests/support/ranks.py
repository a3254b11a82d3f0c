"""Runs a test module's checks on gloo processes that talk over loopback.

The ranks start once, forked from one process so that PyTorch is imported once. Each runs every check, and reports.
"""

import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support.backends import run_python

HAS_GLOO = dist.is_available() and dist.is_gloo_available()


class Checks(dict):
    def add(self, *cases):
        """A decorator. The function runs once for each case, or once with no argument."""

        def add(function):
            for arguments in [(case,) for case in cases] or [()]:
                self["-".join([function.__name__, *arguments])] = partial(function, *arguments)
            return function

        return add

    def _run_rank(self, rank, size, folder):
        dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=30), world_size=size, rank=rank)
        failures = []
        for name, function in self.items():
            torch.manual_seed(0)
            try:
                function()
            except (Exception, pytest.fail.Exception):
                failures.append(f"{name}, on rank {rank}: {traceback.format_exc()}")
        (folder / str(rank)).write_text(json.dumps(failures))
        dist.barrier()
        dist.destroy_process_group()

    def fork_ranks(self, size, folder):
        torch.multiprocessing.start_processes(self._run_rank, (int(size), Path(folder)), int(size), start_method="fork")


def assert_checks_pass(module_path, size, folder):
    """The module's `CHECKS`. Call it from one test, so that parallel test workers don't each start the ranks."""
    program = "import runpy, sys; runpy.run_path(sys.argv[1])['CHECKS'].fork_ranks(*sys.argv[2:])"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    run_python(program, module_path, str(size), str(folder), **environment)
    failures = [failure for rank in range(size) for failure in json.loads((folder / str(rank)).read_text())]
    assert not failures, "\n".join(failures)

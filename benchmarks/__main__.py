"""Time attn_ops beside other attention kernels on one GPU, and print Markdown tables.

Every result is checked against float64 before it is timed, and a wrong one makes the exit status 1. Compare figures
only within a run. fa2 and cudnn come with PyTorch. The other peers are left out unless they are installed: fa3-fwd,
flash-attn-4, flashinfer-python and sglang-kernel. fi-fa3 runs only when --who names it.
"""

import argparse
import sys

from benchmarks.cases import CASES, all_cases
from benchmarks.measure import measure, warm_up
from benchmarks.peers import DEFAULT_PEERS, PEERS
from benchmarks.run import Run, add_arguments, check_arguments


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add_arguments(parser, list(PEERS), DEFAULT_PEERS, [*dict.fromkeys(case.family + "/" for case in CASES), "ceilings"])
    parser.add_argument("--seed", type=int, default=0, help="picks the steps of traffic/")
    arguments = parser.parse_args(argv)
    cases = all_cases(arguments.seed)
    wanted = check_arguments(parser, arguments, list(PEERS), [*(case.name for case in cases), "ceilings"])
    cases = [case for case in cases if case.name in wanted]
    with Run(arguments) as run:
        run.compile(warm_up, cases)
        if "ceilings" in wanted or any(case.family == "cliff" for case in cases):
            from benchmarks.ceilings import measure_ceilings  # it imports Triton

            if ceilings := run.attempt("ceilings", measure_ceilings):
                run.results.read_gigabytes_per_second, run.results.matmul_teraflops = ceilings
        run.measure(measure, cases)
    return run.status


if __name__ == "__main__":
    sys.exit(main())

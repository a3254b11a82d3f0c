"""The SDPA benchmark times only right results."""

from dataclasses import replace

import pytest
import torch

from benchmarks import sdpa
from benchmarks.reference import WrongResult
from benchmarks.results import Results
from benchmarks.sdpa_cases import CASES


@pytest.mark.parametrize("case", {(c.mask, c.causal, c.dtype): c for c in CASES}.values(), ids=lambda case: case.name)
def test_the_reference_accepts_the_drop_in_and_notices_any_wrong_result(case):
    load = sdpa.Workload(replace(case, q_lens=(140, 140), k_lens=(140, 140), heads=2, dim=16), "cpu")
    reference = sdpa.Reference(load)
    load.step(sdpa.contender(load, "auto"))
    reference.check(load.results)
    assert len(load.results) == 4
    for wrong in load.results:
        with pytest.raises(WrongResult):
            factor = 1.001 if case.dtype == torch.float32 else 1.03
            reference.check([t * factor if t is wrong else t for t in load.results])


@pytest.mark.gpu
def test_the_command_on_a_gpu(tmp_path):
    assert sdpa.main(["--cases", "bert", "--who", "auto,efficient", "--json", str(tmp_path / "results.json")]) == 0
    rows = Results.load(tmp_path / "results.json").rows
    assert [list(row.microseconds) for row in rows.values()] == [["auto", "efficient"]] * 2

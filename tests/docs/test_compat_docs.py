"""The examples in docs/migrating.md, and the benchmark that it names."""

import re
from pathlib import Path

import pytest
import torch
from support.compat import no_flash_attn  # noqa: F401
from support.snippets import snippets_of

from benchmarks import drop_in
from benchmarks.inputs import Inputs

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
(START,) = snippets_of("docs/migrating.md")
MOVES = dict(re.findall(r"^#+ ([^\n]+)\n(?:(?!\n#).)*?```diff\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
assert len(MOVES) == PAGE.count("```diff") > 0


@pytest.mark.usefixtures("no_flash_attn")
@pytest.mark.parametrize("heading", MOVES)
def test_the_code_after_the_move_runs(heading):
    torch.manual_seed(0)
    exec(START + "\n".join(line[2:] for line in MOVES[heading].splitlines() if not line.startswith("-")), {})


def test_the_benchmarks_contenders_do_the_same_work(device):
    v1, paged, plain = (call() for call in drop_in.calls(Inputs(drop_in.WORKLOADS[0], str(device))).values())
    torch.testing.assert_close([v1, paged], [plain, plain], atol=1e-2, rtol=1e-2)

"""Programs that were written against a release, or exported by it, still run. record.py makes each release's folder."""

import json
from pathlib import Path

import pytest
import torch
from public_interface import breaks, describe_command, describe_name, describe_op
from record import outcome

pytestmark = [pytest.mark.each_torch, pytest.mark.cpu_only]

RELEASES = {path.parent.name: path.parent for path in sorted(Path(__file__).parent.glob("*/interface.json"))}
assert RELEASES
each_release = pytest.mark.parametrize("release", RELEASES.values(), ids=list(RELEASES))


@each_release
@pytest.mark.parametrize(
    ("section", "describe"), [("names", describe_name), ("ops", describe_op), ("commands", describe_command)]
)
def test_the_interface_has_only_gained(release, section, describe):
    if section == "commands":
        pytest.importorskip("matplotlib", reason="the benchmark's plots import it")
    recorded = json.loads((release / "interface.json").read_text())[section]
    assert recorded
    assert {name: found for name, then in recorded.items() if (found := breaks(then, describe(name)))} == {}


@each_release
@pytest.mark.parametrize(
    ("form", "writers"),
    [("exported", ["write_cache", "paged_into"]), ("decomposed", ["_write_cache_placed", "_paged_into_placed"])],
)
def test_a_saved_program_gives_its_results(release, form, writers):
    program = torch.export.load(release / f"{form}.pt2")
    assert all(f"attn.{name}.default" in str(program.graph) for name in writers)
    inputs, _ = program.example_inputs
    torch.testing.assert_close(outcome(program.module(), inputs), torch.load(release / "results.pt"))


THEN = {"positional": ["q", "k=None"], "keyword": ["scale=1.0"], "attributes": ["shape"], "returns": "Tensor"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"positional": ["q=None", "k=None", "v=None"], "keyword": ["bias=None", "scale=1.0", "**"]}, []),
        ({"positional": ["q", "k=None", "scale=1.0"], "keyword": []}, []),
        ({"positional": ["query=None", "k=None"]}, ["q is gone"]),
        ({"positional": ["q", "v=None", "k=None"]}, ["k has moved"]),
        ({"positional": ["q"], "keyword": ["k=None", "scale=1.0"]}, ["k has moved"]),
        ({"positional": ["q", "k"]}, ["k needs a default"]),
        ({"keyword": ["scale=1.0", "bias"]}, ["bias needs a default"]),
        ({"keyword": ["scale=2.0"]}, ["scale had the default 1.0"]),
        ({"attributes": ["size"]}, ["shape is gone"]),
        ({"returns": "(Tensor, Tensor)"}, ["returns has changed"]),
    ],
)
def test_what_counts_as_a_break(change, expected):
    assert breaks(THEN, THEN | change) == expected

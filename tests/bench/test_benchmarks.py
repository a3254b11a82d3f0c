"""The benchmark's check, its rules for failing, and its arithmetic. Stand-ins replace the GPU's clocks."""

from dataclasses import replace

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import measure, ours, timing
from benchmarks.case import Case
from benchmarks.cases import CASES, decode, mixed, prefill, variant
from benchmarks.inputs import Inputs
from benchmarks.peers import PEERS, Peer
from benchmarks.reference import TOLERANCE, Reference
from benchmarks.report import TIMES, markdown, summary, table
from benchmarks.results import Results, Row

SMALL = {"heads": 4, "kv_heads": 2, "dim": 64}
PREFILL = prefill("prefill/small", [70, 5, 70], **SMALL)
DECODE = decode("decode/small", [100, 1, 33, 100], **SMALL)
MIXED = mixed("mixed/small", [20, 1, 3], [90, 40, 3], **SMALL)
EVEN_DECODE = decode("decode/even", [40, 40], **SMALL)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def run(inputs, **changed_options):
    return ours.prepare(inputs, "torch")(**changed_options)


@pytest.mark.parametrize(
    "case",
    [
        PREFILL,
        DECODE,
        MIXED,
        replace(MIXED, kind="prefill"),
        replace(MIXED, fp8=True),
        replace(MIXED, window_left=9, softcap=3.0, alibi=True, sinks=True),
        replace(DECODE, page_size=1, dtype=torch.float16, batch_invariant=True),
        prefill("", [20, 20], form="dense", **SMALL),
        *(replace(EVEN_DECODE, form=form) for form in ("packed", "wide-table", "contiguous", "x-packed")),
    ],
)
def test_reference_accepts_right_results(case):
    inputs = Inputs(case, "cpu")
    assert Reference(inputs).error(run(inputs)) < TOLERANCE


@pytest.mark.parametrize("plain", [PREFILL, DECODE, MIXED], ids=lambda case: case.kind)
@pytest.mark.parametrize(
    ("fields", "mistake"),
    [
        ({"window_left": 9}, {"window_left": 10}),
        ({"softcap": 3.0}, {"softcap": 0.0}),
        ({"alibi": True}, {"alibi_slopes": None}),
        ({"sinks": True}, {"sinks": None}),
        ({"causal": False}, {"window_left": 30}),
    ],
    ids=["window", "softcap", "alibi", "sinks", "full"],
)
def test_reference_covers_each_option(plain, fields, mistake):
    inputs = Inputs(replace(plain, **fields), "cpu")
    reference = Reference(inputs)
    assert reference.error(run(inputs)) < TOLERANCE < reference.error(run(inputs, **mistake))


@pytest.mark.parametrize(("option", "off"), [("softcap", {"softcap": 0.0}), ("sinks", {"sinks": None})])
def test_an_ignored_option_shows_at_the_benchmarked_length(option, off):
    case = next(case for case in CASES if case.name == f"option/{option}-decode")
    inputs = Inputs(replace(case, q_lens=(1,), k_lens=case.k_lens[:1], **SMALL), "cpu")
    assert Reference(inputs).error(run(inputs, **off)) > 10 * TOLERANCE


@pytest.mark.parametrize("factor", [1.03, torch.nan])
@pytest.mark.parametrize("sequence", range(DECODE.batch))
def test_reference_rejects_one_wrong_head_in_any_sequence(sequence, factor):
    inputs = Inputs(DECODE, "cpu")
    out = run(inputs)
    out[sequence, -1] *= factor
    assert Reference(inputs).error(out) > TOLERANCE


def test_unpaged_keys_are_the_same_problem():
    inputs = Inputs(MIXED, "cpu")
    out = torch.ops.attn.prefill(inputs.q, *inputs.unpaged(), inputs.cu_seqlens_q, inputs.cu_seqlens_k)
    assert Reference(inputs).error(out) < TOLERANCE


def test_work_counts_only_visible_keys():
    case = Case("", "mixed", (3,), (10,), heads=4, kv_heads=2, dim=8)
    pair, key, query = 4 * 4 * 8, 2 * 2 * 8 * 2, 2 * 4 * 8 * 2
    assert (case.flops, case.bytes_moved) == ((8 + 9 + 10) * pair, 10 * key + 3 * query)
    assert replace(case, causal=False).flops == 30 * pair
    assert replace(case, fp8=True).bytes_moved == 5 * key + 3 * query
    windowed = replace(case, window_left=3)
    assert (windowed.flops, windowed.bytes_moved) == (12 * pair, 6 * key + 3 * query)


def test_case_names_are_distinct():
    assert len({case.name for case in CASES}) == len(CASES)


class CountingTimer:
    """Takes as many microseconds as its output has rows."""

    def __init__(self, calls, repeats):
        self.result = calls[-1]

    def microseconds(self):
        return float(len(self.result()))


def refuse(inputs):
    raise RuntimeError("no such kernel")


@pytest.fixture
def without_gpu(monkeypatch):
    monkeypatch.delenv("ATTN_OPS_BACKEND", raising=False)
    monkeypatch.setattr(measure, "GraphTimer", CountingTimer)
    monkeypatch.setattr(measure, "scratch_bytes", lambda call: 0)
    monkeypatch.setattr(measure, "MOST_INPUT_SETS", 2)
    for name, module, prepare in [
        ("right", "torch", lambda inputs: ours.prepare(inputs, "torch")),
        ("wrong", "torch", lambda inputs: inputs.q.clone),
        ("refusing", "torch", refuse),
        ("absent", "a_module_that_is_not_installed", refuse),
    ]:
        monkeypatch.setitem(PEERS, name, Peer("torch", module, lambda case: True, prepare))


@pytest.mark.parametrize(
    ("name", "failed", "left_out"),
    [("decode/small", {"wrong", "refusing"}, {"cuda"}), ("sweep/decode/small", {"wrong"}, {"cuda", "refusing"})],
)
def test_who_fails_and_who_is_left_out(without_gpu, name, failed, left_out):
    row = measure.measure(replace(DECODE, name=name), ["auto", "cuda", "right", "wrong", "refusing"], "cpu")
    assert (set(row.microseconds), set(row.failed), set(row.left_out)) == ({"auto", "right"}, failed, left_out)


def test_an_option_is_compared_with_its_baseline_and_no_peer(without_gpu):
    doubled = variant("option/doubled", DECODE, q_lens=2 * DECODE.q_lens, k_lens=2 * DECODE.k_lens)
    row = measure.measure(doubled, ["auto", "right"], "cpu")
    assert (row.microseconds, row.baseline_microseconds, row.speed("auto")) == ({"auto": 8}, {"auto": 4}, 0.5)


@pytest.mark.parametrize(("peer", "status"), [("right", 0), ("wrong", 1)])
def test_command(without_gpu, monkeypatch, capsys, tmp_path, peer, status):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A card")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    monkeypatch.setattr(command, "CASES", [PREFILL, DECODE])
    monkeypatch.setattr(command, "measure", lambda case, who: measure.measure(case, who, "cpu"))
    path = tmp_path / "results.json"
    assert command.main(["--cases", "^decode/", "--who", f"auto,absent,{peer}", "--json", str(path)]) == status
    printed, saved = capsys.readouterr().out, Results.load(path)
    assert list(saved.rows) == ["decode/small"]
    assert printed == markdown(saved) + "\n"
    assert "`absent` is left out: it is not installed" in printed
    assert ("`wrong` failed on decode/small" in printed) == bool(status)


def test_timers_alternate_and_give_their_medians():
    readings = iter([1, 10, 9, 20, 2, 90])
    timer = CountingTimer([lambda: range(next(readings))], 1)
    assert timing.take_turns({"a": timer, "b": timer}, rounds=3) == {"a": 2, "b": 20}


ROWS = {
    "ahead": Row("decode", 0, 30_000_000, {"auto": 10, "cuda": 5, "fa3": 50, "xqa": 40}, scratch_bytes={"auto": 2**21}),
    "behind": Row("prefill", 12 * 10**9, 0, {"auto": 20, "fa3": 5}),
    "alone": Row("decode", 0, 1_000_000, {"auto": 1}),
}


def test_summary_is_over_the_cases_that_have_a_peer():
    assert summary(ROWS.values(), "auto") == f"`auto`: geometric mean 1.00{TIMES}, worst 0.25{TIMES}, on 2 of 3 cases."
    assert summary(ROWS.values(), "triton") is None


def test_table_against_peers():
    assert table("decode", ROWS).splitlines()[:4] == [
        f"| decode | auto | cuda | fa3 | xqa | auto {TIMES} | cuda {TIMES} | auto rate | scratch MiB |",
        "|---|" + "--:|" * 8,
        "| ahead | 10.0 | 5.0 | 50.0 | **40.0** | 4.00 | 8.00 | 3000 GB/s | 2.0 / - |",
        "| behind | 20.0 |  | **5.0** |  | 0.25 |  | 600 TF/s | - / - |",
    ]


def test_table_against_baselines():
    rows = {"slower": Row("decode", 0, 10**6, {"auto": 50}, {"auto": 40}, {"auto": 0})}
    assert table("option", rows).splitlines()[2:] == ["| slower | 50.0 | 40.0 | 0.80 | 1.25 | 20 GB/s | 0.0 |"]
    assert "geometric mean 0.80" in table("invariant", rows)

"""The benchmark's check, its rules for failing, and its arithmetic. Stand-ins replace the GPU's clocks."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import backward, measure, ours, timing
from benchmarks import run as runner
from benchmarks.case import Case
from benchmarks.cases import CASES, decode, mixed, mla, prefill, variant
from benchmarks.inputs import Inputs
from benchmarks.peers import PEERS, Peer
from benchmarks.reference import TOLERANCE, Reference
from benchmarks.report import TIMES, markdown, summary, table
from benchmarks.results import Results, Row, reason
from benchmarks.traffic import traffic
from benchmarks.worker import Failure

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
        mla("", [70, 9], heads=2, q_len=2),
        mixed("", [5, 5], [40, 7], form="tree", **SMALL),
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


def test_mla_reads_its_values_with_its_keys():
    case = mla("", [10], heads=4)
    assert (case.flops, case.bytes_moved) == (2 * 4 * (576 + 512) * 10, 2 * (10 * 576 + 4 * (576 + 512)))


def test_a_seed_always_gives_the_same_traffic():
    last = traffic(0)[-1]
    assert (last.name, last.heads, last.kv_heads, last.page_size, last.fp8) == ("traffic/0.39", 48, 1, 1, True)
    assert (last.batch, sum(last.q_lens), sum(last.k_lens)) == (52, 1512, 219685)
    assert traffic(1)[-1].k_lens != last.k_lens


def test_flashinfer_needs_no_build_beyond_those_of_decode():
    def builds(cases):
        fa2 = {(c.dtype, c.fp8, c.dim) for c in cases if PEERS["fi-fa2"].takes(c)}
        return fa2, {
            (c.dtype, c.fp8, c.dim, c.page_size, c.heads // c.kv_heads) for c in cases if PEERS["xqa"].takes(c)
        }

    assert builds(CASES) == builds([case for case in CASES if case.family == "decode"])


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


def fault(inputs):
    raise SystemExit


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
        ("faulting", "torch", fault),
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


class InProcessWorker:
    """Stands in for Worker, on the CPU. `SystemExit` stands for a lost process."""

    def __init__(self, probe, timeout):
        pass

    @contextmanager
    def watch(self, who):
        self.running = who
        yield

    def call(self, function, *arguments):
        try:
            return function(*arguments, device="cpu", watch=self.watch)
        except SystemExit:
            raise Failure("illegal address", self.running) from None
        except Exception as error:
            raise Failure(reason(error)) from None

    def close(self):
        pass


@pytest.fixture
def run_command(without_gpu, monkeypatch, capsys, tmp_path):
    """(cases, flags) -> the exit status, and the saved results, whose tables are what was printed."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A card")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    monkeypatch.setattr(runner, "Worker", InProcessWorker)

    def run_command(cases, *flags):
        monkeypatch.setattr(command, "all_cases", lambda seed: cases)
        status = command.main(["--jobs", "1", "--cases", "/", "--json", str(tmp_path / "results.json"), *flags])
        saved = Results.load(tmp_path / "results.json")
        assert capsys.readouterr().out == markdown(saved) + "\n"
        return status, saved

    return run_command


@pytest.mark.parametrize(("peer", "status"), [("right", 0), ("wrong", 1), ("faulting", 1)])
def test_command(run_command, peer, status):
    found, saved = run_command([PREFILL, DECODE], "--cases", "^decode/", "--who", f"absent,{peer},auto")
    assert (found, list(saved.rows)) == (status, ["decode/small"])
    assert saved.rows["decode/small"].microseconds["auto"] == DECODE.batch
    assert "`absent` is left out: it is not installed" in markdown(saved)
    assert (f"`{peer}` failed on decode/small" in markdown(saved)) == bool(status)


def test_a_case_that_fails_loses_no_other(run_command):
    impossible = replace(DECODE, name="decode/impossible", heads=3)
    status, saved = run_command([impossible, DECODE], "--who", "auto,right")
    assert (status, list(saved.failed)) == (1, ["case decode/impossible"])
    assert "on 1 of 2 cases" in markdown(saved)


def test_results_are_saved_after_each_case(run_command, monkeypatch, tmp_path):
    found = []

    def measure_and_look(case, *arguments, **keywords):
        found.extend(list(Results.load(path).rows) for path in tmp_path.iterdir())
        return measure.measure(case, *arguments, **keywords)

    monkeypatch.setattr(command, "measure", measure_and_look)
    run_command([DECODE, EVEN_DECODE], "--who", "auto")
    assert found == [["decode/small"]]


def test_a_kernel_that_faults_while_it_is_compiled_is_not_run_again(run_command, monkeypatch):
    def warm_up(case, backend, device, watch):
        with watch(backend):
            (fault if case is DECODE else refuse)(case)

    monkeypatch.setattr(command, "warm_up", warm_up)
    _, saved = run_command([DECODE, EVEN_DECODE], "--who", "auto,right", "--jobs", "2")
    outcomes = [(list(row.microseconds), row.failed) for row in saved.rows.values()]
    assert outcomes == [(["right"], {"auto": "illegal address"}), (["auto", "right"], {})]


@pytest.mark.gpu
@pytest.mark.parametrize(("main", "name"), [(command.main, "decode/1x1k"), (backward.main, "train/1x512")])
def test_commands_on_a_gpu(tmp_path, main, name):
    assert main(["--cases", f"^{name}$", "--who", "auto", "--json", str(tmp_path / "results.json")]) == 0
    assert list(Results.load(tmp_path / "results.json").rows[name].microseconds) == ["auto"]


def test_a_small_kernel_follows_every_timed_call(monkeypatch):
    log = []

    @contextmanager
    def capture(graph):
        log.clear()
        yield

    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(timing, "_spacer", lambda: log.append("-"))
    timing.GraphTimer([lambda: log.append("a"), lambda: log.append("b")], repeats=2)
    assert "".join(log) == "a-b-a-b-"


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


def test_a_cliff_stands_beside_its_bare_read_or_product():
    rows = {
        "cliff/read": Row("mixed", 10**9, 30 * 10**6, {"auto": 40}),
        "cliff/product": Row("mixed", 16 * 10**9, 30 * 10**6, {"auto": 30}),
    }
    printed = markdown(Results("A card", {}, [], 3000, 800, rows))
    assert "| read | 40.0 | 10.0 | 4.00 |" in printed
    assert "| product | 30.0 | 20.0 | 1.50 |" in printed


def test_peak_memory_is_listed_for_each_contender(tmp_path):
    results = Results("A card", {})
    for who, ratio in (("fa4", 3.7), ("auto", 3.03)):
        results.training_memory_of(who)["8192"] = ratio
    results.save(tmp_path / "results.json")
    printed = markdown(Results.load(tmp_path / "results.json"))
    assert printed.splitlines()[-2:] == ["- `auto`: 3.03 at 8192 tokens", "- `fa4`: 3.70 at 8192 tokens"]


def test_traffic_is_summed_up_over_every_step_and_lists_the_worst():
    rows = {f"0.{step}": Row("mixed", 0, 1, {"auto": 10, "fa3": 14 - step}) for step in range(7)}
    printed = table("traffic", rows)
    assert [line.split()[1] for line in printed.splitlines()[2:] if "|" in line] == ["0.6", "0.5", "0.4", "0.3", "0.2"]
    assert f"worst 0.80{TIMES}, on 7 of 7 cases" in printed
    assert f"behind on 2 of 7 steps, and under 0.90{TIMES} on 1." in printed
    assert "| 0.0 |" in table("traffic", rows, every_step=True)

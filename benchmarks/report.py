"""Results as Markdown. `python -m benchmarks.report RESULTS.json` prints a saved run again."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import geometric_mean

from benchmarks.results import OURS, Results, Row

TIMES = "\N{MULTIPLICATION SIGN}"
LEGEND = (
    "Times are µs a call, the small kernel after it included, with the fastest peer's in bold. "
    f"{TIMES} is that peer's time, or the baseline's, over ours: more is better. "
    "Scratch is our peak memory beyond the output. `host` rows time the Python side of an eager call."
)
WORST_STEPS = 5  # of traffic/
RIDGE = 250  # about the FLOPs that an H100 does while it reads a byte

Bare = Callable[[Row], float | None]


def _time(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:.{1 if microseconds < 200 else 0}f}"


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}"


def _rate(row: Row, who: str) -> str:
    if who not in row.microseconds:
        return ""
    memory_bound = row.kind != "prefill" and row.flops < RIDGE * row.bytes_moved
    return f"{row.gigabytes_per_second(who):.0f} GB/s" if memory_bound else f"{row.teraflops(who):.0f} TF/s"


def _cells(family: str, row: Row, ours: list[str], peers: list[str], bare: float | None) -> dict[str, str]:
    """One line of a table, by column heading."""
    cells = {who: "failed" if who in row.failed else _time(row.microseconds.get(who)) for who in ours + peers}
    if fastest := row.fastest_peer():
        cells[fastest] = f"**{cells[fastest]}**"
    if family == "cliff" and bare:
        cells["bare read or product"] = _time(bare)
        for who in ours:
            cells[f"{who} time / bare"] = _ratio(row.microseconds[who] / bare if who in row.microseconds else None)
    for who in ours:
        speed = row.speed(who)
        cells[f"{who} baseline"] = _time(row.baseline_microseconds.get(who))
        cells[f"{who} {TIMES}"] = _ratio(speed)
        if family == "option":  # some options add work, and are better read as a cost
            cells[f"{who} time / baseline"] = _ratio(1 / speed if speed else None)
    if ours and family != "host":
        cells[f"{ours[0]} rate"] = _rate(row, ours[0])
        scratch = [f"{row.scratch_bytes[who] / 2**20:.1f}" if who in row.scratch_bytes else "-" for who in ours]
        cells["scratch MiB"] = " / ".join(scratch) if not family.endswith("train") else ""
    return cells | {"step": row.shape}


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def summary(rows: Iterable[Row], who: str) -> str | None:
    speeds = [row.speed(who) for row in rows]
    known = [speed for speed in speeds if speed is not None]
    if not known:
        return None
    coverage = f"{len(known)} of {len(speeds)} cases"
    return f"`{who}`: geometric mean {geometric_mean(known):.2f}{TIMES}, worst {min(known):.2f}{TIMES}, on {coverage}."


def _worst_steps(rows: dict[str, Row], who: str) -> tuple[str, dict[str, Row]]:
    """A sentence on all the steps, and the few that are worth a line."""
    speeds = {label: speed for label, row in rows.items() if (speed := row.speed(who)) is not None}
    if not speeds:
        return "", rows
    worst = sorted(speeds, key=speeds.__getitem__)[:WORST_STEPS]
    behind, far_behind = (sum(speed < bound for speed in speeds.values()) for bound in (1, 0.9))
    sentence = (
        f"`{who}` is behind on {behind} of {len(speeds)} steps, and under 0.90{TIMES} on {far_behind}. "
        f"Its best is {max(speeds.values()):.2f}{TIMES}. The table has its worst {len(worst)}."
    )
    return sentence, {label: rows[label] for label in worst}


def table(family: str, rows: dict[str, Row], bare: Bare = lambda row: None, every_step: bool = False) -> str:
    present = dict.fromkeys(who for row in rows.values() for who in (*row.microseconds, *row.failed))
    ours, peers = [who for who in OURS if who in present], [who for who in present if who not in OURS]
    # Each option has a baseline of its own, so a mean of them says nothing.
    summaries = [text for who in ours if family != "option" and (text := summary(rows.values(), who))]
    if family == "traffic" and ours and not every_step:
        sentence, rows = _worst_steps(rows, ours[0])
        summaries += filter(None, [sentence])
    cells = {label: _cells(family, row, ours, peers, bare(row)) for label, row in rows.items()}
    columns = [column for column in next(iter(cells.values())) if any(line[column] for line in cells.values())]
    lines = [_line([family, *columns]), "|---|" + "".join("---|" if name == "step" else "--:|" for name in columns)]
    lines += [_line([label, *(line[column] for column in columns)]) for label, line in cells.items()]
    return "\n".join([*lines, "", *summaries]).rstrip()


def remarks(name: str, row: Row) -> list[str]:
    left_out = [f"- `{who}` is left out of {name}. {why}" for who, why in row.left_out.items()]
    return left_out + [f"- **`{who}` failed on {name}.** {why}" for who, why in row.failed.items()]


def markdown(results: Results, every_step: bool = False) -> str:
    heading = f"{results.card}; " + ", ".join(f"{name} {version}" for name, version in results.versions.items()) + "."
    if results.read_gigabytes_per_second and results.matmul_teraflops:
        heading += (
            f"\nCeilings in this run: a bare read at {results.read_gigabytes_per_second:.0f} GB/s, "
            f"and a bf16 matrix product at {results.matmul_teraflops:.0f} TFLOP/s."
        )
    tables = [table(name, rows, results.bare_microseconds, every_step) for name, rows in results.families().items()]
    peaks = [
        f"- `{who}`: " + ", ".join(f"{ratio:.2f} at {tokens} tokens" for tokens, ratio in ratios.items())
        for who, ratios in ({"auto": results.training_memory} | results.others_training_memory).items()
        if ratios
    ]
    if peaks:
        tables += [
            "A step's peak memory, output and gradients included, over the bytes of q, k and v:",
            "\n".join(peaks),
        ]
    notes = [f"- `{who}` is left out: it is not installed." for who in results.not_installed]
    notes += [remark for name, row in results.rows.items() for remark in remarks(name, row)]
    notes += [f"- **Measuring the {what} failed.** {why}" for what, why in results.failed.items()]
    return "\n\n".join([heading, LEGEND, *tables, "\n".join(notes)]).rstrip()


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--every-step", action="store_true", help="list all of traffic/, not only its worst steps")
    arguments = parser.parse_args()
    print(markdown(Results.load(arguments.results), arguments.every_step))

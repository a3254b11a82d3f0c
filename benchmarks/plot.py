"""Draw a saved run: decode's bandwidth, and prefill's TFLOP/s against length. Needs matplotlib."""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import OURS, Results, Row

STYLES = {  # legend and colour
    "auto": ("attn_ops", "#d55e00"),
    "cuda": ("attn_ops, cuda", "#8c2d04"),
    "triton": ("attn_ops, triton", "#e69f00"),
    "fa3": ("FlashAttention-3", "#0072b2"),
    "fa4": ("FlashAttention-4", "#332288"),
    "fa2": ("FlashAttention-2", "#56b4e9"),
    "cudnn": ("cuDNN", "#009e73"),
    "fi-fa2": ("FlashInfer", "#7f7f7f"),
    "xqa": ("XQA", "#cc79a7"),
}


def _contenders(rows: dict[str, Row]) -> list[str]:
    return [who for who in STYLES if any(who in row.microseconds for row in rows.values())]


def _draw_ceiling(axes: Axes, ceiling: float | None, label: str) -> None:
    if ceiling:
        axes.axhline(ceiling, color="black", linestyle="--", linewidth=1, label=f"{label}: {ceiling:.0f}")


def _draw_bandwidth(axes: Axes, rows: dict[str, Row], results: Results) -> None:
    contenders = _contenders(rows)
    width = 0.8 / len(contenders)
    for number, who in enumerate(contenders):
        shift = (number + 0.5) * width - 0.4
        timed = {place + shift: row for place, row in enumerate(rows.values()) if who in row.microseconds}
        label, colour = STYLES[who]
        axes.bar(list(timed), [row.gigabytes_per_second(who) for row in timed.values()], width, label=label, fc=colour)
    _draw_ceiling(axes, results.read_gigabytes_per_second, "bare read")
    axes.set_xticks(range(len(rows)), list(rows), rotation=30, horizontalalignment="right")
    axes.set(title=f"Paged decode, {results.card}", ylabel="GB/s")


def _draw_teraflops(axes: Axes, rows: dict[str, Row], results: Results) -> None:
    for who in _contenders(rows):
        points = {int(length): row.teraflops(who) for length, row in rows.items() if who in row.microseconds}
        label, colour = STYLES[who]
        axes.plot(list(points), list(points.values()), ".-", label=label, color=colour, zorder=3 if who in OURS else 2)
    _draw_ceiling(axes, results.matmul_teraflops, "matrix product")
    axes.set_xscale("log", base=2)
    axes.set_xticks([int(length) for length in rows], list(rows))
    axes.set(title=f"Causal prefill, {results.card}", xlabel="length, at 32k tokens a batch", ylabel="TFLOP/s")


PLOTS = {"decode": ("decode-bandwidth", _draw_bandwidth), "length": ("prefill-length", _draw_teraflops)}


def draw(results: Results, folder: Path, suffix: str) -> list[Path]:
    """Save each plot whose family was measured."""
    paths = []
    for family, (name, draw_on) in PLOTS.items():
        rows = results.families().get(family, {})
        if not _contenders(rows):
            continue
        figure = Figure(figsize=(8, 3.4), layout="constrained")
        axes = figure.add_subplot()
        draw_on(axes, rows, results)
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
        folder.mkdir(parents=True, exist_ok=True)
        paths.append(folder / f"{name}.{suffix}")
        # Text stays text, which keeps an SVG small. With fixed ids and no date, the same figures give the same file.
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
            figure.savefig(paths[-1], dpi=110, metadata={"Date": None})
    return paths


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", type=Path, help="from python -m benchmarks --json")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--format", choices=("svg", "png"), default="svg")
    arguments = parser.parse_args()
    if not (saved := draw(Results.load(arguments.results), arguments.folder, arguments.format)):
        parser.error(f"{arguments.results} has no decode/ or length/ cases")
    print(*saved, sep="\n")

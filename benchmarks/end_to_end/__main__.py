"""Time a Llama-3-8B-shaped model with only attention swapped, and print a Markdown table. Needs an 80 GB GPU."""

import argparse
import gc
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

import torch
from llama_model import Config, random_llama

from benchmarks.end_to_end.contenders import CONTENDERS
from benchmarks.end_to_end.measure import CHECKED_LAYERS, Row, measure
from benchmarks.end_to_end.workloads import CACHE_BUFFERS, Workload

LLAMA_3_8B = Config(
    128256, layers=32, hidden=4096, intermediate=14336, heads=32, kv_heads=8, head_size=128, rope_theta=5e5
)
LONGEST, STEPS = 8192, 8


class Case(NamedTuple):
    lengths: list[int]
    counts: list[int]  # the tokens that each sequence gains in a step
    steps: int = STEPS


def _ragged(counts: list[int]) -> Case:
    """Sequences that end evenly spread up to `LONGEST`, in no order."""
    ends = (LONGEST - 1 - (LONGEST // len(counts) - 1) * (27 * i % len(counts)) for i in range(len(counts)))
    return Case([end - STEPS * count for end, count in zip(ends, counts, strict=True)], counts)


CASES = {
    "first token at 8k, ms": Case([0], [LONGEST], steps=1),
    "decode, batch 1 at 8k, tokens/s": _ragged([1]),
    "decode, batch 64 ragged to 8k, tokens/s": _ragged([1] * 64),
    "drafts of 4, batch 16 ragged to 8k, tokens/s": _ragged([4] * 16),
    "a chunk of 512 beside 31 decodes, ragged to 8k, tokens/s": _ragged([512] + [1] * 31),
}


def _line(name: str, row: Row, contenders: list[str]) -> str:
    case, cells = CASES[name], []
    for who in contenders:
        if (seconds := row.seconds.get(who)) is None:
            cells.append("failed")
            continue
        figure = f"{1000 * seconds if name.endswith('ms') else sum(case.counts) / seconds:.1f}"
        figure = f"**{figure}**" if seconds == min(row.seconds.values()) else figure
        cells.append(f"{figure} ({row.forms[who]})" if row.forms[who] else figure)
    difference = f"{max(row.differences):.1%}" if row.differences else "not compared"
    return f"| {name} | {' | '.join(cells)} | {difference} |"


def _markdown(rows: dict[str, Row], contenders: list[str], rounds: int) -> str:
    lines = [
        f"| | {' | '.join(contenders)} | logits differ by |",
        "|---|" + "--:|" * (len(contenders) + 1),
        *(_line(name, row, contenders) for name, row in rows.items()),
        "",
        f"Random bf16 weights in the shape of Llama-3-8B, without torch.compile; the median of {rounds} turns each.",
        "All but the prompt is replayed from CUDA graphs. Each step's tokens reach the host, so host work counts,",
        f"with FlashInfer's plan. To fit a static cache, the layers share {CACHE_BUFFERS} cache buffers, which",
        f"together exceed L2. Logits are compared on a model of {CHECKED_LAYERS} layers.",
        "",
        *(f"- FAILED in {name}: {failure}" for name, row in rows.items() for failure in row.failures),
    ]
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.end_to_end", description=__doc__)
    parser.add_argument("--who", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3, help="timed turns for each contender")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU, and PyTorch finds none")
    contenders = {who: CONTENDERS[who] for who in arguments.who}
    if "flashinfer" in contenders and find_spec("flashinfer") is None:
        del contenders["flashinfer"]
        print("FlashInfer is left out: `pip install flashinfer-python` adds it.\n")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n", flush=True)

    torch.manual_seed(0)
    start, rows = time.perf_counter(), {}
    model = random_llama(LLAMA_3_8B, "cuda", torch.bfloat16)
    shallow = random_llama(replace(LLAMA_3_8B, layers=CHECKED_LAYERS), "cuda", torch.bfloat16)
    try:
        for name, case in CASES.items():
            rows[name] = measure(Workload(model, *case), Workload(shallow, *case), contenders, arguments.rounds)
            print(f"[{time.perf_counter() - start:3.0f} s]", _line(name, rows[name], [*contenders]), file=sys.stderr)
            gc.collect()  # this case's graphs and caches
    finally:  # a run that is cut short still shows what it measured
        print(_markdown(rows, [*contenders], arguments.rounds), flush=True)
    return int(any(row.failures for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())

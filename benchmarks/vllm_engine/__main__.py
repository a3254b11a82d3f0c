"""Serve the same requests with attn_ops and with one of vLLM's backends, and print a Markdown table.

The model has dummy weights in the shape of Llama-3-8B. Both engines stay on the GPU and take turns, which needs 80 GB.
"""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from statistics import quantiles

import torch

from benchmarks.vllm_engine.engine import Settings, serve
from benchmarks.vllm_engine.requests import draw_requests

VOCABULARY = 128256
LLAMA_3_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCABULARY,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
}
CACHE_BYTES_A_LAYER = 4096 * 140_000  # room for that many tokens
OURS = "CUSTOM"


def _figures(steps: list[float], tokens: int) -> tuple[float, float, float]:
    percentiles = quantiles(steps, n=100, method="inclusive")
    return tokens / sum(steps), 1000 * percentiles[49], 1000 * percentiles[98]


def markdown(steps: dict[str, list[float]], tokens: int) -> str:
    """`steps` has each backend's seconds, and ours come first."""
    ours, peers = rows = [_figures(seconds, tokens) for seconds in steps.values()]
    lines = ["| backend | tokens/s | median step, ms | 99th-percentile step, ms |", "|---|--:|--:|--:|"]
    lines += [f"| `{who}` | {a:,.0f} | {b:.2f} | {c:.1f} |" for who, (a, b, c) in zip(steps, rows, strict=True)]
    lines += [f"| ours is faster by | {ours[0] / peers[0]:.3f} | {peers[1] / ours[1]:.3f} | {peers[2] / ours[2]:.3f} |"]
    return "\n".join(lines)


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.vllm_engine", description=__doc__)
    parser.add_argument("--peer", choices=["FLASH_ATTN", "TRITON_ATTN", "FLASHINFER"], default="FLASH_ATTN")
    parser.add_argument("--rounds", type=int, default=4, help="turns for each engine, on new requests each time")
    parser.add_argument("--requests", type=int, default=100, help="in a turn")
    parser.add_argument("--clients", type=int, default=48, help="requests in flight")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    arguments = parser.parse_args(argv)
    for name in ("rounds", "requests", "clients", "layers"):
        if getattr(arguments, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if arguments.seed < 0:
        parser.error("--seed must be at least 0")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU, and PyTorch finds none")
    return arguments


def _compare(arguments: argparse.Namespace, folder: str, processes: dict[str, ProcessPoolExecutor]) -> None:
    start = time.perf_counter()
    settings = {
        who: Settings(folder, who, CACHE_BYTES_A_LAYER * arguments.layers, arguments.clients) for who in processes
    }
    warm_up = draw_requests(arguments.seed + arguments.rounds, 10, VOCABULARY)
    warm_up = [request._replace(new_tokens=8) for request in warm_up]
    for started in [process.submit(serve, settings[who], warm_up) for who, process in processes.items()]:
        started.result()
    print(f"[{time.perf_counter() - start:3.0f} s] both engines are warm", file=sys.stderr)

    steps: dict[str, list[float]] = {who: [] for who in processes}
    tokens = 0
    for number in range(arguments.rounds):
        requests = draw_requests(arguments.seed + number, arguments.requests, VOCABULARY)
        tokens += sum(len(prompt) + new_tokens for prompt, new_tokens in requests)
        for who in list(processes)[:: -1 if number % 2 else 1]:  # so that a card that warms up favours neither
            turn = processes[who].submit(serve, settings[who], requests).result()
            steps[who] += turn
            print(
                f"[{time.perf_counter() - start:3.0f} s] {who}: {len(turn)} steps, {sum(turn):.3f} s", file=sys.stderr
            )
        print(
            f"\nAfter round {number + 1}, with {tokens:,} tokens read and written:\n", markdown(steps, tokens), sep="\n"
        )


def main(argv: list[str] | None = None) -> None:
    arguments = _parse(argv)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, vLLM {version('vllm')}")
    spawn = get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn) as ours,
        ProcessPoolExecutor(1, spawn) as peer,
    ):
        config = LLAMA_3_8B | {"num_hidden_layers": arguments.layers}
        Path(folder, "config.json").write_text(json.dumps(config))
        _compare(arguments, folder, {OURS: ours, arguments.peer: peer})


if __name__ == "__main__":
    main()

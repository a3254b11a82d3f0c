"""Time a training step of a Llama with only attention swapped, and print a Markdown table. Needs a 40 GB GPU."""

import argparse
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from llama_model import Attention, Llama, random_llama
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import attn_ops
from benchmarks.end_to_end.__main__ import LLAMA_3_8B, LONGEST
from benchmarks.end_to_end.measure import CHECKED_LAYERS, TOLERANCE
from benchmarks.peers import PEERS
from benchmarks.timing import REST_SECONDS

# The whole model's activations and optimizer state would not fit. A quarter keeps attention's share of the work.
QUARTER = replace(LLAMA_3_8B, layers=LLAMA_3_8B.layers // 4, vocabulary=LLAMA_3_8B.vocabulary // 4)


def _sdpa(kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (t[None].transpose(1, 2) for t in (q, k, v))
    with sdpa_kernel(kernel):
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).squeeze(0)


def _flash_attention_4(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from flash_attn.cute.interface import flash_attn_func

    return flash_attn_func(q[None], k[None], v[None], causal=True)[0].squeeze(0)


CONTENDERS: dict[str, Attention] = {
    "attn_ops": lambda q, k, v: attn_ops.prefill(q[None], k[None], v[None]).squeeze(0),
    "fa2": partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "cudnn": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "fa4": _flash_attention_4,
}


class Figures(NamedTuple):
    seconds: float  # a step
    difference: float  # of its gradients from the first contender's, relative, in the worst matrix


def _differentiate(model: Llama, tokens: Tensor, attention: Attention) -> Tensor:
    model.zero_grad()
    cos, sin = (t[:, None].to(model.norm.weight.dtype) for t in model.rotary_tables(len(tokens)))
    cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def with_rope(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k = (t * cos + t.roll(t.shape[-1] // 2, -1) * sin for t in (q, k))
        return attention(q, k, v)

    loss = cross_entropy(model(tokens, [with_rope] * model.config.layers, slice(None)), tokens.roll(-1))
    loss.backward()
    return loss


def _differences(model: Llama, tokens: Tensor, contenders: Mapping[str, Attention]) -> dict[str, float]:
    """In the first layer's q, k and v projections, whose gradients have passed through every attention."""
    weights = [model.get_parameter(f"layers.0.{name}_proj.weight") for name in "qkv"]
    gradients = {}
    for who, attention in contenders.items():
        _differentiate(model, tokens, attention)
        gradients[who] = [weight.grad.float() for weight in weights if weight.grad is not None]
    first = next(iter(gradients.values()))
    return {
        who: float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(each, first, strict=True)]).max())
        for who, each in gradients.items()
    }


def measure(model: Llama, tokens: Tensor, contenders: Mapping[str, Attention], rounds: int) -> dict[str, Figures]:
    shallow = random_llama(replace(model.config, layers=CHECKED_LAYERS), model.device, model.norm.weight.dtype)
    differences = _differences(shallow.requires_grad_(), tokens, contenders)
    del shallow
    optimizer = torch.optim.AdamW(model.requires_grad_().parameters(), lr=1e-6, fused=True)
    samples: dict[str, list[float]] = {who: [] for who in contenders}
    for number in range(1 + rounds):  # the first warms up
        for who in list(contenders)[:: -1 if number % 2 else 1]:
            time.sleep(REST_SECONDS)
            start = time.perf_counter()
            loss = _differentiate(model, tokens, contenders[who])
            optimizer.step()
            loss.item()  # which waits for the whole step
            samples[who].append(time.perf_counter() - start)
    return {who: Figures(median(samples[who][1:]), differences[who]) for who in contenders}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.end_to_end.train", description=__doc__)
    installed = [who for who in CONTENDERS if who not in PEERS or PEERS[who].is_installed()]
    parser.add_argument("--who", nargs="+", choices=installed, default=installed)
    parser.add_argument("--rounds", type=int, default=5, help="timed steps for each contender")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU, and PyTorch finds none")
    torch.manual_seed(0)
    model, tokens = random_llama(QUARTER, "cuda", torch.bfloat16), torch.randint(QUARTER.vocabulary, (LONGEST,)).cuda()
    figures = measure(model, tokens, {who: CONTENDERS[who] for who in arguments.who}, arguments.rounds)

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(f"| attention | ms a step | tokens/s | gradients differ from {arguments.who[0]} by |\n|---|--:|--:|--:|")
    for who, (seconds, difference) in figures.items():
        print(f"| {who} | {1000 * seconds:.1f} | {LONGEST / seconds:.0f} | {difference:.1%} |")
    print(f"\nLlama-3-8B with a quarter of its layers and vocabulary, random bf16 weights, and {LONGEST} tokens.")
    print(f"Forward, backward and fused AdamW, without torch.compile; the median of {arguments.rounds} steps each.")
    wrong = [who for who, each in figures.items() if not each.difference <= TOLERANCE]
    for who in wrong:
        print(f"- FAILED: the gradients of {who} differ by over {TOLERANCE:.0%}, on {CHECKED_LAYERS} layers")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())

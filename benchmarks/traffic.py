"""Random steps of a server. A seed gives the same steps on any machine, so the order of the draws is fixed."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from random import Random

from benchmarks.case import Case

STEPS = 40
MOST_BYTES = 2**30
# Query heads, KV heads and head size.
MODELS = (32, 8, 128), (28, 4, 128), (64, 8, 128), (8, 1, 128), (48, 1, 128), (32, 32, 128), (64, 8, 64), (16, 8, 256)


def draw_length(generator: Random, shortest: int, longest: int) -> int:
    """Uniform in its logarithm."""
    return int(shortest * (longest / shortest) ** generator.random())


def _running(generator: Random) -> list[tuple[int, int]]:
    """(q_len, k_len) of the requests that are being answered: a token each, or drafts of one size."""
    context = generator.choice((2048, 8192, 32768))
    batch = draw_length(generator, 1, 257)
    k_lens = [draw_length(generator, 64, context) for _ in range(batch)]
    if generator.random() < 0.3:
        outlier = draw_length(generator, 32768, 131072)
        k_lens[generator.randrange(batch)] = outlier
    q_len = generator.choice((1, 1, 1, 2, 4, 5, 8))
    return [(q_len, k_len) for k_len in k_lens]


def _chunk(generator: Random) -> tuple[int, int]:
    """(q_len, k_len) of a piece of a prompt. Half of them are a prompt's first."""
    q_len, prefix = draw_length(generator, 16, 2048), draw_length(generator, 256, 65536)
    return q_len, q_len + generator.choice((0, prefix))


def _steps(generator: Random) -> Iterator[Case]:
    while True:
        heads, kv_heads, dim = generator.choice(MODELS)
        sequences = _running(generator)
        sequences += [_chunk(generator) for _ in range(generator.choice((0, 0, 1, 1, 2, 3)))]
        page_size = generator.choice((16, 16, 16, 64, 1))
        fp8 = dim == 128 and generator.random() < 0.25
        q_lens, k_lens = zip(*sequences, strict=True)
        yield Case("", "mixed", q_lens, k_lens, heads, kv_heads, dim, page_size, fp8=fp8)


def traffic(seed: int) -> list[Case]:
    steps = islice((step for step in _steps(Random(seed)) if step.bytes_moved < MOST_BYTES), STEPS)
    return [replace(step, name=f"traffic/{seed}.{number}") for number, step in enumerate(steps)]

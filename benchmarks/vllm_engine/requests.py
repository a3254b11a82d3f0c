"""A seeded mix of chat and long requests."""

from random import Random
from typing import NamedTuple

from benchmarks.traffic import draw_length

CHAT_PROMPT, LONG_PROMPT, ANSWER = (64, 2048), (4096, 24576), (32, 512)  # the least and most tokens
LONG_EVERY = 10


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


def draw_requests(seed: int, count: int, vocabulary: int) -> list[Request]:
    """Prompts share no prefix, within a seed or between seeds."""
    generator, requests = Random(seed), []
    for number in range(1, count + 1):
        length = draw_length(generator, *(CHAT_PROMPT if number % LONG_EVERY else LONG_PROMPT))
        requests.append(Request(generator.choices(range(vocabulary), k=length), draw_length(generator, *ANSWER)))
    generator.shuffle(requests)
    return requests

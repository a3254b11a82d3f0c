"""The parts of the vLLM benchmark that need no engine."""

from benchmarks.vllm_engine.__main__ import markdown
from benchmarks.vllm_engine.requests import draw_requests


def test_a_seed_fixes_the_requests_and_a_tenth_are_long():
    requests = draw_requests(3, 20, 1000)
    assert requests == draw_requests(3, 20, 1000) != draw_requests(4, 20, 1000)
    assert sum(len(request.prompt) >= 4096 for request in requests) == 2


def test_each_ratio_is_above_one_where_we_are_faster():
    ours, peer = [0.01] * 98 + [0.06] * 2, [0.02] * 98 + [0.24] * 2
    assert markdown({"CUSTOM": ours, "FLASH_ATTN": peer}, 2200).splitlines()[2:] == [
        "| `CUSTOM` | 2,000 | 10.00 | 60.0 |",
        "| `FLASH_ATTN` | 902 | 20.00 | 240.0 |",
        "| ours is faster by | 2.218 | 2.000 | 4.000 |",
    ]

"""The examples in docs/migrating.md, and the benchmark that it names."""

import re
from pathlib import Path

import pytest
import torch
from support import oracle
from support.compat import no_flash_attn  # noqa: F401
from support.snippets import snippets_of

from benchmarks import drop_in
from benchmarks.inputs import Inputs

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
(START,) = snippets_of("docs/migrating.md")
MOVES = dict(re.findall(r"^#+ ([^\n]+)\n(?:(?!\n#).)*?```diff\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
assert len(MOVES) == PAGE.count("```diff") > 0


def attend(q, k, v, **mask):
    """One sequence, `[S, H, D]`, and causal unless `mask` says otherwise."""
    return oracle.attend(q, k, v, **mask)[0]


def assert_close(actual, expected):
    """The examples are in float16."""
    torch.testing.assert_close(actual.double(), expected.double(), atol=2e-3, rtol=2e-3)


def check_flash_attn(q, k, v, out, again, k_cache, v_cache, **_):
    expected = torch.stack([attend(*sequence) for sequence in zip(q, k, v, strict=True)])
    assert_close(out, expected)
    assert_close(again, expected)
    for cache, new in ((k_cache, k), (v_cache, v)):
        assert torch.equal(cache[:, :10], new)
        assert not cache[:, 10:].any()


def check_stand_in(qkv, out, **_):
    for b, length in enumerate([4, 2]):
        assert_close(out[b, :length], attend(*qkv[b, :length].unbind(1), causal=False))
        assert not out[b, length:].any()


def check_version_3(q, k, v, out, lse, **_):
    for *inputs, result, heads_first in zip(q, k, v, out, lse, strict=True):
        assert_close(result, attend(*inputs))
        assert_close(heads_first.T, oracle.attend(*inputs)[1])


def check_vllm(q, k_cache, v_cache, out, **_):
    for rows, pages, length in ((slice(1), [3, 1], 20), (slice(1, 6), [6], 5)):
        assert_close(out[rows], attend(q[rows], *(t[pages].flatten(0, 1)[:length] for t in (k_cache, v_cache))))


def check_triton_interface(q, k, v, out, **_):
    for *inputs, result in zip(*(t.transpose(1, 2) for t in (q, k, v, out)), strict=True):
        assert_close(result, attend(*inputs, q_position=0))


def check_colossalai(q, k, v, out, last, k_cache, v_cache, **_):
    expected = torch.cat([attend(q[rows], k[rows], v[rows]) for rows in (slice(20), slice(20, 25))]).flatten(1)
    assert_close(out, expected)
    assert_close(last, expected[[19, 24]])
    for cache, new in ((k_cache, k), (v_cache, v)):
        pages = torch.zeros_like(cache).transpose(1, 2)
        pages[3], pages[1, :4], pages[6, :5] = new[:16], new[16:20], new[20:]
        assert torch.equal(cache.transpose(1, 2), pages)


def check_paged_attention(key, value, out, key_cache, value_cache, **_):
    assert_close(out, value)
    keys, values = torch.zeros_like(key_cache), torch.zeros_like(value_cache)
    keys[3, :, :, 0], values[3, :, :, 0] = key.view(4, 8, 8), value[0]
    assert torch.equal(key_cache, keys)
    assert torch.equal(value_cache, values)


def check_turbomind(q, keys, values, out, **_):
    for b, (rows, length) in enumerate(zip(out.split([5, 3]), [5, 20], strict=True)):
        inputs = (q[b, :, : len(rows)], keys[b][:, :length], values[b][:, :length])
        assert_close(rows, attend(*(t.transpose(0, 1) for t in inputs)))


# By heading. Each takes the names that the example leaves behind.
CHECKS = {
    "flash-attn 2.8": check_flash_attn,
    "Code that you cannot edit": check_stand_in,
    "FlashAttention-3": check_version_3,
    "vLLM's flash-attn": check_vllm,
    "The Triton interface of Hygon's flash-attn fork": check_triton_interface,
    "ColossalAI": check_colossalai,
    "vLLM's paged attention (kernels-community/paged-attention)": check_paged_attention,
    "TurboMind": check_turbomind,
}


@pytest.mark.usefixtures("no_flash_attn")
@pytest.mark.parametrize("heading", MOVES | CHECKS)
def test_the_code_after_the_move_gives_the_right_result(heading):
    torch.manual_seed(0)
    names = {}
    exec(START + "\n".join(line[2:] for line in MOVES[heading].splitlines() if not line.startswith("-")), names)
    CHECKS[heading](**names)


def test_the_benchmarks_contenders_do_the_same_work(device):
    v1, paged, plain = (call() for call in drop_in.calls(Inputs(drop_in.WORKLOADS[0], str(device))).values())
    torch.testing.assert_close([v1, paged], [plain, plain], atol=1e-2, rtol=1e-2)

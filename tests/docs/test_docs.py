"""The docs' snippets run, their links lead somewhere, and the table of backends is true."""

import re

import pytest
import torch
from support.snippets import ROOT, run_snippets

import attn_ops  # noqa: F401
from attn_ops._problem import paged_problem, prefill_problem

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/ops.md", "docs/backends.md", "docs/serving.md", "docs/compile.md"])
def test_snippets_run(page):
    tensors = [value for value in run_snippets(page).values() if isinstance(value, torch.Tensor)]
    assert tensors and all(t.isfinite().all() for t in tensors)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def call(q_len, dim=128, v_dim=None, dtype=torch.bfloat16, stored=None, page_size=16, views=None, **options):
    tensors = {
        "q": torch.empty(2, q_len, 8, dim, dtype=dtype),
        "k_cache": torch.empty(4, page_size, 2, dim, dtype=stored or dtype),
        "v_cache": torch.empty(4, page_size, 2, v_dim or dim, dtype=stored or dtype),
        "block_table": torch.empty(2, 2, dtype=torch.int32),
        "seq_lens": torch.empty(2, dtype=torch.int64),
    }
    tensors |= {name: view(tensors[name]) for name, view in (views or {}).items()}
    if options.pop("latent", False):
        tensors |= {"k_cache": tensors["k_cache"][:, :, :1], "v_cache": tensors["k_cache"][:, :, :1, :512]}
    if options.pop("draft", False):
        options["draft_mask"] = torch.empty(2, q_len, 8, dtype=torch.bool)
    if options.pop("ranges", False):
        options["key_ranges"] = torch.empty(2, q_len, 2, dtype=torch.int32)
    if "mask" in options:
        options["attn_mask"] = options.pop("mask")(torch.empty(q_len, page_size, dtype=torch.bool))
    if options.pop("prefill", False) or {"dropout_p", "attn_mask"} & options.keys():
        return prefill_problem(tensors["q"], tensors["k_cache"][:2], tensors["v_cache"][:2], **options)
    return paged_problem(**tensors, **options)


def stored_as(*order):
    return lambda t: t.permute(order).contiguous().permute(*map(order.index, range(t.ndim)))


def x_packed(x):
    return lambda t: stored_as(0, 2, 3, 1, 4)(t.unflatten(-1, (-1, x)))


def every_other(t):
    return torch.stack([t, t], -1)[..., 0]


HEAD_MAJOR, TRANSPOSED = stored_as(0, 2, 1, 3), stored_as(0, 2, 3, 1)
SCORE_OPTIONS = {"window_left": 9, "softcap": 30.0, "alibi_slopes": torch.ones(8), "sinks": torch.ones(8)}
ROWS = {
    "float16": [{"dtype": torch.float16}],
    "float32": [{"dtype": torch.float32}, {"dtype": torch.float32, "dim": 256}],
    "float32 above head size 256": [{"dtype": torch.float32, "dim": 264}],
    "float64": [{"dtype": torch.float64}],
    "head size a multiple of 16 from 64 to 256, or 192/128": [{"dim": dim} for dim in range(64, 257, 16)]
    + [{"dim": 192, "v_dim": 128}],
    "MLA: one KV head of 576, with `v_cache = k_cache[..., :512]`": [
        {"dim": 576, "latent": True},
        {"dim": 576, "latent": True, "page_size": 1, "stored": torch.float8_e4m3fn, **SCORE_OPTIONS},
    ],
    "MLA on a GPU other than Hopper": [{"dim": 576, "latent": True, "capability": (8, 0)}],
    "any other head size up to 256, in `prefill` or as a multiple of 8": [
        {"dim": 32},
        {"dim": 120, "v_dim": 8},
        {"dim": 100, "prefill": True},
    ],
    "those head sizes with an fp8, x-packed or odd-page cache, or off Hopper": [
        {"dim": 32} | change
        for change in (
            {"stored": torch.float8_e5m2},
            {"views": {"k_cache": x_packed(8)}},
            {"page_size": 1},
            {"capability": (8, 0)},
        )
    ],
    "any other head size": [{"dim": 100}, {"dim": 264}, {"dim": 576, "v_dim": 512}],
    "windows, softcap, ALiBi, sinks, padding, positions": [
        SCORE_OPTIONS | dict.fromkeys(("seq_starts", "q_positions"), torch.zeros(2, dtype=torch.int32))
    ],
    "`draft_mask`": [{"draft": True}],
    "`key_ranges`": [{"ranges": True}],
    "`batch_invariant`": [{"batch_invariant": True}],
    "fp8 cache": [{"stored": torch.float8_e4m3fn}, {"stored": torch.uint8, "cache_dtype": torch.float8_e5m2}],
    "page size a multiple of 8": [{"page_size": 8}, {"page_size": 48}],
    "any other page size": [{"page_size": 1}, {"page_size": 20}],
    "head-major cache": [{"views": {"k_cache": HEAD_MAJOR, "v_cache": HEAD_MAJOR}}],
    "x-packed keys, with x of 16 bytes": [{"views": {"k_cache": x_packed(8)}}],
    "transposed values, in pages of a multiple of 8": [{"views": {"v_cache": TRANSPOSED}, "page_size": 8}],
    "a cache with any other strides": [
        {"views": {"k_cache": x_packed(4)}},
        {"views": {"k_cache": TRANSPOSED}},
        {"views": {"v_cache": every_other}},
        {"views": {"v_cache": TRANSPOSED}, "page_size": 12},
    ],
    "any strides of q or the index tensors": [{"views": dict.fromkeys(("q", "block_table", "seq_lens"), every_other)}],
    "`prefill` with dropout or `attn_mask`": [
        {"dropout_p": 0.1},
        {"mask": torch.Tensor.bool},
        {"mask": torch.Tensor.float},
    ],
    "an `attn_mask` that is float64, or not contiguous along the keys": [
        {"mask": torch.Tensor.double},
        {"mask": every_other},
        {"mask": lambda mask: mask[:, :1]},
    ],
    "dropout or `attn_mask` off Hopper; MLA with `key_ranges`": [
        {"dropout_p": 0.1, "capability": (8, 0)},
        {"mask": torch.Tensor.bool, "capability": (8, 0)},
        {"dim": 576, "latent": True, "ranges": True},
    ],
    "a GPU other than Hopper": [{"capability": (8, 0)}, {"capability": (12, 0)}],
}


def test_the_table_of_backends_is_true(monkeypatch):
    pytest.importorskip("cuda.bindings", reason="CPU-only PyTorch comes without NVRTC")
    from attn_ops._backends import cuda, triton
    from attn_ops._backends.choice import decline
    from attn_ops._backends.gpu import Gpu
    from attn_ops._backends.support import unsupported

    monkeypatch.setattr(triton, "runs_on", lambda device: True)

    def cells(capability=(9, 0), **change):
        monkeypatch.setattr(cuda, "gpu_of", lambda index: Gpu(capability, 132, 99 << 10, 50 << 20))
        one, many = call(1, **change), call(200, **change)
        tuned = [
            "no"
            if unsupported(p, cuda.KERNELS["attention"].features) or cuda.KERNELS["attention"].decline(p)
            else "slow"
            if cuda.KERNELS["attention"].slow_because(p)
            else "yes"
            for p in (one, many)
        ]
        return " | ".join(tuned + ["no" if decline(name, many) else "yes" for name in ("triton", "torch")])

    forward, _ = (ROOT / "docs/backends.md").read_text().split("## The backward pass")
    table = re.findall(r"^\| (.+?) \| ((?:yes|no) .+) \|$", forward, re.MULTILINE)
    assert {name: {row} for name, row in table} == {name: {cells(**c) for c in ROWS[name]} for name in ROWS}

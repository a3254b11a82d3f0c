"""Small calls of every op for the tracing tests, in shapes that the tuned kernels take."""

from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

HEADS, KV_HEADS, DIM, PAGE_SIZE = 4, 2, 64, 16


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Tests share functions, so what one compiled must not serve the next."""
    torch.compiler.reset()
    torch.manual_seed(0)


class Call(NamedTuple):
    op: str
    args: tuple
    options: dict

    def copy(self):
        return Call(self.op, *tree_map_only(torch.Tensor, torch.clone, (self.args, self.options)))

    def outcome(self, function):
        """What the function returns for a copy of the arguments, and what it leaves in them."""
        _, args, options = self.copy()
        return function(*args, **options), args


class Maker:
    """Tensors for `batch` sequences. Every size that may vary does so with `batch`, and no two are equal."""

    def __init__(self, device, batch=3):
        self.device, self.batch = device, batch
        self.width, self.pages, self.q_len = batch + 2, batch * (batch + 2) + 2, batch + 3

    def random(self, *shape, dtype=torch.float16):
        return torch.randn(shape, device=self.device).to(dtype)

    def indices(self, values):
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def queries(self, *lead):
        return self.random(*lead, HEADS, DIM)

    def keys(self, *lead, dtype=torch.float16):
        return self.random(*lead, KV_HEADS, DIM, dtype=dtype)

    def caches(self, dtype=torch.float16):
        return tuple(self.keys(self.pages, PAGE_SIZE, dtype=dtype) for _ in "kv")

    def table(self):
        return self.indices(range(self.batch * self.width)).flip(0).view(self.batch, self.width).clone()

    def lengths(self):
        return self.indices(20 + 7 * b for b in range(self.batch))

    def offsets(self):
        return self.indices(b * (b + 3) for b in range(self.batch + 1))

    def slots(self):
        return self.indices(-1 if b == 1 else 19 * b + 2 for b in range(self.batch))

    def rotary(self):
        return self.random(71, 24), self.random(71, 24)

    def score_options(self):
        tensors = {"alibi_slopes": self.random(HEADS, dtype=torch.float32).abs(), "sinks": self.random(HEADS)}
        return {"scale": 0.2, "window_left": 9, "softcap": 30.0, "seq_starts": self.lengths() // 8, **tensors}

    def fp8_options(self):
        scales = {name: self.random(KV_HEADS, dtype=torch.float32).abs() + 0.5 for name in ("k_scale", "v_scale")}
        return {"cache_dtype": torch.float8_e4m3fn, **scales}


def make_call(name, device, batch=3):
    m = Maker(device, batch)
    op, _, variant = name.partition("-")
    packed = batch * (batch + 3)
    bytes_caches = tuple(cache.view(torch.uint8) for cache in m.caches(torch.float8_e4m3fn))
    match op.removesuffix("_with_lse"), variant:
        case "prefill", "":
            return Call(op, (m.queries(batch, m.q_len), m.keys(batch, m.pages), m.keys(batch, m.pages)), {})
        case "prefill", "options":
            options = {"causal": False, "window_right": 2, "seq_ends": m.lengths() // 3, "q_positions": m.slots() % 3}
            args = (m.queries(packed), m.keys(packed), m.keys(packed), m.offsets())
            return Call(op, args, m.score_options() | options)
        case "prefill", "mask":
            args = (m.queries(batch, m.q_len), m.keys(batch, m.pages), m.keys(batch, m.pages))
            return Call(op, args, {"attn_mask": m.random(batch, 1, m.q_len, m.pages)})
        case "decode", "":
            return Call(
                op, (m.queries(batch), m.keys(batch, 16 * m.width), m.keys(batch, 16 * m.width), m.lengths()), {}
            )
        case "decode", "options":
            args = (m.queries(batch, m.q_len), m.keys(batch, 16 * m.width), m.keys(batch, 16 * m.width), m.lengths())
            return Call(op, args, {"draft_mask": m.random(batch, m.q_len, 8) > 0, "batch_invariant": True})
        case "paged" | "paged_into", "":
            args, options = (m.queries(batch), *m.caches(), m.table(), m.lengths()), {}
        case "paged" | "paged_into", "options":
            args = (m.queries(packed), *bytes_caches, m.table(), m.lengths(), m.offsets())
            options = m.score_options() | m.fp8_options()
        case "write_cache", "":
            return Call(op, (m.keys(batch), m.keys(batch), *m.caches(), m.slots()), {})
        case "write_cache", "options":
            return Call(op, (m.keys(m.q_len), m.keys(m.q_len), *bytes_caches, m.slots()), m.fp8_options())
        case "write_cache", "keys_only":
            return Call(op, (m.keys(batch), None, m.caches()[0], None, m.slots()), {})
        case "append", "":
            rows = m.queries(batch, m.q_len), m.keys(batch, m.q_len), m.keys(batch, m.q_len)
            return Call(op, (*rows, *m.caches(), *m.rotary()), {"seq_lens": m.lengths(), "block_table": m.table()})
        case "append", "options":
            args = m.queries(batch), m.keys(batch), m.keys(batch), *bytes_caches, *m.rotary(), m.slots(), m.lengths()
            return Call(op, args, {"interleaved": True} | m.fp8_options())
        case "merge", "":
            sides = [(m.queries(batch), m.random(batch, HEADS, dtype=torch.float32)) for _ in "ab"]
            return Call(op, (*sides[0], *sides[1]), {})
    return Call(op, (torch.zeros_like(args[0]), *args) if op == "paged_into" else args, options)


ATTENTION_OPS = ["prefill", "prefill_with_lse", "decode", "decode_with_lse", "paged", "paged_with_lse", "paged_into"]
CALLS = [
    *(f"{op}{variant}" for op in (*ATTENTION_OPS, "write_cache", "append") for variant in ("", "-options")),
    "prefill-mask",
    "write_cache-keys_only",
    "merge",
]


def assert_same(actual, expected):
    """Bit for bit, through any nesting."""
    for a, e in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if e is None:
            assert a is None
        else:
            assert (a.shape, a.dtype) == (e.shape, e.dtype)
            assert torch.equal(*(t.detach().contiguous().view(torch.uint8) for t in (a, e)))

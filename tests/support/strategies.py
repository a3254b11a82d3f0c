"""Hypothesis strategies that draw every option, dtype, layout and stride together.

On a GPU, kernel builds take nearly all the time. So each test has a numbered variant, which settles by a seeded draw
whatever would cause a build, and Hypothesis draws the rest. Properties that use the same variant share its kernels.
Where nothing is built, a variant settles only the op and the head sizes.

ATTN_OPS_TEST_SCALE multiplies the number of examples, and on a GPU the number of kernels too.
"""

import math
import os
from random import Random

import torch
from hypothesis import settings
from hypothesis import strategies as st

from support.backends import FP8_DTYPES, HAS_GPU, TAKES, dtypes_of, interpreted
from support.cases import Case
from support.layouts import ALIGNED_LAYOUTS, LAYOUTS, VECTOR_LAYOUTS

SCALE = float(os.environ.get("ATTN_OPS_TEST_SCALE", "1"))

VARIANTS = range(28 if HAS_GPU else 14)
_OPS = ("paged", "prefill", "paged", "decode", "prefill")

_BUILD_CAUSES = {"dtype", "head_sizes", "fp8", "k_layout", "v_layout", "softcap", "alibi", "draft"}
_BUILD_CAUSES |= {"key_ranges", "attn_mask", "mask_dtype"}
_SETTLED = {
    "torch": set(),
    "triton": _BUILD_CAUSES | {"q_layout", "x", "page_kind", "batch_invariant"} if HAS_GPU else set(),
    "cuda": _BUILD_CAUSES | {"page_kind", "batch_invariant"},
}

# Lengths at and beside the edges of blocks and tiles.
_EDGES = sorted({0} | {edge + step for edge in (1, 8, 16, 32, 64, 96, 128, 176, 192, 256, 352, 384) for step in (0, 1)})
_EDGES += [edge - 1 for edge in (16, 64, 128, 176, 192, 256)]

# The number of sequences, and the most queries and keys in one.
_GPU_SIZES = {
    "short": ((1, 6), 20, 100),
    "several blocks": ((1, 4), 400, 800),
    "decode": ((1, 6), 4, 1500),
    "long keys": ((1, 2), 40, 5000),
    "mixed": ((3, 6), 150, 600),
    "over 32": ((33, 40), 24, 200),
    "over 256": ((257, 300), 3, 50),
}
_CPU_SIZES = {"short": ((1, 5), 12, 40), "several blocks": ((1, 3), 80, 200), "long keys": ((1, 2), 3, 700)}
_MOST_ELEMENTS = 2**20 if HAS_GPU else 2**17  # in q, and in k


def op_of(variant):
    return _OPS[variant % len(_OPS)]


def variants(count, op=None):
    return [variant for variant in VARIANTS if op in (None, op_of(variant))][:count]


def variant_id(variant):
    return f"{op_of(variant)}{variant}"


def examples(gpu, cpu):
    return settings(max_examples=math.ceil(SCALE * (gpu if HAS_GPU else cpu)))


class Chooser:
    def __init__(self, draw, backend, variant):
        self.draw, self.backend = draw, backend
        forms = math.ceil(SCALE) * (2 if backend == "cuda" else 1)  # its builds are the quicker ones
        self.seed = (variant, draw(st.integers(0, forms - 1)))

    def one(self, name, choices):
        if name in _SETTLED[self.backend]:
            return Random(f"{self.seed} {name}").choice(choices)
        return self.draw(st.sampled_from(choices))

    def option(self, name, choices, off=None, odds=2):
        """One of the choices, or else `off`, which is `odds` times as likely."""
        return self.one(name, [off] * (odds * len(choices)) + list(choices))

    def each(self, bounds):
        """A number for each (lowest, highest)."""
        if len(bounds) > 6:  # more than Hypothesis has room for
            random = Random(self.draw(st.integers(0, 999)))
            return tuple(
                random.choice([low, high, *(random.randint(low, high) for _ in range(4))]) for low, high in bounds
            )
        return tuple(self.draw(_between(low, high)) for low, high in bounds)


def _between(low, high):
    edges = [edge for edge in _EDGES if low <= edge <= high]
    return (
        st.integers(low, high).map(lambda n: low + high - n) | st.integers(low, high) | st.sampled_from([*edges, high])
    )


def _heads(choose, head_sizes):
    group = choose.one("group", [1, 1, 2, 3, 4, 7, 8, 16, 71, 128])
    kv_heads = choose.one("kv_heads", [1, 2, 3] if group <= 16 else [1, 1, 2])
    if interpreted(choose.backend):
        kv_heads = min(kv_heads, 2 if group <= 16 else 1)
    return {"head_sizes": head_sizes, "group": group, "kv_heads": kv_heads}


def _storage(choose, op, head_size, fp8_allowed):
    takes = TAKES[choose.backend]
    storage = {
        "q_layout": choose.option("q_layout", LAYOUTS[1:], "contiguous", odds=1),
        "vector_layout": choose.option("vector_layout", VECTOR_LAYOUTS[1:], "contiguous", odds=1),
        "index_dtype": choose.one("index_dtype", [torch.int32, torch.int64]),
    }
    layouts = LAYOUTS if op == "prefill" else takes.cache_layouts
    layouts = [*layouts, *ALIGNED_LAYOUTS] if "reversed" in layouts else list(layouts)  # most callers' are aligned
    layouts += ["contiguous", "contiguous", "head_major"]
    storage["k_layout"] = choose.one("k_layout", layouts + ["x_packed"] * (0 if op == "prefill" else len(layouts) // 3))
    storage["v_layout"] = choose.one(
        "v_layout", layouts + ["transposed"] * (0 if op == "prefill" else len(layouts) // 4)
    )
    if op == "prefill":
        return storage

    if storage["k_layout"] == "x_packed" and takes.any_packing:
        storage["x"] = choose.one("x", [x for x in (8, 16, 4, 5, 1) if head_size % x == 0])
    page_sizes = [[16, 32, 48, 64, 128, 256]] * 3 + [[8, 24]]
    if takes.any_packing or storage["v_layout"] != "transposed":
        page_sizes.append([1, 3, 17, 100])
    storage["page_size"] = choose.one("page_size", choose.one("page_kind", page_sizes))
    storage["spare_pages"] = choose.one("spare_pages", [1, 0, 5, 2100 // storage["page_size"]])
    if fp8_allowed and (fp8 := choose.option("fp8", FP8_DTYPES, odds=1)):
        storage |= {"fp8": fp8, "as_uint8": choose.one("as_uint8", [False, True])}
        storage |= {name: choose.one(name, [None, "one", "each"]) for name in ("k_scale", "v_scale")}
    return storage


def _scores(choose, op, head_size, draft_allowed):
    windows = [0, 1, 7, 16, 37, 100, 200, 1000, 2**31 + 5]
    options = {
        "scale": choose.option("scale", [factor * head_size**-0.5 for factor in (0.5, 3.0, -1.0, 0.0)]),
        "window_left": choose.option("window_left", windows, -1, odds=1),
        "window_right": choose.option("window_right", windows, -1, odds=1),
        "softcap": choose.option("softcap", [1.5, 30.0], 0.0),
        "sinks": choose.option("sinks", [torch.float32, torch.bfloat16, torch.float16, torch.float64]),
        "batch_invariant": choose.option("batch_invariant", [True], False, odds=3),
    }
    if choose.option("key_ranges", [True], odds=3):
        options["key_ranges"] = choose.one("range_kind", ["documents", "random", "wild"])
    if draft_allowed and op != "prefill" and (draft := choose.option("draft", [1, 5, 33, 64], odds=3)):
        return options | {"draft": draft}
    causal = choose.option("causal", [False], True)
    return options | {"causal": causal, "alibi": choose.option("alibi", ["heads", "batch"])}


def _mask(choose):
    takes = TAKES[choose.backend]
    if not choose.option("attn_mask", [True], odds=1):
        return {}
    dims = "".join(dim for dim in "bhq" if choose.one("varies", [True, False]))
    layouts = ["contiguous", "contiguous", "head_major", "wide_rows", "from_element_1", "odd_rows"]
    return {
        "q_form": "dense",
        "attn_mask": choose.one("pattern", ["random", "blocks", "padding"]),
        "mask_dtype": choose.one("mask_dtype", [torch.bool, *takes.mask_dtypes]),
        "mask_dims": dims + choose.one("keys", ["k"] * 5 + [""] * takes.any_mask_strides),
        "mask_form": choose.one("mask_form", ["ones", "dropped", "expanded"]),
        "mask_layout": choose.one("mask_layout", layouts + ["every_other", "reversed"] * takes.any_mask_strides),
        "mask_lowest": choose.option("mask_lowest", [True], False),
    }


def _lengths(choose, op, q_form, chosen):
    sizes = _GPU_SIZES if HAS_GPU else _CPU_SIZES
    size = choose.one("size", list(sizes))
    (fewest, most), most_queries, most_keys = sizes[size]
    batch = choose.draw(st.integers(fewest, most))
    row = chosen["kv_heads"] * chosen["head_sizes"][0]
    room = _MOST_ELEMENTS // batch
    if interpreted(choose.backend):  # where each step of a loop takes a twentieth of a second
        batch, room = min(batch, 3), 150 * chosen["head_sizes"][0] // min(batch, 3)
    most_queries = min(most_queries, max(room // (row * chosen["group"]), 1))
    fewest_keys = 2048 if size == "long keys" and HAS_GPU else 0  # enough for any kernel to split them
    most_keys = min(most_keys, max(room // row, 40) + fewest_keys)
    if op == "decode":  # where spare room is memory, and not only table entries
        chosen["spare_pages"] = min(chosen["spare_pages"], max(4 * room // row // chosen["page_size"], 1))

    def lengths(uniform, lowest, highest):
        return choose.each([(max(lowest, 1), highest)]) * batch if uniform else choose.each([(lowest, highest)] * batch)

    q_lens = lengths(q_form != "packed", 0, 1 if q_form == "single" else most_queries)
    if op == "prefill" and choose.option("square", [True], False):
        return q_lens, q_lens
    k_lens = lengths(op == "prefill" and q_form == "dense", fewest_keys, most_keys)
    if op != "prefill" and not any(k_lens):  # a cache without room has no layout
        chosen["spare_pages"] += 1
    return q_lens, k_lens


def _bounds(choose, op, q_lens, k_lens, draft):
    bounds = {}
    if choose.option("seq_starts", [True]):
        part = choose.one("part", [3, 1])
        bounds["seq_starts"] = choose.each([(-2, length // part + 2) for length in k_lens])
    if op == "prefill" and choose.option("seq_ends", [True]):
        bounds["seq_ends"] = choose.each([(-1, length + 2) for length in k_lens])
    if not draft and choose.option("q_positions", [True]):
        bounds["q_positions"] = choose.each(
            [(-q_len - 2, k_len + 20) for q_len, k_len in zip(q_lens, k_lens, strict=True)]
        )
    return bounds


@st.composite
def cases(draw, backend, variant, *, draft=True, fp8=True):
    """Any call that the backend takes."""
    choose, op = Chooser(draw, backend, variant), op_of(variant)
    sizes = TAKES[backend].head_sizes + TAKES[backend].more_for_prefill * (op == "prefill")
    head_sizes = sizes[variant % len(sizes)]
    forms = {
        "prefill": ["packed", "dense"],
        "decode": ["single", "dense"],
        "paged": ["packed", "packed", "single", "dense"],
    }
    chosen = {
        "q_form": choose.one("q_form", forms[op]),
        "dtype": choose.one("dtype", dtypes_of(backend, max(head_sizes))),
        **_heads(choose, head_sizes),
        **_storage(choose, op, head_sizes[0], fp8),
        **_scores(choose, op, head_sizes[0], draft),
        **(_mask(choose) if op == "prefill" else {}),
    }
    q_lens, k_lens = _lengths(choose, op, chosen["q_form"], chosen)
    if chosen["q_form"] == "packed":
        chosen["margins"] = choose.one("margin", [0, 0, 3]), choose.one("margin", [0, 1, 20])
    return Case(
        op,
        q_lens,
        k_lens,
        **chosen,
        **_bounds(choose, op, q_lens, k_lens, chosen.get("draft")),
        scores=choose.one("scores", ["normal", "normal", "rising", "falling", "outliers"]),
        seed=draw(st.integers(0, 999)),
    )

"""`append` is a rotation and then `write_cache`, bit for bit, and changes no other byte."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st
from support import oracle
from support.accuracy import assert_same_bits
from support.backends import FP8_DTYPES, capture, dtypes_of, interpreted
from support.layouts import ALIGNED_LAYOUTS, LAYOUTS, VECTOR_LAYOUTS, lay_out, storage_bytes
from support.strategies import examples

import attn_ops

ROWS = 40  # of the tables
FORMS = ("slots", "single", "dense", "packed")


def rotated(x, cos, sin, interleaved):
    """x is `[T, heads, D]`, and the tables have a row for each token."""
    pairs, wide = torch.arange(cos.shape[1]), torch.promote_types(x.dtype, torch.float32)
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    a, b, cos, sin, x = x[..., first], x[..., second], cos[:, None].to(wide), sin[:, None].to(wide), x.clone()
    x[..., first], x[..., second] = (a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)
    return x


def destinations(pick, form, page_size, random):
    """The op's index tensors; k's leading shape; the number of pages; each token's slot and position; new lengths."""
    batch, each = pick([3, 1, 5, 130] if form == "single" else [3, 1, 5]), pick([2, 5]) if form == "dense" else 1
    counts = [pick([2, 0, 1, 5]) for _ in range(batch)] if form == "packed" else [each] * batch
    before = torch.randint(-2, 11, (batch,), generator=random).maximum(-torch.tensor(counts))
    paged, starts = pick([True, False]), pick([None, torch.randint(2, ROWS - 5, (batch,), generator=random)])
    width = -(-16 // page_size) if paged else 1
    page_size, pages = page_size if paged else 16, batch * width + 1
    table = torch.randperm(pages, generator=random)[1:].view(batch, width) if paged else torch.arange(batch)[:, None]
    outside = [(-1, 0)] * pick([0, 2]) if form == "packed" else []
    places = [(b, int(before[b]) + i, i) for b, count in enumerate(counts) for i in range(count)]
    tokens = [
        (
            -1 if j < 0 else int(table[b, j // page_size]) * page_size + j % page_size,
            j if starts is None else starts[b] + i,
        )
        for b, j, i in places
    ]
    slots, positions = torch.tensor([*outside, *tokens, *outside], dtype=torch.int64).view(-1, 2).T
    indices = {"seq_lens": before, "positions": starts, "block_table": table if paged else None}
    if form == "packed":
        indices["cu_seqlens"] = torch.tensor([*accumulate(counts, initial=len(outside))])
    if form == "slots":
        indices = {"slots": slots, "positions": positions}
    lead = (batch, each) if form == "dense" else (len(slots),)
    return indices, lead, (pages, page_size), slots, positions, before + torch.tensor(counts)


# (dtype, the tables' dtype, fp8, aligned, interleaved). Each is one build of a kernel.
VARIANTS = [
    (torch.bfloat16, torch.bfloat16, None, True, True),
    (torch.float16, torch.float32, None, True, False),
    (torch.bfloat16, torch.float32, FP8_DTYPES[0], True, False),
    (torch.float32, torch.float16, FP8_DTYPES[1], False, True),
    (torch.float16, torch.float64, None, False, False),
    (torch.float64, torch.float64, None, False, False),
]


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(map(str, variant)).replace("torch.", ""))
@examples(gpu=25, cpu=6)
@given(random=st.randoms(use_true_random=True))
def test_rows_are_rotated_and_land_in_their_slots(backend, device, variant, random):
    dtype, angle_dtype, fp8, aligned, interleaved = variant
    if dtype not in dtypes_of(backend) and not (backend == "cuda" and dtype.itemsize > 2):
        dtype = torch.float16
    pick, generator = random.choice, torch.Generator().manual_seed(random.getrandbits(32))
    form, kv_heads, index_dtype = pick(FORMS), pick([1, 3]), pick([torch.int32, torch.int64])
    dim, v_dim = pick([(128, 128), (80, 64)] if aligned else [(7, 33), (30, 6), (70, 6)])
    if not interpreted(backend) and pick([False] * 5 + [aligned]):
        dim, v_dim = 64, 512
    pairs = pick([dim // 2, 8, None] if aligned else [dim // 2, 3, 1])
    indices, lead, cache_lead, slots, positions, lengths = destinations(pick, form, pick([1, 5, 16]), generator)
    row_layouts, vector_layout = ALIGNED_LAYOUTS if aligned else LAYOUTS, pick(VECTOR_LAYOUTS)
    arguments = {n: lay_out(t.to(index_dtype), vector_layout, device) for n, t in indices.items() if t is not None}
    arguments |= {"q": None, "v": None, "v_cache": None}

    rows = {"k": (kv_heads, dim)} | pick([{"v": (kv_heads, v_dim)}] * 3 + [{}])
    rows |= pick([{"q": (pick([1, 4]), dim)}] * 3 + [{}]) if pairs else {}
    rows = {name: torch.randn(len(slots), *shape, generator=generator).mul(9).to(dtype) for name, shape in rows.items()}
    arguments |= {name: lay_out(t.unflatten(0, lead), pick(row_layouts), device) for name, t in rows.items()}
    if pairs:
        tables = torch.randn(2, ROWS, pairs, generator=generator, dtype=torch.float64).to(angle_dtype)
        for name, table in zip(("cos", "sin"), tables, strict=True):
            arguments[name] = lay_out(table, pick(["contiguous", "wide_rows"] if aligned else VECTOR_LAYOUTS), device)
        angles = tables[:, positions].masked_fill(positions[:, None] < 0, torch.nan)
        rows |= {name: rotated(rows[name], *angles, interleaved) for name in "qk" if name in rows}
        arguments["interleaved"] = interleaved
    else:
        arguments.pop("positions", None)

    wanted, as_uint8 = {}, fp8 and pick([False, True])
    for side in (side for side in "kv" if side in rows):
        before = torch.randn(cache_lead[0] * cache_lead[1], *rows[side].shape[1:], generator=generator).to(fp8 or dtype)
        if fp8:
            scale = pick([None, *(2.0 ** torch.randint(-6, 2, (n,), generator=generator) for n in (1, kv_heads))])
            arguments[f"{side}_scale"] = None if scale is None else lay_out(scale, vector_layout, device)
            before, rows[side] = before.view(torch.uint8), oracle.quantize(rows[side], scale, fp8).view(torch.uint8)
        after = before.index_put((slots[slots >= 0],), rows[side][slots >= 0])
        layout = pick([*row_layouts, *["x_packed"] * 3 * (side == "k")])
        x = 8 if aligned else 1
        shape = (*cache_lead, kv_heads, *((dim // x, x) if layout == "x_packed" else before.shape[-1:]))
        cache = lay_out(before.view(shape), layout, device)
        arguments[f"{side}_cache"] = cache.view(fp8) if fp8 and not as_uint8 else cache
        wanted[f"{side}_cache"] = lay_out(after.view(shape), layout, "cpu")

    note(
        ", ".join(f"{n}: {t.dtype} {list(t.shape)} by {t.stride()}" for n, t in arguments.items() if torch.is_tensor(t))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTN_OPS_BACKEND", backend)
        q, new_lengths = attn_ops.append(**arguments, cache_dtype=fp8 if as_uint8 else None)
    for name, cache in wanted.items():
        assert_same_bits(storage_bytes(arguments[name]), storage_bytes(cache), f"the buffer of {name}")
    wanted_q = rows["q"].unflatten(0, lead) if "q" in rows else torch.empty(0, dtype=dtype)
    torch.testing.assert_close(q.cpu(), wanted_q, rtol=0, atol=0, equal_nan=True)
    assert_same_bits(new_lengths.cpu(), lengths[:0].int() if form == "slots" else lengths.to(index_dtype), "lengths")


def small_call(device, **changes):
    """Two sequences with room for 8 keys, which gain a token each. Lists stand for int32 tensors."""
    rows, tables = torch.ones(2, 1, 16, dtype=torch.bfloat16), torch.ones(6, 8, dtype=torch.bfloat16)
    arguments = dict(q=rows, k=rows, v=rows, cos=tables, sin=tables, interleaved=True, seq_lens=[1, 4])
    arguments |= {name: rows.new_zeros(4, 4, 1, 16) for name in ("k_cache", "v_cache")}
    arguments |= {"block_table": [[0, 1], [2, 3]]} | changes
    arguments = {
        name: torch.tensor(x, dtype=torch.int32) if isinstance(x, list) else x for name, x in arguments.items()
    }
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in arguments.items()}


BY_SLOTS = {"seq_lens": None, "block_table": None, "slots": [1, 12], "positions": [1, 4]}
# Each spoils the second sequence: (changes, message, whether its key is stored, whether its q is NaN)
BAD_VALUES = {
    "full": ({"seq_lens": [1, 8], "positions": [1, 1]}, r"seq_lens\[1\] is 8.*capacity, 8", False, False),
    "missing page": ({"block_table": [[0, 1], [2, -1]]}, r"block_table\[1\] must give", False, False),
    "wild page": ({"block_table": torch.tensor([[0, 1], [2, 2**32]])}, r"block_table\[1\] must give", False, False),
    "slot": (BY_SLOTS | {"slots": [1, 16]}, r"slots\[1\] is 16", False, False),
    "length past the tables": ({"seq_lens": [1, 6]}, r"seq_lens\[1\] puts a token at position 6", True, True),
    "negative position": ({"positions": [1, -1]}, r"positions\[1\] puts a token at position -1", True, True),
    "wild position": (BY_SLOTS | {"positions": torch.tensor([1, 2**32])}, "cos and sin have 6 rows", True, True),
    "offsets": ({"cu_seqlens": [0, 1, -(2**31)]}, r"cu_seqlens\[2\]", False, False),
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_is_named_and_nothing_is_written(name, device, monkeypatch):
    monkeypatch.setenv("ATTN_OPS_CHECK", "1")
    call = small_call(device, **BAD_VALUES[name][0])
    with pytest.raises(ValueError, match=BAD_VALUES[name][1]):
        attn_ops.append(**call)
    assert not call["k_cache"].any() and not call["v_cache"].any()


@pytest.mark.parametrize("name", [name for name in BAD_VALUES if name != "offsets"])
def test_unchecked_it_spoils_only_its_own_sequence(name, process_backend, device, monkeypatch):
    monkeypatch.setattr("attn_ops._ops.run.values_are_checked", lambda t: False)
    changes, _, stored, spoiled = BAD_VALUES[name]
    call = small_call(device, **changes)
    q, _ = attn_ops.append(**call)
    keys, values = (call[cache].view(16, 16).cpu() for cache in ("k_cache", "v_cache"))
    assert keys[1].tolist() == q[0, 0].tolist() == [0, 2] * 8
    assert (values.any(1).sum(), keys.isnan().any(1).sum(), q[1].isnan().all()) == (1 + stored, stored, spoiled)


def halves(*shape):
    return torch.ones(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seq_lens": None}, "slots and seq_lens are both None"),
        ({"slots": [0, 1]}, "slots and seq_lens are both given"),
        (BY_SLOTS | {"block_table": [[0], [1]]}, "block_table was given, but needs seq_lens"),
        (BY_SLOTS | {"positions": None}, "slots was given, but needs positions"),
        (BY_SLOTS | {"slots": [1]}, r"slots has shape \[1\]"),
        ({"positions": [1]}, r"positions has shape \[1\]"),
        ({"seq_lens": torch.ones(2)}, "seq_lens has dtype"),
        ({"cu_seqlens": [0, 2]}, r"seq_lens has shape \[2\], but must be \[B\] = \[1\]"),
        ({"block_table": [[0, 1]]}, "block_table has shape"),
        ({"block_table": None, "k_cache": halves(1, 8, 1, 16), "v_cache": halves(1, 8, 1, 16)}, "B >= 2"),
        ({"sin": None}, "sin is None and cos is not"),
        ({"cos": None, "sin": None}, "q was given, but needs cos"),
        ({"cos": None, "sin": None, "q": None}, "interleaved was given"),
        ({"sin": halves(5, 8)}, "sin has shape"),
        ({"sin": torch.ones(6, 8)}, "sin has dtype"),
        ({"cos": halves(0, 8), "sin": halves(0, 8)}, "at least one position"),
        ({"cos": halves(6, 9), "sin": halves(6, 9)}, "rotates 18 elements, but the head size is 16"),
        ({"q": halves(3, 1, 16)}, "q has shape"),
        ({"q": torch.ones(2, 1, 16)}, "q has dtype"),
        ({"k": halves(2, 16)}, "k has shape"),
        ({"v": halves(2, 1, 1, 16)}, "v has shape"),
        ({"k_scale": torch.ones(1)}, "for fp8 caches only"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attn_ops.append(**small_call("cpu", **changes))


def test_no_new_tokens_leave_the_lengths_as_they_are(device):
    q, lengths = attn_ops.append(**small_call(device, **dict.fromkeys("qkv", halves(2, 0, 1, 16))))
    assert (q.shape, lengths.tolist()) == ((2, 0, 1, 16), [1, 4])


def test_a_backward_pass_through_q_raises_and_none_reaches_a_cache():
    call = small_call("cpu", k=halves(2, 1, 16).requires_grad_())
    assert not attn_ops.append(**call)[0].requires_grad and not call["k_cache"].requires_grad
    q, _ = attn_ops.append(**call | {"q": call["k"]})
    with pytest.raises(NotImplementedError, match="attn::append has no backward pass"):
        q.sum().backward()


@pytest.mark.gpu
def test_a_graph_follows_the_lengths(device):
    call = small_call(device, seq_lens=[0, 3])
    replay = capture(lambda: call["seq_lens"].copy_(attn_ops.append(**call)[1]))
    assert [replay().tolist() for _ in range(2)] == [[1, 4], [2, 5]]
    assert call["v_cache"].view(16, 16).any(1).nonzero().flatten().tolist() == [0, 1, 11, 12]

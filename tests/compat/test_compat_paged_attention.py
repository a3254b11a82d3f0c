"""compat.paged_attention."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import oracle
from support.compat import (
    DIM,
    DTYPE,
    KV_HEADS,
    TRACERS,
    Maker,
    assert_equal,
    assert_near,
    attend_each,
    captured,
    compiled,
    eager,
    groups,
    lengths,
    page_sizes,
    paged_rows,
    traced,
    x_packed,
)
from support.strategies import examples
from torch.utils._python_dispatch import TorchDispatchMode

from attn_ops.compat import paged_attention as theirs

FORMATS = {"auto": None, "fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
SCALES = 0.5, 0.25  # powers of two, so that what is stored does not depend on how the division rounds


def check(run, device, name, counts, page_size, group, *, alibi, tensor_scales, v2, flash=False):
    """Fill empty caches, and unless they have the `flash` layout, attend to them."""
    m, fp8 = Maker(device), FORMATS[name]
    q, (k, v) = m.normal(len(counts), group * KV_HEADS, DIM), m.normal(2, sum(counts) + 1, KV_HEADS, DIM)
    table, pages = m.table(counts, page_size)
    slots = [
        own[j // page_size] * page_size + j % page_size
        for own, count in zip(table, counts, strict=True)
        for j in range(count)
    ]
    stored = true = [k[:-1].cpu(), v[:-1].cpu()]  # the last token is padding
    if fp8:
        stored = [oracle.quantize(t, torch.tensor([scale]), fp8) for t, scale in zip(true, SCALES, strict=True)]
        true = [t.double() * scale for t, scale in zip(stored, SCALES, strict=True)]

    def caches_of(parts):
        k_rows, v_rows = (paged_rows(sequences, table, pages, page_size).to(device) for sequences in parts)
        return (k_rows, v_rows) if flash else (x_packed(k_rows), v_rows.permute(0, 2, 3, 1).contiguous())

    caches, out = caches_of([t[:0]] * len(counts) for t in stored), m.nans(*q.shape)
    slopes = m.slopes(group * KV_HEADS) if alibi else None
    scales = [torch.tensor(scale, device=device) for scale in SCALES] if tensor_scales else SCALES
    write = theirs.reshape_and_cache_flash if flash else theirs.reshape_and_cache
    attend, scratch = (theirs.paged_attention_v2, [None] * 3) if v2 else (theirs.paged_attention_v1, [])

    def step(slot_mapping, block_tables, seq_lens):
        write(k, v, *caches, slot_mapping, name, *scales)
        if not flash:
            attend(
                out, *scratch, q, *caches, KV_HEADS, 0.2, block_tables, seq_lens, page_size, 0, slopes, name, *scales
            )

    run(step)(m.ints([*slots, -1]).long(), m.ints(table), m.ints(counts))
    for cache, wanted in zip(caches, caches_of(t.split(counts) for t in stored), strict=True):
        assert_equal(cache, wanted)
    if not flash:
        assert_near(out, attend_each(q[:, None], *(t.split(counts) for t in true), slopes, scale=0.2)[0])


@pytest.mark.parametrize(("name", "alibi"), [("auto", False), ("auto", True), ("fp8", False), ("fp8_e5m2", True)])
@examples(gpu=15, cpu=15)
@given(lengths(0, 70), page_sizes, groups, st.booleans(), st.booleans())
def test_write_then_attend(device, name, alibi, counts, page_size, group, tensor_scales, v2):
    check(eager, device, name, counts, page_size, group, alibi=alibi, tensor_scales=tensor_scales, v2=v2)


@pytest.mark.parametrize("name", ["auto", "fp8_e4m3"])
def test_reshape_and_cache_flash(device, name):
    check(eager, device, name, [20, 3], 16, 1, alibi=False, tensor_scales=True, v2=False, flash=True)


def test_blocks_of_8(device):
    check(eager, device, "auto", [20, 3], 8, 1, alibi=False, tensor_scales=False, v2=False)


@traced
@pytest.mark.parametrize("name", ["auto", "fp8"])
def test_traced(run, device, name):
    check(run, device, name, [40, 0, 17], 16, 2, alibi=False, tensor_scales=False, v2=name == "fp8")


def v1_arguments(name):
    m = Maker("cpu")
    cache = m.normal(1, 16, KV_HEADS, DIM)
    cache = cache if name == "auto" else cache.to(FORMATS[name]).view(torch.uint8)
    return dict(
        out=m.nans(1, KV_HEADS, DIM),
        query=m.normal(1, KV_HEADS, DIM),
        key_cache=x_packed(cache),
        value_cache=cache.permute(0, 2, 3, 1),
        num_kv_heads=KV_HEADS,
        scale=0.2,
        block_tables=m.ints([[0]]),
        seq_lens=m.ints([9]),
        block_size=16,
        max_seq_len=9,
        alibi_slopes=None,
        kv_cache_dtype=name,
        k_scale=torch.tensor(2.0),
        v_scale=torch.tensor(2.0),
    )


@pytest.mark.parametrize("name", ["auto", "fp8"])
def test_v1_is_views_and_one_op(name):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view:
                ops.append(op)
            return op(*args, **kwargs or {})

    ops, arguments = [], v1_arguments(name)
    with Recorder():
        theirs.paged_attention_v1(**arguments)
    assert ops == [torch.ops.attn.paged_into.default]


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("auto", {"blocksparse_vert_stride": 2}, NotImplementedError, "block-sparse"),
        ("auto", {"num_kv_heads": 1}, ValueError, "num_kv_heads is 1"),
        ("auto", {"block_size": 8}, ValueError, "block_size is 8"),
        ("auto", {"kv_cache_dtype": "fp8"}, TypeError, "uint8"),
        ("fp8", {"kv_cache_dtype": "int8"}, ValueError, "kv_cache_dtype is 'int8'"),
        ("fp8", {"kv_cache_dtype": "auto"}, TypeError, "must name the fp8 format"),
    ],
)
def test_refusals(name, changes, error, message):
    with pytest.raises(error, match=message):
        theirs.paged_attention_v2(exp_sum=None, max_logits=None, tmp_out=None, **v1_arguments(name) | changes)


each_way = pytest.mark.parametrize("run", [eager, *TRACERS])


@each_way
def test_copy_blocks(run, device):
    m = Maker(device)
    key_caches, value_caches = ([m.normal(5, 2, 8) for _ in range(2)] for _ in "kv")
    wanted = [cache[[0, 4, 0, 0, 4]] for cache in key_caches + value_caches]
    run(theirs.copy_blocks)(key_caches, value_caches, m.ints([[0, 2], [4, 1], [0, 3]]).long())
    assert_equal(torch.stack(key_caches + value_caches), torch.stack(wanted))


@pytest.mark.parametrize(
    ("run", "source_on_host", "destination_on_host"),
    [
        (eager, False, False),
        (eager, True, False),
        (eager, False, True),
        (compiled, False, False),
        pytest.param(captured, False, False, marks=pytest.mark.gpu),
    ],
)
def test_swap_blocks(run, device, source_on_host, destination_on_host):
    source = Maker("cpu" if source_on_host else device).normal(4, 2, 8)
    destination = Maker("cpu" if destination_on_host else device).nans(3, 2, 8)
    before = source.clone()
    run(theirs.swap_blocks)(source, destination, torch.tensor([[3, 0], [1, 2]]))
    assert_equal(destination[::2], before[[3, 1]])
    assert destination[1].isnan().all()
    assert_equal(source, before)


@each_way
def test_convert_fp8(run, device):
    def there_and_back(values, stored, back):
        for n, name in enumerate(["fp8", "fp8_e5m2"]):
            theirs.convert_fp8(stored[n], values, 0.5, name)
            theirs.convert_fp8(back[n], stored[n], 0.5, name)

    values = torch.tensor([0, 0.5, -1, 0.5625, 1000], dtype=DTYPE, device=device)
    stored, back = ([torch.zeros_like(values, dtype=dtype) for _ in range(2)] for dtype in (torch.uint8, DTYPE))
    run(there_and_back)(values, stored, back)
    assert [t.tolist() for t in stored] == [[0, 0x38, 0xC0, 0x39, 0x7E], [0, 0x3C, 0xC0, 0x3C, 0x68]]
    assert [t.tolist() for t in back] == [[0, 0.5, -1, 0.5625, 224], [0, 0.5, -1, 0.5, 1024]]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16])
def test_convert_fp8_needs_one_side_of_each_kind(dtype):
    with pytest.raises(TypeError):
        theirs.convert_fp8(*torch.zeros(2, 4, dtype=dtype))


def test_convert_fp8_between_key_caches_goes_element_by_element():
    stored = torch.arange(120, dtype=torch.uint8).repeat(4)[:384].view(3, 1, 1, 8, 16)
    wide = torch.empty(3, 1, 2, 8, 8, dtype=torch.float16)
    theirs.convert_fp8(wide, stored)
    assert_equal(wide.flatten(), stored.view(torch.float8_e4m3fn).half().flatten())
    with pytest.raises(ValueError, match="must hold the blocks of input"):
        theirs.convert_fp8(wide[:2], stored)


def test_a_key_cache_in_the_shape_of_the_values_is_the_same_memory():
    arguments = v1_arguments("auto")
    for name in ("query", "key_cache", "value_cache"):
        arguments[name].normal_()
    theirs.paged_attention_v1(**arguments)
    out, key_cache = torch.empty_like(arguments["out"]), arguments["key_cache"].view_as(arguments["value_cache"])
    theirs.paged_attention_v1(**arguments | {"out": out, "key_cache": key_cache})
    assert_equal(out, arguments["out"])


@pytest.mark.parametrize("pair", [[0, -1], [-1, 0], [4, 0], [0, 3]])
def test_blocks_outside_a_cache_are_refused_before_any_is_copied(pair):
    destination = torch.zeros(3, 8)
    with pytest.raises(ValueError, match=r"block_mapping\[1, .\] is .*4 source or 3 target blocks"):
        theirs.swap_blocks(torch.ones(4, 8), destination, torch.tensor([[3, 2], pair]))
    assert not destination.any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_copies_refuse_interleaved_inputs_and_take_their_buffer(mode):
    layers, mapping = torch.randn(2, 4, 2, 16, 2, 8), torch.tensor([[0, 1]])
    wanted = layers[:, [0, 0, 2, 3]]
    with mode():
        with pytest.raises(Exception, match="interleaved views"):
            compiled(theirs.copy_blocks)([layers[0, :, 0]], [layers[0, :, 1]], mapping)
        copy = compiled(lambda layer: theirs.copy_blocks([layer[:, 0]], [layer[:, 1]], mapping))
        for layer in layers:
            copy(layer)
    assert_equal(layers, wanted)

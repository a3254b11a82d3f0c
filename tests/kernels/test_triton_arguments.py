"""A Triton kernel's numbers have the types of their annotations, whatever their values, interpreted or compiled."""

from typing import NamedTuple

import pytest
import torch
from support.cases import Call, Case

triton = pytest.importorskip("triton")
tl = triton.language

from attn_ops._backends.triton import append, classify, merge, write_cache  # noqa: E402
from attn_ops._backends.triton.backward import launches as backward  # noqa: E402
from attn_ops._backends.triton.backward import mask  # noqa: E402
from attn_ops._backends.triton.forward import plan as forward  # noqa: E402
from attn_ops._backends.triton.runtime import INTERPRETER, KernelConfig, Long, load, pointer  # noqa: E402
from attn_ops._calls.backward import Results  # noqa: E402
from attn_ops._calls.merge import Merge  # noqa: E402
from attn_ops._calls.writes import Append, CacheWrite  # noqa: E402
from attn_ops._problem import paged_problem, prefill_problem  # noqa: E402

pytestmark = pytest.mark.each_torch

EDGES = [2**31 - 1, 2**31, 2**31 + 5, 2**32 - 1, 2**32, 2**63 - 1]


class Numbers(NamedTuple):
    out: Long
    number: Long


@triton.jit
def negate_and_shift(numbers: Numbers, config: tl.constexpr) -> None:
    tl.store(pointer(numbers.out, tl.int64), -numbers.number)
    tl.store(pointer(numbers.out, tl.int64) + 1, (numbers.number >> 4) * 8)
    tl.store(pointer(numbers.out, tl.int64) + 2, (numbers.number & 0xFFFF) << 40)


@pytest.mark.parametrize("number", [-1, 5, *EDGES])
def test_a_long_has_64_signed_bits(device, number):
    out = torch.zeros(3, dtype=torch.int64, device=device)
    load(negate_and_shift, KernelConfig(), device)(1, Numbers(out.data_ptr(), number))
    assert out.tolist() == [-number, (number >> 4) * 8, (number & 0xFFFF) << 40]


@pytest.mark.parametrize("side", ["window_left", "window_right"])
@pytest.mark.parametrize("width", EDGES)
def test_a_window_wider_than_the_keys_hides_none(device, side, width):
    call = Call(Case("prefill", (5,), (9,), "dense", causal=False), device)
    call.assert_right(*call.run("triton", **{side: width}))


def integers(value, annotation, name):
    """(name, value, bits) of each integer in an argument."""
    if annotation in (int, Long):
        yield name, value, 32 if annotation is int else 64
    elif annotation is not float:
        for part, (field, kind) in zip(value, annotation.__annotations__.items(), strict=True):
            yield from integers(part, kind, f"{name}.{field}")


def vast(*shape, dtype=torch.float16):
    """Every stride but the last is past 32 bits."""
    return torch.empty_strided(shape, [2**31 + 8] * (len(shape) - 1) + [1], dtype=dtype, device="meta")


def run_calls_at_the_limits():
    most, widest = 2**30, {"causal": False, "window_left": 2**63 - 1, "window_right": 2**63 - 1}
    index = vast(2, 2, dtype=torch.int64)[:, 0]
    rows, lse, keys = vast(2, most // 4, 2, 64), vast(2, most // 4, 2, dtype=torch.float32), vast(2, most, 1, 64)
    trained = prefill_problem(
        rows, keys, keys, seq_starts=index, alibi_slopes=lse[:, 0], dropout_p=0.99, dropout_seed=index[:1], **widest
    )
    cache, table = vast(most, 16, 1, 64), vast(2, most // 16, dtype=torch.int64)
    decode = paged_problem(rows[:, 0], cache, cache, table, index, sinks=index.half(), **widest)
    mixed = decode.replace(q=rows[0], cu_seqlens_q=vast(3, 2, dtype=torch.int64)[:, 0])
    for p in (trained, decode, decode.replace(batch_invariant=True), mixed):
        forward.prepare(p)(p)(p, p.q, None)
    backward.prepare_backward(trained)(trained, Results(rows, lse, rows, lse))
    for shape in ((2, 2, 1, most), (most // 4, 64), (1,)):
        own_keys = keys[:, : shape[-1]] if len(shape) == 2 else keys
        masked = trained.replace(k=own_keys, v=own_keys, attn_mask=vast(*shape))
        mask.prepare_mask_backward(masked)(masked, Results(rows, lse, rows, lse))
    w = CacheWrite(keys[0], keys[0], cache, cache, vast(most, 2, dtype=torch.int64)[:, 0])
    write_cache.prepare_write(w)(w)
    places = {"positions": index, "seq_lens": index, "block_table": table, "cu_seqlens": mixed.cu_seqlens_q}
    a = Append(rows[0], rows[0, :, :1], None, cache, None, *[keys[0, :, 0, :8]] * 2, **places)
    append.prepare_append(a)(a, rows, index)
    m = Merge(rows, lse, rows, lse)
    merge.prepare_merge(m)(m, rows, lse)


def test_every_integer_fits_its_type_at_the_limits_of_a_call(monkeypatch):
    started = set()

    def checking(kernel, config, device):
        def start(programs, *arguments):
            started.add(kernel.fn.__name__)
            assert 0 < programs < 2**31
            for argument, (name, annotation) in zip(arguments, kernel.fn.__annotations__.items(), strict=False):
                for field, value, bits in integers(argument, annotation, name):
                    assert isinstance(value, int) and -(2 ** (bits - 1)) <= value < 2 ** (bits - 1), field

        return start

    for module in (forward, backward, classify, mask, write_cache, append, merge):
        monkeypatch.setattr(module, "load", checking)
        monkeypatch.setattr(module, "device_gpu", lambda device: INTERPRETER._replace(sms=132))
    run_calls_at_the_limits()
    forwards = {"assign_splits", "attend_tiles", "attend_stream_k", "combine", "classify"}
    backwards = {"differentiate_queries", "differentiate_keys", "differentiate_mask"}
    assert started == {*forwards, *backwards, "write_rows", "append_rows", "merge_rows"}

"""The kernel of `append`: `write_cache`'s, which also rotates, and finds the slots itself."""

from ctypes import c_int32, c_int64, c_void_p
from dataclasses import dataclass
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from attn_ops._backends.cuda.kernel import KernelLaunch
from attn_ops._backends.cuda.kernels.write_cache import WriteConfig, WriteLayout, lanes, side
from attn_ops._backends.cuda.layouts import has_aligned_rows
from attn_ops._backends.cuda.loader import lone_starter
from attn_ops._backends.cuda.structs import Divisor, IndexLayout, divisor, index_layout, struct
from attn_ops._backends.experiments import overridden
from attn_ops._backends.gpu import ceil_div
from attn_ops._calls.writes import Append, AppendLaunch

INDEX_VECTORS = ("slots", "positions", "seq_lens", "cu_seqlens")

RotaryLayout = struct("RotaryLayout", (c_int64, "cos_row cos_pair sin_row sin_pair rows"), (c_int32, "pairs"))
AppendParams = struct(
    "AppendParams",
    (c_void_p * 17, "tensors"),
    (WriteLayout, "q k v"),
    (RotaryLayout, "rotary"),
    (IndexLayout, " ".join((*INDEX_VECTORS, "table_entries"))),
    (c_int64, "table_row_bytes pages page_size capacity"),
    (Divisor, "heads kv_heads tokens_each"),
    (c_int32, "tokens batch kv_ctas lane_bits"),
)


@dataclass(frozen=True, kw_only=True)
class AppendConfig(WriteConfig):
    """`k_aligned` speaks for q and the tables too."""

    name = "append"

    angle: torch.dtype
    interleaved: bool


def _rotary(a: Append) -> tuple[Any, bool]:
    """The tables' layout, and whether they can be read 8 columns at a time."""
    if a.cos is None or a.sin is None:
        return RotaryLayout(), True
    aligned = a.cos.shape[1] % (4 if a.interleaved else 8) == 0 and has_aligned_rows(a.cos) and has_aligned_rows(a.sin)
    return RotaryLayout(*a.cos.stride(), *a.sin.stride(), *a.cos.shape), aligned


def plan(a: Append) -> KernelLaunch:
    heads = 0 if a.q is None else a.q.shape[-2]
    rotated_q = torch.empty(a.tokens, 1, heads, a.k.shape[-1], dtype=a.k.dtype, device="meta")
    q, q_aligned = side(a.q, a.row_strides, rotated_q, None)
    k, k_aligned = side(a.k, a.row_strides, a.k_cache, a.k_scale)
    v, v_aligned = side(a.v, a.row_strides, a.v_cache, a.v_scale)
    rotary, tables_aligned = _rotary(a)
    config = AppendConfig(
        element=a.k.dtype,
        stored=a.stored_dtype,
        k_aligned=q_aligned and k_aligned and tables_aligned,
        v_aligned=v_aligned,
        angle=(a.k if a.cos is None else a.cos).dtype,
        interleaved=a.interleaved,
    )
    config, (lane_bits, column_ctas) = overridden("append", config), lanes(k, v)
    kv_ctas, q_ctas = (ceil_div(a.tokens * n, config.threads >> lane_bits) for n in (a.kv_heads, heads))
    params = AppendParams(
        q=q,
        k=k,
        v=v,
        rotary=rotary,
        **{name: index_layout(t) for name in INDEX_VECTORS if (t := getattr(a, name)) is not None},
        pages=a.k_cache.shape[0],
        page_size=a.k_cache.shape[1],
        capacity=a.capacity,
        heads=divisor(max(heads, 1)),
        kv_heads=divisor(a.kv_heads),
        tokens_each=divisor(a.tokens_each),
        tokens=a.tokens,
        batch=a.batch,
        kv_ctas=kv_ctas,
        lane_bits=lane_bits,
    )
    if (table := a.block_table) is not None:
        params.table_row_bytes, params.table_entries = index_layout(table).stride, index_layout(table, dim=1)
    grid = (ceil_div(a.batch, config.threads) + kv_ctas + q_ctas, column_ctas)
    return KernelLaunch(config, grid, config.threads, tail=bytes(params)[AppendParams.q.offset :])


def prepare(a: Append) -> AppendLaunch:
    start, pack = lone_starter(plan(a), a.k.device.index), Struct("17Q").pack

    def launch(a: Append, q: Tensor, lengths: Tensor) -> None:
        rows = (a.q, q, None, a.k, a.k_cache, a.k_scale, a.v, a.v_cache, a.v_scale, a.cos, a.sin)
        tensors = (*rows, a.slots, a.positions, a.seq_lens, a.cu_seqlens, a.block_table, lengths)
        start(pack(*[0 if t is None else t.data_ptr() for t in tensors]))

    return launch

"""How attn_ops is called on a case."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import attn_ops  # noqa: F401
from benchmarks.inputs import Inputs

WIDE_TABLE_KEYS = 128 * 1024  # a table sized for the longest context, as in a graph that is captured once


def _x_packed(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The same caches stored as vLLM used to: K `[pages, Hk, D/x, page_size, x]` and V `[pages, Hk, D, page_size]`."""
    x = 16 // k.element_size()
    stored_k = k.unflatten(-1, (-1, x)).permute(0, 2, 3, 1, 4).contiguous()
    stored_v = v.permute(0, 2, 3, 1).contiguous()
    return stored_k.permute(0, 3, 1, 2, 4), stored_v.permute(0, 3, 1, 2)


def prepare(inputs: Inputs, backend: str) -> Callable[[], Tensor]:
    case, q, k, v = inputs.case, inputs.q, inputs.k, inputs.v
    options = inputs.options | {"backend": backend}
    if case.kind == "prefill" and case.form == "dense":
        return partial(torch.ops.attn.prefill, *inputs.dense(), **options)
    if case.kind == "prefill":
        return partial(torch.ops.attn.prefill, q, k, v, inputs.cu_seqlens_q, inputs.cu_seqlens_k, **options)
    if case.form == "contiguous":
        k, v = (t.unflatten(0, (case.batch, -1)) for t in inputs.unpaged())
        return partial(torch.ops.attn.decode, q, k, v, inputs.seq_lens, **options)

    block_table = inputs.block_table
    if case.form == "wide-table":
        block_table = block_table.new_zeros(case.batch, WIDE_TABLE_KEYS // case.page_size)
        block_table[:, : inputs.block_table.shape[1]] = inputs.block_table
    if case.form == "x-packed":
        k, v = _x_packed(k, v)
    if case.form == "dense":
        q = q.unflatten(0, (case.batch, -1))
        return partial(torch.ops.attn.paged, q, k, v, block_table, inputs.seq_lens, **options)
    cu_seqlens_q = inputs.cu_seqlens_q if case.kind == "mixed" or case.form == "packed" else None
    return partial(torch.ops.attn.paged, q, k, v, block_table, inputs.seq_lens, cu_seqlens_q, **options)

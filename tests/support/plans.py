"""GPUs and calls for tests of the CUDA backend that need no GPU."""

import torch

from attn_ops._backends.gpu import Gpu
from attn_ops._problem import paged_problem, prefill_problem

GPUS = {
    "H100": Gpu((9, 0), 132, 227 << 10, 50 << 20),
    "H100 PCIe": Gpu((9, 0), 114, 227 << 10, 50 << 20),
    "A100": Gpu((8, 0), 108, 163 << 10, 40 << 20),
    "L40": Gpu((8, 9), 142, 99 << 10, 96 << 20),
    "RTX 5090": Gpu((12, 0), 170, 99 << 10, 96 << 20),
}


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def paged_call(
    queries=(4096,),
    batch=4,
    capacity=8192,
    heads=32,
    kv_heads=8,
    dim=128,
    v_dim=None,
    dtype=torch.bfloat16,
    stored=None,
    page_size=16,
    older_layout=False,
    **options,
):
    """`queries` is q's leading shape: (T,) is packed, and (B, Sq) is dense."""
    stored, v_dim = stored or dtype, v_dim or dim
    k, v = (meta(999, page_size, kv_heads, size, dtype=stored) for size in (dim, v_dim))
    if older_layout:
        x = 16 // stored.itemsize
        k = meta(999, kv_heads, dim // x, page_size, x, dtype=stored).permute(0, 3, 1, 2, 4)
        v = meta(999, kv_heads, v_dim, page_size, dtype=stored).permute(0, 3, 1, 2)
    packed, batch = len(queries) == 1, batch if len(queries) == 1 else queries[0]
    table, lengths = meta(batch, -(-capacity // page_size), dtype=torch.int32), meta(batch, dtype=torch.int32)
    offsets = meta(batch + 1, dtype=torch.int32) if packed else None
    return paged_problem(meta(*queries, heads, dim, dtype=dtype), k, v, table, lengths, offsets, **options)


def mla_call(*arguments, **options):
    p = paged_call(*arguments, **options | {"kv_heads": 1, "dim": 576})
    return p.replace(v=p.k[..., :512])


def prefill_call(queries=(4, 4096), keys=None, batch=4, heads=32, kv_heads=8, dim=128, v_dim=None, **options):
    keys, offsets = keys or queries, meta(batch + 1, dtype=torch.int32) if len(queries) == 1 else None
    k, v = meta(*keys, kv_heads, dim), meta(*keys, kv_heads, v_dim or dim)
    return prefill_problem(meta(*queries, heads, dim), k, v, offsets, **options)

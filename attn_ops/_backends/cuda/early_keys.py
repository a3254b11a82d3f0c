"""The host's side of csrc/common/early_keys.cuh: which sequences have their first keys prefetched."""

from ctypes import c_int32
from dataclasses import dataclass
from typing import Any

from attn_ops._backends.cuda.layouts import key_layout
from attn_ops._backends.cuda.problem import has_bounds
from attn_ops._backends.cuda.structs import Divisor, divisor, struct
from attn_ops._backends.experiments import overridden
from attn_ops._backends.gpu import ceil_div
from attn_ops._problem import Problem

EarlyKeys = struct("EarlyKeys", (Divisor, "batch kv_heads"), (c_int32, "least_length"))


@dataclass(frozen=True)
class Limits:
    """Prefetches hold up the first reads of the table, which only a call that is bound by DRAM makes up for."""

    least_bytes: int = 48 << 20  # of keys and values, were every sequence as long as this one
    most_sequences: int = 94  # beyond that, the warps that would prefetch are measuring the batch


def early_keys(p: Problem) -> Any:
    limits = overridden("early_keys", Limits())
    least_length = ceil_div(limits.least_bytes, p.batch * p.kv_heads * (p.dim + p.v_dim) * p.stored_dtype.itemsize)
    reads_from_key_0 = p.op != "prefill" and not has_bounds(p) and p.key_ranges is None
    wanted = reads_from_key_0 and key_layout(p.k) == "rows" and p.batch <= limits.most_sequences
    return EarlyKeys(divisor(p.batch), divisor(p.kv_heads), least_length * (wanted and least_length <= p.capacity))

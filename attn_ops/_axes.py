"""Which dimensions of each argument follow the sequences and the heads. DTensors split those, and vmap widens them."""

from torch import Tensor

from attn_ops._options import OPTIONS


def axes_of(name: str, t: Tensor) -> dict[str, int]:
    if name in ("block_table", "seq_lens", "slots"):
        return {"batch": 0}
    if name in ("k_cache", "v_cache"):
        return {"batch": 0, "heads": 2}
    if name in ("q", "k", "v", "out", "grad_out"):
        return {"batch": 0, "heads": t.ndim - 2}
    if name in ("lse", "grad_lse"):
        return {"batch": 0, "heads": t.ndim - 1}
    if name in OPTIONS and (sharding := OPTIONS[name].sharding):
        return sharding(t)
    return {}

"""fp8 inputs, whose true values are stored x descale. A descale is `[B, Hk]`, also the queries'.

The ops take one scale for each head of an fp8 cache. Any other is folded into the queries, or into the output.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attn_ops._ops.values import refuse_first
from attn_ops.compat._checks import is_readable, need_dimensions
from attn_ops.compat._indices import spread


def _is_shared(descale: Tensor) -> bool:
    """By all sequences, as one made by `expand` is."""
    return descale.shape[0] == 1 or (descale.shape[0] > 1 and descale.stride(0) == 0)


class Descales(NamedTuple):
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None

    def for_cache(self) -> tuple["Descales", dict[str, Any]]:
        """Those left to fold, and the others as the ops' options."""
        k_scale, v_scale = (t[0] if t is not None and _is_shared(t) else None for t in (self.k, self.v))
        left = Descales(self.q, self.k if k_scale is None else None, self.v if v_scale is None else None)
        return left, {"k_scale": k_scale, "v_scale": v_scale}


def _checked(name: str, descale: Tensor | None, t: Tensor, batch: int, kv_heads: int) -> Tensor | None:
    if descale is None:
        return None
    if t.itemsize != 1:  # vLLM passes ones for every dtype, and the original reads them only for fp8
        if is_readable(descale):
            refuse_first(f"{name}_descale", descale, descale != 1, f"1, as {name} is {t.dtype} and not fp8")
        return None
    if descale.numel() == 1:
        descale = descale.reshape(1, 1).expand(batch, kv_heads)
    need_dimensions(f"{name}_descale", descale, batch, kv_heads)
    return descale.float()


def check_descales(descales: Descales, inputs: tuple[Tensor, Tensor, Tensor], batch: int) -> Descales:
    """Those of fp8 inputs, as float32 `[B, Hk]`."""
    kv_heads = inputs[1].shape[-2]
    return Descales(*(_checked(*each, batch, kv_heads) for each in zip("qkv", descales, inputs, strict=True)))


def widened(t: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """An fp8 tensor's stored values, which 16 bits hold exactly. Any other tensor is returned as it is."""
    return t.to(dtype) if t.itemsize == 1 and t.is_floating_point() else t


def descaled(t: Tensor, offsets: Tensor | None, first: Tensor | None, second: Tensor | None = None) -> Tensor:
    """`t` `[B, S, H, D]` or `[T, H, D]`, times up to two descales."""
    factors = [d[0] if _is_shared(d) else spread(d, t, offsets) for d in (first, second) if d is not None]
    if not factors:
        return t
    factor = factors[0] if len(factors) == 1 else factors[0] * factors[1]
    by_group = t.unflatten(-2, (factor.shape[-1], -1))
    return (by_group * factor[..., None, None]).flatten(-3, -2).to(t.dtype)

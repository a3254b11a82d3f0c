"""Models whose indexer selects each query's keys. They leave the selection to any attention but eager and sdpa."""

from typing import Any

import torch
from torch import Tensor


def _chosen(indices: Tensor, count: int) -> Tensor:
    """From `[..., n]` to bool `[..., count]`. An index out of range selects nothing."""
    indices = torch.where((indices < 0) | (indices > count), count, indices).long()
    return indices.new_zeros(*indices.shape[:-1], count + 1, dtype=torch.bool).scatter(-1, indices, True)[..., :count]


def selected_keys(module: Any, heads: int, kv_length: int, arguments: dict[str, Any]) -> Tensor | None:
    """Bool `[B, 1 or H, Sq, Sk]`, from `indices` `[B, Sq, n]` or `block_indices` `[B, groups, Sq, n]`."""
    if (indices := arguments.get("indices")) is not None:
        if indices.ndim != 3:
            raise NotImplementedError(f"this model passes indices of shape {list(indices.shape)}, and not [B, Sq, n]")
        return _chosen(indices, kv_length)[:, None]
    if (blocks := arguments.get("block_indices")) is not None:
        size = module.indexer.block_size
        keys = _chosen(blocks, -(-kv_length // size)).repeat_interleave(size, dim=-1)[..., :kv_length]
        return keys.repeat_interleave(heads // blocks.shape[1], dim=1)
    return None

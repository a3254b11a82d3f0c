"""The layers of a cache whose values are the start of its keys, as in multi-head latent attention (MLA)."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor


class LatentLayers(Sequence[tuple[Tensor, Tensor]]):
    """Makes each view on demand, so that compiled code takes only the keys: overlapping inputs are refused."""

    def __init__(self, keys: list[Tensor], v_head_size: int) -> None:
        self._keys, self._v_head_size = keys, v_head_size

    def _layer(self, k_cache: Tensor) -> tuple[Tensor, Tensor]:
        return k_cache, k_cache[..., : self._v_head_size]

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return iter([self._layer(k_cache) for k_cache in self._keys])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LatentLayers(self._keys[index], self._v_head_size)
        return self._layer(self._keys[index])

"""A mask as the ops' options, in memory linear in the length wherever its rows are runs of keys."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attn_ops.integrations.transformers._packing import ranges_of
from attn_ops.integrations.transformers._step import Step

_TENSORS = ("seq_starts", "seq_ends", "q_positions", "key_ranges", "attn_mask")


def _as_tensors(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(_as_tensors(item) for item in value)
    return value.tensor() if isinstance(value, Band) else value


@dataclass(eq=False)
class Band:
    """What goes from the mask function, through the model, to the attention function.

    It is no tensor, so that its numbers are constants to torch.compile. To a model that computes with it, it behaves
    as eager attention's additive mask, which is then built.
    """

    shape: tuple[int, int, int, int]  # [B, 1, Sq, Sk]
    dtype: torch.dtype
    device: torch.device
    causal: bool
    window_left: int = -1
    window_right: int = -1
    seq_starts: Tensor | None = None
    seq_ends: Tensor | None = None
    q_positions: Tensor | None = None
    key_ranges: Tensor | None = None
    attn_mask: Tensor | None = None  # bool, [B, 1, 1 or Sq, Sk]
    cu_seqlens: Tensor | None = None  # offsets into all B * S tokens, where the mask function packs
    padding: Tensor | None = None  # bool [B, up to Sk], as the model gave it; the options above already hide it
    built: Tensor | None = None  # the model may have written to it, so from then on it is the mask
    step: Step | None = None  # left by the first layer in inference, while the mask is not built

    ndim = 4

    def options(self, device: torch.device) -> dict[str, Any]:
        """Those that are not defaults, as each costs host time. A model's layers may be on several devices."""
        options: dict[str, Any] = {} if self.causal else {"causal": False}
        if self.window_left >= 0:
            options["window_left"] = self.window_left
        if self.window_right >= 0:
            options["window_right"] = self.window_right
        for name in _TENSORS:
            if (t := getattr(self, name)) is not None:
                options[name] = t if device == self.device else t.to(device)
        return options

    def size(self, dim: int | None = None) -> torch.Size | int:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def visible(self, first: int, end: int) -> Tensor:
        """Which keys the queries from `first` to `end` see: bool, `[B, 1, end - first, Sk]`."""
        batch, _, q_length, kv_length = self.shape
        keys = torch.arange(kv_length, device=self.device)
        offset = kv_length - q_length if self.q_positions is None else self.q_positions.view(-1, 1, 1)
        positions = torch.arange(first, end, device=self.device)[:, None] + offset
        seen = torch.ones(batch, end - first, kv_length, dtype=torch.bool, device=self.device)
        if self.causal:
            seen &= keys <= positions
        if self.window_left >= 0:
            seen &= keys >= positions - self.window_left
        if self.window_right >= 0:
            seen &= keys <= positions + self.window_right
        if self.seq_starts is not None:
            seen &= keys >= self.seq_starts.view(-1, 1, 1)
        if self.seq_ends is not None:
            seen &= keys < self.seq_ends.view(-1, 1, 1)
        packed = None if self.cu_seqlens is None else ranges_of(self.cu_seqlens, self.cu_seqlens, self.shape)
        for ranges in (self.key_ranges, packed):
            if ranges is not None:
                seen &= (keys >= ranges[:, first:end, :1]) & (keys < ranges[:, first:end, 1:])
        if self.attn_mask is not None:
            seen &= self.attn_mask.expand(self.shape)[:, 0, first:end]
        return seen[:, None]

    def tensor(self) -> Tensor:
        if self.built is None:
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.built = zeros.masked_fill_(~self.visible(0, self.shape[2]), torch.finfo(self.dtype).min)
            self.step = None
        return self.built

    def to(self, *args: Any, **options: Any) -> "Band | Tensor":
        """accelerate moves a mask to each layer's device, which must not build it."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **options)
        if self.built is not None or like.dtype != self.dtype:
            return self.tensor().to(*args, **options)
        moved: dict[str, Any] = {name: t.to(like.device) for name, t in vars(self).items() if isinstance(t, Tensor)}
        return replace(self, device=like.device, step=None, **moved)

    @classmethod
    def __torch_function__(cls, function: Callable, types: Any, args: tuple = (), options: dict | None = None) -> Any:
        return function(*_as_tensors(args), **{name: _as_tensors(value) for name, value in (options or {}).items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"an attention mask has no attribute {name!r}")
        return getattr(self.tensor(), name)


def _on_the_tensor(name: str) -> Callable:
    return lambda band, *args: getattr(band.tensor(), name)(*_as_tensors(args))


for _name in (
    "getitem",
    "setitem",
    "neg",
    "add",
    "radd",
    "sub",
    "rsub",
    "mul",
    "rmul",
    "truediv",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
):
    setattr(Band, f"__{_name}__", _on_the_tensor(f"__{_name}__"))

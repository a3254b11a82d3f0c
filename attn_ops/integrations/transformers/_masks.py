"""The mask function: the cheapest of the ops' options that give the mask which transformers means.

transformers describes a mask by an opaque function of indices. Its other arguments only hint at what that function is.
The choices, cheapest first: causality, a window and packing; `key_ranges`; a bool `attn_mask`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, eager_mask, sdpa_mask

from attn_ops._torch_private import assert_async
from attn_ops.integrations.transformers._band import Band
from attn_ops.integrations.transformers._packing import can_read_values, offsets_of

ENTRIES_AT_ONCE = 1 << 26

_NEED_A_TENSOR = ("deepseek_v4",)  # it extends a mask only if that is a tensor
_NEED_A_BOOL = {"gemma4_audio": "Gemma4AudioModel", "nemotron_asr_streaming_encoder": "NemotronAsrStreamingEncoder"}


@torch.compiler.assume_constant_result
def _needs_a_bool(model_type: str) -> bool:
    """In releases where they default to sdpa, these models call `logical_not` on a mask, which inverts eager's."""
    return bool(getattr(transformers, _NEED_A_BOOL[model_type])._supports_sdpa)


def _place(band: Band, position: int | Tensor) -> None:
    """Says where the first query stands among the keys."""
    batch, _, q_length, kv_length = band.shape
    if (band.causal or band.window_left >= 0) and (isinstance(position, Tensor) or position != kv_length - q_length):
        band.q_positions = torch.zeros(batch, dtype=torch.int64, device=band.device) + position
        if band.causal:  # a static cache hands over its whole buffer
            band.seq_ends = band.q_positions + q_length


def _extent(seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Along the last dimension: the first true entry, the end of the last, and whether all are true between them."""
    ends = torch.arange(1, seen.shape[-1] + 1, dtype=torch.int32, device=seen.device)
    first, end = torch.where(seen, ends - 1, seen.shape[-1]).amin(-1), (seen * ends).amax(-1)
    return first, end, (seen.sum(-1) >= end - first).all()


def _pad(band: Band, padding: Tensor | None, readable: bool) -> Band:
    """Hides the keys that are false in `padding`, `[B, up to Sk]`, and those past its end."""
    if padding is not None:
        band.padding = padding
        band.seq_starts, band.seq_ends, is_whole = _extent(padding)
        if not (readable and is_whole):
            holes = torch.nn.functional.pad(padding, (0, band.shape[3] - padding.shape[1]))[:, None, None]
            band.attn_mask = holes if band.attn_mask is None else band.attn_mask & holes
    return band


def _rows(request: dict[str, Any], first: int, end: int) -> Tensor:
    """What the mask function shows these queries: bool, `[B, 1, end - first, Sk]`."""
    rows = {"q_length": end - first, "q_offset": request["q_offset"] + first}
    seen = sdpa_mask(**{**request, **rows}, allow_is_causal_skip=False)
    assert seen is not None  # it is None only where a skip is allowed
    return seen


def _slices(band: Band) -> Iterator[tuple[int, int]]:
    batch, _, q_length, kv_length = band.shape
    if torch.compiler.is_compiling():  # Inductor fuses a reduction over the mask, and stores none of it
        yield 0, q_length
        return
    step = max(1, ENTRIES_AT_ONCE // max(1, batch * kv_length))
    for first in range(0, q_length, step):
        yield first, min(first + step, q_length)


def _agrees(band: Band, request: dict[str, Any]) -> Tensor:
    return torch.stack([(_rows(request, *rows) == band.visible(*rows)).all() for rows in _slices(band)]).all()


def _packed_offsets(band: Band, mask_function: Callable) -> Tensor | None:
    """A sequence starts with each row, and at each token that does not see the one before it."""
    batch, _, length, _ = band.shape
    rows, tokens = torch.arange(batch, device=band.device)[:, None], torch.arange(length, device=band.device)[None]
    joined = mask_function(rows, rows.new_zeros(()), tokens[:, 1:], tokens[:, :-1]).expand(batch, length - 1)
    return offsets_of(~joined)


class _FindUnion(TorchFunctionMode):
    found = False

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), options: dict | None = None) -> Any:
        if function is Tensor.new_zeros:  # how transformers' or_masks starts
            self.found = True
        return function(*args, **(options or {}))


def _adds_blocks(mask_function: Callable, device: torch.device) -> bool:
    """Whether transformers has laid blocks, such as images, over the mask. This reads no values, so a graph may ask."""
    index = torch.zeros(1, dtype=torch.int64, device=device)
    search = _FindUnion()
    with search:
        mask_function(index, index, index, index)
    return search.found


def _any_mask(band: Band, request: dict[str, Any], readable: bool, are_runs: bool) -> Band:
    """`are_runs` says that each query's keys are known to be one run."""
    band = Band(band.shape, band.dtype, band.device, causal=False)
    if readable or are_runs:
        firsts, ends, wholes = zip(*[_extent(_rows(request, *rows)[:, 0]) for rows in _slices(band)], strict=True)
        if not readable or torch.stack(wholes).all():
            band.key_ranges = torch.stack([torch.cat(firsts, dim=1), torch.cat(ends, dim=1)], dim=-1)
            return band
    band.attn_mask = _rows(request, 0, band.shape[2])
    return band


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable = causal_mask_function,
    attention_mask: Tensor | Band | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool | None = None,  # given only for bidirectional masks
    use_vmap: bool = False,  # set when a model has laid a function of its own over the mask
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
    **_: Any,
) -> Band | Tensor | None:
    """A band, or None where eager attention has no mask either."""
    if isinstance(attention_mask, Band):  # with a static cache, generate makes the mask ahead of the model
        return attention_mask
    device = torch.device(device)
    request: dict[str, Any] = dict(batch_size=batch_size, q_length=q_length, kv_length=kv_length, device=device)
    request.update(q_offset=q_offset, kv_offset=kv_offset, mask_function=mask_function, use_vmap=use_vmap)
    model_type = getattr(config, "model_type", "")
    if model_type in _NEED_A_BOOL and _needs_a_bool(model_type):
        return sdpa_mask(**request, attention_mask=attention_mask, allow_is_causal_skip=False)
    # A padding mask that is not [B, S] broadcasts by transformers' own rules.
    is_odd = attention_mask is not None and (attention_mask.ndim != 2 or attention_mask.shape[0] != batch_size)
    if is_odd or model_type in _NEED_A_TENSOR or 0 in (batch_size, q_length, kv_length):
        return eager_mask(**request, attention_mask=attention_mask, dtype=dtype)

    readable, padding, end = can_read_values(device), None, kv_offset + kv_length
    # Padding that has slid out of the window still counts, or a compiled step would be compiled again when it does.
    if attention_mask is not None and not (readable and attention_mask.shape[1] >= end and attention_mask.all()):
        padding = attention_mask[:, kv_offset:end].bool()
    plain = mask_function is causal_mask_function or mask_function is bidirectional_mask_function
    if allow_is_bidirectional_skip and padding is None and (plain or kv_length < (local_size or 0)):
        return None  # some models then attend to more keys than they made the mask for

    band = Band((batch_size, 1, q_length, kv_length), dtype, device, causal=allow_is_bidirectional_skip is None)
    if plain:
        band.causal = mask_function is causal_mask_function
    elif local_size is not None:
        band.window_left, band.window_right = (local_size - 1, -1) if band.causal else (local_size, local_size)
    _place(band, q_offset - kv_offset)
    if plain:
        return _pad(band, padding, readable)

    # transformers forbids both skips once it has laid anything over a window, packing included.
    has_no_overlay = local_size is not None and (allow_is_causal_skip or allow_is_bidirectional_skip)
    is_chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    if has_no_overlay and not (use_vmap or is_chunked):
        return _pad(band, padding, readable)
    is_irregular = not readable and (use_vmap or _adds_blocks(mask_function, device))
    if is_irregular or is_chunked:
        return _pad(_any_mask(band, request, readable, are_runs=not is_irregular), padding, readable)

    if attention_mask is None and not use_vmap and band.q_positions is None and q_length == kv_length > 1:
        band.cu_seqlens = _packed_offsets(band, mask_function)
    agrees = _agrees(band, request)
    if not readable:
        assert_async(agrees, "attn_ops does not know this release's attention mask. Run without compiling, or use sdpa")
    elif not agrees:
        band = _any_mask(band, request, readable, are_runs=False)
    return _pad(band, padding, readable)

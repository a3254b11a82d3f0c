"""The attention function for `generate_batch`, which packs every request into one row and gathers its cached keys."""

from typing import Any

from torch import Tensor

import attn_ops
from attn_ops.integrations.transformers._options import score_options


def _layer_type(config: Any, layer: int) -> str:
    """As the paged cache decides it. Not every model tells its attention function of the window."""
    if getattr(config, "layer_types", None) is not None:
        return config.layer_types[layer]
    return "full_attention" if getattr(config, "sliding_window", None) is None else "sliding_attention"


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **arguments: Any
) -> tuple[Tensor, None]:
    """query, key and value are `[1, heads, T, D]`. Any mask only repeats the offsets. Returns `[1, T, H, Dv]`."""
    if "write_index" not in arguments:
        raise ValueError('"paged|attn_ops" is for generate_batch, and ignores masks. Use "attn_ops" for other calls')
    options = score_options(arguments)
    layer_type = _layer_type(module.config, module.layer_idx)
    has_mask = any(arguments.get(name) is not None for name in ("position_bias", "indices", "block_indices"))
    if layer_type not in ("full_attention", "sliding_attention") or has_mask:
        raise NotImplementedError("in generate_batch, attn_ops serves only full and sliding attention, with no bias")
    if layer_type == "sliding_attention":
        options["window_left"] = module.config.sliding_window - 1

    offsets_k = arguments["cu_seq_lens_k"]
    if isinstance(offsets_k, dict):
        offsets_k = offsets_k[layer_type]
    if (cache := arguments.get("cache")) is not None:
        k, v = cache.update(key, value, module.layer_idx, arguments["read_index"], arguments["write_index"])
    else:  # in later releases the model has done that
        k, v = key[0].transpose(0, 1), value[0].transpose(0, 1)
    return attn_ops.prefill(query[0].transpose(0, 1), k, v, arguments["cu_seq_lens_q"], offsets_k, **options)[
        None
    ], None

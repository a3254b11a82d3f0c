"""Models that pick an attention class from a table of their own. Ours is their sdpa class, with its call rerouted."""

import copy
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch.overrides import TorchFunctionMode

from attn_ops.compat.sdpa._attention import pytorch_sdpa, scaled_dot_product_attention
from attn_ops.integrations.transformers._attention import attend
from attn_ops.integrations.transformers._band import Band

_TABLES = {
    "data2vec.modeling_data2vec_vision": "DATA2VEC_VISION_SELF_ATTENTION_CLASSES",
    "deepseek_ocr2.modeling_deepseek_ocr2": "DEEPSEEK_OCR2_SAM_VISION_ATTENTION_CLASSES",
    "falcon.modeling_falcon": "FALCON_ATTENTION_CLASSES",
    "sam.modeling_sam": "SAM_VISION_ATTENTION_CLASSES",
    "sam_hq.modeling_sam_hq": "SAM_HQ_VISION_ATTENTION_CLASSES",
    "unlimited_ocr.modeling_unlimited_ocr": "UNLIMITED_OCR_SAM_VISION_ATTENTION_CLASSES",
}


class _ToTheOps(TorchFunctionMode):
    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), options: dict | None = None) -> Any:
        options = options or {}
        if function is not pytorch_sdpa:
            return function(*args, **options)
        if isinstance(band := options.get("attn_mask"), Band):
            out, _ = attend(
                None, args[0], args[1], args[2], band, scaling=options.get("scale"), dropout=options.get("dropout_p")
            )
            return out.transpose(1, 2)
        return scaled_dot_product_attention(*args, **options)


def _on_the_ops(theirs: Any) -> type:
    class Attention(theirs):
        def __init__(self, config: Any, *args: Any, **options: Any) -> None:
            config = copy.deepcopy(config)  # Falcon's one class asks the config which attention to run
            config._attn_implementation = "sdpa"
            super().__init__(config, *args, **options)

        def forward(self, *args: Any, **options: Any) -> Any:
            with _ToTheOps():
                return super().forward(*args, **options)

    Attention.__name__ = Attention.__qualname__ = f"{theirs.__name__}OnTheOps"
    globals()[Attention.__name__] = Attention  # where pickle looks for it
    return Attention


def register() -> None:
    for path, name in _TABLES.items():
        if find_spec(f"transformers.models.{path.partition('.')[0]}") is None:  # a later release's model
            continue
        table = getattr(import_module(f"transformers.models.{path}"), name, None)
        if table is not None and "attn_ops" not in table:
            table["attn_ops"] = _on_the_ops(table["sdpa"])

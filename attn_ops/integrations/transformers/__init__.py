"""`attn_implementation="attn_ops"` for transformers 5.17 and later."""

from transformers import AttentionInterface, AttentionMaskInterface

from attn_ops.integrations.transformers import _attention, _batching, _masks, _tables

__all__ = ["register"]


def register() -> None:
    """Make "attn_ops" a name that `attn_implementation` takes, in this process. Calling it again changes nothing."""
    AttentionInterface.register("attn_ops", _attention.attend)
    AttentionInterface.register("paged|attn_ops", _batching.attend)  # what generate_batch switches to
    AttentionMaskInterface.register("attn_ops", _masks.make_mask)  # without one, transformers drops every mask
    _tables.register()

"""The backend made of PyTorch's own operations: any device, any dtype. It reads the lengths on the host."""

from attn_ops._backends.support import Support
from attn_ops._backends.torch.attention import attend
from attn_ops._backends.torch.backward import differentiate, differentiate_mask
from attn_ops._backends.torch.rowwise import append, merge, write_cache
from attn_ops._backends.torch.score_mod import SCORE_MODS

_FP8 = {"fp8", "cache_dtype", "k_scale", "v_scale"}
_MASKS = {"causal", "window_left", "window_right", "seq_starts", "seq_ends", "q_positions", "key_ranges", "attn_mask"}
_TRAINABLE = {"scale", "sinks", "dropout_p", "dropout_seed", "batch_invariant", *_MASKS, *SCORE_MODS}

KERNELS = {
    "attention": Support({*_TRAINABLE, *_FP8, "draft_mask"}, lambda outline: lambda p: attend),
    "backward": Support(_TRAINABLE, lambda call: differentiate),
    "mask_backward": Support(_TRAINABLE, lambda call: differentiate_mask),
    "write_cache": Support(_FP8, lambda w: write_cache),
    "append": Support(_FP8, lambda a: append),
    "merge": Support(set(), lambda m: merge),
}

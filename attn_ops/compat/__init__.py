"""Other libraries' interfaces, as views and argument mapping over the public ops. See docs/migrating.md."""

from attn_ops.compat import (
    colossalai,
    flash_attn,
    flash_attn_interface,
    flash_attn_triton,
    paged_attention,
    sdpa,
    turbomind,
    vllm_flash_attn,
)
from attn_ops.compat._install import install_as_flash_attn

__all__ = [
    "colossalai",
    "flash_attn",
    "flash_attn_interface",
    "flash_attn_triton",
    "install_as_flash_attn",
    "paged_attention",
    "sdpa",
    "turbomind",
    "vllm_flash_attn",
]

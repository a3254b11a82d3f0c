"""Answering to `import flash_attn` and `import flash_attn_interface`."""

import sys
from importlib.util import find_spec
from types import ModuleType

from attn_ops.compat import flash_attn, flash_attn_interface
from attn_ops.compat.flash_attn import bert_padding, layers
from attn_ops.compat.flash_attn.layers import rotary

# For each version, the name that is imported and then those below it.
_MODULES: dict[int, dict[str, ModuleType]] = {
    2: {
        "flash_attn": flash_attn,
        "flash_attn.bert_padding": bert_padding,
        "flash_attn.flash_attn_interface": flash_attn.flash_attn_interface,
        "flash_attn.layers": layers,
        "flash_attn.layers.rotary": rotary,
    },
    3: {"flash_attn_interface": flash_attn_interface},
}


def install_as_flash_attn(*, force: bool = False, version: int = 2) -> None:
    """Make `import flash_attn` give `attn_ops.compat.flash_attn`, in this process. Call it before any such import.

    `version=3` does the same for FlashAttention-3's `flash_attn_interface`. Raises `RuntimeError` if another module of
    that name can be imported, unless `force` is set.
    """
    if version not in _MODULES:
        raise ValueError(f"version is {version!r}, but must be 2 or 3")
    package, ours = next(iter(_MODULES[version].items()))
    imported = sys.modules.get(package)
    if imported is ours:
        return
    if not force and (other := imported or find_spec(package)):
        raise RuntimeError(f"{package} is already installed ({other}). Pass force=True to shadow it")
    for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
        del sys.modules[name]
    sys.modules.update(_MODULES[version])

"""`install_as_flash_attn`."""

import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from support.compat import no_flash_attn  # noqa: F401

import attn_ops
from attn_ops import compat

pytestmark = pytest.mark.usefixtures("no_flash_attn")


def test_unmodified_imports_get_the_stand_in():
    compat.install_as_flash_attn()
    compat.install_as_flash_attn()
    import flash_attn.bert_padding
    from flash_attn.bert_padding import unpad_input
    from flash_attn.flash_attn_interface import flash_attn_varlen_func
    from flash_attn.layers.rotary import apply_rotary_emb

    assert flash_attn_varlen_func is flash_attn.flash_attn_varlen_func is compat.flash_attn.flash_attn_varlen_func
    assert unpad_input is compat.flash_attn.bert_padding.unpad_input
    assert apply_rotary_emb is compat.flash_attn.layers.rotary.apply_rotary_emb
    assert find_spec("flash_attn") and flash_attn.__version__.startswith("2.8")
    with pytest.raises(ModuleNotFoundError):
        import_module("flash_attn.models")


@pytest.mark.parametrize("imported", [False, True])
def test_a_real_installation_is_shadowed_only_by_force(tmp_path, monkeypatch, imported):
    (tmp_path / "flash_attn").mkdir()
    for name in ("__init__.py", "models.py"):
        (tmp_path / "flash_attn" / name).touch()
    del sys.modules["flash_attn"]
    monkeypatch.syspath_prepend(tmp_path)
    if imported:
        import_module("flash_attn.models")
    with pytest.raises(RuntimeError, match="force=True"):
        compat.install_as_flash_attn()
    assert sys.modules.get("flash_attn") is not compat.flash_attn

    compat.install_as_flash_attn(force=True)
    assert import_module("flash_attn") is compat.flash_attn
    assert "flash_attn.models" not in sys.modules


def test_each_version_is_installed_on_its_own():
    compat.install_as_flash_attn(version=3)
    assert import_module("flash_attn_interface") is compat.flash_attn_interface
    with pytest.raises(ModuleNotFoundError):
        import_module("flash_attn")
    with pytest.raises(ValueError, match="version is 4, but must be 2 or 3"):
        compat.install_as_flash_attn(version=4)


@pytest.mark.parametrize("version", [2, 3])
def test_the_flash_backend_does_not_take_the_stand_in(device, version):
    compat.install_as_flash_attn(version=version)
    q = torch.zeros(1, 2, 1, 64, dtype=torch.float16, device=device)
    with pytest.raises(NotImplementedError, match=r"stand-in.*attn-ops\[flash\]"):
        attn_ops.prefill(q, q, q, backend="flash")

"""The table of options is the only place that defines one, and a new one fails closed."""

import shutil
from pathlib import Path
from typing import get_type_hints

import pytest
from support.backends import run_python

import attn_ops
from attn_ops import _api
from attn_ops._options import options_of

TRIAL_ROW = '    bias: Tensor | None = option("Tensor?", None, ATTENTION)\n'
TRIAL = """
import sys
from importlib.util import find_spec
sys.path.insert(0, sys.argv[1])
import pytest, torch, attn_ops

q = torch.randn(1, 8, 2, 64, dtype=torch.float16, device="cuda" if torch.cuda.is_available() else "cpu")
lengths = torch.tensor([8], device=q.device)
calls = {"prefill": (q, q, q), "decode": (q, q, q, lengths), "paged": (q, q, q, 0 * lengths[None], lengths)}
backends = ["auto", "torch", "flash"] + ["triton", "cuda"] * bool(find_spec("triton"))
for op, inputs in calls.items():
    assert getattr(attn_ops, op)(*inputs, bias=None, backend="torch").isfinite().all()
    for backend in backends:
        with pytest.raises(NotImplementedError, match="does not support bias"):
            getattr(attn_ops, op)(*inputs, bias=q, backend=backend)
out, lse = attn_ops.prefill_with_lse(q, q, q, backend="torch")
for backend in backends:
    with pytest.raises(NotImplementedError, match="does not support bias"):
        torch.ops.attn._prefill_backward(out, None, out, lse, q, q, q, bias=q, backend=backend)
"""


def test_an_option_added_to_the_table_alone_is_declined_by_name_on_every_backend(tmp_path):
    package = shutil.copytree(Path(attn_ops.__file__).parent, tmp_path / "attn_ops")
    rows, end, rest = (package / "_options.py").read_text().partition("\n\n# The rows move")
    (package / "_options.py").write_text(rows + TRIAL_ROW + end + rest)
    run_python(TRIAL, str(tmp_path))


@pytest.mark.parametrize(
    ("op", "hints"), [("prefill", _api.PrefillOptions), ("decode", _api.CacheOptions), ("paged", _api.CacheOptions)]
)
def test_the_type_hints_list_the_table(op, hints):
    assert get_type_hints(hints).keys() == options_of(op).keys()

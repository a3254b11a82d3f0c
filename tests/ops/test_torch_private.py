"""Private PyTorch names are in one module, and the loss of one costs only the feature that needs it."""

import ast
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from support.backends import run_python
from support.traced_calls import fresh_compiler  # noqa: F401
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attn_ops
from attn_ops import _torch_private
from attn_ops._ops.schemas import ARGUMENT_TYPES
from attn_ops._torch_private import NEEDED_FOR
from attn_ops.serving import DecodeGraphs, PagedKVCache

pytestmark = pytest.mark.each_torch

PACKAGE = Path(attn_ops.__file__).parent
PRIVATE_ATTRIBUTES = {"_base", "_cdata", "_schema", "_version", "_current_level", "_overloadpacket", "_local_tensor"}


@pytest.mark.parametrize("path", NEEDED_FOR)
def test_this_pytorch_has_the_name(path):
    if "_cuda_" in path and not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of PyTorch")
    _torch_private._look_up(path)


def private_names_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        for name in names:
            of_torch = re.match(r"(torch(?!\.ops\.attn)|dist|forward_ad)(\.\w+)*\._[a-zA-Z]", name)
            if of_torch or (isinstance(node, ast.Attribute) and node.attr in PRIVATE_ATTRIBUTES):
                yield name


def test_no_other_module_uses_one():
    found = {path.name: names for path in PACKAGE.rglob("*.py") if (names := set(private_names_in(path.read_text())))}
    found.pop("_torch_private.py", None)
    found.pop("launch.py", None)
    assert not found
    assert len(set(private_names_in("from torch._C import a; import torch._ops; torch._foo; t._base"))) == 4


def test_our_argument_names_are_the_schemas():
    for op, types in ARGUMENT_TYPES.items():
        assert list(types) == [argument.name for argument in getattr(torch.ops.attn, op).default._schema.arguments]


WITHOUT_ANY = """
import pkgutil, pytest, torch
from torch.utils.flop_counter import FlopCounterMode

def gone(path):
    raise AttributeError(path)

pkgutil.resolve_name, resolve_name = gone, pkgutil.resolve_name
import attn_ops, attn_ops.serving
pkgutil.resolve_name = resolve_name
from attn_ops import _torch_private

device = "cuda" if torch.cuda.is_available() else "cpu"
inputs = q, k, v = [torch.randn(1, 8, 2, 16, dtype=torch.float64, device=device, requires_grad=True) for _ in range(3)]
wanted = torch.nn.functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in inputs), is_causal=True)
wanted = wanted.transpose(1, 2)
with FlopCounterMode(display=False):  # any mode takes the call off the shortest path
    under_a_mode = attn_ops.prefill(q, k, v)
for out in (attn_ops.prefill(q, k, v), under_a_mode):
    torch.testing.assert_close(out, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(t.sum(), inputs, retain_graph=True) for t in (out, wanted)))
with pytest.raises(NotImplementedError, match="forward-mode"):
    torch.func.jvp(lambda q: attn_ops.prefill(q, k, v), (q,), (q,))

caches, lengths = torch.zeros_like(torch.stack([k, v])).detach(), torch.tensor([8], device=device)
attn_ops.write_cache(k[0], v[0], *caches, torch.arange(8, device=device))
torch.ops.attn._check_writable(caches)
assert not caches.requires_grad
torch.testing.assert_close(attn_ops.decode(q, *caches, lengths), wanted)
with pytest.raises(RuntimeError, match="needs torch._assert_async for checking an attention mask"):
    _torch_private.assert_async(torch.tensor(True), "")
if device == "cuda":
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert _torch_private.current_raw_stream(q.device.index) == stream.cuda_stream
"""


def test_eager_calls_need_none_of_them():
    run_python(WITHOUT_ANY)


@pytest.mark.gpu
def test_the_raw_stream_is_the_current_one(device):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert _torch_private.current_raw_stream(device.index) == stream.cuda_stream


def lose(monkeypatch, lost):
    """Hides the name from us alone, as PyTorch still needs it. Returns the message to expect."""
    resolve = _torch_private.resolve_name
    monkeypatch.setattr(_torch_private, "resolve_name", lambda path: resolve(path + "_gone" * (path == lost)))
    return re.escape(f"attn_ops needs {lost.replace(':', '.')} for {NEEDED_FOR[lost]}")


def names_for(word):
    return [path for path, feature in NEEDED_FOR.items() if word in (feature or "")]


@pytest.mark.parametrize("path", names_for("write"))
def test_without_a_name_a_write_does_not_compile(monkeypatch, path):
    def write(k, k_cache, slots):
        attn_ops.write_cache(k, None, k_cache, None, slots)

    def trace_as_inductor_does(graph, inputs):
        make_fx(torch.ops.attn._write_cache_placed)(k, None, cache, [], None, [], [], slots)

    k, cache, slots = torch.ones(1, 1, 8), torch.zeros(1, 4, 1, 8), torch.tensor([2])
    with pytest.raises(RuntimeError, match=lose(monkeypatch, path)):
        torch.compile(write, backend=aot_autograd(fw_compiler=trace_as_inductor_does), fullgraph=True)(k, cache, slots)
    assert not cache.any()
    write(k, cache, slots)
    assert cache[0, 2].all()


@pytest.mark.parametrize("path", names_for("or dropout"))
def test_without_a_name_dropout_does_not_compile(monkeypatch, path):
    q = torch.ones(1, 4, 1, 8, requires_grad=True)
    attend = torch.compile(attn_ops.prefill, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match=lose(monkeypatch, path)):
        attend(q, q, q, dropout_p=0.5)
    torch.testing.assert_close(attend(q, q, q), q)


@pytest.mark.parametrize("path", names_for("checkpointing"))
def test_without_a_name_dropout_is_refused_in_a_selective_checkpoint(monkeypatch, path):
    q, contexts = torch.ones(1, 4, 1, 8, requires_grad=True), partial(create_selective_checkpoint_contexts, [])
    with pytest.raises(RuntimeError, match=lose(monkeypatch, path)):
        checkpoint(attn_ops.prefill, q, q, q, dropout_p=0.5, use_reentrant=False, context_fn=contexts).sum().backward()
    attn_ops.prefill(q, q, q, dropout_p=0.5).sum().backward()


@pytest.mark.parametrize("path", names_for("torch.func") + names_for("torch.vmap"))
def test_without_a_name_per_sample_gradients_are_refused(monkeypatch, path):
    gradient = torch.func.grad(lambda q: attn_ops.prefill(q, q, q, dropout_p=0.5).sum())
    with pytest.raises(RuntimeError, match=lose(monkeypatch, path)):
        torch.vmap(gradient, randomness="different")(torch.ones(2, 1, 4, 1, 8))


@pytest.mark.parametrize("path", names_for("DecodeGraphs"))
def test_serving_says_which_name_it_lacks(monkeypatch, path):
    sizes = dict.fromkeys(("layers", "kv_heads", "head_size", "pages", "max_sequences", "max_length"), 1)
    with pytest.warns(UserWarning, match=lose(monkeypatch, *names_for("reduce-overhead"))):
        cache = PagedKVCache(**sizes, dtype=torch.float32, device="cpu")
    with pytest.raises(RuntimeError, match=lose(monkeypatch, path)):
        DecodeGraphs(lambda step: step.seq_lens, cache, [], batch_sizes=[1])

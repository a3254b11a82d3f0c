"""When a backend cannot import, compile or fit, `auto` takes the next and warns once. A named backend raises.

Without a GPU, `auto` is let onto Triton's interpreter, so that there is a backend to lose.
"""

import sys
import warnings
from contextlib import contextmanager
from importlib.abc import MetaPathFinder

import pytest
import torch
from support.backends import HAS_GPU, capture
from support.cases import Call, Case
from support.gradients import Training

import attn_ops
from attn_ops.__main__ import main
from attn_ops._backends import choice
from attn_ops._ops.run import memo_for

pytestmark = pytest.mark.each_torch

triton = pytest.importorskip("triton")

PAGED = Case("paged", (1, 20), (70, 45), group=2, kv_heads=2)
PREFILL = Case("prefill", (1, 20), (70, 45), group=2, kv_heads=2)


@pytest.fixture(autouse=True)
def fresh_choices(monkeypatch):
    monkeypatch.setattr(choice, "_warned", set())
    monkeypatch.setattr(choice, "_import_failures", {})
    if not HAS_GPU:
        wrong_device = choice._wrong_device
        monkeypatch.setattr(choice, "_wrong_device", lambda name, call: name == "cuda" and wrong_device(name, call))
    memo_for.cache_clear()
    yield
    memo_for.cache_clear()


def break_prepare(monkeypatch, name, make_error):
    def prepare(call):
        raise make_error()

    kernels = choice._kernels(name)
    for kind, support in kernels.items():
        monkeypatch.setitem(kernels, kind, support._replace(prepare=prepare))


def fail_to_compile(monkeypatch, name):
    break_prepare(monkeypatch, name, lambda: RuntimeError("ptxas rejects the kernel"))
    return RuntimeError, "ptxas rejects the kernel"


def fail_to_fit(monkeypatch, name):
    sizes = iter(range(98304, 2**20, 1024))  # each kernel has its own
    break_prepare(monkeypatch, name, lambda: triton.OutOfResources(next(sizes), 65536, "shared memory"))
    return triton.OutOfResources, "out of resource: shared memory"


def fail_to_import(monkeypatch, name):
    module = f"attn_ops._backends.{name}"

    class Broken(MetaPathFinder):
        def find_spec(self, wanted, *_):
            if wanted == module:
                raise ImportError("undefined symbol: cuFoo")

    monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setattr(sys, "meta_path", [Broken(), *sys.meta_path])
    return ImportError, "undefined symbol: cuFoo"


every_failure = pytest.mark.parametrize("fail", [fail_to_compile, fail_to_fit, fail_to_import])


@contextmanager
def our_warnings():
    messages = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield messages
    messages += [str(warning.message) for warning in caught if "attn_ops falls back" in str(warning.message)]


def attention(device):
    call = Call(PAGED, device)
    return ("paged", (), call.arguments), lambda: call.check("auto")


def backward(device):
    call = Training(PREFILL, device)
    out, lse = attn_ops.prefill_with_lse(**call.arguments, backend="torch")

    def check():
        gradients = torch.ops.attn._prefill_backward(*call.given, out, lse, **call.arguments)
        call.assert_gradients_right((out, *gradients[:3]))

    return ("prefill_backward", (), call.arguments), check


def write_cache(device):
    rows, caches = (torch.randn(2, *lead, 2, 64, device=device).half() for lead in ((3,), (2, 16)))
    args, wanted = (*rows, *caches, torch.tensor([17, -1, 4], device=device)), caches.clone()
    wanted[:, 1, 1], wanted[:, 0, 4] = rows[:, 0], rows[:, 2]

    def check():
        attn_ops.write_cache(*args)
        assert torch.equal(caches, wanted)

    return ("write_cache", args, {}), check


def merge(device):
    out, lse = torch.ones(3, 4, 64, dtype=torch.float16, device=device), torch.zeros(3, 4, device=device)
    args = out, lse, 3 * out, lse
    wanted = 2 * out, (lse + 2).log()
    return ("merge", args, {}), lambda: torch.testing.assert_close(attn_ops.merge(*args), wanted)


@every_failure
@pytest.mark.parametrize("make", [attention, backward, write_cache, merge])
def test_a_failure_ends_in_a_right_result_and_one_warning(device, monkeypatch, make, fail):
    (op, args, options), check = make(device)
    first = attn_ops.explain(op, *args, **options).backend
    assert first != "torch"
    _, cause = fail(monkeypatch, first)
    explanation = attn_ops.explain(op, *args, **options)
    assert explanation.backend != first
    assert cause in explanation.declined[first]
    with our_warnings() as messages:
        check()
        memo_for.cache_clear()  # as for a call with other shapes
        check()
    (message,) = messages
    assert f"the {explanation.backend} backend" in message and f"not {first}:" in message and cause in message


@every_failure
def test_a_named_backend_raises_and_writes_nothing(device, monkeypatch, fail):
    call = Call(PAGED, device)
    (_, args, _), _ = write_cache(device)
    out, before = torch.zeros_like(call.arguments["q"]), args[2].clone()
    error, cause = fail(monkeypatch, "triton")
    with pytest.raises(error, match=cause):
        attn_ops.paged_into(out, **call.arguments, backend="triton")
    monkeypatch.setenv("ATTN_OPS_BACKEND", "triton")
    with pytest.raises(error, match=cause):
        attn_ops.write_cache(*args)
    assert not out.any() and torch.equal(args[2], before)


def test_a_missing_package_is_a_failure_too(device, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("attn_ops._backends.triton")]:
        monkeypatch.delitem(sys.modules, name)
    call = Call(Case("paged", (1, 20), (70, 45), dtype=torch.float32), device)
    with monkeypatch.context() as without_triton:
        without_triton.setitem(sys.modules, "triton", None)
        with pytest.raises(NotImplementedError, match="triton is not installed"):
            call.run("triton")
        with our_warnings() as messages:
            call.check("auto")
    assert len(messages) == 1 and "ModuleNotFoundError" in messages[0]


def test_declining_is_silent(device):
    with our_warnings() as messages:
        Call(Case("paged", (1, 20), (70, 45), dtype=torch.float64), device).check("auto")
    assert not messages


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("no room"), RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")], ids=["torch", "driver"]
)
def test_running_out_of_memory_is_raised_and_not_remembered(device, monkeypatch, error):
    (op, args, _), check = merge(device)
    first = attn_ops.explain(op, *args).backend
    with our_warnings() as messages:
        with monkeypatch.context() as short_of_memory:
            break_prepare(short_of_memory, first, lambda: error)
            with pytest.raises(type(error), match=str(error)):
                check()
        check()
    assert not messages
    assert attn_ops.explain(op, *args).backend == first


def test_a_slow_backend_comes_before_torch_when_triton_fails(device, monkeypatch):
    slow = choice._kernels("torch")["attention"]._replace(slow_because=lambda p: "it is slow")
    kernels = choice._kernels
    monkeypatch.setattr(choice, "_kernels", lambda name: {"attention": slow} if name == "cuda" else kernels(name))
    monkeypatch.setattr(choice, "_is_nvidia", lambda call: True)
    monkeypatch.setattr(choice, "_wrong_device", lambda name, call: None)
    arguments = Call(PAGED, device).arguments
    assert attn_ops.explain("paged", **arguments).declined["cuda"] == "it is slow"
    fail_to_compile(monkeypatch, "triton")
    assert attn_ops.explain("paged", **arguments).backend == "cuda"


def test_the_self_check_shows_the_failure(monkeypatch, capsys):
    monkeypatch.setattr("attn_ops.__main__.BACKEND_NAMES", [])
    for name in ("cuda", "triton"):
        _, cause = fail_to_import(monkeypatch, name)
    assert main([]) == 1
    printed = capsys.readouterr().out
    assert printed.count("auto picks torch") == printed.count(f"not triton: it failed with ImportError: {cause}") == 6


@pytest.mark.gpu
def test_a_failure_during_capture_still_gives_a_right_graph(device, monkeypatch):
    call = Call(PAGED, device)
    fail_to_compile(monkeypatch, "cuda")
    with our_warnings():
        replay = capture(lambda: call.launch("auto"))
    call.assert_right(*replay())


@pytest.mark.gpu
def test_an_error_that_capture_causes_is_raised_and_not_remembered(device, monkeypatch):
    (op, args, _), _ = merge(device)
    first = attn_ops.explain(op, *args).backend
    break_prepare(monkeypatch, first, lambda: RuntimeError("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="STREAM_CAPTURE"):
        attn_ops.merge(*args)

"""Every private PyTorch name that the package uses, each with its reason. No other module may use one.

Any of them may be gone in a later release. A name that eager calls use has a slower public stand-in. The others are
looked up when they are used, so only the feature that needs one raises.
"""

import warnings
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

NEEDED_FOR: dict[str, str | None] = {}  # each name's feature, or None if it has a stand-in


class MissingNameError(RuntimeError):
    pass


def _look_up(path: str) -> Any:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise MissingNameError(
            f"attn_ops needs {path.replace(':', '.')} for {NEEDED_FOR[path]}, but PyTorch {torch.__version__} does "
            "not have it. Upgrade attn-ops, or use an earlier PyTorch"
        ) from error


def _optional(path: str, stand_in: Any) -> Any:
    NEEDED_FOR[path] = None
    try:
        return _look_up(path)
    except MissingNameError:
        return stand_in


def _needed(path: str, feature: str) -> Callable[[], Any]:
    """A function that gives the object, or raises."""
    NEEDED_FOR[path] = feature
    return partial(_look_up, path)


# Eager calls

# The public way makes a Stream object, which takes microseconds.
current_raw_stream: Callable[[int], int] = _optional(
    "torch._C:_cuda_getCurrentRawStream", lambda device_index: torch.cuda.current_stream(device_index).cuda_stream
)

# What compiled code allocates with. It skips the dispatcher, and so takes half the time.
empty_on_current_gpu: Callable[[tuple, tuple, torch.dtype], Tensor] = _optional(
    "torch:_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
current_gpu: Callable[[], int] = _optional("torch._C:_cuda_getDevice", torch.cuda.current_device)
is_deterministic: Callable[[], bool] = _optional(
    "torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)

# A loop over the arguments in C++.
any_requires_grad: Callable[..., bool] = _optional(
    "torch._C:_any_requires_grad",
    lambda *args, **options: any(isinstance(t, Tensor) and t.requires_grad for t in (*args, *options.values())),
)

# Skips autograd's kernels, where `no_grad` only has them record nothing.
below_autograd: Callable[[], AbstractContextManager] = _optional("torch._C:_AutoDispatchBelowAutograd", torch.no_grad)

# Negative outside forward mode, which spares looking for a tangent in every argument.
forward_ad_level: Callable[[], int] = (
    (lambda: 0)
    if _optional("torch.autograd.forward_ad:_current_level", None) is None
    else partial(getattr, forward_ad, "_current_level")
)

# Without any one of these names, every call is dispatched.
count_dispatch_modes: Callable[[], int] = _optional("torch._C:_len_torch_dispatch_stack", lambda: 1)
autocast_is_on: Callable[[], bool] = _optional("torch._C:_is_any_autocast_enabled", lambda: True)
profiler_is_on: Callable[[], bool] = _optional("torch._C:_autograd._profiler_enabled", lambda: True)
_thread_keys = _optional("torch._C:_dispatch_tls_local_include_set", None)
_USUAL_KEYS = torch.DispatchKeySet(torch.DispatchKey.BackendSelect).add(torch.DispatchKey.ADInplaceOrView).raw_repr()


def ops_are_rerouted() -> bool:
    """By a mode, transform or tracer, each of which adds a dispatch key to the thread's."""
    return not _thread_keys or bool(_thread_keys().raw_repr() & ~_USUAL_KEYS)


# How compiled code makes a view of given sizes and strides. Neither autograd nor a mode sees it, so it is far cheaper.
untracked_view: Callable[[Tensor, tuple, tuple], Tensor] = _optional(
    "torch:_C._dynamo.guards._reinterpret_tensor", torch.as_strided
)

_Guards = _optional("torch:_C._dynamo.guards.TensorGuards", None)  # Dynamo's, in C++. Without it nothing passes.


def _fixed_dims(t: Tensor, axis: int | None) -> tuple[list[int | None], list[int | None]]:
    """Its sizes and strides, with None for those that may change as it grows along `axis`."""
    sizes: list[int | None] = [None if dim == axis else size for dim, size in enumerate(t.shape)]
    return sizes, [n if axis is None or dim in (axis, t.ndim - 1) else None for dim, n in enumerate(t.stride())]


def tensor_guard(tensors: tuple[Tensor, ...], growing: Container[int] = (), axis: int = 0) -> Callable[..., bool]:
    """Whether as many tensors have the types, dtypes, devices, sizes, strides and `requires_grad` of these.

    It compares dispatch keys too, with the thread's applied. So it notices autocast, transforms and tracers, though
    a release may leave modes out. Those at the places `growing` may have any size along `axis`, and any strides
    but along that and the last.
    """
    if _Guards is None:
        return lambda *others: False

    def guard(places: range) -> Any:
        if not growing:
            return _Guards(*(tensors[at] for at in places), dynamic_dims_sizes=None, dynamic_dims_strides=None)
        sizes, strides = zip(*(_fixed_dims(tensors[at], axis if at in growing else None) for at in places), strict=True)
        return _Guards(*(tensors[at] for at in places), dynamic_dims_sizes=[*sizes], dynamic_dims_strides=[*strides])

    if len({*map(id, tensors)}) == len(tensors):
        return guard(range(len(tensors))).check
    guards = [guard(range(at, at + 1)) for at in range(len(tensors))]  # one guard refuses a tensor that comes twice
    return lambda *others: all(map(_Guards.check, guards, others))


# Unlike SDPA, it gives lse. Without it the torch backend takes its general path.
fused_cpu_attention: Callable | None = _optional("torch:ops.aten._scaled_dot_product_flash_attention_for_cpu", None)


# Tracing. PyTorch has no public way to step into its passes, or to ask what a traced tensor aliases.

_WRITES = "tracing a write to a cache or to `out`"
_WRITES_AND_DROPOUT = f"{_WRITES}, or dropout"

functional_mode = _needed("torch._subclasses.functional_tensor:FunctionalTensorMode", _WRITES_AND_DROPOUT)
proxy_mode = _needed("torch.fx.experimental.proxy_tensor:ProxyTorchDispatchMode", _WRITES_AND_DROPOUT)
_proxy_slot = _needed("torch.fx.experimental.proxy_tensor:get_proxy_slot", _WRITES_AND_DROPOUT)
_functional_tensor = _needed("torch._subclasses.functional_tensor:FunctionalTensor", _WRITES)
_inference_mode_base = _needed("torch._subclasses.functional_tensor:FunctionalTensor._inference_mode_base", _WRITES)
_is_base_tensor = _needed("torch._subclasses.functional_tensor:FunctionalTensor.is_base_tensor", _WRITES)
_view_base = _needed("torch:Tensor._base", _WRITES)
_unwrap_functional = _needed("torch:_from_functional_tensor", _WRITES)
_storage_pointer = _needed("torch:UntypedStorage._cdata", _WRITES)
_fake_mode_of = _needed("torch._subclasses.fake_tensor:maybe_get_fake_mode", _WRITES)
_current_frame = _needed("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx", _WRITES)
_example_inputs = _needed("torch._dynamo.output_graph:OutputGraph.example_inputs", _WRITES)
_overlapping = _needed("torch:_C._dynamo.guards.compute_overlapping_tensors", _WRITES)


def register_mode_rule(library: torch.library.Library, op: str, mode: Callable[[], type], rule: Callable) -> None:
    """Does nothing if the mode is gone. What would then go wrong must call one of the `need_` functions."""
    with suppress(MissingNameError):
        torch.library.register_torch_dispatch(f"attn::{op}", mode(), rule, lib=library)


def need_tracing_rules() -> None:
    functional_mode()
    proxy_mode()


def node_of(t: Tensor, mode: Any) -> torch.fx.Node | None:
    """What computes `t` in the graph that a `proxy_mode` is recording."""
    slot = _proxy_slot()(t, mode.tracer, None)
    return None if slot is None else slot.proxy.node


def is_functional(t: Tensor) -> bool:
    return type(t) not in (Tensor, torch.nn.Parameter) and isinstance(t, _functional_tensor())


def is_functional_alias(t: Tensor) -> bool:
    """True also of the aliases that `base_of` cannot see through, such as a result of `.detach()`."""
    return is_functional(t) and not _is_base_tensor()(t)


def base_of(t: Tensor) -> Tensor:
    """The graph input or new tensor that `t` is a view of, or `t` itself."""
    base = _view_base().__get__(t)
    if base is None and is_functional(t):
        _inference_mode_base()  # in that mode only the wrapper tracks views
        base = t._inference_mode_base  # type: ignore[attr-defined]
    return t if base is None else base


def storage_id(t: Any) -> int:
    while is_functional(t):
        t = _unwrap_functional()(t.elem)
    return _storage_pointer().__get__(t.untyped_storage())


def compiled_inputs_sharing_storage(traced: Tensor) -> list[Tensor]:
    """Among the real inputs of the graph that torch.compile is working on, if it is."""
    current_frame, fake_mode = _current_frame(), _fake_mode_of()(traced)
    try:
        frame = current_frame()
    except AttributeError:  # its way of saying that this thread has not compiled yet
        return []
    if frame is None or fake_mode is None:
        return []
    inputs = [t for t in _example_inputs()(frame.output) if type(t) in (Tensor, torch.nn.Parameter)]
    strided = [t for t in inputs if t.layout == torch.strided]
    return [t for t in strided if storage_id(fake_mode.from_tensor(t)) == storage_id(traced)]


def may_overlap(tensors: list[Tensor]) -> bool:
    """By the test that torch.compile applies to its inputs."""
    return bool(_overlapping()(tensors, symbolic=False))


# Selective checkpointing. A policy cannot be told that an op must be saved and must also run again.

_CHECKPOINTS = "`dropout_p` without a `dropout_seed` under a dispatch mode, such as selective checkpointing"

checkpoint_forward_mode = _needed("torch.utils.checkpoint:_CachingTorchDispatchMode", _CHECKPOINTS)
checkpoint_recompute_mode = _needed("torch.utils.checkpoint:_CachedTorchDispatchMode", _CHECKPOINTS)
_backward_id = _needed("torch._C:_current_graph_task_id", _CHECKPOINTS)


def need_checkpoint_rules() -> None:
    checkpoint_forward_mode()
    checkpoint_recompute_mode()


def checkpoint_storage(mode: Any) -> dict:
    """What the two modes of one checkpoint share."""
    return mode.storage


def current_backward_id() -> int:
    return _backward_id()()


# torch.func. Its public hooks serve an autograd.Function that is called before the dispatcher, and not from a kernel.

_FUNC_GRAD, _VMAP = "torch.func.grad and vjp", "torch.vmap"

_transforms_are_active = _optional("torch._C:_are_functorch_transforms_active", lambda: False)
_single_level_base = _needed("torch.autograd.function:_SingleLevelFunction", _FUNC_GRAD)
_allow_single_level = _needed("torch._functorch.utils:enable_single_level_autograd_function", _FUNC_GRAD)
_set_forward_ad = _needed("torch.autograd.forward_ad:_set_fwd_grad_enabled", _FUNC_GRAD)
_interpreter = _needed("torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter", _VMAP)
_vmap_helper = _needed("torch._functorch.autograd_function:custom_function_call_vmap_helper", _VMAP)
_add_batch_dim = _needed("torch:_C._functorch._add_batch_dim", _VMAP)


@cache
def _rebased(function: Any, base: type) -> Any:
    return type(function.__name__, (base,), {name: vars(function)[name] for name in ("forward", "backward")})


def apply_function(function: Any, call: Callable, *inputs: Any) -> Any:
    """`function.apply(call, *inputs)` in an autograd kernel, where `forward` redispatches through `call`.

    Under torch.func the kernel runs once for each level, and must record on that level alone.
    """
    if not _transforms_are_active():
        return function.apply(call, *inputs)

    def call_outer_levels(*args: Any) -> Any:
        with torch.enable_grad(), _set_forward_ad()(True):  # `apply` turned both off
            return call(*args)

    with _allow_single_level()():
        return _rebased(function, _single_level_base()).apply(call_outer_levels, *inputs)


def current_vmap() -> tuple[int, str]:
    """The number of samples, and `randomness`."""
    interpreter = _interpreter()()
    return interpreter.batch_size(), interpreter.randomness()


def as_samples(t: Tensor) -> Tensor:
    """Maps the current vmap over dimension 0."""
    return _add_batch_dim()(t, 0, _interpreter()().level())


def call_vmap_rule(op: Callable, rule: Callable, arguments: dict[str, Any]) -> tuple[Tensor, ...]:
    """`rule(samples, dims, unwrapped arguments)` gives results that have the samples in dimension 0."""

    def with_out_dims(info: Any, dims: tuple, unwrapped: dict[str, Any]) -> tuple:
        return tuple(rule(info.batch_size, dims[0], unwrapped)), 0

    return _vmap_helper()(_interpreter()(), with_out_dims, lambda unmapped: op(**unmapped), arguments)


# Serving and integrations

# PyTorch has no public pytree, and this one knows the containers that other libraries register.
pytree = _needed("torch.utils._pytree", "DecodeGraphs")

_dispatch_mode = _needed("torch.utils._python_dispatch:TorchDispatchMode", "DecodeGraphs")
_ignore_compile = _needed("torch.utils._python_dispatch:TorchDispatchMode.ignore_compile_internals", "DecodeGraphs")


def intercepting_ops(run_op: Callable[[Any, tuple, dict], Any]) -> AbstractContextManager:
    """Inside, `run_op(op, args, options)` runs each op. No public mode sees the ops that compiled code calls."""
    _ignore_compile()

    class Mode(_dispatch_mode()):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), options: dict | None = None) -> Any:
            return run_op(op, args, options or {})

    return Mode()


_mark_static_address = _needed("torch._dynamo:mark_static_address", 'CUDA graphs in mode="reduce-overhead"')


def mark_static_address(t: Tensor) -> None:
    """Lets mode="reduce-overhead" write to `t`. Without the mark results are the same, so this only warns."""
    try:
        _mark_static_address()(t)
    except MissingNameError as error:
        warnings.warn(str(error), stacklevel=2)


# The SDPA drop-in leaves subclasses to PyTorch, but not the two that stand for plain tensors while it traces.
PLAIN_TENSORS: tuple[type, ...] = (
    Tensor,
    torch.nn.Parameter,
    _optional("torch._subclasses.fake_tensor:FakeTensor", Tensor),
    _optional("torch._subclasses:functional_tensor.FunctionalTensor", Tensor),
)

# A public Library gives its kernels up only when it is collected.
scoped_library = _needed("torch.library:_scoped_library", "compat.sdpa.activate")


# Checks a value without waiting for the GPU. Compiled code calls it, and could not trace a look-up.
_assert_async = _needed("torch:_assert_async", "checking an attention mask in a compiled or captured model")
try:
    assert_async = _assert_async()
except MissingNameError:

    def assert_async(condition: Tensor, message: str) -> None:
        _assert_async()(condition, message)

"""Every private name of torch's that sparseconv uses.

Each either has no public twin, or has one that is too slow for code that runs at every layer.
Where versions of torch differ, the choice is made here, once, as the module loads.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.nn.modules import module as module_globals
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

from sparseconv.backends import torch_older

__all__ = ["pytree"]

_C: Any = torch._C

# Modules


def hooked(module: nn.Module) -> bool:
    """Whether a call of ``module`` does more than its class's ``forward``."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or (has_global_hooks() and not torch.compiler.is_compiling())  # which has hooks of its own
    )


def has_global_hooks() -> bool:
    return bool(module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks)


def has_any_global_hooks() -> bool:
    backward = module_globals._global_backward_hooks or module_globals._global_backward_pre_hooks
    return bool(backward) or has_global_hooks()


_EDITED = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_EDITED |= {"_backward_hooks", "_backward_pre_hooks"}
_NOTHING: dict[str, Any] = {}  # one for all, since comparing snapshots waits on memory


def names_of_children(module: nn.Module) -> list[str]:
    return [*module._modules]


def snapshot(state: dict[str, Any]) -> dict[str, Any]:
    """It equals a module's ``__dict__`` until something changes that a forward pass could read."""
    copies = {name: [*each] for name, each in state.items() if type(each) is list}
    return state | copies | {name: {**state[name]} or _NOTHING for name in _EDITED & state.keys()}


@contextmanager
def calling(replacements: list[tuple[dict[str, Any], Callable[..., Any]]]) -> Iterator[None]:
    """Inside, the module of each ``__dict__`` is called by way of the function beside it.

    That is how ``module.compile()`` works, so one that is compiled stays as it is.
    """
    for state, call in replacements:
        state.setdefault("_compiled_call_impl", call)
    try:
        yield
    finally:
        for state, call in replacements:
            if state.get("_compiled_call_impl") is call:
                del state["_compiled_call_impl"]


call_usually: Callable[..., Any] = nn.Module._call_impl


def weight_and_bias(module: Any, weight: str = "weight") -> tuple[Any, Any]:
    """The parameters so named. As attributes, they take several times as long."""
    try:
        return module._parameters[weight], module._parameters["bias"]
    except KeyError:  # parametrised, pruned or replicated
        return getattr(module, weight), module.bias


def norm_vectors(bn: Any) -> tuple[Any, Any, Any, Any]:
    """The running mean and variance, the weight and the bias."""
    return bn._buffers["running_mean"], bn._buffers["running_var"], *weight_and_bias(bn)


def before_loading(module: nn.Module, hook: Callable[..., None]) -> None:
    """`register_load_state_dict_pre_hook`, which torch 2.4 lacks."""
    module._register_load_state_dict_pre_hook(hook, with_module=True)


def share_state(wrapper: nn.Module, model: nn.Module) -> None:
    """Make the parameters, buffers and submodules of ``model`` those of ``wrapper`` too."""
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(wrapper)[name] = vars(model)[name]


# Tracing and transforms

is_jit_tracing: Callable[[], bool] = _C._is_tracing
is_transforming: Callable[[], bool] = _C._are_functorch_transforms_active
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
without_dispatch_modes = _python_dispatch._disable_current_modes
without_transforms = _C._DisableFuncTorch
profiler_range = _C._profiler._RecordFunctionFast
DispatchMode: Any = _python_dispatch.TorchDispatchMode
assume = torch._check
is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", torch_older.is_exporting)


def is_watched() -> bool:
    """Whether any tool of torch's is following this thread's operations."""
    return bool(
        count_dispatch_modes()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        or is_transforming()
        or is_jit_tracing()
    )


# Older versions of torch cannot tell.
_frame_callback = getattr(_C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)


def is_under_compile() -> bool:
    """Also in a function that `torch.compile` gave up on, since it compiles what that one calls."""
    return torch.compiler.is_compiling() or _frame_callback() is not None


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_make_fx() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def is_fake_mode() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor inside what `torch.func` has wrapped."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        if _C._functorch.is_batchedtensor(tensor):
            raise NotImplementedError("torch.vmap can map over features and weights, but not sites")
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def assume_size(size: int) -> None:
    """Tell a trace that a number which it read from a tensor is not negative."""
    assume(size >= 0)


if torch.__version__ < "2.9":
    assume_size = torch._check_is_size


def to_list(tensor: Tensor) -> Any:
    """``tensor.tolist()``, which before torch 2.10 fails under `torch.func`."""
    if torch.compiler.is_compiling() or not is_transforming():
        return tensor.tolist()
    with without_transforms():
        return unwrapped(tensor).tolist()


def unknown_size() -> int:
    """`new_dynamic_size` would cut a compiled graph in two, unless the user set a flag."""
    from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size

    size = torch.library.get_ctx()._shape_env.create_unbacked_symint()
    _constrain_range_for_size(size, min=0, max=None)
    return size


def assert_in_graph(holds: Tensor, message: str) -> None:
    torch._assert_async(holds, message)


def flop_formulas(mode: Any) -> dict[Any, Any] | None:
    """The table of a `FlopCounterMode`. Registering with its module would import Triton."""
    return getattr(getattr(mode, "counter", mode), "flop_registry", None)


# Autograd


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` without the Python that serves `torch.func`."""
    return vars(_C._FunctionBase)["apply"].__get__(None, function)


# It is off in inference mode, and in the ``forward`` of an autograd function.
is_forward_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled


@contextmanager
def with_autograd() -> Iterator[None]:
    """Follow gradients inside an operator, where torch has turned that off."""
    included, excluded = dispatch_keys()
    for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(_C.DispatchKey, name))
    with _C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield


def forget_unless_retained(ctx: Any, name: str) -> None:
    """In a backward pass, let go of an attribute of ``ctx``, unless the graph is retained."""
    if not _C._autograd._get_current_graph_task_keep_graph():
        setattr(ctx, name, None)


if not hasattr(_C._autograd, "_get_current_graph_task_keep_graph"):
    forget_unless_retained = torch_older.forget_unless_retained


def context_of_backward() -> contextvars.Context | None:
    """On one of autograd's threads, the context in which ``backward`` was called."""
    return _C._get_obj_in_tls("context") if _C._is_key_in_tls("context") else None


def lending_context() -> AbstractContextManager[Any]:
    """Inside, backward passes see this thread's context. In older versions they run on it."""
    passes_it_on = hasattr(torch.autograd.graph, "contextvars")
    return nullcontext() if passes_it_on else torch.autograd.set_multithreading_enabled(False)


saved_tensor_hooks: Callable[[bool], Any] = getattr(
    _C._autograd, "_top_saved_tensors_default_hooks", torch_older.saved_tensor_hooks
)


def wrap_custom_functions(wrap: Callable[..., Any] | None) -> None:
    """Have ``wrap(apply, *args)`` stand in for every autograd function's ``apply``, or stop."""
    base: Any = torch.autograd.function._SingleLevelFunction
    if wrap is None:
        del base.apply
    else:
        base.apply = classmethod(lambda cls, *args, **kw: wrap(quick_apply(cls), *args, **kw))


def _wrap_lookups(wrap: Callable[..., Any] | None) -> None:
    """The same from torch 2.14 on, where ``apply`` is C++ alone, and may be bound already.

    It asks the class for ``setup_context``, then reads its arguments, then asks for ``forward``.
    """
    meta: Any = type(torch.autograd.Function)
    if wrap is None:
        del meta.__getattribute__
        return

    def look_up(cls: type, name: str) -> Any:
        found = type.__getattribute__(cls, name)
        if name == "setup_context":
            wrap(lambda: None)
        return wraps(found)(partial(wrap, found)) if name == "forward" else found

    meta.__getattribute__ = look_up


if not isinstance(vars(torch.autograd.Function)["apply"], classmethod):
    wrap_custom_functions = _wrap_lookups


# Deferred work


def dispatch_keys() -> tuple[Any, Any]:
    return _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()


@contextmanager
def dispatching_as(keys: tuple[Any, Any]) -> Iterator[None]:
    """Run as when `dispatch_keys` was called, with no autocast and no hooks on saved tensors."""
    hooks = []
    while (top := saved_tensor_hooks(True)) is not None:
        hooks.append(top)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        with _C._ForceDispatchKeyGuard(*keys), _C._DisableAutocast():
            yield
    finally:
        for pair in reversed(hooks):
            _C._autograd._push_saved_tensors_default_hooks(*pair)


if saved_tensor_hooks is torch_older.saved_tensor_hooks:
    dispatching_as = torch_older.dispatching_as


def stand_in(kind: type[Tensor], dtype: torch.dtype, device: torch.device) -> Any:
    """A matrix with no memory, whose sizes C++ must ask ``__torch_dispatch__`` for."""
    tensor = Tensor._make_wrapper_subclass(
        kind, (0, 0), dtype=dtype, device=device, dispatch_sizes_strides_policy="sizes"
    )
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def swap(first: Tensor, second: Tensor) -> None:
    """`torch.utils.swap_tensors`, which would refuse a tensor that has a weak reference."""
    _C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__


def storage_of(tensor: Tensor) -> int:
    """A number that views of one tensor share."""
    return _C._storage_id(tensor)


def written_arguments(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that a dispatched operator writes to."""
    written, training = _signature(operator)
    if training is not None and not args[training]:
        return []
    return [args[place] if place < len(args) else kwargs.get(name) for place, name in written]


@cache
def _signature(operator: Any) -> tuple[list[tuple[int, str]], int | None]:
    """The places and names of those, and for a batch norm the place of its flag for training.

    The schemas of torch's batch norms do not say that they write to the running statistics.
    """
    arguments = operator._schema.arguments
    names = [argument.name for argument in arguments]
    training = names.index("training") if {"training", "running_mean"} <= {*names} else None
    return [
        (place, each.name)
        for place, each in enumerate(arguments)
        if (each.alias_info is not None and each.alias_info.is_write)
        or (training is not None and each.name.startswith("running_"))
    ], training


def version_of(tensor: Tensor) -> int:
    """It rises with each write in place."""
    return tensor._version


# One kernel for many tensors.
copy_each, add_each = torch._foreach_copy_, torch._foreach_add_
scale_each = torch._foreach_mul
lerp_each: Callable[..., None] = torch._foreach_lerp_
if not hasattr(torch.ops.aten._foreach_lerp_, "ScalarList"):
    lerp_each = torch_older.lerp_each


# CUDA


# torch.cuda.current_stream() takes fifty times as long. A CPU build has no such function.
raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)


def current_stream(device: int) -> tuple[int, int]:
    return device, raw_stream(device)


def allows_tf32() -> bool:
    return _C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


@contextmanager
def _using_tf32(allowed: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    precision, matmul.fp32_precision = matmul.fp32_precision, "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = precision


if not hasattr(_C, "_get_fp32_precision_getter"):
    allows_tf32, _using_tf32 = _C._get_cublas_allow_tf32, torch_older.using_tf32


@contextmanager
def cuda_state(stream: tuple[int, int], tf32: bool) -> Iterator[None]:
    """Work as `current_stream` and `allows_tf32` once said. The current stream waits for it."""
    device = torch.device("cuda", stream[0])
    earlier = (
        torch.cuda.ExternalStream(stream[1], device)
        if stream[1]
        else torch.cuda.default_stream(device)
    )
    try:
        with _using_tf32(tf32), torch.cuda.stream(earlier):
            yield
    finally:
        torch.cuda.current_stream(device).wait_stream(earlier)


def uses_cudnn() -> bool:
    return torch._C._get_cudnn_enabled()


# Attention on runs of variable length. The public `varlen_attn` is recent, takes only half types,
# and has gradients whose bits vary. Operands are [N, heads, width]. ``forward`` gives the result,
# the logarithms of the softmax's sums, and the seeds of a dropout that we do not use.

_aten: Any = torch.ops.aten
_deterministic_lock = threading.Lock()


def allows_flash() -> bool:
    """Some builds have no FlashAttention, and torch 2.4 does not say which."""
    cuda: Any = torch.backends.cuda
    return cuda.flash_sdp_enabled() and getattr(cuda, "is_flash_attention_available", bool)()


class FlashAttention:
    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, most: int, scale: float) -> Any:
        runs, plain = (offsets, offsets, most, most), (0.0, False, False)
        return _aten._flash_attention_forward.default(q, k, v, *runs, *plain, scale=scale)[:4]

    @staticmethod
    def backward(
        operands: list[Tensor],
        log_sum: Tensor,
        seeds: Any,
        offsets: Tensor,
        most: int,
        scale: float,
    ) -> Any:
        """``operands`` are the gradient, q, k, v and the result.

        Only a setting of the whole process makes it add in order. That is on while it is queued.
        """
        arguments = *operands, log_sum, offsets, offsets, most, most, 0.0, False, *seeds
        with _deterministic_lock:
            was_on = torch.are_deterministic_algorithms_enabled()
            warned = torch.is_deterministic_algorithms_warn_only_enabled()
            _C._set_deterministic_algorithms(True, warn_only=False)
            try:
                return _aten._flash_attention_backward.default(*arguments, scale=scale)
            finally:
                _C._set_deterministic_algorithms(was_on, warn_only=warned)


class EfficientAttention:
    """The same methods, for fp32 too and on any card."""

    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, most: int, scale: float) -> Any:
        arguments = q[None], k[None], v[None], None, offsets, offsets, most, most, 0.0, 0, True
        out, *others = _aten._efficient_attention_forward.default(*arguments, scale=scale)[:4]
        return out[0], *others

    @staticmethod
    def backward(
        operands: list[Tensor],
        log_sum: Tensor,
        seeds: Any,
        offsets: Tensor,
        most: int,
        scale: float,
    ) -> Any:
        *inputs, out = (x[None] for x in operands)
        arguments = *inputs, None, out, offsets, offsets, most, most, log_sum, 0.0, *seeds, 0, False
        grads = _aten._efficient_attention_backward.default(
            *arguments, scale=scale, num_splits_key=1
        )
        return [each[0] for each in grads[:3]]

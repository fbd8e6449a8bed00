"""Every private name of torch that cutenorm uses, each with the public, slower way that serves where it is missing."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pkgutil import resolve_name
from threading import get_ident
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def find(name: str, otherwise: Any = None) -> Any:
    """`name` is "module:attribute". The module is imported."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


def required(name: str) -> Any:
    """For a feature that has no public way. Where the name is missing, using the result raises."""

    class Missing:
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            raise RuntimeError(f"this feature of cutenorm needs {name}, which torch {torch.__version__} lacks")

    return find(name, Missing)


# What Inductor's generated code calls. The public forms would take more time than the rest of a launch together.
empty_strided_cuda = find(
    "torch:_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
current_device = find("torch:_C._cuda_getDevice", torch.cuda.current_device)
current_stream = find(
    "torch:_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)

TENSOR_GUARDS = find("torch:_C._dynamo.guards.TensorGuards")


def matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tests whether other tensors have these ones' types, dtypes, devices, shapes, strides and need for a gradient.

    Dynamo's guard does so in one call, and also compares the dispatch keys that an op on them would have.
    """
    if TENSOR_GUARDS:
        return TENSOR_GUARDS(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def described(*tensors: Tensor) -> list[object]:
        return [(each.dtype, each.device, each.shape, each.stride()) for each in tensors]

    wanted = described(*tensors)
    return lambda *others: described(*others) == wanted


def any_rows_matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """The same for any strides, and any sizes of all axes but the last. Only the direct path uses it."""
    sizes = [[*[None] * (each.dim() - 1), *each.shape[-1:]] for each in tensors]
    strides = [[None] * each.dim() for each in tensors]
    return TENSOR_GUARDS(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


# Whether something records or transforms ops. With any of these missing, every call goes through the dispatcher.
dispatch_keys = find("torch:_C._dispatch_keys")
dispatch_modes = find("torch:_C._len_torch_dispatch_stack")
function_mode = find("torch:_C._is_torch_function_mode_enabled")
jit_tracing = find("torch:_C._is_tracing")
transforms_active = find("torch:_C._are_functorch_transforms_active")
KEYS_BELOW_AUTOGRAD = find("torch:_C._after_autograd_keyset")
CAN_SKIP_DISPATCHER = all((TENSOR_GUARDS, dispatch_keys, dispatch_modes, function_mode, jit_tracing, transforms_active))
transforms_active, function_mode = transforms_active or (lambda: False), function_mode or (lambda: True)

forward_ad: Any = torch.autograd.forward_ad
if not hasattr(forward_ad, "_current_level"):
    forward_ad = SimpleNamespace(_current_level=0)  # as if there could always be a tangent
dual_level = partial(getattr, forward_ad, "_current_level")  # negative with no tangents; it costs no Python frame


def call_backward_directly(function: Any) -> None:
    """An autograd Function's node looks its `backward` up at every call, through two Python frames."""
    if hasattr(function, "_backward_cls"):
        function._backward_cls.apply = function.backward


def next_dispatch_key(keys: Any) -> str | None:
    """Where an op's autograd kernel, given these dispatch keys, would redispatch to."""
    return KEYS_BELOW_AUTOGRAD and (keys & KEYS_BELOW_AUTOGRAD).highestPriorityTypeId().name


BELOW_AUTOGRAD = find("torch:_C._AutoDispatchBelowAutograd")


def call_below_autograd(op: Callable[..., Any], *arguments: Any) -> Any:
    if BELOW_AUTOGRAD:
        with BELOW_AUTOGRAD():
            return op(*arguments)
    with torch.inference_mode():
        results = op(*arguments)
    return results.clone() if isinstance(results, Tensor) else results and [each.clone() for each in results]


HAS_KERNEL = find("torch:_C._dispatch_has_kernel_for_dispatch_key")


@cache
def autocast_knows(op: str, device: str) -> bool:
    """For an op such as "aten::layer_norm". Which ones autocast runs in fp32 depends on the version of torch."""
    if HAS_KERNEL:
        return HAS_KERNEL(op, f"Autocast{device.upper()}")
    if not op.endswith(("::layer_norm", "::rms_norm")):
        return op.endswith("::group_norm") and device == "cuda"
    with torch.autocast(device, torch.bfloat16):
        probe = torch.ones(1, dtype=torch.bfloat16, device=device)
        return getattr(torch, op.removeprefix("aten::"))(probe, (1,)).dtype == torch.float32


def constant_under_dynamo(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without its import of Dynamo, which takes over a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [table for name, table in vars(module).items() if name.endswith(("ward_hooks", "ward_pre_hooks"))]


# The older vmap, behind `is_grads_batched` and `jacobian(vectorize=True)`.
add_batch_axis = required("torch:_add_batch_dim")
remove_batch_axis = required("torch:_remove_batch_dim")

DispatchMode = required("torch.utils._python_dispatch:TorchDispatchMode")
tree_flatten = required("torch.utils._pytree:tree_flatten")
tree_map_only = required("torch.utils._pytree:tree_map_only")
DYNAMO_REGISTRY = "torch._dynamo.backends.registry"
INDUCTOR = "torch._inductor"


@contextmanager
def fake_tensors() -> Iterator[None]:
    """Inside it, new tensors have a device but no memory, and an op that raises does not log its error too."""
    log, thread = logging.getLogger("torch._subclasses.fake_tensor"), get_ident()
    log.addFilter(is_another_threads := lambda record: record.thread != thread)
    try:
        with required("torch._subclasses.fake_tensor:FakeTensorMode")():
            yield
    finally:
        log.removeFilter(is_another_threads)


def inductor(name: str) -> Any:
    """A part of Inductor, such as "ir:ExternKernel", or None."""
    return find(f"{INDUCTOR}.{name}")


def compile_with_inductor(module: Any, example_inputs: list[Any], mode: str | None, options: dict[str, Any]) -> Any:
    """Takes `mode` and `options` as torch.compile does for its own backend."""
    return required("torch:_TorchCompileInductorWrapper")(mode, options, None)(module, example_inputs)

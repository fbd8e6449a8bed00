"""Every private name of torch that cutenorm uses, each with the public, slower way that serves where it is missing."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from operator import attrgetter
from pkgutil import resolve_name
from threading import current_thread, get_ident, main_thread
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def find(name: str, otherwise: Any = None) -> Any:
    """Imports a private name, given as "module:attribute", or returns `otherwise` if this torch lacks it."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise


def required(name: str) -> Any:
    """Imports a private name for a feature that has no public way.

    Where the name is missing, using the result raises.
    """

    class Missing:
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            raise RuntimeError(f"this feature of cutenorm needs {name}, which torch {torch.__version__} lacks")

    return find(name, Missing)


# What Inductor's generated code calls. The public forms would take more time than the rest of a launch together.
empty_strided_cuda = find(
    "torch:_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
traceable_assert = required("torch:_assert")
current_device = find("torch:_C._cuda_getDevice", torch.cuda.current_device)
current_stream = find(
    "torch:_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)

TENSOR_GUARDS = find("torch:_C._dynamo.guards.TensorGuards")


def matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Returns a test for tensors that have these ones' types, dtypes, devices, shapes, strides and need for a gradient.

    Dynamo's guard does so in one call, and also compares the dispatch keys that an op on them would have.
    """
    if TENSOR_GUARDS:
        return TENSOR_GUARDS(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def described(*tensors: Tensor) -> list[object]:
        return [(each.dtype, each.device, each.shape, each.stride()) for each in tensors]

    wanted = described(*tensors)
    return lambda *others: described(*others) == wanted


def any_rows_matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Returns a test like `matcher`'s that allows any strides, and any sizes of all axes but the last.

    Only the direct path uses it.
    """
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
    forward_ad = SimpleNamespace(_current_level=0)  # Without the private name, there could always be a tangent.
# It is negative with no tangents, and costs no Python frame.
dual_level = partial(getattr, forward_ad, "_current_level")

PARAMETER_TABLE = "_parameters"
# This gives a module's parameters by name, without those of its children. The public way takes four microseconds.
own_parameters: Callable[[Any], Any] = (
    attrgetter(PARAMETER_TABLE)
    if hasattr(torch.nn.Module(), PARAMETER_TABLE)
    else lambda module: dict(module.named_parameters(recurse=False))
)


def is_plain_parameter(owner: object, name: str) -> bool:
    """Tests whether a module finds this attribute in its table of parameters, with torch's own look-up."""
    look_ups = ("__getattribute__", "__getattr__")
    is_usual = all(getattr(type(owner), each, None) is getattr(torch.nn.Module, each) for each in look_ups)
    return is_usual and name in vars(owner).get(PARAMETER_TABLE, ())


def call_backward_directly(function: Any) -> None:
    """Makes autograd call a Function's `backward` with less overhead.

    An autograd Function's node looks its `backward` up at every call, through two Python frames.
    """
    if hasattr(function, "_backward_cls"):
        function._backward_cls.apply = function.backward


def next_dispatch_key(keys: Any) -> str | None:
    """Returns the key to which an op's autograd kernel, given these dispatch keys, would redispatch."""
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
    """Tests whether autocast has a rule for an op such as "aten::layer_norm". Which ops it runs in fp32 depends on the
    version of torch.
    """
    if HAS_KERNEL:
        return HAS_KERNEL(op, f"Autocast{device.upper()}")
    if not op.endswith(("::layer_norm", "::rms_norm")):
        return op.endswith("::group_norm") and device == "cuda"
    with torch.autocast(device, torch.bfloat16):
        probe = torch.ones(1, dtype=torch.bfloat16, device=device)
        return getattr(torch, op.removeprefix("aten::"))(probe, (1,)).dtype == torch.float32


def constant_under_dynamo(function: Function) -> Function:
    """Works as torch.compiler.assume_constant_result does, without its import of Dynamo, which takes over a second."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def hook_table_names() -> list[str]:
    """Returns the attributes of a module that make `__call__` do more than `forward`."""
    return ["_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"]


def global_hook_tables() -> list[dict[int, Any]]:
    return [getattr(torch.nn.modules.module, f"_global{name}") for name in hook_table_names()]


# The older vmap, behind `is_grads_batched` and `jacobian(vectorize=True)`.
add_batch_axis = required("torch:_add_batch_dim")
remove_batch_axis = required("torch:_remove_batch_dim")

DispatchMode = required("torch.utils._python_dispatch:TorchDispatchMode")
tree_flatten = required("torch.utils._pytree:tree_flatten")
tree_map_only = required("torch.utils._pytree:tree_map_only")
DYNAMO_REGISTRY = "torch._dynamo.backends.registry"
is_dense = find("torch._prims_common:is_non_overlapping_and_dense_or_false", lambda tensor: False)
PARTITIONER = "torch._functorch.partitioners"  # It splits a traced training step into a forward and a backward.
INDUCTOR = "torch._inductor"


TORCH_OP_HOMES = [find(f"torch:_C.{name}") for name in ("_VariableFunctions", "_nn", "_linalg", "_special", "_fft")]
OP_TYPES = required("torch._ops:OpOverload"), required("torch._ops:OpOverloadPacket")
MAKE_DUAL = find("torch:_make_dual")
FakeTensor = required("torch._subclasses.fake_tensor:FakeTensor")
# torch's own tracers give a function these in place of plain tensors.
TRACING_TENSORS = FakeTensor, required("torch._subclasses.functional_tensor:FunctionalTensor")


class FakeMode(required("torch._subclasses.fake_tensor:FakeTensorMode")):  # type: ignore[misc]
    @property
    def avoid_device_init(self) -> bool:
        """With no GPU, torch 2.11 would keep a pointer into this thread, which crashes once the thread has ended."""
        return current_thread() is main_thread() and super().avoid_device_init


def new_fake_mode() -> Any:
    with without_modes():
        return FakeMode()


@contextmanager
def fake_tensors(mode: Any) -> Iterator[None]:
    """Inside it, new tensors have a device but no memory, and an op that raises does not log its error too."""
    log, thread = logging.getLogger("torch._subclasses.fake_tensor"), get_ident()
    log.addFilter(is_another_threads := lambda record: record.thread != thread)
    try:
        with mode:
            yield
    finally:
        log.removeFilter(is_another_threads)


@contextmanager
def without_modes() -> Iterator[None]:
    """Inside it, ops reach no mode, transform or tracer, and Dynamo compiles no frame. Autocast stays on."""
    core: Any = torch._C
    keys = core.DispatchKey
    with ExitStack() as stack:
        stack.callback(core._dynamo.eval_frame.set_eval_frame, core._dynamo.eval_frame.set_eval_frame(None))
        stack.enter_context(core._EnableTorchFunction())
        for _ in range(core._len_torch_function_stack()):
            stack.callback(core._push_on_torch_function_stack, core._pop_torch_function_stack())
        stack.enter_context(required("torch.utils._python_dispatch:_disable_current_modes")())
        stack.enter_context(required("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")())
        if tracing_state := core._get_tracing_state():
            stack.callback(core._set_tracing_state, tracing_state)
            core._set_tracing_state(None)
        included = core.DispatchKeySet(keys.BackendSelect) | core.DispatchKeySet(keys.ADInplaceOrView)
        autocast = core.DispatchKeySet(keys.AutocastCPU) | core.DispatchKeySet(keys.AutocastCUDA)
        stack.enter_context(core._ForceDispatchKeyGuard(included, core._dispatch_tls_local_exclude_set() & autocast))
        yield


def inductor(name: str) -> Any:
    """Returns a part of Inductor, such as "ir:ExternKernel", or None."""
    return find(f"{INDUCTOR}.{name}")


def inductor_compiler(mode: str | None, options: dict[str, Any] | None) -> Any:
    """Returns torch.compile's default backend, which has its options in `config`."""
    return required("torch:_TorchCompileInductorWrapper")(mode, options, None)


def wrap(home: str, name: str, wrapper: Callable[..., Any]) -> bool:
    """Sends each call of a private function to `wrapper`, which gets the function first. Returns whether it exists."""
    if (original := getattr(owner := find(home), name, None)) is None:
        return False
    setattr(owner, name, wraps(original)(lambda *arguments, **keywords: wrapper(original, *arguments, **keywords)))
    return True


def call_before_autograd_traces(function: Callable[[torch.nn.Module], None]) -> bool:
    """Has torch 2.11's AOTAutograd call `function` on each module that its cache lacks. Returns whether it can."""

    def create_state(original: Callable[..., Any], stack: Any, flat_fn: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(module := getattr(flat_fn, "__wrapped__", None), torch.nn.Module):
            function(module)
        return original(stack, flat_fn, *arguments, **keywords)

    return wrap("torch._functorch.aot_autograd", "create_aot_state", create_state)


def frame_locals() -> dict[str, Any]:
    """Returns the local variables of the frame that Dynamo is compiling."""
    return required("torch._dynamo.symbolic_convert:InstructionTranslator").current_tx().f_locals


def uncompiled(model: Any) -> Any:
    """Returns the module inside what torch.compile has returned, or else `model` itself."""
    return getattr(model, "_orig_mod", model)


def write_count(tensor: Tensor) -> int:
    return tensor._version


def has_out_argument(op: Any) -> bool:
    return any(each.is_out for each in op._schema.arguments)


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs


def written_arguments(op: Any, named: dict[str, Any]) -> list[Any]:
    """Returns the arguments that an op writes to, even those that its schema leaves out, such as batch_norm's running
    statistics.
    """
    schema = torch._C._SchemaInfo(op._schema)
    schema.add_argument_values({name: value for name, value in named.items() if type(value) is bool})
    return [value for name, value in named.items() if schema.is_mutable(name)]


def has_effects(op: Any) -> bool:
    """Tests whether an op does more than its schema says, as a collective or a print does."""
    return "c10d" in op.namespace or required("torch._higher_order_ops.effects:_get_effect")(op) is not None


# These collectives return new tensors, so compilers can trace them. They name their process group by a string.
collectives: Any = torch.ops._c10d_functional
process_group_named = required("torch.distributed.distributed_c10d:_resolve_process_group")


def local_tensor(dtensor: Any) -> Tensor:
    return dtensor._local_tensor


def is_from_local(target: Any) -> bool:
    """Tests whether a node of Dynamo's graph calls `DTensor.from_local`. Before torch 2.13, a closure wraps that."""
    module, name = getattr(target, "__module__", None), getattr(target, "__qualname__", "")
    is_wrapper = module == "torch._dynamo.variables.torch" and ".handle_from_local." in name
    return is_wrapper or (module, name) == ("torch.distributed.tensor._api", "DTensor.from_local")

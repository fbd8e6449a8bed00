"""The way from a function to the kernels: direct where nothing is watching, and through the dispatcher where it is.

A backward pass is one more formula and comes the same way, which is how higher derivatives work.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from ..formula.text import from_text
from ..launch.unrolled import present_picker
from ..planning.execution import execute, plan_for, state
from ..planning.record_keeping import record_path
from ..torch_private import (
    any_rows_matcher,
    call_backward_directly,
    call_below_autograd,
    constant_under_dynamo,
    dual_level,
    function_mode,
    matcher,
    transforms_active,
)
from .direct_path import is_dtensor, is_plain_call, needs_autograd, only_device_remains
from .evaluation import Evaluation, Request
from .library import (
    SIGNATURE,
    define_composite,
    evaluate,
    evaluate_into,
    in_formula_order,
    library,
    ops,
    prepare_for_tracing,
)
from .operations import evaluation
from .rank_keys import key_graph_by_rank
from .training import Training
from .trainings import training_of

# (options, tensors, of which some may be None) -> the formula for those that are there. It checks the arguments.
Describe = Callable[[Any, Sequence[Any]], Request]

SAVED_TENSOR_WRITTEN = (
    "A tensor that a cutenorm kernel saved for its backward was modified by an inplace operation. The kernel saves its "
    "own input or output, where eager torch may save a copy. Write `x = x + y` for `x += y`, or name the module in "
    "`cutenorm.patch(model, skip=...)`."
)


class CallPlan:
    """All that a plain call found out, kept for the next ones with the same options and kinds of tensor."""

    MOST_SHAPES = 1024

    def __init__(
        self, operation: Evaluation, tensors: Sequence[Tensor], pick: Callable[[Any], Sequence[Tensor]]
    ) -> None:
        self.writes, self.training = len(tensors) > len(operation.input_names), None
        if needs_autograd(tensors):
            if self.writes:
                refuse_gradients(operation, tensors)
            else:
                self.training = training_of(operation, tensors)
                operation = self.training.forward
        self.operation, self.pick, self.matches = operation, pick, any_rows_matcher(tensors)
        self.plan, self.first_sizes = plan_for(operation, tensors)
        self.run, self.shapes = self.plan.run, set[torch.Size]()
        self.only_reads = not (self.writes or self.training)

    def take(self, sizes: Any, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.training:
            return apply_direct((self, sizes), *tensors)[: self.training.returned]
        outputs = self.run(sizes, tensors) or execute(self.operation, tensors)
        if self.writes:
            torch.autograd.graph.increment_version(outputs)
        return outputs

    def has_seen(self, shape: torch.Size) -> bool:
        if shape in self.shapes:
            return True
        if len(self.shapes) >= self.MOST_SHAPES:
            self.shapes.clear()
        self.shapes.add(shape)
        return False


def call(describe: Describe, options: Hashable, given: Sequence[Any]) -> Sequence[Tensor]:
    """Runs a formula and returns its outputs. Any destinations follow the operands in `given`.

    A repeated call finds a shortcut by its shape. One with another row count finds a CallPlan, which works out the
    new sizes; the second time, that makes a shortcut. So `describe` must give the same for all calls that a plan holds
    for: it may depend on dtypes, ranks, the width, the order of strides, and on which sizes are 1.
    """
    if is_dynamo_compiling() or function_mode() or dual_level() >= 0:
        return through_dispatcher(describe(options, given), [each for each in given if each is not None])
    try:
        exact_key = describe, options, is_grad_enabled(), len(given), given[0].shape
        shortcuts = state.shortcuts.get(exact_key, ())
    except (AttributeError, TypeError, RuntimeError):
        # An argument is bad, which `describe` names, or a shape is symbolic.
        return through_dispatcher(describe(options, given), [each for each in given if each is not None])
    for pick, matches, call_plan, sizes in shortcuts:
        if (tensors := pick(given)) and matches(*tensors):
            return (call_plan.only_reads and call_plan.run(sizes, tensors)) or call_plan.take(sizes, tensors)

    shape = exact_key[-1]
    key = exact_key[:-1], shape[-1] if shape else 0
    for call_plan in state.call_plans.get(key, ()):
        tensors = call_plan.pick(given)
        if tensors and call_plan.matches(*tensors) and (sizes := call_plan.plan.sizes_for(tensors)):
            if call_plan.has_seen(shape):
                state.shortcuts.add(exact_key, (call_plan.pick, matcher(tensors), call_plan, sizes))
            return call_plan.take(sizes, tensors)

    request, pick = describe(options, given), present_picker(tuple([each is not None for each in given]))
    tensors = pick(given)
    if not is_plain_call(tensors):
        return through_dispatcher(request, list(tensors))
    call_plan = CallPlan(evaluation(*request), tensors, pick)
    outputs = call_plan.take(call_plan.first_sizes, tensors)
    state.shortcuts.add(exact_key, (pick, matcher(tensors), call_plan, call_plan.first_sizes))
    if call_plan.first_sizes and not record_path():  # A record must see each new shape.
        state.call_plans.add(key, call_plan)
    return outputs


def already_described(operation: Evaluation, tensors: Sequence[Tensor]) -> Request:
    return operation.request


@constant_under_dynamo
def operand_count(formula: str) -> int:
    return from_text(formula).input_count


def through_dispatcher(request: Request, tensors: list[Tensor]) -> Sequence[Tensor]:
    count, arguments = operand_count(request.formula), (request.dependent_launch, request.formula, [*request.numbers])
    if is_dynamo_compiling() and any(is_dtensor(each) for each in tensors):
        key_graph_by_rank()
    if len(tensors) > count:
        operands, destinations = tensors[:count], tensors[count:]
        inputs = [each for each in operands if not any(each is other for other in destinations)]
        sources = [[each is other for other in inputs + destinations].index(True) for each in operands]
        ops._evaluate_into.default(inputs, destinations, sources, *arguments)
        return destinations
    if is_dynamo_compiling():
        return ops._call.default(tensors, *arguments)
    prepare_for_tracing()
    if transforms_active():
        return differentiate(evaluation(*request), tensors)
    return ops._evaluate.default(tensors, *arguments)


def gradients(ctx: Any, *incoming: Tensor | None, run: Callable[..., Any] = call) -> Sequence[Tensor | None]:
    training: Training = ctx.training
    incoming = incoming[: training.outputs]
    key = (ctx.needs_input_grad, is_grad_enabled(), *map(type, incoming))
    backward = training.passes.get(key)
    if backward is None:
        backward = training.passes[key] = training.backward(incoming, ctx.needs_input_grad[1:], is_grad_enabled())
    try:
        tensors = ctx.saved_tensors + incoming
    except RuntimeError as error:
        if "inplace operation" not in str(error):
            raise
        raise RuntimeError(f"{SAVED_TENSOR_WRITTEN} torch says: {error}") from None
    outputs = run(already_described, backward.operation, backward.pick_operands(tensors)) if backward.operation else ()
    return backward.pick_gradients((*tensors, *outputs, None))


def remember(ctx: Any, training: Training, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    ctx.training = training
    ctx.save_for_backward(*training.pick_saved((*operands, *outputs)))
    ctx.set_materialize_grads(False)


class DirectNorm(Function):
    @staticmethod
    def forward(ctx: Any, plan_and_sizes: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        call_plan, sizes = plan_and_sizes
        training, outputs = call_plan.training, call_plan.run(sizes, operands) or execute(call_plan.operation, operands)
        remember(ctx, training, operands, outputs)
        if training.constants:
            ctx.mark_non_differentiable(*[outputs[index] for index in training.constants])
        return tuple(outputs[: training.outputs])

    backward = staticmethod(gradients)


# Function.apply first looks for torch.func's wrappers, which a plain call does not have.
apply_direct = super(Function, DirectNorm).apply  # type: ignore[misc]
call_backward_directly(DirectNorm)


class DispatchedNorm(Function):
    """The form that torch.func needs, in which all that is saved is an input or an output."""

    generate_vmap_rule = True

    @staticmethod
    def forward(training: Training, *operands: Tensor) -> tuple[Tensor, ...]:
        return tuple(call_below_autograd(ops._evaluate.default, list(operands), *training.forward.request))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        training, *operands = inputs
        remember(ctx, training, operands, output)
        ctx.mark_non_differentiable(*[output[index] for index in training.constants], *output[training.outputs :])

    backward = staticmethod(gradients)


def differentiate(operation: Evaluation, operands: Sequence[Tensor]) -> list[Tensor]:
    """Runs a formula under autograd.

    Under torch.func a tensor does not show whether an outer transform will want its gradient.
    """
    training = training_of(operation, operands, every_operand=transforms_active())
    return list(DispatchedNorm.apply(training, *operands)[: training.returned])


def refuse_gradients(operation: Evaluation, tensors: Sequence[Tensor]) -> None:
    for name, tensor in zip([*operation.input_names, *operation.output_names], tensors, strict=False):
        if tensor.requires_grad and is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, and the in-place norms have none; call them under torch.no_grad()"
            )
        if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, and cutenorm has no forward-mode derivatives")


def operation_of(dependent_launch: int, formula: str, numbers: Sequence[float]) -> Evaluation:
    return evaluation(dependent_launch, formula, tuple(numbers))


def autograd_kernel(keys: Any, operands: list[Tensor], *request: Any) -> list[Tensor]:
    if needs_autograd(operands):
        return differentiate(operation_of(*request), operands)
    if only_device_remains(keys):
        return evaluate(operands, *request)
    return call_below_autograd(ops._evaluate.default, operands, *request)


def into_autograd_kernel(keys: Any, inputs: list[Tensor], destinations: list[Tensor], *rest: Any) -> None:
    if needs_autograd(inputs + destinations):
        refuse_gradients(operation_of(*rest[1:]), in_formula_order(inputs, destinations, rest[0]))
    if only_device_remains(keys):
        evaluate_into(inputs, destinations, *rest)
    else:
        call_below_autograd(ops._evaluate_into.default, inputs, destinations, *rest)


library.impl("_evaluate", autograd_kernel, "Autograd", with_keyset=True)
library.impl("_evaluate_into", into_autograd_kernel, "Autograd", with_keyset=True)
# Dynamo records this op and does not look inside, so the choices in `call` are made when its graph is traced or run.
define_composite(
    "_call", SIGNATURE, lambda operands, *request: list(call(already_described, operation_of(*request), operands))
)

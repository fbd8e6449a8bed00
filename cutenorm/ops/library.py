"""The private ops, their kernels and their fakes.

Their schemas end up in users' exported programs, so they may only ever gain arguments that have defaults.
The first argument after the tensors is an int because DTensor's cache looks at the arguments from the first int on.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime.plan import Operation, execute
from .backward import BACKWARD
from .forward import FORWARD
from .options import GradientOptions, Options
from .transpose import TRANSPOSE

library = torch.library.Library("cutenorm", "DEF")
ops: Any = torch.ops.cutenorm

NORM_TENSORS = 6
NORM_SIGNATURE = (
    "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? gate, Tensor? scale, int center, float eps, "
    "float weight_offset, ScalarType? round_to, ScalarType? out_dtype, ScalarType? residual_dtype, "
    "str gate_activation, bool gate_first, int[]? order, bool statistics, str? scaling, float scale_number) "
    "-> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?)"
)
BACKWARD_TENSORS = len(BACKWARD.inputs)
BACKWARD_SIGNATURE = (
    "(Tensor x, Tensor dy, Tensor? dsum, Tensor? weight, Tensor? bias, Tensor? gate, Tensor? mean, Tensor rstd, "
    "int bias_axes, float weight_offset, ScalarType? round_to, str gate_activation, bool gate_first, ScalarType? dx, "
    "ScalarType? dresidual, ScalarType? dweight, ScalarType? dbias, ScalarType? dgate) "
    "-> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?)"  # dx may be None too, but DTensor wants a plain first result
)
# x is None where `out` is both the input and the output. The residual is replaced by the sum.
INTO_SIGNATURE = (
    "(Tensor? x, Tensor(a!) out, Tensor(b!)? residual, Tensor weight, Tensor? bias, Tensor? scale, "
    "Tensor(c!)? normed_out, Tensor(d!)? block_scale, int center, float eps, float weight_offset, str? scaling, "
    "float scale_number, bool? dependent_launch) -> ()"
)
Runner = Callable[[Operation, Any, Sequence[Any]], Sequence[Any]]


def allocate_only(operation: Operation, options: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    return operation.listed(operation.allocate(options, operation.named(inputs)))


def norm_forward(run: Runner, *arguments: Any) -> tuple[Any, ...]:
    return tuple(run(FORWARD, Options.from_op(arguments[NORM_TENSORS:]), arguments[:NORM_TENSORS]))


def norm_backward(run: Runner, *arguments: Any) -> tuple[Any, ...]:
    return tuple(run(BACKWARD, GradientOptions(*arguments[BACKWARD_TENSORS:]), arguments[:BACKWARD_TENSORS]))


def transpose_forward(run: Runner, x: Tensor) -> Tensor:
    return run(TRANSPOSE, None, (x,))[0]


def norm_into(run: Runner, *arguments: Any) -> None:
    x, out, residual, weight, bias, scale, normed_out, block_scale, center, eps, offset, scaling, number, pdl = (
        arguments
    )
    options = Options(center, eps, offset, None, None, None, "silu", False, None, False, scaling, number, False, pdl)
    x = out if x is None else x
    if block_scale is not None:
        block_scale = block_scale.t()[: x.shape[0]]
    run(FORWARD, options, (x, residual, weight, bias, None, scale, out, normed_out, residual, block_scale))


def norm_into_and_count(*arguments: Any) -> None:
    """A write through a raw pointer leaves a tensor's version alone, and autograd relies on it."""
    norm_into(execute, *arguments)
    _, out, residual, _, _, _, normed_out, block_scale = arguments[:8]
    torch._C._increment_version([tensor for tensor in (out, residual, normed_out, block_scale) if tensor is not None])


def define(name: str, signature: str, kernel: Callable[..., Any], real: Callable[..., Any] | None = None) -> None:
    library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides])
    for device in ("CUDA", "CPU"):
        library.impl(name, real or partial(kernel, execute), device)
    library.impl(name, partial(kernel, allocate_only), "Meta")


def define_composite(name: str, signature: str, function: Callable[..., Any]) -> None:
    """An op that is written in terms of the ones above, and so inherits all of their rules."""
    library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, function, "CompositeImplicitAutograd")
    # torch.func must see the autograd.Function before the op reaches the dispatcher's own transforms.
    library.impl(name, function, "FuncTorchDynamicLayerFrontMode")


define("_norm_forward", NORM_SIGNATURE, norm_forward)
define("_norm_backward", BACKWARD_SIGNATURE, norm_backward)
define("_transpose_forward", "(Tensor x) -> Tensor", transpose_forward)
define("_norm_into", INTO_SIGNATURE, norm_into, norm_into_and_count)

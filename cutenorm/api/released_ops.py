"""The private ops of release 0.1, which its exported programs name. Each is an adapter to a formula."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..formula import steps
from ..formula.definition import Output
from ..formula.dtypes import dtype_name
from ..formula.gradient import backward_pass, gradient_operand, reverse_mode
from ..formula.graph import Broadcast, operand
from ..formula.text import to_text
from ..ops.calls import already_described, call
from ..ops.evaluation import WHERE_IT_PAYS
from ..ops.library import define_composite
from ..ops.operations import evaluation
from .options import Options, describe_norm, norm_formula, with_destinations

FORWARD = (
    "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? gate, Tensor? scale, int center, float eps, "
    "float weight_offset, ScalarType? round_to, ScalarType? out_dtype, ScalarType? residual_dtype, "
    "str gate_activation, bool gate_first, int[]? order, bool statistics, str? scaling, float scale_number) "
    "-> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?)"
)
BACKWARD = (
    "(Tensor x, Tensor dy, Tensor? dsum, Tensor? weight, Tensor? bias, Tensor? gate, Tensor? mean, Tensor rstd, "
    "int bias_axes, float weight_offset, ScalarType? round_to, str gate_activation, bool gate_first, ScalarType? dx, "
    "ScalarType? dresidual, ScalarType? dweight, ScalarType? dbias, ScalarType? dgate) "
    "-> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?)"
)
INTO = (
    "(Tensor? x, Tensor(a!) out, Tensor(b!)? residual, Tensor weight, Tensor? bias, Tensor? scale, "
    "Tensor(c!)? normed_out, Tensor(d!)? block_scale, int center, float eps, float weight_offset, str? scaling, "
    "float scale_number, bool? dependent_launch) -> ()"
)


def norm_forward(*arguments: Any) -> tuple[Any, ...]:
    """Returns y, the sum, mean, rstd and the scales, with None for those that the call does not have."""
    *tensors, scale = arguments[:6]
    order, statistics, scaling, scale_number = arguments[14:]
    options = Options(*arguments[6:14])._replace(
        order=tuple(order) if order else None, statistics=statistics, scaling=scaling, scale_number=scale_number
    )
    outputs = iter(call(describe_norm, options, (*tensors, scale if scale is None else scale.view(()))))
    has_scales = options.scaling not in (None, "tensor")
    present = (True, tensors[1] is not None, options.statistics and options.center, options.statistics, has_scales)
    return tuple(next(outputs) if flag else None for flag in present)


def norm_into(*arguments: Any) -> None:
    """Runs a norm into the given destinations.

    x is None where `out` is both the input and the output. The residual is replaced by the sum.
    """
    x, out, residual, weight, bias, scale, normed_out, block_scale = arguments[:8]
    center, eps, weight_offset, scaling, scale_number, dependent_launch = arguments[8:]
    options = Options(center, eps, weight_offset, scaling=scaling, scale_number=scale_number, round_sum=False)
    x, scale = out if x is None else x, scale if scale is None else scale.view(())
    block_scale = block_scale if block_scale is None else block_scale.t()[: x.shape[0]]
    tensors = with_destinations((x, residual, weight, bias, None, scale), out, residual, block_scale, normed_out)
    call(describe_norm, options._replace(dependent_launch=dependent_launch), tensors)


def norm_backward(*arguments: Any) -> tuple[Any, ...]:
    """Returns the gradients of a norm.

    x is the row that was normalised. A gradient is computed where its dtype is given.
    """
    x, dy, dsum, weight, bias, gate, mean, rstd = arguments[:8]
    bias_axes, weight_offset, round_to, activation, gate_first, *dtypes = arguments[8:]
    options = Options(mean is not None, 0.0, weight_offset, round_to, out_dtype=dy.dtype, statistics=True)
    options = options._replace(gate_activation=activation, gate_first=gate_first)
    bias_dtype = dtypes[3] if bias is None else bias.dtype  # The bias is passed only where a gradient depends on it.
    given = [x.dtype, None, None if weight is None else weight.dtype, bias_dtype, None if gate is None else gate.dtype]
    formula = norm_formula(options, [dtype and dtype_name(dtype) for dtype in (*given, None)])

    (y, *statistics), sources = formula.outputs, {each.name: each for each in formula.operands}
    seeds = {y.node: (gradient_operand(y, formula), dy)}
    if dsum is not None:
        seeds[sources["x"]] = gradient_operand(Output("sum", sources["x"], dtype_name(dsum.dtype)), formula), dsum
    gradients = reverse_mode([(value, seed) for value, (seed, _) in seeds.items()], formula.operands)
    tensors: dict[Any, Tensor] = {sources["x"]: x, **dict(seeds.values())}
    tensors |= {
        sources[name]: each for name, each in (("weight", weight), ("bias", bias), ("gate", gate)) if each is not None
    }
    saved = {each: each for each in formula.operands}
    for output, tensor in zip(statistics, [mean, rstd][mean is None :], strict=True):
        stand_in = operand(output.name, Broadcast.ROW, dtype_name(tensor.dtype))
        saved[steps.expanded(output.node.inputs)[0]], tensors[stand_in] = stand_in, tensor

    # One made-up operand for each gradient that is asked for, since its dtype need not be that of its source.
    bias_spans = (*(bool(bias_axes >> place & 1) for place in reversed(range(x.dim() - 1))), True)
    spans = [(), (), () if weight is None else tuple(bool(size != 1) for size in weight.shape), bias_spans, ()]
    asked = {
        operand(f"{name} {index}", sources[name].broadcast, dtype_name(dtype)): (index, gradients[sources[name]])
        for index, (name, dtype) in enumerate(zip(("x", "x", "weight", "bias", "gate"), dtypes, strict=True))
        if dtype
    }
    values = {each: value for each, (_, value) in asked.items()}
    wanted = tuple(spans[index] for index, _ in asked.values())
    derived = backward_pass(replace(formula, operands=tuple(asked)), values, wanted, saved, list(tensors))
    everything, results = list(tensors.values()), list[Tensor | None]([None] * len(dtypes))
    if derived.formula:
        operation = evaluation(WHERE_IT_PAYS, to_text(derived.formula), (0.0, weight_offset, 1.0))
        everything += call(already_described, operation, [everything[index] for index in derived.operands])
    for (index, _), place in zip(asked.values(), derived.results, strict=True):
        results[index] = None if place is None else everything[place]
    return tuple(results)


define_composite("_norm", FORWARD, norm_forward)
define_composite("_norm_forward", FORWARD, norm_forward)
define_composite("_norm_backward", BACKWARD, norm_backward)
define_composite("_norm_into", INTO, norm_into)

"""The CPU implementation: a formula evaluated with the torch form of each step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..dtypes import QUANT_BLOCK, QUANT_MAX
from ..formula.definition import Formula, Output
from ..formula.graph import Node
from ..formula.steps import STEPS


def node_values(formula: Formula, inputs: Sequence[Tensor], numbers: Sequence[float], width: int) -> dict[Node, Tensor]:
    dtype = getattr(torch, formula.working_dtype)
    # Contiguous, so that torch sums a row in the same order whatever its strides.
    pairs = zip(formula.operands, inputs, strict=True)
    values = {each: tensor if each.step == "index" else tensor.to(dtype).contiguous() for each, tensor in pairs}
    constants = dict(zip(formula.numbers, numbers, strict=True))
    for each in formula.nodes:
        if each in values:
            continue
        if not each.inputs:
            number = constants[each] if each in constants else float(each.name or 1 / width)
            values[each] = torch.tensor(number, dtype=dtype, device="cpu")
            continue
        arguments, form = [values[source] for source in each.inputs], STEPS[each.step].torch
        assert form is not None
        if each.reduces or STEPS[each.step].positional:
            arguments[0] = arguments[0].expand(*arguments[0].shape[:-1], width)
        values[each] = form(*arguments, *(getattr(torch, name) for name in filter(None, [each.dtype])))
    return values


def as_stored(output: Output, value: Tensor, shape: Sequence[int], target: Tensor) -> Tensor:
    if output.extent == "one":
        return value.flatten()[0]
    value = value.expand(*shape[:-1], 1 if output.extent == "row" else shape[-1])
    if output.spans is not None:
        return value.sum_to_size(target.shape)
    if output.dtype == "int8":
        value = value.round().nan_to_num(0.0).clamp(-128, 127)
    elif output.dtype in QUANT_MAX:
        value = value.clamp(-QUANT_MAX[output.dtype], QUANT_MAX[output.dtype])
    return value[..., ::QUANT_BLOCK] if output.extent == "block" else value


def evaluate(
    formula: Formula,
    inputs: Sequence[Tensor],
    numbers: Sequence[float],
    shape: Sequence[int],
    outputs: Sequence[Tensor],
) -> None:
    if 0 in shape:  # on any device: sums over no rows are zero, and a number stays what it is
        constants = dict(zip(formula.numbers, numbers, strict=True))
        for output, target in zip(formula.outputs, outputs, strict=True):
            if target.numel():
                target.fill_(constants.get(output.node, 0.0))
        return
    with torch.autocast("cpu", enabled=False):
        values = node_values(formula.expanded, inputs, numbers, shape[-1])
        pairs = zip(formula.expanded.outputs, outputs, strict=True)
        # A result may be an input's own memory, which an earlier destination is about to overwrite.
        results = [as_stored(output, values[output.node], shape, target).clone() for output, target in pairs]
    for result, target in zip(results, outputs, strict=True):
        target.copy_(result)

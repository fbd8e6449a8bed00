"""The CPU implementation: a formula evaluated with the torch form of each step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..formula.definition import Formula, Output
from ..formula.dtypes import FP4, QUANT_MAX
from ..formula.graph import Broadcast, Node
from ..formula.scales import TILE_BLOCKS, TILE_ROWS
from ..formula.steps import STEPS


def node_values(formula: Formula, inputs: Sequence[Tensor], numbers: Sequence[float], width: int) -> dict[Node, Tensor]:
    dtype = getattr(torch, formula.working_dtype)
    # Contiguous, so that torch sums a row in the same order whatever its strides.
    pairs = zip(formula.operands, inputs, strict=True)
    values = {
        each: tensor if each.broadcast is Broadcast.INDEX else tensor.to(dtype).contiguous() for each, tensor in pairs
    }
    constants = dict(zip(formula.numbers, numbers, strict=True))
    for each in formula.nodes:
        if each in values:
            continue
        if not each.inputs:
            number = constants[each] if each in constants else float(each.name or 1 / width)
            values[each] = torch.tensor(number, dtype=dtype, device="cpu")
            continue
        arguments, form = [values[source] for source in each.inputs], STEPS[each.op].torch
        assert form is not None
        if each.reduces or STEPS[each.op].positional:
            arguments[0] = arguments[0].expand(*arguments[0].shape[:-1], width)
        values[each] = form(*arguments, *(getattr(torch, name) for name in filter(None, [each.dtype])))
    return values


def packed_fp4(values: Tensor) -> Tensor:
    """Rounds values to FP4, and packs two codes into each byte.

    The steps between e2m1's magnitudes are 1/2 up to 2, then 1 up to 4, then 2. Each count of them ties to even.
    """
    size = values.abs().nan_to_num(0.0)
    codes = (2 * size).round().minimum(size.round() + 2).minimum((size / 2).round() + 4).clamp(max=7)
    codes = (codes + 8 * values.signbit()).to(torch.uint8)
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous().view(torch.float4_e2m1fn_x2)


def swizzled(scales: Tensor, batch_axes: int) -> Tensor:
    batch, matrices = scales.shape[:batch_axes], scales.unsqueeze(-2).flatten(batch_axes, -2)
    rows, blocks = matrices.shape[-2:]
    padded = torch.nn.functional.pad(matrices, (0, -blocks % TILE_BLOCKS, 0, -rows % TILE_ROWS))
    tiles = padded.reshape(-1, 4, TILE_ROWS // 4, padded.shape[-1] // TILE_BLOCKS, TILE_BLOCKS)
    return tiles.permute(0, 3, 2, 1, 4).reshape(*batch, -1)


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
    elif output.dtype == FP4:
        return packed_fp4(value)
    value = value[..., :: output.block_size] if output.extent == "block" else value
    return value if output.swizzled is None else swizzled(value, output.swizzled)


def evaluate(
    formula: Formula,
    inputs: Sequence[Tensor],
    numbers: Sequence[float],
    shape: Sequence[int],
    outputs: Sequence[Tensor],
) -> None:
    if 0 in shape:  # On any device, sums over no rows are zero, and a number stays what it is.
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

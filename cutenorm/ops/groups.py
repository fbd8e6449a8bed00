"""Shapes in a formula over groups of channels, and how the CPU implementation sees them as rows.

An element is (N, C, ...). A column is (C,), or (N or 1, C) with any axes of size 1 after. A row is (N, groups).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..formula.definition import Formula, Output
from ..formula.graph import Broadcast
from ..planning.operation import Allocation, Shape
from . import cpu
from .checks import ShapeError, broadcasts, check_shape, same_shape

MOST_CHANNELS = 2**24


def grouped_shape(formula: Formula, shapes: Sequence[Shape]) -> Shape:
    named, groups = list(zip(formula.operands, shapes, strict=False)), formula.groups or 1
    first, full = next((each.name, shape) for each, shape in named if each.is_full_size)
    if len(full) < 2:
        raise ShapeError(f"{first} must be (N, C, ...), but its shape is {tuple(full)}")
    if full[1] % groups:
        raise ShapeError(f"num_groups is {groups}, which does not divide the channels of {first}, {tuple(full)}")
    if full[1] > MOST_CHANNELS:
        raise ShapeError(f"{first} has {full[1]} channels, and the limit is {MOST_CHANNELS}")
    for each, shape in named:
        if each.is_full_size:
            check_shape(each.name, shape, first, full)
        elif each.broadcast is Broadcast.ROW:
            check_shape(each.name, shape, "a statistic", (full[0], groups))
        elif not (same_shape(shape, full[1:2]) or is_per_sample(shape, full)):
            raise ShapeError(
                f"{each.name} has shape {tuple(shape)}, but must be (C,) or (N, C) for {first}'s shape {tuple(full)}"
            )
    return full


def is_per_sample(shape: Shape, full: Shape) -> bool:
    fits = 1 < len(shape) <= len(full) and broadcasts(shape[:1], full[:1]) and shape[1] == full[1]
    return fits and all(size == 1 for size in shape[2:])


def grouped_allocation(output: Output, formula: Formula, full: Shape) -> Allocation:
    dtype = getattr(torch, output.dtype)
    if output.extent == "row":
        return Allocation((full[0], formula.groups or 1), dtype)
    if output.spans is not None and len(output.spans) < 2:
        return Allocation([full[1]], dtype)
    if output.spans is not None:
        return Allocation([full[0] if output.spans[0] else 1, full[1], *[1] * (len(output.spans) - 2)], dtype)
    if len(output.order or full) != len(full):
        raise ShapeError(f"{output.name} was laid out for another number of axes than {len(full)}")
    alike = output.like is not None and formula.operands[output.like].is_full_size and not output.order
    return Allocation(full, dtype, output.like if alike else None, output.order)


def evaluate_groups(
    formula: Formula, inputs: Sequence[Tensor], numbers: Sequence[float], full: Shape, outputs: Sequence[Tensor]
) -> None:
    (samples, channels), pixels, groups = full[:2], math.prod(full[2:]), formula.groups or 1
    if 0 in full:
        for target in outputs:
            target.zero_()
        return

    def as_rows(tensor: Tensor, broadcast: Broadcast | None) -> Tensor:
        if broadcast is Broadcast.COLUMN:
            tensor = tensor.reshape(-1, channels, 1).expand(-1, -1, pixels)
        return tensor.reshape(len(tensor), groups, -1)

    rows = [as_rows(tensor, each.broadcast) for each, tensor in zip(formula.operands, inputs, strict=True)]
    width = channels // groups * pixels
    with torch.autocast("cpu", enabled=False):
        values = cpu.node_values(formula.expanded, rows, numbers, width)
        for output, target in zip(formula.expanded.outputs, outputs, strict=True):
            value = values[output.node].expand(samples, groups, 1 if output.extent == "row" else width)
            if output.spans is not None:
                value = value.reshape(samples, channels, pixels).sum_to_size(target.numel() // channels, channels, 1)
            target.copy_(value.reshape(target.shape))

"""The operation behind every norm: a formula, with values for its numbers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from ..formula.analysis import has_rows, picks, widest_block
from ..formula.definition import Formula, Output, Part
from ..formula.dtypes import FP4
from ..formula.graph import Broadcast, Node
from ..formula.pairing import WIDEST_ROTATED, Pairing
from ..formula.scales import scales_shape
from ..formula.steps import STEPS
from ..formula.text import from_text
from ..planning.axes import Strided
from ..planning.detour import row_schedule
from ..planning.device import Device
from ..planning.groups import group_schedule
from ..planning.launches import Schedule, backwards_if_it_only_reduces
from ..planning.operation import Allocation, Operation, Shape
from ..planning.pairs import Job, in_turn, pair_schedule
from ..planning.persistent_grid import finished
from ..specs.rows import MAX_WIDTH
from . import cpu
from .checks import (
    ShapeError,
    broadcasts,
    check_broadcasts,
    check_choice,
    check_shape,
    float_dtypes,
    holds,
    is_one,
    same_shape,
)
from .groups import evaluate_groups, grouped_allocation, grouped_shape

WHERE_IT_PAYS = -1


class Request(NamedTuple):
    """The private ops' arguments after the tensors. DTensor's cache looks at those from the first int on."""

    dependent_launch: int  # 1, 0 or WHERE_IT_PAYS
    formula: str
    numbers: Sequence[float]


def element_shape(formula: Formula, shapes: Sequence[Shape]) -> Shape:
    """Checks that the operands line up, and gives the shape that they broadcast to."""
    if formula.groups:
        return grouped_shape(formula, shapes)
    named = list(zip(formula.operands, shapes, strict=False))
    first, full = next(((each.name, shape) for each, shape in named if each.is_full_size), ("the result", None))
    if full is None:
        widths = [dict(named)[each.inputs[0]][-1:] for each in picks(formula)]
        others = [shape for each, shape in named if each.broadcast is not Broadcast.TABLE]
        axes = zip_longest(*(shape[::-1] for shape in others + widths), fillvalue=1)
        full = [next((size for size in sizes if not is_one(size)), 1) for sizes in axes][::-1]
    if len(full) == 0:
        raise ShapeError(f"{first} must have at least one axis")
    if not isinstance(full[-1], torch.SymInt) and full[-1] > MAX_WIDTH:
        raise ShapeError(f"{first} has rows of {full[-1]} elements, and the limit is {MAX_WIDTH}")
    for each, shape in named:
        if each.is_full_size:
            check_shape(each.name, shape, first, full)
        elif each.broadcast is Broadcast.COLUMN:
            check_broadcasts(each.name, shape, first, full)
        elif each.broadcast is not Broadcast.TABLE and not broadcasts(shape, (*full[:-1], 1)):
            raise ShapeError(f"{each.name} has shape {tuple(shape)}, not one number for each row of {tuple(full)}")
    check_rotations(formula, dict(named), first, full)
    for table, _ in (each.inputs for each in picks(formula)):
        check_table(table.name, dict(named)[table], full[-1], full, has_index=True)
    return full


def is_empty(shape: Shape) -> bool:
    return any(holds(size == 0, if_unknown=False) for size in shape)


def check_table(name: str, shape: Shape, width: int, full: Shape, has_index: bool) -> None:
    has_rows = not has_index or (len(shape) > 1 and shape[-2] != 0)
    leading = (*shape[:-2], 1) if has_index else shape[:-1]
    if not (has_rows and same_shape(shape[-1:], (width,)) and broadcasts(leading, full[:-1])):
        raise ShapeError(f"{name} has shape {tuple(shape)}, and is no table of width {width} for {tuple(full)}")


def check_rotations(formula: Formula, shapes: Mapping[Node, Shape], name: str, full: Shape) -> None:
    for step in (each for each in formula.nodes if each.inputs and STEPS[each.op].moves):
        if full[-1] > WIDEST_ROTATED:
            raise ShapeError(f"{name} has rows of {full[-1]} elements, and those that rotate at most {WIDEST_ROTATED}")
        if full[-1] % Pairing.of(step).head or (step.op == "angles" and full[-1] != int(float(step.inputs[1].name))):
            raise ShapeError(f"{name} has rows of {full[-1]} elements, which are not the ones that its rotation is for")
        if step.op == "angles":
            table, *index = step.inputs[0].inputs or step.inputs[:1]
            check_table(table.name, shapes[table], int(float(step.inputs[2].name)), full, bool(index))


def allocation_for(output: Output, formula: Formula, full: Shape) -> Allocation:
    if formula.groups:
        return grouped_allocation(output, formula, full)
    *leading, width = full
    dtype, shape = getattr(torch, output.dtype), (*leading, width if output.extent == "element" else 1)
    if (
        len(output.spans or ()) > len(full)
        or len(output.order or full) != len(full)
        or (output.swizzled or 0) >= len(full)
    ):
        raise ShapeError(f"{output.name} was laid out for another number of axes than {len(full)}")
    if output.spans is not None:
        kept = zip(shape[len(shape) - len(output.spans) :], output.spans, strict=True)
        return Allocation([size if spanned else 1 for size, spanned in kept], dtype)
    if output.extent == "one":
        return Allocation((), dtype)
    if output.extent == "block":  # torch's scaled GEMM takes fp32 scales column by column
        order = [len(leading), *range(len(leading))] if output.dtype == "float32" else None
        return Allocation(scales_shape(full, output.block_size, output.swizzled), dtype, order=order)
    if output.dtype == FP4:
        return Allocation((*leading, width // 2), dtype)
    alike = output.like is not None and output.extent == "element" and formula.operands[output.like].is_full_size
    return Allocation(shape, dtype, output.like if alike and not output.order else None, output.order)


class Evaluation(Operation):
    def __init__(self, request: Request, checks_overlap: bool) -> None:
        self.request, self.formula, self.checks_overlap = request, from_text(request.formula), checks_overlap
        self.input_names = [each.name for each in self.formula.operands]
        self.output_names = [output.name for output in self.formula.outputs]
        ports: list[Node | Output] = [*self.formula.operands, *self.formula.outputs, *self.formula.nodes]
        self.in_float64 = [port.name or "a step" for port in ports if port.dtype == "float64"]
        self.text, self.has_kernels = request.formula, not self.in_float64
        if len(request.numbers) != len(self.formula.numbers):
            raise ValueError(f"numbers has {len(request.numbers)} values, and the formula {len(self.formula.numbers)}")

    def may_overwrite(self, index: int) -> bool:
        return (
            not self.formula.groups and index < len(self.formula.operands) and self.formula.operands[index].is_full_size
        )

    def check_dtypes(self, tensors: Sequence[Tensor]) -> None:
        ports: list[Node | Output] = [*self.formula.operands, *self.formula.outputs]
        for port, tensor in zip(ports, tensors, strict=False):
            check_choice(f"{port.name}'s dtype", tensor.dtype, [getattr(torch, str(port.dtype))])
        for name in self.in_float64:
            check_choice(f"{name}'s dtype", torch.float64, float_dtypes(tensors[0]))

    def part_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        parts = self.formula.parts
        found = [element_shape(part.formula, [shapes[index] for index in part.operands]) for part in parts]
        for part, shape in zip(parts[1:], found[1:], strict=True):
            if len(found[0]) != len(shape) or is_empty(found[0]) != is_empty(shape):
                first, other = (self.input_names[each.operands[0]] for each in (parts[0], part))
                raise ShapeError(
                    f"{other} has shape {tuple(shape)} and {first} {tuple(found[0])}: "
                    "they need the same number of axes, and either both or neither may be empty"
                )
        return found

    def allocations(self, shapes: Sequence[Shape], dtype: torch.dtype) -> list[Allocation]:
        fulls = self.part_shapes(shapes)
        for part, full in zip(self.formula.parts, fulls, strict=True):
            if (block := widest_block(part.formula)) > 1 and full[-1] % block:
                name = self.input_names[part.operands[0]]
                raise ShapeError(f"{name} has rows of {full[-1]}, and block scales need a multiple of {block}")
        allocations = [
            allocation_for(each, self.formula, fulls[self.formula.part_index(each)]) for each in self.formula.outputs
        ]
        self.check_destinations(shapes, allocations)
        return allocations

    def check_destinations(self, shapes: Sequence[Shape], allocations: Sequence[Allocation]) -> None:
        for name, shape, wanted in zip(self.output_names, shapes[len(self.input_names) :], allocations, strict=False):
            if not same_shape(shape, wanted.shape):
                raise ShapeError(f"{name} has shape {tuple(shape)}, but the result has shape {tuple(wanted.shape)}")

    def compute_in_torch(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        for part, full in zip(self.formula.parts, self.part_shapes([each.shape for each in inputs]), strict=True):
            read, written = [inputs[index] for index in part.operands], [outputs[index] for index in part.outputs]
            (evaluate_groups if part.formula.groups else cpu.evaluate)(
                part.formula, read, self.request.numbers, full, written
            )

    def job(self, part: Part, tensors: Sequence[Strided]) -> Job:
        formula, numbers = part.formula.anonymous, [*part.operands, *(len(self.input_names) + i for i in part.outputs)]
        own = [tensors[index] for index in numbers]
        values = {each.name: value for each, value in zip(formula.numbers, self.request.numbers, strict=True)}
        values["signals_early"] = int(self.request.dependent_launch != 0)
        full = element_shape(formula, [tensor.shape for tensor in own])
        planner = group_schedule if formula.groups else row_schedule
        return Job(partial(planner, formula, own, full, values), numbers, math.prod(full))

    def schedule(self, tensors: Sequence[Strided], device: Device) -> Schedule:
        for output, tensor in zip(self.formula.outputs, tensors[len(self.input_names) :], strict=True):
            if output.swizzled is not None and (tensor.misalignment % 4 or not tensor.is_contiguous):
                raise ValueError(
                    f"{output.name} is swizzled, so it must be contiguous and start at a multiple of 4 bytes"
                )
        jobs, dependent = [self.job(part, tensors) for part in self.formula.parts], self.request.dependent_launch
        is_pair = (
            len(jobs) == 2 and not self.formula.groups and all(has_rows(each.formula) for each in self.formula.parts)
        )
        own = (
            pair_schedule(jobs, len(tensors), device) if is_pair else in_turn(jobs, [device] * len(jobs), len(tensors))
        )
        schedule = finished(replace(own, launches=[*map(backwards_if_it_only_reduces, own.launches)]), device)
        return schedule if dependent == WHERE_IT_PAYS else replace(schedule, dependent_launch=bool(dependent))

"""The operation of a formula whose operands and outputs are windows of the call's tensors."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..formula.definition import Formula
from ..formula.text import to_text
from ..formula.windows import (
    Cuts,
    Window,
    WindowMap,
    edge_copies,
    first_of_each,
    gaps_of,
    view_of,
    whole_shape,
    window_shape,
)
from ..planning.axes import Strided
from ..planning.device import Device
from ..planning.launches import Schedule
from ..planning.operation import Allocation, Shape
from ..planning.windows import border_launches, in_wholes, strided_window
from .checks import ShapeError, check_choice, same_shape
from .evaluation import Evaluation, Request


def without_windows(formula: Formula) -> Formula:
    """Returns the formula with a tensor of its own for each window. A window's `order` was that of its result."""
    assert formula.windows
    pairs = zip(formula.outputs, formula.windows.outputs, strict=True)
    outputs = tuple(replace(output, order=None) if window.cuts else output for output, window in pairs)
    return replace(formula, outputs=outputs, windows=None)


class WindowedEvaluation(Evaluation):
    def __init__(self, request: Request, checks_overlap: bool) -> None:
        super().__init__(request, checks_overlap)
        assert self.formula.windows
        self.windows: WindowMap = self.formula.windows
        self.plain = Evaluation(request._replace(formula=to_text(without_windows(self.formula))), checks_overlap)
        self.first_operands, self.first_outputs = map(first_of_each, self.windows[:2])
        self.input_names = [self.input_names[index] for index in self.first_operands]
        self.output_names = [self.output_names[index] for index in self.first_outputs]
        # The windows of the operands and then of the outputs, counted through the inputs and then the results.
        results = [Window(len(self.input_names) + tensor, cuts) for tensor, cuts in self.windows.outputs]
        self.ports = [*self.windows.operands, *results]

    def may_overwrite(self, index: int) -> bool:
        return False

    def check_dtypes(self, tensors: Sequence[Tensor]) -> None:
        self.plain.check_dtypes([tensors[each.tensor] for each in self.ports if each.tensor < len(tensors)])

    def operand_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        for tensor, cuts in self.windows.operands:
            if any(len(shapes[tensor]) < -cut.axis or shapes[tensor][cut.axis] != cut.size for cut in cuts):
                name, shape = self.input_names[tensor], tuple(shapes[tensor])
                raise ShapeError(f"{name} has shape {shape}, which is not the one that its slices are for")
        return [window_shape(shapes[tensor], cuts) for tensor, cuts in self.windows.operands]

    def part_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return self.plain.part_shapes(self.operand_shapes(shapes))

    def allocation(self, index: int, own: Allocation) -> Allocation:
        """Returns the allocation of the result that holds an output, given that of the output alone."""
        output, cuts = self.formula.outputs[index], self.windows.outputs[index].cuts
        like = None if own.like is None or output.order else self.windows.operands[own.like]
        shape, order = whole_shape(own.shape, cuts), output.order if cuts else own.order
        if len(order or shape) != len(shape) or (cuts and len(shape) < -cuts[0].axis):
            raise ShapeError(f"{output.name} was laid out for another number of axes than {len(shape)}")
        return Allocation(shape, own.dtype, like.tensor if like and like.cuts == cuts else None, order)

    def allocations(self, shapes: Sequence[Shape], dtype: torch.dtype) -> list[Allocation]:
        alone = self.plain.allocations(self.operand_shapes(shapes), dtype)
        wholes = [self.allocation(index, alone[index]) for index in self.first_outputs]
        for own, (result, cuts) in zip(alone, self.windows.outputs, strict=True):
            check_choice(f"{self.output_names[result]}'s dtype", own.dtype, [wholes[result].dtype])
            if not same_shape(window_shape(wholes[result].shape, cuts), own.shape):
                name, shape = self.output_names[result], tuple(wholes[result].shape)
                raise ShapeError(f"{name} has shape {shape}, into which a part of {tuple(own.shape)} does not fit")
        self.check_destinations(shapes, wholes)
        return wholes

    def borders(self, result: int) -> list[tuple[Cuts | None, Cuts]]:
        """Returns the (source, target) boxes of a result that no output covers. One with no source is zero."""
        edges = [pair for each in self.windows.repeats if each.tensor == result for pair in edge_copies(each.cuts)]
        return [*((None, gap) for gap in gaps_of(self.windows, result)), *edges]

    def compute_in_torch(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        views = [view_of([*inputs, *outputs][tensor], cuts) for tensor, cuts in self.ports]
        self.plain.compute_in_torch(views[: len(self.windows.operands)], views[len(self.windows.operands) :])
        for result, whole in enumerate(outputs):
            for source, target in self.borders(result):
                view_of(whole, target)[...] = 0 if source is None else view_of(whole, source).clone()

    def strided_windows(self, tensors: Sequence[Strided]) -> list[tuple[Strided, int]]:
        return [strided_window(tensors[tensor], cuts) for tensor, cuts in self.ports]

    def schedule(self, tensors: Sequence[Strided], device: Device) -> Schedule:
        views, offsets = zip(*self.strided_windows(tensors), strict=True)
        own = self.plain.schedule(views, device)
        starts = [(each.tensor, offset) for each, offset in zip(self.ports, offsets, strict=True)]
        schedule, inputs = in_wholes(own, starts, len(tensors)), len(self.input_names)
        launches = list(schedule.launches)
        for result, index in enumerate(self.first_outputs):
            dtype, row_axis = self.formula.outputs[index].dtype, 1 if self.formula.groups else -1
            launches += border_launches(inputs + result, tensors, dtype, row_axis, self.borders(result), device)
        return replace(schedule, launches=launches)

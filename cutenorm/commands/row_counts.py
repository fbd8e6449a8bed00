"""From a call at one size to the same call at every row count: it is planned at sizes that reach each tiling."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..formula.analysis import looked_up
from ..formula.definition import Formula
from ..formula.graph import Broadcast, operand, substituted
from ..formula.text import to_text
from ..ops.evaluation import Evaluation, allocation_for
from ..ops.operations import evaluation
from ..ops.windowed import WindowedEvaluation
from ..planning.axes import Strided
from ..planning.device import Recorder
from ..planning.launches import MOST_SHORT_ROWS
from ..planning.operation import Operation, Shape
from ..specs.tiling import ceil_div
from ..tuning import axis_size_samples, row_count_samples

# Along an axis of size 1, a call does not show which of its tensors would grow with the rows. Each guess is tried.
ALWAYS_GROW = {Broadcast.ELEMENT, Broadcast.ROW, Broadcast.INDEX}
GUESSES = (ALWAYS_GROW, ALWAYS_GROW | {Broadcast.TABLE}, ALWAYS_GROW | {Broadcast.TABLE, Broadcast.COLUMN})


def relaid(tensor: Strided, shape: Shape) -> Strided:
    """Returns a tensor of another shape, with its axes in the same order in memory and the same gaps between them."""
    old = list(tensor.strides)
    for axis in reversed(range(len(shape) - 1)):
        if tensor.shape[axis] == 1:  # Its stride may be anything.
            inner = range(axis + 1, axis + 2 if axis else len(shape))
            old[axis] = max(old[axis], *(old[at] * tensor.shape[at] for at in inner))
    strides, reach, new_reach = list(old), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: (old[axis], tensor.shape[axis] != 1, -axis)):
        if old[axis]:
            strides[axis] = new_reach + max(0, old[axis] - reach)
            reach, new_reach = old[axis] * tensor.shape[axis], strides[axis] * shape[axis]
    return tensor._replace(shape=tuple(shape), strides=tuple(strides))


def rows_of(full: Shape, sizes: dict[int, int]) -> int:
    return math.prod(sizes.get(axis, size) for axis, size in enumerate(full[:-1]))


class Resizer:
    """Gives the leading axes of one call other sizes."""

    def __init__(self, operation: Evaluation, tensors: Sequence[Strided]) -> None:
        self.operation, self.formula, self.tensors = operation, operation.formula, tensors
        self.fulls = operation.part_shapes([each.shape for each in tensors])
        self.full = self.fulls[0]
        # How each tensor broadcasts. None is an output whose shape follows from the rows'.
        self.kinds: list[Broadcast | None] = [each.broadcast for each in self.formula.operands]
        self.kinds += [None if each.spans is None else Broadcast.COLUMN for each in self.formula.outputs]

    def own_axis(self, index: int, axis: int) -> int | None:
        """Returns the axis of that tensor that lines up with this one of the rows."""
        rank = len(self.tensors[index].shape)
        if self.formula.groups:
            return 0 if rank > 1 else None
        is_looked_up = index < len(self.formula.operands) and self.formula.operands[index] in looked_up(self.formula)
        own = axis + rank - len(self.full)
        return own if 0 <= own < rank - 1 - is_looked_up else None

    def free_axes(self) -> list[int]:
        """Finds the leading axes whose sizes may change between calls.

        A model fixes its heads: the axis in which Q and K differ, or the last one that shares a table's rows.
        """
        if self.formula.groups:
            return [0]
        leading, tables = (
            range(len(self.full) - 1),
            [at for at, kind in enumerate(self.kinds) if kind is Broadcast.TABLE],
        )
        movers = tables and tables + [at for at, kind in enumerate(self.kinds) if kind is Broadcast.INDEX]

        def shares_tables(axis: int) -> bool:
            places = ((at, self.own_axis(at, axis)) for at in movers)
            return self.full[axis] > 1 and all(own is None or self.tensors[at].shape[own] == 1 for at, own in places)

        differing = [axis for axis in leading if self.full[axis] != self.fulls[-1][axis]]
        heads = differing or [axis for axis in leading[1:] if tables and shares_tables(axis)][-1:]
        free = [axis for axis in leading if axis not in heads]
        return free[:1] + free[1:][-2:]  # Three axes are enough to reach every tiling.

    def resized(self, sizes: dict[int, int], growing: dict[int, set[Broadcast]]) -> tuple[Strided, ...]:
        fulls = [[sizes.get(axis, size) for axis, size in enumerate(full)] for full in self.fulls]
        outputs, results = dict(enumerate(self.formula.outputs, len(self.formula.operands))), []
        for index, (tensor, kind) in enumerate(zip(self.tensors, self.kinds, strict=True)):
            shape = list(tensor.shape)
            if kind is None:
                shape = list(
                    allocation_for(outputs[index], self.formula, fulls[self.formula.part_index(outputs[index])]).shape
                )
            for axis, size in sizes.items() if kind else ():
                own = self.own_axis(index, axis)
                if own is not None and shape[own] == self.full[axis] and (shape[own] > 1 or kind in growing[axis]):
                    shape[own] = size
            results.append(relaid(tensor, shape))
        return tuple(results)

    def size_samples(self, axes: Sequence[int]) -> Iterator[dict[int, int]]:
        samples = axis_size_samples(math.prod(self.full[1:]) if self.formula.groups else self.full[-1])
        for chosen in itertools.product(*({self.full[axis], *samples} for axis in axes)):
            yield (sizes := dict(zip(axes, chosen, strict=True)))
            for full, axis in itertools.product(self.fulls if self.fulls[1:] else (), axes):
                # Q has many rows while K still has few.
                yield sizes | {axis: ceil_div(row_count_samples(full[-1])[-1], rows_of(full, sizes | {axis: 1}))}

    def calls(self) -> set[tuple[Strided, ...]]:
        axes = self.free_axes()
        guesses = list(itertools.product(*(GUESSES if self.full[axis] == 1 else GUESSES[:1] for axis in axes)))
        return {
            self.resized(sizes, dict(zip(axes, guess, strict=True)))
            for sizes in self.size_samples(axes)
            # Past that many rows, the general kernel serves.
            if self.formula.groups or max(rows_of(full, sizes) for full in self.fulls) <= MOST_SHORT_ROWS
            for guess in guesses
        }


def as_traced(operation: Evaluation, tensors: Sequence[Strided]) -> Evaluation:
    """A trace takes a parameter for rows where it has their shape, as a sample's scale does with one token a sample."""
    formula = operation.formula
    shapes = dict(zip(formula.operands, (each.shape for each in tensors), strict=False))
    rows = [shape for each, shape in shapes.items() if each.is_full_size]
    promoted = {
        each: operand(each.name, Broadcast.ELEMENT, str(each.dtype))
        for each, shape in shapes.items()
        if each.broadcast is Broadcast.COLUMN and shape in rows and not formula.is_gradient
    }
    if not promoted:
        return operation
    changed: Formula = formula.with_nodes(substituted((each.node for each in formula.outputs), promoted))
    changed = replace(changed, operands=tuple(promoted.get(each, each) for each in formula.operands))
    return evaluation(operation.request.dependent_launch, to_text(changed), operation.request.numbers)


def plan_every_row_count(operation: Operation, tensors: Sequence[Strided], recorder: Recorder) -> None:
    operation.schedule(tensors, recorder)
    if isinstance(operation, WindowedEvaluation):  # Its cuts are for the recorded sizes, and its windows for any.
        plan_every_row_count(operation.plain, [each for each, _ in operation.strided_windows(tensors)], recorder)
    elif isinstance(operation, Evaluation):  # A transpose has one general kernel for all sizes.
        for resized in Resizer(operation, tensors).calls():
            for each in {operation, as_traced(operation, resized)}:
                each.schedule(resized, recorder)

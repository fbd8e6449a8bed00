"""Plans for windows of tensors: a launch gets a window's own address, and further launches fill what is left."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import zip_longest

from ..formula.definition import Formula, Output
from ..formula.graph import Broadcast, literal, operand
from ..formula.windows import Cuts, window_shape
from ..specs.rows import VECTOR_BYTES
from .axes import Strided
from .device import Device
from .launches import Launch, Schedule, forward_schedule

Start = tuple[int, int]  # It holds a tensor's number, and a count of bytes into that tensor.


def strided_window(whole: Strided, cuts: Cuts) -> tuple[Strided, int]:
    """Returns a window, and the bytes from the tensor's start to its own."""
    offset = sum(cut.start * whole.strides[cut.axis] for cut in cuts) * whole.itemsize
    dropped = [len(whole.shape) + cut.axis for cut in cuts if cut.drops]
    strides = tuple(stride for axis, stride in enumerate(whole.strides) if axis not in dropped)
    misalignment = (whole.misalignment + offset) % VECTOR_BYTES
    return Strided(window_shape(whole.shape, cuts), strides, whole.itemsize, misalignment), offset


def in_wholes(schedule: Schedule, starts: Sequence[Start], first_workspace: int) -> Schedule:
    """Turns a schedule whose tensors are windows into one for the whole tensors."""
    starts = [*starts, *((first_workspace + index, 0) for index in range(len(schedule.workspaces)))]
    launches = []
    for each in schedule.launches:
        offsets = [starts[at][1] + own for at, own in zip_longest(each.tensors, each.offsets, fillvalue=0)]
        launches.append(replace(each, tensors=[starts[at][0] for at in each.tensors], offsets=offsets))
    return replace(schedule, launches=launches)


@cache
def filler(dtype: str, copies: bool) -> Formula:
    operands = (operand("edge", Broadcast.ELEMENT, dtype),) if copies else ()
    return Formula(operands, (), (Output("border", next(iter(operands), literal(0)), dtype),)).anonymous


def with_rows_along(tensor: Strided, axis: int) -> Strided:
    order = [*(each for each in range(len(tensor.shape)) if each != axis % len(tensor.shape)), axis]
    return tensor._replace(
        shape=tuple(tensor.shape[each] for each in order), strides=tuple(tensor.strides[each] for each in order)
    )


def border_launches(
    number: int,
    tensors: Sequence[Strided],
    dtype: str,
    row_axis: int,
    borders: Sequence[tuple[Cuts | None, Cuts]],
    device: Device,
) -> Iterator[Launch]:
    """Yields the launches for the (source, target) boxes of one tensor. A source has size 1 where it repeats.

    Two boxes of one shape, such as an image's left and right borders, share a launch.
    """
    by_shape = defaultdict(list)
    for source, target in borders:
        key = bool(source), *((cut.axis, cut.stop - cut.start) for cut in target)
        by_shape[key].append([strided_window(tensors[number], box) for box in (source, target) if box])
    for (copies, *_), alike in by_shape.items():
        for at in range(0, len(alike), 2):
            sides, rows = alike[at : at + 2], []
            for (view, offset), (_, other_offset) in zip(sides[0], sides[-1], strict=True):
                own = with_rows_along(view, row_axis)
                distance = (other_offset - offset) // view.itemsize
                rows.append(own._replace(shape=(len(sides), *own.shape), strides=(distance, *own.strides)))
            schedule = forward_schedule(filler(dtype, copies), rows, rows[-1].shape, {"signals_early": 1}, device)
            yield from in_wholes(schedule, [(number, offset) for _, offset in sides[0]], len(tensors)).launches

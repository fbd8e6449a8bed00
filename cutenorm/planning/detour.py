"""Column-major rows that are too wide for a tile in shared memory are transposed into a workspace, and out of one.

That moves the bytes three times, where reading them an element at a time would move sixteen times as many.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..cubins.bundle import BundleError
from ..formula.definition import Formula
from ..specs.rows import Role
from ..specs.tiling import ceil_div
from ..tuning.column_major import FEWEST_TILE_ROWS, is_too_wide
from .axes import MergedAxes, Strided, View
from .device import Device
from .launches import Launch, Schedule, forward_schedule, transpose_schedule, views_of
from .persistent_grid import backward_schedule


def matrices(view: View, shape: Sequence[int]) -> Strided | None:
    """Returns a column-major operand as (..., width, rows), or None for any other operand."""
    itemsize = view.operand.itemsize
    if view.operand.role is not Role.FULL_SIZE or view.column_stride in (0, itemsize):
        return None
    axes = MergedAxes.of(shape[:-1], [view])
    (*batch, rows), (*strides, innermost) = axes.sizes, axes.views[0].strides
    if innermost != itemsize or rows < FEWEST_TILE_ROWS:
        return None
    is_dense = (
        view.column_stride == rows * itemsize
        and strides in ([], [view.column_stride * shape[-1]])
        and not view.misalignment
    )
    if view.operand.written and not is_dense:
        return None
    in_elements = tuple(stride // itemsize for stride in (*strides, view.column_stride, itemsize))
    return Strided((*batch, shape[-1], rows), in_elements, itemsize, view.misalignment)


def dense_rows(view: View, shape: Sequence[int]) -> Strided:
    """Lays rows out densely, with the leading axes in the order that they have in the view."""
    strides, covered = [1] * len(shape), shape[-1]
    for axis in sorted(range(len(shape) - 2, -1, -1), key=lambda axis: view.strides[axis] or math.inf):
        strides[axis], covered = covered, covered * shape[axis]
    return Strided(tuple(shape), tuple(strides), view.operand.itemsize)


def row_schedule(
    formula: Formula, tensors: Sequence[Strided], shape: Sequence[int], values: Mapping[str, float], device: Device
) -> Schedule:
    """Plans a forward or a backward over rows, with any detours that it needs."""
    planner = backward_schedule if formula.is_gradient else forward_schedule
    views = views_of(formula, tensors, shape)
    found = {at: each for at, view in enumerate(views) if (each := matrices(view, shape))}
    itemsizes = [
        [each.itemsize for at, each in found.items() if views[at].operand.written == flag] for flag in (False, True)
    ]
    if not found or not is_too_wide(int(shape[-1]), max(map(sum, itemsizes)), device.target):
        return planner(formula, tensors, shape, values, device)
    numbers = {at: len(tensors) + index for index, at in enumerate(found)}
    before, after = list[Launch](), list[Launch]()
    try:
        for at, each in found.items():
            if views[at].operand.written:
                *batch, width, rows = each.shape
                source = Strided((*batch, rows, width), (*[rows * width] * len(batch), width, 1), each.itemsize)
                after += transpose_schedule(source, device).renumbered([numbers[at], at], 0).launches
            else:
                before += transpose_schedule(each, device).renumbered([at, numbers[at]], 0).launches
    except BundleError:  # A bundle's general kernel serves any strides.
        return planner(formula, tensors, shape, values, device)
    dense = [dense_rows(views[at], shape) if at in found else tensor for at, tensor in enumerate(tensors)]
    own = planner(formula, dense, shape, values, device)
    own = own.renumbered([numbers.get(at, at) for at in range(len(tensors))], len(tensors) + len(found))
    workspaces = [ceil_div(math.prod(shape) * each.itemsize, 4) for each in found.values()]
    return replace(own, launches=[*before, *own.launches, *after], workspaces=[*workspaces, *own.workspaces])

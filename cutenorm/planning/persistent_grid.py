"""The two launches of a backward pass: the persistent grid, its pace and workspace, and the finishing kernel."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from ..formula.definition import Formula
from ..specs.rows import Access, FinishSpec, Role
from ..specs.tiling import SCALAR_PITCH, Variant, ceil_div, finish_blocks, padded_width
from ..tuning.occupancy import limiting_shared_memory
from ..tuning.pace import least_nanoseconds
from .axes import MergedAxes, Strided, View
from .device import Device
from .launches import Launch, Schedule, Sum, norm_variant, views_of
from .symbolic import larger, smaller, unguarded

MANY_TENSORS = 5


def leading_sizes(tensor: Strided, rank: int) -> tuple[int, ...]:
    return ((1,) * (rank - len(tensor.shape)) + tensor.shape)[:-1]


def workspace_view(view: View, own: Sequence[int], shape: Sequence[int], segments: Sequence[int]) -> View:
    """Describes a sum's workspace as rows.

    The workspace is [the output's rows][the other segments][splits][a share]. Strides here count its last two.
    """
    order = sorted(segments, key=lambda axis: bool(own[axis] == 1))
    strides = [0] * len(own)
    for position, axis in enumerate(order):
        strides[axis] = math.prod(shape[later] for later in order[position + 1 :])
    return View(replace(view.operand, dtype="float32"), tuple(strides), 4)


def persistent_clusters(variant: Variant, device: Device) -> int:
    resident = device.resident_clusters(variant)
    return min(resident, variant.blocks_per_sm * device.multiprocessors // variant.cluster or resident)


def traffic(tensors: Sequence[Strided]) -> int:
    """Returns the fewest bytes that DRAM moves for the tensors. An expanded tensor counts once."""
    return sum(
        tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride)
        for tensor in tensors
    )


def backward_schedule(
    formula: Formula, tensors: Sequence[Strided], shape: Sequence[int], values: Mapping[str, float], device: Device
) -> Schedule:
    """Plans the persistent launch of a backward. `finished` adds the launch that its sums need."""
    views, width, inputs = views_of(formula, tensors, shape), int(shape[-1]), len(formula.operands)
    leading = [leading_sizes(tensor, len(shape)) for tensor in tensors]
    shared = [own for own, view in zip(leading, views, strict=True) if view.operand.role in (Role.PARAMETER, Role.SUM)]
    segments = [axis for axis in range(len(shape) - 1) if any(own[axis] != 1 for own in shared)]
    summed = [index for index, view in enumerate(views) if view.operand.role is Role.SUM]
    for index in summed:
        views[index] = workspace_view(views[index], leading[index], shape, segments)
    variant, tiling, axes = norm_variant(formula, width, MergedAxes.of(shape[:-1], views, segments), device)

    resident, tiles = persistent_clusters(variant, device), ceil_div(axes.rows, tiling.tile_rows)
    most_splits = larger(1, resident // axes.segments)
    splits, time = smaller(most_splits, tiles), 0.0
    if axes.segments <= resident:  # A later wave would have the DRAM to itself.
        many = axes.segment_axes > 0 or sum(view.operand.role is Role.FULL_SIZE for view in views) >= MANY_TENSORS
        time = least_nanoseconds(traffic(tensors[:inputs]), traffic(tensors[inputs:]), many, device.memory)
    values = {**axes.values(), **values, "tile_nanoseconds": time and time / tiles}

    addresses, workspaces, sums = list(range(len(tensors))), list[int](), list[Sum]()
    for index in summed:
        operand, rows = views[index].operand, math.prod(leading[index])
        is_wide = operand.access is not Access.SCALAR
        pitch, per_block = (padded_width(width, tiling), 1) if is_wide else (SCALAR_PITCH, tiling.block_rows)
        for axis in range(axes.segment_axes):
            values[f"{operand.name}_stride{axis}"] *= 4 * pitch * per_block * splits
        addresses[index] = len(tensors) + len(workspaces)
        # One size for every row count, so peak memory is predictable. Rows that are reread could make that gigabytes.
        workspaces.append(axes.segments * (most_splits if tiling.column_tiles == 1 else splits) * (pitch * per_block))
        count, dtype = axes.segments // rows * splits * per_block, formula.outputs[index - inputs].dtype
        sums.append(
            Sum(addresses[index], index, dtype, rows=rows, count=count, width=width if is_wide else 1, pitch=pitch)
        )
    # Where the segments leave some SMs idle, a launch that starts early would put two of its blocks on each of those.
    could_double = device.target.throttled and device.resident_clusters(variant) > resident
    leaves_idle = could_double and axes.segments * most_splits < resident
    shared_memory = limiting_shared_memory(tiling.blocks_per_sm, device.target) if leaves_idle else 0
    launch = Launch(variant, (axes.segments * tiling.cluster, splits), addresses, values, shared_memory)
    return Schedule([launch], workspaces, sums=sums)


def finished(schedule: Schedule, device: Device) -> Schedule:
    if not (sums := schedule.sums):
        return schedule
    values = {
        f"{name}{index}": getattr(each, name)
        for index, each in enumerate(sums)
        for name in ("rows", "count", "width", "pitch")
    }
    values |= {f"blocks{index}": unguarded(finish_blocks)(each.width, each.count) for index, each in enumerate(sums)}
    blocks = reduce(larger, (each.rows * values[f"blocks{index}"] for index, each in enumerate(sums)))
    variant = device.pick([Variant(FinishSpec(tuple(each.dtype for each in sums)), device.target)])
    launch = Launch(variant, (blocks, len(sums)), [at for each in sums for at in (each.workspace, each.output)], values)
    return replace(schedule, launches=[*schedule.launches, launch], sums=())

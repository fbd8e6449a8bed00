"""The two launches of a backward pass: the persistent grid, its pace and workspace, and the finishing kernel."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from ..spec import PARAMETERS, Access, FinishSpec, Formula, NormSpec
from ..tiling import (
    FINISH_COLUMNS,
    Variant,
    ceil_div,
    padded_width,
)
from ..tuning.pace import least_nanoseconds
from .device import Device
from .launches import PARAMETER_GRADIENTS, Launch, Schedule, norm_variant, views_of
from .layout import Layout, View, byte_span, dtype_name


def partials_view(name: str, gradient: Tensor, shape: Sequence[int], segments: Sequence[int]) -> View:
    """The workspace is [the gradient's rows][the other segments][splits][pitch]. Strides here count its last two."""
    own = [1] * (len(shape) + 1 - gradient.dim()) + list(gradient.shape[:-1])
    order = sorted(segments, key=lambda axis: own[axis] == 1)
    strides = [0] * len(shape)
    for position, axis in enumerate(order):
        strides[axis] = math.prod(shape[later] for later in order[position + 1 :])
    return View(name, "float32", tuple(strides), 4, written=True, access=Access.VECTOR)


def persistent_clusters(variant: Variant, device: Device) -> int:
    resident = device.resident_clusters(variant)
    return min(resident, variant.blocks_per_sm * device.multiprocessors // variant.cluster or resident)


def traffic(tensors: Mapping[str, Tensor]) -> int:
    """The fewest bytes that DRAM moves for them. An expanded tensor counts once."""
    return sum(min(byte_span(tensor), tensor.numel() * tensor.element_size()) for tensor in tensors.values())


def backward_schedule(
    read: Mapping[str, Tensor],
    written: Mapping[str, Tensor],
    formula: Formula,
    numbers: Mapping[str, float],
    device: Device,
) -> Schedule:
    *shape, width = read["x"].shape
    gradients = {name: written[name] for name in PARAMETER_GRADIENTS if name in written}
    parameters = [*(read[name] for name in PARAMETERS if name in read), *gradients.values()]
    segments = [
        axis
        for axis in range(len(shape))
        if any(tensor.dim() + axis > len(shape) and tensor.shape[axis - len(shape) - 1] > 1 for tensor in parameters)
    ]
    views = views_of(read, {name: tensor for name, tensor in written.items() if name not in gradients})
    views += [partials_view(name, gradient, shape, segments) for name, gradient in gradients.items()]
    base = NormSpec("backward", width, dtype_name(read["x"].dtype), formula, ())
    variant, tiling, layout = norm_variant(base, Layout.merged(shape, views, segments), device)

    resident, tiles = persistent_clusters(variant, device), ceil_div(layout.rows, tiling.tile_rows)
    most_splits = max(1, resident // layout.segments)
    splits, pitch = min(most_splits, tiles), padded_width(width, tiling)
    one_wave = layout.segments <= resident  # a later wave would start its timetable afresh, with the DRAM to itself
    many_streams = layout.segments > 1 or "gate" in read
    time = least_nanoseconds(traffic(read), traffic(written), many_streams, device.memory) if one_wave else 0.0
    values = {**layout.values(), **numbers, "tile_nanoseconds": time / tiles}
    for name in gradients:
        for axis in range(layout.segment_axes):
            values[f"{name}_stride{axis}"] *= 4 * splits * pitch
    tensors = [f"{view.name}_partials" if view.name in gradients else view.name for view in layout.views]
    launches = [Launch(variant, (layout.segments * tiling.cluster, splits), tensors, values)]
    if gradients:
        launches.append(finish_launch(gradients, layout.segments * splits, pitch, device))
    # One size for every row count, so peak memory is predictable. Streamed rows could make that gigabytes.
    workspace = layout.segments * (most_splits if tiling.rounds == 1 else splits) * pitch
    return Schedule(launches, {f"{name}_partials": workspace for name in gradients})


def finish_launch(gradients: Mapping[str, Tensor], partial_rows: int, pitch: int, device: Device) -> Launch:
    spec = FinishSpec(tuple(dtype_name(gradient.dtype) for gradient in gradients.values()))
    width = next(iter(gradients.values())).shape[-1]
    rows = [gradient.numel() // width for gradient in gradients.values()]
    values = {"width": width, "pitch": pitch}
    for index, count in enumerate(rows):
        values |= {f"rows{index}": count, f"count{index}": partial_rows // count}
    grid = (max(rows) * ceil_div(width, FINISH_COLUMNS), len(rows))
    tensors = [tensor for name in gradients for tensor in (f"{name}_partials", name)]
    return Launch(device.pick([Variant(spec, device.target)]), grid, tensors, values)

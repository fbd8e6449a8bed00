"""The launches that a forward, a backward or a transpose takes, worked out from its tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from .. import tuning
from ..spec import PARAMETERS, VECTOR_BYTES, Access, FinishSpec, Formula, NormSpec, TransposeSpec
from ..tiling import (
    FINISH_COLUMNS,
    Tiling,
    Variant,
    ceil_div,
    chunk_elements,
    padded_width,
    transpose_lead,
    transpose_side,
)
from ..tuning.occupancy import block_limit, limiting_shared_memory
from ..tuning.pace import least_nanoseconds
from .device import Device
from .layout import Layout, View, byte_span, dtype_name

# The variant that stands in for all others in a bundle takes any strides over this many leading axes.
GENERAL_AXES = 4
MOST_SHORT_ROWS = 2**30  # kernels count some way past the last row
PARAMETER_GRADIENTS = ("dweight", "dbias")


@dataclass(frozen=True)
class Launch:
    variant: Variant
    grid: tuple[int, int]
    tensors: Sequence[str]  # whose addresses are the first parameters
    values: Mapping[str, float]  # the other parameters
    shared_memory: int = 0  # where a block is to get more than it needs


@dataclass(frozen=True)
class Schedule:
    launches: Sequence[Launch]
    workspaces: Mapping[str, int] = field(default_factory=dict)  # fp32 elements, by name
    dependent_launch: bool | None = True  # None: where it pays


def norm_variant(base: NormSpec, layout: Layout, device: Device) -> tuple[Variant, Tiling, Layout]:
    """Picks among the exact variant, one that needs less shared memory, and the general one."""
    few_rows = tuning.has_few_rows(layout.rows, base.width)
    static_scale = base.formula.scaling in ("number", "tensor")

    def candidate(layout: Layout, accesses: Sequence[Access], general: bool) -> Variant:
        operands = []
        for view, access in zip(layout.views, accesses, strict=True):
            shared = view.name in PARAMETERS and (base.kernel == "backward" or not general)
            shared |= view.name in PARAMETER_GRADIENTS or (view.name == "scale" and static_scale)
            operands.append(layout.operand(view, access, shared))
        spec = replace(base, operands=tuple(operands), axes=len(layout.sizes), segment_axes=layout.segment_axes)
        spec = replace(spec, long_indices=general or layout.rows > MOST_SHORT_ROWS)
        return Variant(spec, device.target, tuning.tiling_for(spec, device.target, few_rows and not general))

    exact = [layout.access(view, base.width, chunk_elements(base.row_dtype)) for view in layout.views]
    frugal = [Access.STRIDED if access in (Access.TRANSPOSED, Access.SHIFTED) else access for access in exact]
    fastest = candidate(layout, exact, False)
    fastest = fastest if fastest.tiling else candidate(layout, frugal, False)
    padded = layout.padded(GENERAL_AXES)
    variant = device.pick([fastest, candidate(padded, [view.access or Access.STRIDED for view in layout.views], True)])
    assert variant.tiling is not None
    return variant, variant.tiling, layout if variant == fastest else padded


def views_of(read: Mapping[str, Tensor], written: Mapping[str, Tensor], scaling: str | None = None) -> list[View]:
    fixed = {
        "mean": Access.SCALAR,
        "rstd": Access.SCALAR,
        "scale": Access.STRIDED if scaling == "block" else Access.SCALAR,
    }
    x, views = read["x"], []
    for name, tensor in {**read, **written}.items():
        if name == "scale" and name in read:
            tensor = tensor.view(())
        views.append(View.of(name, tensor, x.dim(), name in written, fixed.get(name)))
    return views


def forward_schedule(
    read: Mapping[str, Tensor],
    written: Mapping[str, Tensor],
    formula: Formula,
    numbers: Mapping[str, float],
    device: Device,
) -> Schedule:
    x = read["x"]
    base = NormSpec("forward", x.shape[-1], dtype_name(written.get("sum", x).dtype), formula, ())
    layout = Layout.merged(x.shape[:-1], views_of(read, written, formula.scaling))
    variant, tiling, layout = norm_variant(base, layout, device)
    blocks = ceil_div(layout.rows, tiling.tile_rows) * tiling.cluster
    fitting = ceil_div(device.resident_clusters(variant) * tiling.cluster, device.multiprocessors)
    limit = block_limit(tiling, blocks, fitting, device.multiprocessors) if device.target.throttled else fitting
    shared_memory = limiting_shared_memory(limit, device.target) if limit < fitting else 0
    values = {**layout.values(), **numbers, "first_wave": device.resident_clusters(variant, shared_memory)}
    launch = Launch(variant, (blocks, 1), [view.name for view in layout.views], values, shared_memory)
    return Schedule([launch], dependent_launch=None if tuning.has_few_rows(layout.rows, base.width) else True)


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


def transpose_schedule(x: Tensor, device: Device) -> Schedule:
    """The target, named "y", is contiguous."""
    *batch, height, width = x.shape
    view, size = View.of("x", x, x.dim()), x.element_size()
    row_stride = view.strides[-1]
    layout = Layout.merged(batch, [replace(view, strides=view.strides[:-1])], reorder=False)
    aligned = view.step == size and view.is_aligned(VECTOR_BYTES, *view.strides, height * size, width * size)
    fastest = Variant(TransposeSpec(size, aligned, len(layout.sizes)), device.target)
    padded = layout.padded(GENERAL_AXES)
    variant = device.pick([fastest, Variant(TransposeSpec(size, False, len(padded.sizes)), device.target)])
    assert isinstance(variant.spec, TransposeSpec)
    layout, side = layout if variant == fastest else padded, transpose_side(variant.spec)
    values = {**layout.values(), "height": height, "width": width, "row_stride": row_stride}
    tiles = ceil_div(height + transpose_lead(variant.spec), side) * ceil_div(width, side)
    return Schedule([Launch(variant, (layout.rows * tiles, 1), ["x", "y"], values)])

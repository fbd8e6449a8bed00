"""From a call's tensors to its variant, and to the one launch that a forward or a transpose takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from .. import tuning
from ..spec import PARAMETERS, VECTOR_BYTES, Access, Formula, NormSpec, TransposeSpec
from ..tiling import (
    Tiling,
    Variant,
    ceil_div,
    chunk_elements,
    transpose_lead,
    transpose_side,
)
from ..tuning.occupancy import block_limit, limiting_shared_memory
from .device import Device
from .layout import Layout, View, dtype_name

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

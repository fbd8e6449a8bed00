"""From a call's tensors to its variant, and to the one launch that a forward or a transpose takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from .. import tuning
from ..formula.analysis import looked_up, pairings, row_dtype
from ..formula.definition import Formula
from ..formula.dtypes import FP4
from ..formula.graph import Broadcast
from ..formula.text import to_text
from ..specs.rows import VECTOR_BYTES, Access, NormSpec, Operand, Role, TransposeSpec
from ..specs.tiling import ForwardTiling, Tiling, Variant, ceil_div, transpose_lead, transpose_side, vector_size_of
from ..tuning.counts import row_bytes
from ..tuning.occupancy import block_limit, is_plain_after_gemms, limiting_shared_memory
from .axes import MergedAxes, Strided, View
from .device import Device

# The variant that stands in for all others in a bundle takes any strides over this many leading axes.
GENERAL_AXES = 4
MOST_SHORT_ROWS = 2**30  # Kernels count some way past the last row.
MAX_GRID = 2**31 - 1
ROTATED_BYTES, FEWEST_ROTATING_BLOCKS = 64 * 1024, 4  # These are on one SM at a time.


@dataclass(frozen=True)
class Launch:
    variant: Variant
    grid: tuple[int, int]
    # Whose addresses are the first parameters: counted through the inputs, the outputs and the workspaces.
    tensors: Sequence[int]
    values: Mapping[str, float]  # the other parameters
    shared_memory: int = 0  # It is set where a block is to get more than it needs.
    offsets: Sequence[int] = ()  # If there are any, each address is that many bytes into its tensor.
    # In a CUDA graph, it drops its prefetches and its limit on blocks unless it follows a launch of ours.
    is_plain_after_gemms: bool = False

    def __post_init__(self) -> None:
        if self.grid[0] > MAX_GRID:
            raise ValueError(f"there are too many rows: they need {self.grid[0]} thread blocks, of at most {MAX_GRID}")
        if self.shared_memory > (target := self.variant.target).shared_memory:
            raise ValueError(f"the formula reads too many tensors for the shared memory of {target.arch}")


@dataclass(frozen=True)
class Sum:
    """An output that the finishing kernel adds up."""

    workspace: int  # This tensor of the launch holds its partial rows.
    output: int
    dtype: str
    rows: int
    count: int  # Each row of the sum has this many partial rows.
    width: int
    pitch: int  # Partial rows are this many floats apart.


@dataclass(frozen=True)
class Schedule:
    launches: Sequence[Launch]
    workspaces: Sequence[int] = ()  # These are their sizes, in floats.
    dependent_launch: bool | None = True  # None means only where it pays.
    sums: Sequence[Sum] = ()  # No launch adds these up yet.

    def renumbered(self, tensors: Sequence[int], first_workspace: int) -> "Schedule":
        """Returns the schedule as a piece of a larger one, which gives its tensors and workspaces other numbers."""
        numbers = [*tensors, *range(first_workspace, first_workspace + len(self.workspaces))]
        launches = [replace(each, tensors=[numbers[index] for index in each.tensors]) for each in self.launches]
        sums = [replace(each, workspace=numbers[each.workspace], output=numbers[each.output]) for each in self.sums]
        return replace(self, launches=launches, sums=sums)


def views_of(formula: Formula, tensors: Sequence[Strided], shape: Sequence[int]) -> list[View]:
    """Describes each of a formula's tensors as rows.

    A parameter or a sum that has an element for each of several rows is read in full, like the rows themselves.
    """
    several_rows = any(size != 1 for size in shape[:-1])

    def spans_all_rows(tensor: Strided) -> bool:
        own = (1,) * (len(shape) - len(tensor.shape)) + tensor.shape
        return several_rows and all(mine != 1 or size == 1 for mine, size in zip(own[:-1], shape, strict=False))

    operands = []
    for each, tensor in zip(formula.operands, tensors, strict=False):
        role = Role.FULL_SIZE if each.is_full_size or spans_all_rows(tensor) else Role.PARAMETER
        varies = role is Role.PARAMETER and pairings(formula) and any(size != 1 for size in tensor.shape[:-1])
        role = Role.TABLE if each.broadcast in (Broadcast.TABLE, Broadcast.INDEX) or varies else role
        access = Access.STRIDED if each.is_wide else Access.SCALAR
        role = Role.SIDE if each.broadcast is Broadcast.ROW else role
        operands.append(Operand(each.name, str(each.dtype), role, access, looked_up=each in looked_up(formula)))
    views = [View.of(operand, tensor, len(shape)) for operand, tensor in zip(operands, tensors, strict=False)]
    for output, tensor in zip(formula.outputs, tensors[len(operands) :], strict=True):
        role = Role.PACKED if output.dtype == FP4 else Role.FULL_SIZE if output.extent == "element" else Role.SIDE
        access = Access.STRIDED if output.extent in ("element", "block") else Access.SCALAR
        if output.spans is not None and not spans_all_rows(tensor):
            role = Role.SUM
        operand = Operand(output.name, output.dtype, role, access, written=True)
        if output.swizzled is None:
            views.append(View.of(operand, tensor, len(shape)))
        else:
            views.append(View.swizzled(replace(operand, access=Access.SWIZZLED), shape[:-1], output.swizzled))
    return views


def norm_variant(formula: Formula, width: int, axes: MergedAxes, device: Device) -> tuple[Variant, Tiling, MergedAxes]:
    """Picks among the exact variant, one that needs less shared memory, and the general one."""
    backward = formula.is_gradient
    base = NormSpec(to_text(formula), (), "backward" if backward else "forward", width, row_dtype(formula))
    few_rows = (
        tuning.has_short_segments(axes.segments, axes.rows, width)
        if backward
        else tuning.has_few_rows(axes.rows, width)
    )
    single = {output.name for output in formula.outputs if output.extent == "one"}
    columns = {each.name for each in formula.operands if each.broadcast is Broadcast.COLUMN}

    def candidate(axes: MergedAxes, accesses: Sequence[Access], general: bool) -> Variant:
        operands = []
        for view, access in zip(axes.views, accesses, strict=True):
            name, role = view.operand.name, view.operand.role
            shared = role is Role.SUM or name in single or (role is Role.PARAMETER and (backward or not general))
            operand = axes.operand(view, access, shared or (role is Role.TABLE and not general))
            operands.append(
                replace(operand, role=Role.PARAMETER) if general and not backward and name in columns else operand
            )
        spec = replace(base, operands=tuple(operands), axes=len(axes.sizes), segment_axes=axes.segment_axes)
        spec = replace(spec, long_indices=general or bool(axes.rows > MOST_SHORT_ROWS))
        return Variant(spec, device.target, tuning.tiling_for(spec, device.target, few_rows and not general))

    exact = [axes.fastest_access(view, width, vector_size_of(base.row_dtype)) for view in axes.views]
    frugal = [Access.STRIDED if access in (Access.COLUMN_MAJOR, Access.SHIFTED) else access for access in exact]
    fastest = candidate(axes, exact, False)
    fastest = fastest if fastest.tiling else candidate(axes, frugal, False)
    padded = axes.padded(GENERAL_AXES)
    variant = device.pick([fastest, candidate(padded, [view.operand.access for view in axes.views], True)])
    assert variant.tiling is not None
    return variant, variant.tiling, axes if variant == fastest else padded


def rotation_limit(spec: NormSpec, tiling: ForwardTiling) -> int | None:
    """Returns the most blocks that may share an SM where a formula rotates many rows, and has no norm.

    It waits for no reduction, and so has too many reads in flight. The limit took Llama's from 1.06 of a copy to 1.03.
    """
    if spec.rounds or not pairings(spec.formula) or not tiling.stages:
        return None
    return max(FEWEST_ROTATING_BLOCKS, ROTATED_BYTES // (row_bytes(spec) * tiling.tile_rows))


def forward_schedule(
    formula: Formula, tensors: Sequence[Strided], shape: Sequence[int], values: Mapping[str, float], device: Device
) -> Schedule:
    """Plans the launch of a forward.

    `tensors` are the formula's operands and outputs, `shape` that of its elements, and `values` its numbers.
    """
    axes = MergedAxes.of(shape[:-1], views_of(formula, tensors, shape))
    variant, tiling, axes = norm_variant(formula, int(shape[-1]), axes, device)
    blocks = ceil_div(axes.rows, tiling.tile_rows) * tiling.cluster
    limit = fitting = ceil_div(device.resident_clusters(variant) * tiling.cluster, device.multiprocessors)
    assert isinstance(tiling, ForwardTiling) and isinstance(variant.spec, NormSpec)
    if device.target.throttled:
        limit = int(block_limit(tiling, blocks, fitting, device.multiprocessors))
        limit = min(limit, rotation_limit(variant.spec, tiling) or limit)
    shared_memory = limiting_shared_memory(limit, device.target) if limit < fitting else 0
    values = {
        **axes.values(),
        **values,
        "first_wave": device.resident_clusters(variant, shared_memory),
        "prefetches": 1,
    }
    is_plain = is_plain_after_gemms(tiling, axes.rows, int(shape[-1]))
    launch = Launch(variant, (blocks, 1), range(len(tensors)), values, shared_memory, is_plain_after_gemms=is_plain)
    return Schedule([launch], dependent_launch=None if tuning.has_few_rows(axes.rows, int(shape[-1])) else True)


def backwards_if_it_only_reduces(launch: Launch) -> Launch:
    """Lets a launch that stores only statistics walk its outermost axis from the end.

    It then leaves the first rows in the L2 cache, where the launch that uses the statistics starts.
    """
    spec = launch.variant.spec
    if not isinstance(spec, NormSpec) or spec.kernel != "forward":
        return launch
    is_aligned = all(each.access in (Access.VECTOR, Access.SCALAR) for each in spec.operands)
    if not is_aligned or any(each.extent != "row" for each in spec.formula.outputs):
        return launch
    strides = {
        f"{each.name}_stride0": launch.values[f"{each.name}_stride0"] if each.axes else 0 for each in spec.operands
    }
    offsets = [cast(int, (launch.values["size0"] - 1) * stride) for stride in strides.values()]
    return replace(launch, values={**launch.values, **{name: -each for name, each in strides.items()}}, offsets=offsets)


def transpose_schedule(x: Strided, device: Device) -> Schedule:
    """Plans the transpose of x into a contiguous target."""
    *batch, height, width = x.shape
    view, size = View.of(Operand("x", "int8", Role.FULL_SIZE, Access.STRIDED), x, len(x.shape)), x.itemsize
    row_stride = view.strides[-1]
    axes = MergedAxes.of(batch, [replace(view, strides=view.strides[:-1])], reorder=False)
    aligned = bool(view.column_stride == size) and view.is_aligned(
        VECTOR_BYTES, *view.strides, height * size, width * size
    )
    fastest = Variant(TransposeSpec(size, aligned, len(axes.sizes)), device.target)
    padded = axes.padded(GENERAL_AXES)
    variant = device.pick([fastest, Variant(TransposeSpec(size, False, len(padded.sizes)), device.target)])
    assert isinstance(variant.spec, TransposeSpec)
    axes, side = axes if variant == fastest else padded, transpose_side(variant.spec)
    values = {**axes.values(), "height": height, "width": width, "row_stride": row_stride}
    tiles = ceil_div(height + transpose_lead(variant.spec), side) * ceil_div(width, side)
    return Schedule([Launch(variant, (axes.rows * tiles, 1), [0, 1], values)])

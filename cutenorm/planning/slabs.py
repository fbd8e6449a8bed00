"""The launches of GroupNorm's slab kernel: one if a cluster can hold a slab, or else one for each pass."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from ..formula.analysis import reduction_rounds
from ..formula.definition import Formula
from ..formula.steps import STEPS
from ..formula.text import to_text
from ..specs.groups import SHORTENED_RUN, GroupSpec, ShortenSpec, SlabTiling, state_pitch
from ..specs.rows import VECTOR_BYTES, Access, Role
from ..specs.tiling import Variant, ceil_div, sum_pitch
from ..tuning import groups as group_tuning
from ..tuning.groups import Sample
from ..tuning.occupancy import limiting_shared_memory
from .axes import MergedAxes, Strided, View
from .device import Device
from .images import Images
from .launches import MOST_SHORT_ROWS, Launch, Schedule, Sum


def full_size_access(view: View, sample_stride: int, axes: MergedAxes, sample: Sample, tiling: SlabTiling) -> Access:
    itemsize, size, (*outer, innermost) = view.operand.itemsize, tiling.vector_size, view.strides
    if tiling.has_edges:
        is_dense = innermost == itemsize and view.column_stride == sample.pixels * itemsize
        has_vectors = is_dense and view.is_aligned(min(size * itemsize, VECTOR_BYTES), sample_stride)
        return Access.VECTOR if has_vectors else Access.STRIDED
    if tiling.vectors_along == "channels":
        whole = tiling.channels % size == 0 and (tiling.channels >= sample.group_size or sample.group_size % size == 0)
        dense, others = whole and view.column_stride == itemsize, innermost
    else:
        dense, others = innermost == itemsize and axes.sizes[-1] % size == 0, view.column_stride
    aligned = dense and view.is_aligned(min(size * itemsize, VECTOR_BYTES), sample_stride, others, *outer)
    can_shift = dense and view.operand.written and tiling.vectors_along == "pixels" and size * itemsize == VECTOR_BYTES
    return Access.VECTOR if aligned else Access.SHIFTED if can_shift else Access.STRIDED


def slab_schedule(images: Images, values: Mapping[str, float], device: Device) -> Schedule:
    formula, operands, axes = images.formula, images.operands, images.axes
    samples, channels = images.samples, images.channels
    read = [view.operand for view in axes.views if not view.operand.written]
    sample = Sample(
        channels,
        formula.groups or 1,
        axes.rows,
        read[0].dtype,
        images.channels_last,
        element_bytes=sum(each.itemsize for each in read),
        inputs=len(read),
        parameters=sum(each.role is Role.PARAMETER for each in operands),
        is_gradient=formula.is_gradient,
        rounds=any(each.op == "round" and each.is_wide for each in formula.nodes),
        steps=sum(each.is_wide for each in formula.nodes if each.inputs),
        is_flat=len(axes.sizes) == 1,
        is_tuned=device.target.is_tuned,
    )

    def spec_for(tiling: SlabTiling, passes: Sequence[int]) -> GroupSpec:
        placed, tiling = list(operands), group_tuning.for_batch(tiling, sample, samples)
        for at, view in images.views.items():
            access = full_size_access(view, images.strides[at][0], axes, sample, tiling)
            placed[at] = replace(operands[at], access=access, axes=len(axes.sizes))
        is_long = bool(sample.pixels > MOST_SHORT_ROWS)
        pixel = channels if tiling.vectors_along == "channels" else 1
        vectors = [view for at, view in images.views.items() if placed[at].access is Access.VECTOR]
        dense = all(view.strides == (pixel * view.operand.itemsize,) for view in vectors)
        spec = GroupSpec(to_text(formula), tuple(placed), channels, tiling, tuple(passes), dense)
        return replace(spec, axes=len(axes.sizes), long_indices=is_long)

    per_column = 1 / (sample.group_size * sample.pixels)
    values = {**values, **images.values(), "pixels": sample.pixels, "per_column": per_column}
    passes, tiling = range(len(reduction_rounds(formula)) + 1), group_tuning.on_chip_tiling(sample, device.target)
    schedule = tiling and len(passes) > 1 and on_chip(spec_for(tiling, passes), sample, samples, values, device)
    if not schedule:
        for tiling in group_tuning.spread_tilings(sample, device.target):
            specs = [spec_for(tiling, [number]) for number in passes]
            if all(each.spread_bytes <= device.target.shared_memory for each in specs):
                break
        schedule = spread(specs, sample, samples, values, device)
    return with_sums(schedule, formula, images.tensors, samples, channels)


def on_chip(
    spec: GroupSpec, sample: Sample, samples: int, values: Mapping[str, float], device: Device
) -> Schedule | None:
    """Plans the one launch for slabs that fit on the chip. Each block of a cluster takes one run of the pixels."""
    tiling = spec.tiling
    steps = ceil_div(tiling.covered(sample.pixels), tiling.cluster * tiling.step_pixels)
    needed = spec.shared_bytes + steps * spec.buffer_bytes
    if needed > device.target.shared_memory:
        return None
    span, iteration = steps * tiling.step_pixels, tiling.batch * tiling.step_pixels
    own = {"splits": tiling.cluster, "iterations": ceil_div(steps, tiling.batch), "read_length": 0, "written_length": 0}
    own |= {"split_pixels": span, "span": span, "iteration_pixels": iteration}
    variant = device.pick([Variant(spec, device.target)])
    grid = (samples * spec.slabs * tiling.cluster, 1)
    return Schedule([Launch(variant, grid, range(len(spec.operands)), {**values, **own}, needed)])


def spread(
    specs: Sequence[GroupSpec], sample: Sample, samples: int, values: Mapping[str, float], device: Device
) -> Schedule:
    """Plans a launch for each pass.

    A slab's blocks take turns at its pixels, so that all of them move through memory together.
    """
    spec, tiling = specs[0], specs[0].tiling
    run, splits = tiling.batch * tiling.step_pixels, group_tuning.splits_of(sample, tiling, spec.slabs)
    length, lists = splits * spec.parts, samples * spec.groups
    runs = ceil_div(length, SHORTENED_RUN) if length * spec.slab_groups > group_tuning.MOST_STATES else 0
    span = tiling.covered(sample.pixels)
    own = {"splits": splits, "iterations": ceil_div(span, splits * run), "span": span}
    own |= {
        "split_pixels": run,
        "iteration_pixels": splits * run,
        "written_length": length,
        "read_length": runs or length,
    }
    launches, workspaces, earlier = [], list[int](), list[int]()
    blocks = samples * spec.slabs * splits
    limit = group_tuning.block_limit(tiling, blocks, device.multiprocessors, is_last_stage=not spec.rounds)
    is_limited = limit and sample.is_gradient and device.target.throttled
    least = limiting_shared_memory(limit, device.target) if is_limited else 0

    def workspace(size: int) -> int:
        workspaces.append(size)
        return len(spec.operands) + len(workspaces) - 1

    for each in specs:
        reductions = each.reductions_of(each.passes[0])
        written = [workspace(lists * length * state_pitch(reductions))] if reductions else []
        shared_memory = max(least, each.spread_bytes)
        tensors = [*range(len(spec.operands)), *earlier, *written]
        # A last pass that only stores statistics visits no pixel, and needs one block for each slab.
        reads = reductions or any(output.extent == "element" for output in each.outputs_of(each.passes[0]))
        given = {**values, **own, **({} if reads else {"iterations": 0, "splits": 1})}
        grid = (blocks if reads else samples * spec.slabs, 1)
        launches.append(Launch(device.pick([Variant(each, device.target)]), grid, tensors, given, shared_memory))
        if written and runs:
            shorten = ShortenSpec(STEPS[reductions[0].op].merge == "moments", state_pitch(reductions))
            written.append(workspace(lists * runs * shorten.pitch))
            variant = device.pick([Variant(shorten, device.target)])
            launches.append(Launch(variant, (lists * runs, 1), written, {"length": length, "runs": runs}))
        earlier += written[-1:]
    return Schedule(launches, workspaces)


def with_sums(
    schedule: Schedule, formula: Formula, tensors: Sequence[Strided], samples: int, channels: int
) -> Schedule:
    """Adds the finishing kernel to a schedule that has sums over pixels.

    In place of a sum over pixels, the launches get a workspace with a partial row for each sample and split.
    """
    workspaces, sums, pitch = list(schedule.workspaces), [], sum_pitch(channels)
    partial_rows = samples * cast(int, schedule.launches[0].values["splits"])
    for at, output in enumerate(formula.outputs, len(formula.operands)):
        if output.spans is not None:
            rows = math.prod(tensors[at].shape) // channels
            workspace, count = len(tensors) + len(workspaces), partial_rows // rows
            sums.append(Sum(workspace, at, output.dtype, rows=rows, count=count, width=channels, pitch=pitch))
            workspaces.append(partial_rows * pitch)
    moved = {each.output: each.workspace for each in sums}
    launches = [replace(each, tensors=[moved.get(at, at) for at in each.tensors]) for each in schedule.launches]
    return Schedule(launches, workspaces, sums=sums)

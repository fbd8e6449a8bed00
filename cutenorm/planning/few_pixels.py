"""Picks among GroupNorm's kernels by the number of pixels, and plans those for small images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..formula.definition import Formula
from ..formula.text import to_text
from ..specs.groups import FewPixelsSpec
from ..specs.rows import VECTOR_BYTES, Access, Operand, Role
from ..specs.tiling import Tiling, Variant, ceil_div, few_pixels_bytes, sum_pitch
from ..tuning.few_pixels import few_pixels_tiling, with_ring
from .axes import Strided, View
from .detour import row_schedule
from .device import Device
from .groups import Images, operands_of, slab_schedule
from .launches import Launch, Schedule, Sum
from .symbolic import larger

NARROWEST_ROW = 32  # A group of one pixel and this many channels is long enough for the row kernels.


def group_schedule(
    formula: Formula, tensors: Sequence[Strided], shape: Sequence[int], values: Mapping[str, float], device: Device
) -> Schedule:
    images = Images.of(formula, tensors, shape)
    tiling = few_pixels_tiling(images.group_size, images.pixels, images.channels_last and bool(images.pixels > 1))
    if images.pixels == 1 and (images.group_size >= NARROWEST_ROW or not tiling):
        rows = images.samples, formula.groups or 1, images.group_size
        return row_schedule(replace(formula, groups=None), as_rows(formula, tensors, rows), rows, values, device)
    return few_pixels_schedule(images, tiling, values, device) if tiling else slab_schedule(images, values, device)


def as_rows(formula: Formula, tensors: Sequence[Strided], rows: Sequence[int]) -> list[Strided]:
    """Restates the tensors of a GroupNorm of one pixel as those of a row norm of (N, groups, channels in a group)."""

    def in_groups(operand: Operand, tensor: Strided) -> Strided:
        samples, stride = (1, 0) if len(tensor.shape) == 1 else (tensor.shape[0], tensor.strides[0])
        inner = tensor.strides[min(1, len(tensor.shape) - 1)]
        size = 1 if operand.role is Role.SIDE else rows[-1]
        return tensor._replace(shape=(samples, rows[1], size), strides=(stride, inner * size, inner))

    return [*map(in_groups, operands_of(formula), tensors)]


def placed(view: View, sample_stride: int, images: Images, tiling: Tiling) -> Operand:
    """Returns a full-size operand with the widest access that its strides allow."""
    itemsize, sizes = view.operand.itemsize, images.axes.sizes
    sample_bytes = images.channels * images.pixels * itemsize

    def has_strides(channel: int, pixel: int) -> bool:
        wanted = [channel, *(math.prod(sizes[axis + 1 :]) * pixel for axis in range(len(sizes)))]
        own = zip((images.channels, *sizes), (view.column_stride, *view.strides), wanted, strict=True)
        return all(size == 1 or stride == each * itemsize for size, stride, each in own)

    is_contiguous = has_strides(images.pixels, 1) and (images.samples == 1 or sample_stride == sample_bytes)
    if is_contiguous and view.is_aligned(VECTOR_BYTES, sample_bytes):
        return replace(view.operand, access=Access.VECTOR)
    if not has_strides(1, images.channels):
        return replace(view.operand, axes=len(sizes))
    held = tiling.vector_size // int(images.pixels) * itemsize
    fitting = (size for size in (16, 8, 4) if held % size == 0 and view.is_aligned(size, sample_stride))
    return replace(view.operand, access=Access.COLUMN_MAJOR, run=next(fitting, itemsize) // itemsize)


def few_pixels_schedule(images: Images, tiling: Tiling, values: Mapping[str, float], device: Device) -> Schedule:
    """Plans a persistent launch whose threads cover some samples at once, and then go on to the next ones."""
    per_sample = tuple(
        operand.name
        for operand, strides in zip(images.operands, images.strides, strict=True)
        if operand.role in (Role.PARAMETER, Role.SUM) and strides[0] != 0
    )
    sizes, operands = tuple(map(int, images.axes.sizes)), images.operands
    fastest = {at: placed(view, images.strides[at][0], images, tiling) for at, view in images.views.items()}
    frugal = {at: replace(operands[at], axes=len(sizes)) for at in fastest}  # They need no shared memory.
    for full_size in (fastest, frugal):
        own_operands = tuple(full_size.get(at, each) for at, each in enumerate(operands))
        spec = FewPixelsSpec(to_text(images.formula), own_operands, images.channels, sizes, per_sample)
        if few_pixels_bytes(spec, ringed := with_ring(tiling, own_operands)) <= device.target.shared_memory:
            break
    variant, sample_threads = device.pick([Variant(spec, device.target, ringed)]), spec.groups * tiling.threads_per_row
    most_at_once = larger(1, device.resident_clusters(variant) * tiling.threads // sample_threads)
    iterations = ceil_div(images.samples, most_at_once)
    at_once = ceil_div(images.samples, iterations)
    blocks, last = ceil_div(at_once * sample_threads, tiling.threads), images.samples - (iterations - 1) * at_once
    own = {"iterations": iterations, "samples_at_once": at_once, "last_samples": last}

    # A block that has several threads for each channel adds theirs up, and so writes one partial row.
    count, pitch = blocks if sample_threads <= tiling.threads else at_once, sum_pitch(images.channels)
    addresses, sums = list(range(len(operands))), list[Sum]()
    for at, each in enumerate(operands):
        if each.role is Role.SUM and each.name not in per_sample:
            addresses[at] = len(operands) + len(sums)
            sums.append(Sum(addresses[at], at, each.dtype, rows=1, count=count, width=images.channels, pitch=pitch))
    launch = Launch(variant, (blocks, 1), addresses, {**values, **images.values(), **own})
    return Schedule([launch], [count * pitch for _ in sums], sums=sums)

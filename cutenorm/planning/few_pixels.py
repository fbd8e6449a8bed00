"""The launch of GroupNorm's kernel for small images."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ..formula.text import to_text
from ..specs.groups import FewPixelsSpec
from ..specs.rows import VECTOR_BYTES, Access, Operand, Role
from ..specs.tiling import Tiling, Variant, ceil_div, few_pixels_bytes, sum_pitch
from ..tuning.few_pixels import with_ring
from .axes import View
from .device import Device
from .images import Images
from .launches import Launch, Schedule, Sum
from .symbolic import larger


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

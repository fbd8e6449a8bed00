"""Picks among GroupNorm's kernels by the number of pixels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..formula.definition import Formula
from ..specs.rows import Operand, Role
from ..tuning.few_pixels import few_pixels_tiling
from .axes import Strided
from .detour import row_schedule
from .device import Device
from .few_pixels import few_pixels_schedule
from .images import Images
from .launches import Schedule
from .slabs import slab_schedule

NARROWEST_ROW = 32  # A group of one pixel and this many channels is long enough for the row kernels.


def group_schedule(
    formula: Formula, tensors: Sequence[Strided], shape: Sequence[int], values: Mapping[str, float], device: Device
) -> Schedule:
    images = Images.of(formula, tensors, shape)
    tiling = few_pixels_tiling(images.group_size, images.pixels, images.channels_last and bool(images.pixels > 1))
    if images.pixels == 1 and (images.group_size >= NARROWEST_ROW or not tiling):
        return one_pixel_schedule(images, values, device)
    return few_pixels_schedule(images, tiling, values, device) if tiling else slab_schedule(images, values, device)


def one_pixel_schedule(images: Images, values: Mapping[str, float], device: Device) -> Schedule:
    """Plans a GroupNorm of one pixel as a row norm of (N, groups, channels in a group)."""
    shape = images.samples, images.formula.groups or 1, images.group_size

    def in_groups(operand: Operand, tensor: Strided) -> Strided:
        samples, stride = (1, 0) if len(tensor.shape) == 1 else (tensor.shape[0], tensor.strides[0])
        inner = tensor.strides[min(1, len(tensor.shape) - 1)]
        size = 1 if operand.role is Role.SIDE else images.group_size
        return tensor._replace(shape=(samples, shape[1], size), strides=(stride, inner * size, inner))

    tensors = [*map(in_groups, images.operands, images.tensors)]
    return row_schedule(replace(images.formula, groups=None), tensors, shape, values, device)

"""The tensors of a GroupNorm as its kernels see them: samples, channels and pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..formula.definition import Formula
from ..formula.graph import Broadcast
from ..specs.rows import Access, Operand, Role
from .axes import MergedAxes, Strided, View

ROLES = {Broadcast.ELEMENT: Role.FULL_SIZE, Broadcast.COLUMN: Role.PARAMETER, Broadcast.ROW: Role.SIDE}


def operands_of(formula: Formula) -> list[Operand]:
    read = [
        Operand(each.name, str(each.dtype), ROLES[Broadcast(each.broadcast)], Access.STRIDED)
        for each in formula.operands
    ]
    roles = [ROLES[Broadcast(each.extent)] if each.spans is None else Role.SUM for each in formula.outputs]
    return read + [
        Operand(each.name, each.dtype, role, Access.STRIDED, written=True)
        for each, role in zip(formula.outputs, roles, strict=True)
    ]


def byte_strides(tensor: Strided) -> list[int]:
    """Returns a tensor's strides in bytes along the samples, the channels (or groups) and any spatial axes.

    One axis alone is the channels'.
    """
    strides = [
        0 if size == 1 else stride * tensor.itemsize for size, stride in zip(tensor.shape, tensor.strides, strict=True)
    ]
    return [0] * (2 - len(strides)) + strides


@dataclass(frozen=True)
class Images:
    """The tensors of a formula over groups, as its kernels see them."""

    formula: Formula
    tensors: Sequence[Strided]
    samples: int
    channels: int
    operands: list[Operand]
    strides: list[list[int]]  # These are each tensor's `byte_strides`.
    axes: MergedAxes  # These are the spatial axes of the full-size tensors.

    @staticmethod
    def of(formula: Formula, tensors: Sequence[Strided], shape: Sequence[int]) -> "Images":
        operands, strides = operands_of(formula), [*map(byte_strides, tensors)]
        views = [
            View(operand, tuple(own[2:]), own[1], tensor.misalignment)
            for operand, own, tensor in zip(operands, strides, tensors, strict=True)
            if operand.role is Role.FULL_SIZE
        ]
        return Images(formula, tensors, shape[0], int(shape[1]), operands, strides, MergedAxes.of(shape[2:], views))

    @property
    def views(self) -> dict[int, View]:
        """Returns the full-size tensors, by their places among the operands."""
        places = (at for at, each in enumerate(self.operands) if each.role is Role.FULL_SIZE)
        return dict(zip(places, self.axes.views, strict=True))

    @property
    def pixels(self) -> int:
        return self.axes.rows

    @property
    def group_size(self) -> int:
        return self.channels // (self.formula.groups or 1)

    @property
    def channels_last(self) -> bool:
        first = self.axes.views[0]
        return bool(self.channels > 1 and first.column_stride < first.strides[-1])

    def values(self) -> dict[str, float]:
        """Returns every kernel parameter that the strides settle, by name."""
        values = self.axes.values()
        for operand, own in zip(self.operands, self.strides, strict=True):
            values |= {f"{operand.name}_sample": own[0], f"{operand.name}_column_stride": own[1]}
        return values

"""From shapes, strides and alignments to a kernel's view of them: few leading axes, and an access for each operand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from torch import Tensor

from ..spec import ITEMSIZE, PARAMETERS, SHARING_ROWS, VECTOR_BYTES, Access, Operand

# Narrower rows are mostly edges, which a shifted access moves an element at a time anyway.
NARROWEST_SHIFTED = 32


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def byte_span(tensor: Tensor) -> int:
    """From a tensor's first byte to just past its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


@dataclass(frozen=True)
class View:
    """A tensor as rows. Strides are in bytes, and 0 along the axes over which it is broadcast."""

    name: str
    dtype: str
    strides: tuple[int, ...]
    step: int = 0  # between the elements of a row
    misalignment: int = 0
    written: bool = False
    access: Access | None = None  # set where it does not follow from the strides
    span: int = 0

    @staticmethod
    def of(name: str, tensor: Tensor, rank: int, written: bool = False, access: Access | None = None) -> "View":
        size = tensor.element_size()
        strides = [
            0 if length == 1 else stride * size for length, stride in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        *leading, step = [0] * (rank - tensor.dim()) + strides
        misalignment = tensor.data_ptr() % VECTOR_BYTES
        return View(
            name, dtype_name(tensor.dtype), tuple(leading), step, misalignment, written, access, byte_span(tensor)
        )

    def is_aligned(self, size: int, *strides: int) -> bool:
        return all(offset % size == 0 for offset in (self.misalignment, *strides))


@dataclass(frozen=True)
class Layout:
    sizes: tuple[int, ...]
    segment_axes: int
    views: tuple[View, ...]

    @staticmethod
    def merged(
        shape: Sequence[int], views: Sequence[View], segments: Sequence[int] = (), reorder: bool = True
    ) -> "Layout":
        """Orders the axes as the first view lies in memory, `segments` first, and merges them where all views can."""
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        if reorder:
            axes.sort(key=lambda axis: (axis not in segments, -(views[0].strides[axis] or math.inf)))
        merged: list[tuple[int, int, bool]] = []  # size, the axis that gives the strides, whether it is a segment axis
        for is_segment, run in groupby(axes, lambda axis: axis in segments):
            start = len(merged)
            for axis in run:
                size = shape[axis]
                if merged[start:] and all(view.strides[merged[-1][1]] == view.strides[axis] * size for view in views):
                    size *= merged.pop()[0]
                merged.append((size, axis, is_segment))
        kept = tuple(replace(view, strides=tuple(view.strides[axis] for _, axis, _ in merged)) for view in views)
        return Layout(tuple(size for size, _, _ in merged), sum(flag for _, _, flag in merged), kept).padded(1)

    def padded(self, row_axes: int) -> "Layout":
        """With axes of size 1 added, until at least `row_axes` follow the segment axes."""
        split = self.segment_axes
        extra = max(0, split + row_axes - len(self.sizes))
        views = tuple(
            replace(view, strides=view.strides[:split] + (0,) * extra + view.strides[split:]) for view in self.views
        )
        return Layout(self.sizes[:split] + (1,) * extra + self.sizes[split:], split, views)

    @property
    def segments(self) -> int:
        return math.prod(self.sizes[: self.segment_axes])

    @property
    def rows(self) -> int:
        """In one segment."""
        return math.prod(self.sizes[self.segment_axes :])

    def access(self, view: View, width: int, chunk: int) -> Access:
        if view.access:
            return view.access
        itemsize = ITEMSIZE[view.dtype]
        if view.step == itemsize:
            if view.is_aligned(min(chunk * itemsize, VECTOR_BYTES), *view.strides):
                return Access.VECTOR
            return Access.SHIFTED if width >= NARROWEST_SHIFTED and view.name not in PARAMETERS else Access.STRIDED
        if width > 1 and view.step and view.strides[-1] == itemsize and view.name not in PARAMETERS:
            return Access.TRANSPOSED
        return Access.STRIDED

    def longest_run(self, view: View) -> int:
        itemsize = ITEMSIZE[view.dtype]
        fitting = [
            size
            for size in (16, 8, 4)
            if view.is_aligned(size, view.step, self.sizes[-1] * itemsize, *view.strides[:-1])
        ]
        return fitting[0] // itemsize if fitting and itemsize > 1 else 1

    def operand(self, view: View, access: Access, shareable: bool) -> Operand:
        axes = len(self.sizes)
        if shareable and not any(view.strides[self.segment_axes :]):
            axes = self.segment_axes
        elif shareable and not view.strides[-1] and self.sizes[-1] % SHARING_ROWS == 0:
            axes -= 1
        run = self.longest_run(view) if access is Access.TRANSPOSED else 1
        return Operand(view.name, view.dtype, access, axes, view.written, run)

    def values(self) -> dict[str, float]:
        """Every kernel parameter that the layout settles, by name."""
        values: dict[str, float] = {"rows": self.rows}
        for axis, size in enumerate(self.sizes):
            # n // size == (magic * 2n) >> (64 + shift) for all n < 2^63 (Granlund and Montgomery, 1994).
            shift = (size - 1).bit_length()
            magic = 2 ** (63 + shift) // size + 1
            values |= {f"size{axis}": size, f"magic{axis}": magic - 2**64, f"shift{axis}": shift}
        for view in self.views:
            values |= {f"{view.name}_stride{axis}": stride for axis, stride in enumerate(view.strides)}
            values |= {f"{view.name}_step": view.step, f"{view.name}_span": view.span}
        return values

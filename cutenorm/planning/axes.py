"""From shapes, strides and alignments to a kernel's view of them: few leading axes, and an access for each operand.

Sizes and strides may be symbols (symbolic.py).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from ..formula.dtypes import ITEMSIZE
from ..formula.scales import TILE_ROWS, padded_to
from ..specs.rows import LONGEST_TABLE_RUN, SHARING_ROWS, VECTOR_BYTES, Access, Operand, Role
from .symbolic import unguarded

# Narrower rows are mostly edges, which a shifted access moves an element at a time anyway.
NARROWEST_SHIFTED = 32


class Strided(NamedTuple):
    """All that a plan knows of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # They are in elements.
    itemsize: int
    misalignment: int = 0  # The tensor starts this many bytes past a vector boundary.

    @property
    def span(self) -> int:
        """Returns the bytes from a tensor's first to just past its last."""
        return (
            sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)) + 1
        ) * self.itemsize

    @property
    def is_contiguous(self) -> bool:
        pairs = enumerate(zip(self.shape, self.strides, strict=True))
        return all(size == 1 or stride == math.prod(self.shape[axis + 1 :]) for axis, (size, stride) in pairs)


@dataclass(frozen=True)
class View:
    """A tensor as rows. Strides are in bytes, and 0 along the axes over which it is broadcast."""

    operand: Operand  # Its access is set only where it does not follow from the strides.
    strides: tuple[int, ...]
    column_stride: int = 0  # This is the stride between the elements of a row.
    misalignment: int = 0
    span: int = 0
    # This is the stride between a looked-up table's rows; for swizzled scales, a matrix's rows with padding.
    pitch: int = 0
    count: int = 0  # This is the number of those rows, without padding.

    @staticmethod
    def of(operand: Operand, tensor: Strided, rank: int) -> "View":
        pairs = zip(tensor.shape, tensor.strides, strict=True)
        strides = [0 if size == 1 else stride * tensor.itemsize for size, stride in pairs]
        *leading, step = [0] * (rank - len(strides)) + strides
        view = View(operand, tuple(leading), step, tensor.misalignment, tensor.span)
        if operand.looked_up:
            return replace(view, strides=(*leading[:-1], 0), pitch=leading[-1], count=tensor.shape[-2])
        return view

    @staticmethod
    def swizzled(operand: Operand, leading: Sequence[int], batch_axes: int) -> "View":
        """Returns the view of swizzled scales.

        Its strides count rows, since the kernel makes an address from a row's number.
        """
        count, strides, covered = math.prod(leading[batch_axes:]), [0] * len(leading), 1
        pitch = padded_to(count, TILE_ROWS)
        for axis in reversed(range(len(leading))):
            covered = pitch if axis == batch_axes - 1 else covered
            strides[axis], covered = 0 if leading[axis] == 1 else covered, covered * leading[axis]
        return View(operand, tuple(strides), pitch=pitch, count=count)

    def is_aligned(self, size: int, *strides: int) -> bool:
        return all(offset % size == 0 for offset in (self.misalignment, self.pitch, *strides))


@unguarded
def division_shift(size: int) -> int:
    return (size - 1).bit_length()


@unguarded
def division_magic(size: int) -> int:
    """Returns a signed multiplier and a shift that divide by `size`: n // size == (magic * 2n) >> (64 + shift) for all
    n < 2^63 (Granlund and Montgomery, 1994).
    """
    return 2 ** (63 + (size - 1).bit_length()) // size + 1 - 2**64


@dataclass(frozen=True)
class MergedAxes:
    sizes: tuple[int, ...]
    segment_axes: int
    views: tuple[View, ...]

    @staticmethod
    def of(
        shape: Sequence[int], views: Sequence[View], segments: Sequence[int] = (), reorder: bool = True
    ) -> "MergedAxes":
        """Sorts the axes in the first full-size operand's memory order, `segments` first, and merges those that can."""
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        if reorder and len(axes) > 1:
            leader = min(views, key=lambda view: view.operand.role is not Role.FULL_SIZE)
            axes.sort(key=lambda axis: (axis not in segments, -(leader.strides[axis] or math.inf)))
        # Each has a size, the axis that gives the strides, and whether it is a segment axis.
        merged: list[tuple[int, int, bool]] = []
        for is_segment, run in groupby(axes, lambda axis: axis in segments):
            start = len(merged)
            for axis in run:
                size = shape[axis]
                if merged[start:] and all(view.strides[merged[-1][1]] == view.strides[axis] * size for view in views):
                    size *= merged.pop()[0]
                merged.append((size, axis, is_segment))
        kept = tuple(replace(view, strides=tuple(view.strides[axis] for _, axis, _ in merged)) for view in views)
        return MergedAxes(tuple(size for size, _, _ in merged), sum(flag for _, _, flag in merged), kept).padded(1)

    def padded(self, row_axes: int) -> "MergedAxes":
        """Returns these axes with some of size 1 added, until at least `row_axes` follow the segment axes."""
        split = self.segment_axes
        extra = max(0, split + row_axes - len(self.sizes))
        views = tuple(
            replace(view, strides=view.strides[:split] + (0,) * extra + view.strides[split:]) for view in self.views
        )
        return MergedAxes(self.sizes[:split] + (1,) * extra + self.sizes[split:], split, views)

    @property
    def segments(self) -> int:
        return math.prod(self.sizes[: self.segment_axes])

    @property
    def rows(self) -> int:
        """Returns the number of rows in one segment."""
        return math.prod(self.sizes[self.segment_axes :])

    def fastest_access(self, view: View, width: int, vector_size: int) -> Access:
        role, itemsize = view.operand.role, ITEMSIZE[view.operand.dtype]
        if role in (Role.SUM, Role.SIDE) or view.operand.access is Access.SCALAR:
            return view.operand.access
        if role is Role.PACKED:
            is_dense = view.column_stride == itemsize and view.is_aligned(vector_size // 2, *view.strides)
            return Access.VECTOR if is_dense else Access.STRIDED
        if view.column_stride == itemsize:
            if view.is_aligned(min(vector_size * itemsize, VECTOR_BYTES), *view.strides):
                return Access.VECTOR
            return Access.SHIFTED if width >= NARROWEST_SHIFTED and role is Role.FULL_SIZE else Access.STRIDED
        if width > 1 and role is Role.FULL_SIZE and view.column_stride and view.strides[-1] == itemsize:
            return Access.COLUMN_MAJOR
        return Access.STRIDED

    def longest_run(self, view: View) -> int:
        itemsize = view.operand.itemsize
        for size in (16, 8, 4) if itemsize > 1 else ():
            if view.is_aligned(size, view.column_stride, self.sizes[-1] * itemsize, *view.strides[:-1]):
                return size // itemsize
        return 1

    def operand(self, view: View, access: Access, shareable: bool) -> Operand:
        axes, is_table = len(self.sizes), view.operand.role is Role.TABLE
        if shareable and not any(view.strides[self.segment_axes :]):
            axes = self.segment_axes
        elif shareable and not view.strides[-1] and (is_table or self.sizes[-1] % SHARING_ROWS == 0):
            axes -= 1
        run = self.longest_run(view) if access is Access.COLUMN_MAJOR else 1
        if shareable and is_table:
            while run < LONGEST_TABLE_RUN and not view.strides[-1] and self.sizes[-1] % (2 * run) == 0:
                run *= 2
        return replace(view.operand, access=access, axes=axes, run=run)

    def values(self) -> dict[str, float]:
        """Returns every kernel parameter that the axes settle, by name."""
        values: dict[str, float] = {"rows": self.rows}
        for axis, size in enumerate(self.sizes):
            values |= {f"size{axis}": size, f"magic{axis}": division_magic(size), f"shift{axis}": division_shift(size)}
        for view in self.views:
            name = view.operand.name
            values |= {f"{name}_stride{axis}": stride for axis, stride in enumerate(view.strides)}
            values |= {f"{name}_column_stride": view.column_stride, f"{name}_span": view.span}
            values |= {f"{name}_pitch": view.pitch, f"{name}_count": view.count}
        return values

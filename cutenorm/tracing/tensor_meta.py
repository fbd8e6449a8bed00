"""Describes a tensor by all that a trace may depend on. Dynamo follows these functions, and guards what they read."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..ops.checks import concrete, holds, is_one, may_match
from ..planning.operation import memory_order
from .errors import MOST_UNROLLED
from .views import ANY_SIZE

# Which axes are traced as ANY_SIZE: all but the last, all but the channels of (N, C, ...), all but the last and
# the short ones, or none. An index has no row, so its last axis counts as a leading one.
DynamicAxes = Literal["leading", "images", "long", "none"]
ATTEMPTS: tuple[DynamicAxes, ...] = ("leading", "images", "long", "none")


class TensorMeta(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    order: tuple[int, ...]  # These are its axes in memory, outermost first.
    expanded: tuple[int, ...] = ()  # These axes have a stride of 0.
    gapped: tuple[int, ...] = ()  # These axes have another stride than the span of the axis inside them.

    @staticmethod
    def dense(dtype: torch.dtype, device: torch.device, shape: Sequence[int]) -> "TensorMeta":
        return TensorMeta(dtype, device, tuple(shape), tuple(range(len(shape))))

    def new(self) -> Tensor:
        strides, span = [0] * len(self.shape), 1
        for axis in reversed(self.order):
            if axis not in self.expanded:
                strides[axis] = 2 * span if axis in self.gapped else span
                span = strides[axis] * max(1, self.shape[axis])
        return torch.empty_strided(self.shape, strides, dtype=self.dtype, device=self.device)


def irregular_axes(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Returns TensorMeta's `expanded` and `gapped`."""
    expanded, gapped, span = [], [], 1
    for axis in order[::-1]:
        if is_one(shape[axis]):
            continue
        if holds(strides[axis] == 0, if_unknown=False):
            expanded.append(axis)
            continue
        if not may_match(strides[axis], span):
            gapped.append(axis)
        span = strides[axis] * shape[axis]
    return tuple(expanded), tuple(gapped)


def may_vary(size: int) -> bool:
    if not torch.compiler.is_compiling():
        return size != 1
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(size)


def odd_axis(tensor: Tensor, earlier: Sequence[Tensor]) -> int | None:
    """Finds the leading axis in which it cannot broadcast against the first of its rank, as K's heads against Q's."""
    first = [each for each in (*earlier, tensor) if each.dim() == tensor.dim()][0]
    sizes = enumerate(zip(first.shape[:-1], tensor.shape[:-1], strict=True))
    odd = [axis for axis, (own, other) in sizes if not (is_one(own) or is_one(other) or may_match(own, other))]
    return odd[0] if len(odd) == 1 else None


def described(tensor: Tensor, earlier: Sequence[Tensor], dynamic: DynamicAxes) -> tuple[Any, ...]:
    """Returns the fields of its TensorMeta, as a plain tuple because Dynamo takes no named one as a constant."""
    rank, odd, order = tensor.dim(), odd_axis(tensor, earlier), memory_order(tensor)
    leading = range(rank if tensor.dtype in (torch.int32, torch.int64) else rank - 1)
    free = list(leading) if dynamic == "leading" else []
    if dynamic == "long":
        free = [axis for axis in leading if tensor.shape[axis] > MOST_UNROLLED]
    if dynamic == "images" and rank in (2, max([2, rank, *[each.dim() for each in earlier]])):
        free = [0, *range(2, rank)]
    shape = [
        ANY_SIZE * (2 if axis == odd else 1) if axis in free and may_vary(size) else concrete(size)
        for axis, size in enumerate(tensor.shape)
    ]
    irregular = ((), ()) if tensor.is_contiguous() else irregular_axes(tensor.shape, tensor.stride(), order)
    return tensor.dtype, tensor.device, tuple(shape), order, *irregular


def all_described(tensors: Sequence[Tensor], dynamic: DynamicAxes) -> tuple[tuple[Any, ...], ...]:
    return tuple([described(tensor, tensors[:index], dynamic) for index, tensor in enumerate(tensors)])

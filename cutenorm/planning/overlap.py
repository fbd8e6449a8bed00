"""Refuses destinations that overlap themselves or another tensor of the call."""

from collections.abc import Sequence

from torch import Tensor

from .axes import Strided
from .operation import Operation


def byte_span(tensor: Tensor) -> int:
    return Strided(tuple(tensor.shape), tensor.stride(), tensor.element_size()).span if tensor.numel() else 0


def byte_axes(tensor: Tensor) -> list[tuple[int, int]]:
    """Returns (the stride in bytes, the size) of each axis that is longer than 1."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [(stride * tensor.element_size(), size) for stride, size in pairs if size > 1]


def check_distinct_elements(name: str, tensor: Tensor) -> None:
    covered = tensor.element_size()
    for stride, size in sorted(byte_axes(tensor)):
        if stride < covered:
            raise ValueError(f"{name} is written to, but its strides {tensor.stride()} make its elements overlap")
        covered += stride * (size - 1)


def same_layout(first: Tensor, second: Tensor) -> bool:
    same_size = first.element_size() == second.element_size() and first.shape == second.shape
    return same_size and byte_axes(first) == byte_axes(second)


def interleaved(first: Tensor, second: Tensor) -> bool:
    """Tests whether two tensors are different columns of one buffer, as the Q and K of a fused projection are."""
    axes = byte_axes(first), byte_axes(second)
    for pitch in {stride for stride, _ in axes[0] if stride}:
        extents = [
            tensor.element_size() + sum(stride * (size - 1) for stride, size in own if stride % pitch)
            for tensor, own in zip((first, second), axes, strict=True)
        ]
        gap = (second.data_ptr() - first.data_ptr()) % pitch
        if extents[0] <= gap and gap + extents[1] <= pitch:
            return True
    return False


class OverlapGuard:
    """Checks that one destination does not overlap one other tensor.

    Only the addresses differ between the calls that it sees.
    """

    def __init__(self, operation: Operation, tensors: Sequence[Tensor], destination: int, other: int) -> None:
        self.operation, self.destination, self.other = operation, destination, other
        self.span, self.other_span = byte_span(tensors[destination]), byte_span(tensors[other])
        self.may_coincide = operation.may_overwrite(other) and same_layout(tensors[destination], tensors[other])

    def check(self, tensors: Sequence[Tensor]) -> None:
        destination, other = tensors[self.destination], tensors[self.other]
        gap = other.data_ptr() - destination.data_ptr()
        meets = -self.other_span < gap < self.span and not (gap == 0 and self.may_coincide)
        if meets and not interleaved(destination, other):
            names = [*self.operation.input_names, *self.operation.output_names]
            raise ValueError(f"{names[self.destination]} is written to, but it overlaps {names[self.other]}")


def overlap_guards(operation: Operation, tensors: Sequence[Tensor]) -> list[OverlapGuard]:
    inputs, guards = len(operation.input_names), []
    for destination in range(inputs, len(tensors)) if operation.checks_overlap else ():
        if tensors[destination].numel():
            check_distinct_elements(operation.output_names[destination - inputs], tensors[destination])
            others = [*range(inputs), *range(destination + 1, len(tensors))]
            guards += [OverlapGuard(operation, tensors, destination, other) for other in others]
    return guards

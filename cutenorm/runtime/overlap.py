"""Refuses destinations that overlap themselves or another tensor of the call."""

from torch import Tensor

from .layout import byte_span


def byte_axes(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride in bytes, size) of the axes that are longer than 1."""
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
    """Whether they are different columns of one buffer, as the Q and K of a fused projection are."""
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
    """For one destination and one other tensor. Only the addresses differ between the calls of a plan."""

    def __init__(self, name: str, destination: Tensor, other_name: str, other: Tensor, may_alias: bool) -> None:
        self.names = name.replace("residual_out", "residual"), other_name
        self.span, self.other_span = byte_span(destination), byte_span(other)
        self.may_alias = may_alias and same_layout(destination, other)

    def check(self, destination: Tensor, other: Tensor) -> None:
        gap = other.data_ptr() - destination.data_ptr()
        meets = -self.other_span < gap < self.span and not (gap == 0 and self.may_alias)
        if meets and not interleaved(destination, other):
            raise ValueError(f"{self.names[0]} is written to, but it overlaps {self.names[1]}")

"""Sums over a short axis, such as a token's experts or residual streams, written as plain adds of its entries."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from .errors import MOST_UNROLLED


def summed_axis(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> int | None:
    """Returns the axis of a `sum` or a `mean`, counted from the end, if it is one axis and not the last."""
    axes = [dim] if isinstance(dim, int) else list(dim or ())
    return axes[0] % x.dim() - x.dim() if len(axes) == 1 and x.dim() > 1 and axes[0] % x.dim() < x.dim() - 1 else None


def widest(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def unrolled_sum(x: Tensor, axis: int, takes_mean: bool, like: Tensor) -> Tensor:
    """Adds in fp32 and rounds once, as torch does."""
    total = reduce(torch.add, widest(x.to(like.dtype)).unbind(axis))
    total = total / x.shape[axis] if takes_mean else total
    return laid_out_as(total if total.dim() == like.dim() else total.unsqueeze(axis), like)


def is_short_product(factors: Sequence[Tensor]) -> bool:
    """Tests for a product of a small matrix for each token with that token's streams."""
    first, second = factors
    return first.dim() > 2 and second.dim() > 2 and max(first.shape[-2:]) <= MOST_UNROLLED


def unrolled_product(first: Tensor, second: Tensor, like: Tensor) -> Tensor:
    terms = zip(widest(first).split(1, -1), widest(second).split(1, -2), strict=True)
    return laid_out_as(reduce(torch.add, (a * b for a, b in terms)), like)


def laid_out_as(value: Tensor, like: Tensor) -> Tensor:
    """Returns the value with the dtype and the strides that torch's own op gives its result."""
    return value.to(like.dtype, memory_format=torch.contiguous_format, copy=True)

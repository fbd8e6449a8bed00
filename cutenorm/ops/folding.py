"""The backward of a pad that repeats its edges."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..formula.windows import Cut, Cuts, view_of
from ..torch_private import TRACING_TENSORS
from .library import define, ops


def fold(gradient: Tensor, axes: Sequence[int], starts: Sequence[int], stops: Sequence[int]) -> Tensor:
    inside = tuple(Cut(*each, gradient.shape[each[0]]) for each in zip(axes, starts, stops, strict=True))
    total = torch.empty_like(gradient)  # No kernel reads what lies outside.
    view_of(total, inside[:1]).copy_(view_of(gradient, inside[:1]))
    for count, (axis, start, stop, size, _) in enumerate(inside):
        source, target = (view_of(each, inside[:count]) for each in (total if count else gradient, total))
        for edge, first, length in ((start, 0, start), (stop - 1, stop, size - stop)):
            repeated = source.narrow(axis, first, length)
            # torch's sum over so short an axis takes up to four times as long as the adds.
            for term in [repeated.sum(axis)] if length > 2 else [repeated.select(axis, at) for at in range(length)]:
                target.select(axis, edge).add_(term)
    return total


SIGNATURE = "(Tensor gradient, int[] axes, int[] starts, int[] stops) -> Tensor"
define("_fold", SIGNATURE, fold, lambda gradient, *_: torch.empty_like(gradient), any_strides=True)


def folded(gradient: Tensor, inside: Cuts) -> Tensor:
    """Adds the gradients of repeated entries to those of the edges that they repeat.

    A compiler sees one op, since it would turn the adds in place into passes over the whole tensor.
    """
    is_compiled = type(gradient) in TRACING_TENSORS and not torch.is_grad_enabled()
    axes, starts, stops, *_ = zip(*inside, strict=True)
    return (ops._fold.default if is_compiled else fold)(gradient, axes, starts, stops)

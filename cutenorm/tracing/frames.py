"""Pointwise steps on a permuted or reshaped result are taken in the shape that it had before.

A formula has one shape, so the step's other operands get the opposite views, and its result the same ones.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from operator import mul

import torch
from torch import Tensor

from .views import ANY_SIZE, NEW_FIRST_AXIS, Intermediate, ViewStep, take_views

PERMUTATIONS = {"t", "mT", "transpose", "permute", "movedim"}
RESHAPES = {"alias", "unsqueeze", "squeeze", "flatten", "unflatten", "reshape"}


def unpermuted(step: ViewStep, rank: int) -> ViewStep:
    moved = take_views(torch.empty([*range(2, 2 + rank)], device="meta"), [step]).shape
    return ViewStep("permute", "default", (tuple(moved.index(2 + axis) for axis in range(rank)),))


def regrouped(own: Sequence[int], viewed: Sequence[int], before: Sequence[int]) -> list[int] | None:
    """Returns the sizes that broadcast against `before` as `own` does against `viewed`, if there are any."""
    starts, viewed_starts = ([1, *accumulate(shape, mul)] for shape in (before, viewed))
    sizes = [1] * len(before)
    for low, high in pairwise(sorted(set(starts) & set(viewed_starts))):
        axes = [axis for axis, size in enumerate(viewed) if size != 1 and low <= viewed_starts[axis] < high]
        if len(spanned := {own[axis] != 1 for axis in axes}) > 1:
            return None
        if spanned == {True}:
            sizes = [before[axis] if low <= starts[axis] < high else size for axis, size in enumerate(sizes)]
    return sizes


def opposite_views(
    frame: Intermediate, tensor: Tensor, depends_on: Callable[[int], None]
) -> tuple[ViewStep, ...] | None:
    """Returns the views after which a tensor that broadcasts against `frame` broadcasts against the frame's base."""
    shapes = [take_views(frame.base, frame.views[:count]).shape for count in range(len(frame.views) + 1)]
    found: list[ViewStep] = []
    for step, (before, viewed) in reversed(list(zip(frame.views, pairwise(shapes), strict=True))):
        own = take_views(tensor, found).shape
        missing = len(viewed) - len(own)
        if step.op in PERMUTATIONS:
            found += [*[NEW_FIRST_AXIS] * missing, unpermuted(step, len(viewed))]
        elif step.op in RESHAPES and (sizes := regrouped((*[1] * missing, *own), viewed, before)):
            free = [axis for axis, size in enumerate(sizes) if size % ANY_SIZE == 0]
            for axis in free[1:]:
                depends_on(sizes[axis])
            sizes = [-1 if axis in free[:1] else size for axis, size in enumerate(sizes)]
            found.append(ViewStep("reshape", "default", (tuple(sizes),)))
        else:
            return None
    return tuple(found)

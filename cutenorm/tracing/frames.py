"""Pointwise steps on a permuted or reshaped result are taken in the shape that it had before.

A formula has one shape, so the step's other operands get the opposite views, and its result the same ones.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from .moves import regrouped
from .views import ANY_SIZE, NEW_FIRST_AXIS, PERMUTATIONS, RESHAPES, Intermediate, ViewStep, take_views


def unpermuted(step: ViewStep, rank: int) -> ViewStep:
    moved = take_views(torch.empty([*range(2, 2 + rank)], device="meta"), [step]).shape
    return ViewStep("permute", "default", (tuple(moved.index(2 + axis) for axis in range(rank)),))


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

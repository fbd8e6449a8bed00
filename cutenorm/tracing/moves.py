"""Views in a standard form, so that one of a result can be taken of the tensors that it is computed from instead.

However a view is spelt, it permutes the axes, regroups them, or takes some entries of one. That is a *move*.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, takewhile
from operator import mul
from typing import NamedTuple

import torch

from ..formula.windows import Cuts
from ..torch_private import without_modes
from .views import ANY_SIZE, PARTS, PERMUTATIONS, RESHAPES, ViewStep, take_views

Shape = tuple[int, ...]
Views = tuple[ViewStep, ...]


class Move(NamedTuple):
    before: Shape
    after: Shape
    order: Shape | None = None  # A permutation has this.
    axis: int | None = None  # A part has this, counted from the end, and the entries that it takes.
    entries: range = range(0)
    reshape: ViewStep | None = None  # A reshape has the view as it was spelt.

    def keeps(self, axis: int) -> bool:
        """Tests whether an axis, counted from the end, stays whole and in its position."""
        if self.order is not None:
            return len(self.order) >= -axis and self.order[axis] == len(self.order) + axis
        if self.axis is not None:
            return self.axis < axis or (self.axis > axis and len(self.after) == len(self.before))
        return self.before[axis:] == self.after[axis:]


def permutation(shape: Shape, order: Sequence[int]) -> Move:
    return Move(shape, tuple(shape[axis] for axis in order), order=tuple(order))


def cut_moves(shape: Shape, cuts: Cuts) -> list[Move]:
    moves = []
    for axis, start, stop, _, drops in cuts:
        after = (*shape[:axis], *([] if drops else [stop - start]), *shape[len(shape) + axis + 1 :])
        moves.append(Move(shape, after, axis=axis, entries=range(start, stop)))
        shape = after
    return moves


@lru_cache(maxsize=4096)
def moves_of(shape: Shape, views: Views) -> tuple[Move, ...] | None:
    """Returns a move for each view of a tensor of that shape, or None if one is of another kind."""
    moves = []
    with without_modes():
        for step in views:
            if step.op not in (*PERMUTATIONS, *RESHAPES, *PARTS) or 0 in shape:
                return None
            view = take_views(whole := torch.empty(shape, device="meta"), [step])
            if step.op in PERMUTATIONS:
                sizes = take_views(torch.empty([*range(2, 2 + len(shape))], device="meta"), [step]).shape
                moves.append(permutation(shape, [size - 2 for size in sizes]))
            elif step.op in RESHAPES or view.shape == shape:
                moves.append(Move(shape, tuple(view.shape), reshape=step))
            else:
                axis = (*step.arguments, 0, 0)[PARTS[step.op]] % len(shape)
                count = view.shape[axis] if view.dim() == len(shape) else 1
                start = int(view.storage_offset()) // whole.stride(axis)
                gap = view.stride(axis) // whole.stride(axis) if count > 1 else 1
                entries = range(start, start + (count - 1) * gap + 1, gap)
                moves.append(Move(shape, tuple(view.shape), axis=axis - len(shape), entries=entries))
            shape = tuple(view.shape)
    return None if 0 in shape else tuple(moves)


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


def long_sizes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


class Follower:
    """Finds the views by which a tensor follows the moves of a result that it broadcasts against.

    Axes of which one entry is taken go to the front, and their entries are picked last. So the tensors for the several
    entries of a short axis stay windows of one view, whatever moves follow.
    """

    def __init__(
        self, views: Views, shape: Shape, depends_on: Callable[[int], None], whole: Callable[[Views], Shape]
    ) -> None:
        self.picks = tuple(takewhile(is_pick, views[::-1]))[::-1]
        self.views, self.shape, self.depends_on = views[: len(views) - len(self.picks)], shape, depends_on
        self.whole = whole

    def add(self, op: str, overload: str, *arguments: object) -> None:
        self.views += (ViewStep(op, overload, arguments),)

    def fit_ones(self, wanted: Sequence[int], exactly: bool) -> None:
        """Adds and removes axes of size 1. Leading ones are left out unless it must fit `exactly`."""
        lead, padded = len(self.picks), (*[1] * (len(wanted) - len(self.shape)), *self.shape)
        if padded == tuple(wanted) and not (exactly and padded != self.shape):
            return
        if ones := tuple(lead + axis for axis, size in enumerate(self.shape) if size == 1):
            self.add("squeeze", "dims", ones)
        for axis in (axis for axis, size in enumerate(wanted) if size == 1):
            self.add("unsqueeze", "default", lead + axis)
        self.shape = tuple(wanted)

    def follow(self, move: Move) -> bool:
        """Returns whether it can."""
        lead, is_full = len(self.picks), self.shape == move.before
        lined = [*[1] * (len(move.before) - len(self.shape)), *self.shape]
        if move.order is not None:
            wanted, long_axes = [lined[axis] for axis in move.order], [axis for axis in move.order if lined[axis] != 1]
            if long_axes != sorted(long_axes):
                self.fit_ones(lined, exactly=True)
                self.add("permute", "default", (*range(lead), *(lead + axis for axis in move.order)))
                self.shape = tuple(wanted)
        elif move.axis is not None:
            wanted = self.take_part(move, move.axis, lined)
        else:
            # A rotation's table is narrower than the rows, so the last axes that stay as they are keep their own sizes.
            kept = len(
                [*takewhile(lambda pair: pair[0] == pair[1], zip(move.before[::-1], move.after[::-1], strict=False))]
            )
            old, new = len(move.before) - kept, len(move.after) - kept
            if (leading := regrouped(lined[:old], move.before[:old], move.after[:new])) is None:
                return False
            if long_sizes(wanted := leading + lined[old:]) != long_sizes(lined):
                self.regroup(move, wanted, is_full)
        self.fit_ones(wanted, exactly=is_full)
        return True

    def take_part(self, move: Move, axis: int, lined: list[int]) -> list[int]:
        entries, own, wanted = move.entries, list(self.shape), list(lined)
        if lined[axis] != 1 and len(entries) == 1:
            self.add("movedim", "int", axis, len(self.picks))
            self.picks += (ViewStep("select", "int", (0, entries.start)),)
            wanted[axis] = 1
            del own[axis]
        elif lined[axis] != 1:
            self.add("slice", "Tensor", axis, entries.start, entries.stop, entries.step)
            own[axis] = wanted[axis] = len(entries)
        if len(move.after) < len(move.before):
            del wanted[axis]
        self.shape = tuple(own)
        return wanted

    def regroup(self, move: Move, wanted: list[int], is_full: bool) -> None:
        assert move.reshape
        if is_full and not self.picks:
            self.views += (move.reshape,)
        else:
            spelt = move.reshape.arguments[-1] if move.reshape.op in ("reshape", "unflatten") else ()
            free = [axis for axis, size in enumerate(wanted) if size % ANY_SIZE == 0 and size not in spelt]
            for axis in free[1:]:
                self.depends_on(wanted[axis])
            sizes = [-1 if axis in free[:1] else size for axis, size in enumerate(wanted)]
            self.add("reshape", "default", (*self.whole(self.views)[: len(self.picks)], *sizes))
        self.shape = tuple(wanted)


def is_pick(step: ViewStep) -> bool:
    return step.op == "select" and step.arguments[0] == 0

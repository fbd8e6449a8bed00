"""A *window* is a box inside a tensor. Several operands can be windows of one input, and several outputs of one result.

That is how a formula reads slices, and writes a `cat`, a `stack` or a pad, with no copy. What no window covers is zero.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple


class Cut(NamedTuple):
    axis: int  # It is counted from the end of the whole tensor, so it is negative.
    start: int
    stop: int
    size: int  # This is the size of the whole axis.
    drops: bool = False  # The window has one entry of the axis, and lacks the axis itself.


Cuts = tuple[Cut, ...]  # They are sorted by axis, and no axis is cut twice.


class Window(NamedTuple):
    tensor: int  # It is counted among the call's inputs, or among its results.
    cuts: Cuts = ()


class WindowMap(NamedTuple):
    operands: tuple[Window, ...]
    outputs: tuple[Window, ...]
    # In each of these results, what lies outside the cuts repeats the nearest entry inside them.
    repeats: tuple[Window, ...] = ()


def tensor_count(windows: Sequence[Window]) -> int:
    return 1 + max((each.tensor for each in windows), default=-1)


def first_of_each(windows: Sequence[Window]) -> list[int]:
    """Returns the index of each tensor's first window."""
    tensors = [each.tensor for each in windows]
    return [tensors.index(tensor) for tensor in range(tensor_count(windows))]


def window_shape(whole: Sequence[int], cuts: Cuts) -> tuple[int, ...]:
    shape = list(whole)
    for cut in cuts:
        shape[cut.axis : cut.axis + 1 or None] = [] if cut.drops else [cut.stop - cut.start]
    return tuple(shape)


def whole_shape(own: Sequence[int], cuts: Cuts) -> tuple[int, ...]:
    shape = list(own)
    for cut in reversed(cuts):
        at = len(shape) + cut.axis + cut.drops
        shape[at : at + (not cut.drops)] = [cut.size]
    return tuple(shape)


def view_of(whole: Any, cuts: Cuts) -> Any:
    for axis, start, stop, _, drops in cuts:
        whole = whole.select(axis, start) if drops else whole.narrow(axis, start, stop - start)
    return whole


def overlap(first: Cuts, second: Cuts) -> bool:
    return not any(a.axis == b.axis and (a.stop <= b.start or b.stop <= a.start) for a in first for b in second)


def uncovered(boxes: Sequence[Cuts]) -> Iterator[Cuts]:
    """Yields boxes that make up all that these leave out. The outermost axis is split first, so most are dense."""
    if not boxes:
        yield ()
    if not boxes or () in boxes:
        return
    outer = min(box[0] for box in boxes)
    spans = [box[0] if box[0].axis == outer.axis else Cut(outer.axis, 0, outer.size, outer.size) for box in boxes]
    for start, stop in pairwise(sorted({0, outer.size, *(edge for span in spans for edge in span[1:3])})):
        inside = [box for box, span in zip(boxes, spans, strict=True) if span.start <= start < span.stop]
        for rest in uncovered([tuple(cut for cut in box if cut.axis != outer.axis) for box in inside]):
            yield (Cut(outer.axis, start, stop, outer.size), *rest)


def edge_copies(inside: Cuts) -> Iterator[tuple[Cuts, Cuts]]:
    """Yields the (source, target) boxes that repeat the edges of `inside` outwards, in the order that they must run."""
    for count in reversed(range(len(inside))):
        outer, cut = inside[:count], inside[count]
        for edge, start, stop in ((cut.start, 0, cut.start), (cut.stop - 1, cut.stop, cut.size)):
            if start < stop:
                yield (*outer, cut._replace(start=edge, stop=edge + 1)), (*outer, cut._replace(start=start, stop=stop))


def gaps_of(windows: WindowMap, result: int) -> list[Cuts]:
    """Returns the boxes of a result that are zero."""
    repeated = [box for each in windows.repeats if each.tensor == result for box in uncovered([each.cuts])]
    return list(uncovered([*(each.cuts for each in windows.outputs if each.tensor == result), *repeated]))

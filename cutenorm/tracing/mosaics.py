"""A *mosaic* is a tensor that is put together from *tiles*: a `cat`, a `stack` or a pad.

It is a leaf while the code is traced. In the end each tile is computed on its own, into its window of the result.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor

from ..formula.graph import Node, substituted
from ..formula.windows import Cut, Cuts, uncovered, window_shape
from .errors import FusionError, Unsupported
from .leaves import Leaves
from .moves import Move, Shape, cut_moves, moves_of, permutation
from .views import Intermediate

UNSPLIT = "fuse cannot compute the parts of a `cat` or a pad apart from each other, given the steps that follow it"


class Tile(NamedTuple):
    cuts: Cuts
    node: Node


class Mosaic(NamedTuple):
    tiles: Sequence[Tile]
    inside: Cuts = ()  # What lies outside of this repeats its edges. Anything else that no tile covers is zero.


def repeated_frames(edge: Intermediate, whole: Intermediate, axis: int, at: int) -> bool:
    """Tests whether a tensor is one entry of another along `axis`, once or several times."""
    views = edge.views[:-1] if edge.views[-1:] and edge.views[-1].op == "repeat" else edge.views
    moves = moves_of(tuple(whole.base.shape), views) if edge.base is whole.base and not whole.views else None
    changes = [each for each in moves or () if each.before != each.after or each.order]
    is_entry = len(changes) == 1 and (changes[0].axis, changes[0].entries) == (axis, range(at, at + 1))
    return is_entry and len(changes[0].after) == len(changes[0].before)


def concatenated(parts: Sequence[Tensor], traced: Sequence[Intermediate], axis: int) -> tuple[dict[int, Cut], Cuts]:
    """Returns the cut of each part of a `cat`, and the mosaic's `inside`. A part that repeats an edge has no cut."""
    edges = list(accumulate((each.shape[axis] for each in parts), initial=0))
    cuts = [Cut(axis, start, stop, edges[-1]) for start, stop in pairwise(edges)]
    main = max(range(len(parts)), key=lambda at: (not traced[at].views, parts[at].shape[axis]))
    entries = {at: 0 if at < main else parts[main].shape[axis] - 1 for at in range(len(parts)) if at != main}
    repeats = [repeated_frames(traced[at], traced[main], axis, entry) for at, entry in entries.items()]
    if repeats and all(repeats) and traced[main].argument is None:
        return {main: cuts[main]}, (cuts[main],)
    return dict(enumerate(cuts)), ()


def padded(shape: Sequence[int], padding: Sequence[int]) -> Cuts:
    if min(padding, default=0) < 0:
        raise Unsupported("with a negative size")
    sides = enumerate(zip(padding[::2], padding[1::2], strict=True), 1)
    cuts = [
        Cut(-axis, low, low + shape[-axis], low + shape[-axis] + high) for axis, (low, high) in sides if low or high
    ]
    return tuple(cuts[::-1])


def within(outer: Cuts, inner: Cuts) -> Cuts:
    """Returns the cuts of a window of a window."""
    by_axis = {cut.axis: cut for cut in outer}
    for cut in inner:
        start, size = (by_axis[cut.axis].start, by_axis[cut.axis].size) if cut.axis in by_axis else (0, cut.size)
        by_axis[cut.axis] = cut._replace(start=start + cut.start, stop=start + cut.stop, size=size)
    return tuple(sorted(by_axis.values()))


def moved_tile(leaves: Leaves, tile: Tile, move: Move) -> Tile | None:
    """Returns what a move of the mosaic leaves of a tile."""
    shape, rank, own = window_shape(move.before, tile.cuts), len(move.before), {cut.axis: cut for cut in tile.cuts}
    node: Node | None = None
    if move.order is not None:
        cuts = tuple(sorted(cut._replace(axis=move.order.index(rank + cut.axis) - rank) for cut in tile.cuts))
        node = leaves.moved(tile.node, [permutation(shape, move.order)])
    elif move.axis is not None and move.entries.step == 1 and len(move.after) == rank:
        cut, taken = own.pop(move.axis, Cut(move.axis, 0, shape[move.axis], shape[move.axis])), move.entries
        start, stop = max(cut.start, taken.start), min(cut.stop, taken.stop)
        if start >= stop:
            return None
        new = Cut(move.axis, start - taken.start, stop - taken.start, len(taken))
        cuts = tuple(sorted([*own.values(), *([] if stop - start == len(taken) else [new])]))
        part = Cut(move.axis, start - cut.start, stop - cut.start, cut.stop - cut.start)
        node = leaves.moved(tile.node, [] if stop - start == part.size else cut_moves(shape, (part,)))
    if node is None:
        raise FusionError(UNSPLIT)
    return Tile(cuts, node)


def bare(node: Node) -> Node:
    return bare(node.inputs[0]) if node.op == "round" else node


def mosaic_of(leaves: Leaves, root: Node, shape: Shape) -> Mosaic:
    """Splits a value into tiles that read no mosaic."""
    leaf, mosaic = next(iter(leaves.deferred_in(root, Mosaic).items()), (None, None))
    if leaf is None or mosaic is None:
        return Mosaic([Tile((), root)])
    tiles, inside = mosaic
    moves = leaves.moves_of(leaves.sources[leaf])
    if moves is None or (moves and inside):
        raise FusionError(UNSPLIT)
    for move in moves:
        tiles = [new for tile in tiles if (new := moved_tile(leaves, tile, move))]
    if not tiles or (bare(root) is not leaf and any(True for _ in uncovered([each.cuts for each in tiles]))):
        raise FusionError("fuse takes no step after a pad")
    found = []
    for cuts, node in tiles:
        # The mosaic's own leaf is set aside, since only the other leaves are to be cut. A number has no shape.
        aside = leaves.defer(leaves.tensor_of(leaves.sources[leaf]).new_empty(()), None)
        rest = (
            root if bare(root) is leaf else leaves.moved(substituted([root], {leaf: aside})[0], cut_moves(shape, cuts))
        )
        if rest is None:
            raise FusionError(UNSPLIT)
        inner = mosaic_of(leaves, substituted([rest], {leaf: node, aside: node})[0], window_shape(shape, cuts))
        if inner.inside and (len(tiles) > 1 or {cut.axis for cut in cuts} & {cut.axis for cut in inner.inside}):
            raise FusionError(UNSPLIT)
        found += [Tile(within(cuts, each.cuts), each.node) for each in inner.tiles]
        inside = tuple(sorted(inside + inner.inside))
    return Mosaic(found, inside)

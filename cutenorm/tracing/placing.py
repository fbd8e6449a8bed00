"""Finds the tiles in which a function's results are computed, so that those with the same rows share one kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..formula import steps
from ..formula.graph import Node, ancestors
from ..formula.windows import Cut, window_shape
from .errors import MOST_UNROLLED, FusionError
from .frames import opposite_views
from .heads import widened
from .leaves import Leaves
from .mosaics import Mosaic, Tile, mosaic_of, within
from .moves import cut_moves, moves_of
from .views import Intermediate, Stored, ViewStep, shares_memory, take_views


class Reframing(NamedTuple):
    """A value that later steps saw through a permutation or a reshape."""

    traced: Intermediate
    leaves: frozenset[Node]  # These are its leaves of the full size.


@dataclass
class Placement:
    index: int  # This is its position among the function's results.
    node: Node
    tensor: Tensor  # The kernel writes this view of the result.
    back: tuple[ViewStep, ...]  # These views lead from there to the result.
    stored: Stored | None
    mosaic: Mosaic = field(default=Mosaic(()))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.shape if self.stored else self.tensor.shape)


def has_rows(root: Node) -> bool:
    return any(each.reduces or each.op == "rotate" for each in ancestors(steps.expanded([root])))


def reframe(leaves: Leaves, result: Placement, reframing: Reframing) -> None:
    """Computes a result in the shape in which later steps saw its tensors, if it can be."""
    traced = reframing.traced
    if result.stored or result.shape != traced.base.shape or reframing.leaves.isdisjoint(ancestors([result.node])):
        return
    node, view = (
        leaves.moved(result.node, moves_of(result.shape, traced.views)),
        take_views(result.tensor, traced.views),
    )
    if node and shares_memory(view, result.tensor) and (back := opposite_views(traced, view, leaves.depends_on)):
        result.node, result.tensor, result.back = node, view, back + result.back


def unrolled(leaves: Leaves, tile: Tile, shape: tuple[int, ...], rows: Sequence[int]) -> list[Tile]:
    """Splits a tile that has one short axis more than `rows` into a tile for each entry of that axis."""
    own = window_shape(shape, tile.cuts)
    for axis in range(-2, -len(own) - 1, -1) if len(own) == len(rows) + 1 else ():
        if own[axis] <= MOST_UNROLLED and (*own[:axis], *own[axis + 1 : -1]) == tuple(rows[:-1]):
            cuts = [(Cut(axis, entry, entry + 1, own[axis], drops=True),) for entry in range(own[axis])]
            nodes = [leaves.moved(tile.node, cut_moves(own, each)) for each in cuts]
            if all(nodes):
                return [Tile(within(tile.cuts, each), node) for each, node in zip(cuts, nodes, strict=True) if node]
    return [tile]


def placed(
    leaves: Leaves, computed: Sequence[tuple[int, Intermediate]], reframings: Sequence[Reframing]
) -> list[Placement]:
    results = []
    for index, traced in computed:
        assert traced.node
        results.append(Placement(index, *widened(leaves, traced.node, traced.base), traced.stored))
    for reframing in reframings:
        if len({each.shape[:-1] for each in results}) > 1:
            for each in results:
                reframe(leaves, each, reframing)
    for each in results:
        each.mosaic = mosaic_of(leaves, each.node, each.shape)
        if any(index < 0 for index, _ in leaves.read_by(tile.node for tile in each.mosaic.tiles).values()):
            raise FusionError("fuse takes no `cat` or pad of the heads of a row that was normalised as a whole")
    with_rows = [
        window_shape(each.shape, cuts) for each in results for cuts, node in each.mosaic.tiles if has_rows(node)
    ]
    for each in results if with_rows and leaves.row_axis == -1 and not leaves.groups else ():
        tiles = [
            new for tile in each.mosaic.tiles for new in unrolled(leaves, tile, each.shape, min(with_rows, key=len))
        ]
        each.mosaic = each.mosaic._replace(tiles=tiles)
    return results

"""The leaves of a traced formula. Each is a view of one of the call's tensors, or of a value that is resolved later."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..formula import steps
from ..formula.dtypes import FLOATS, INDICES, MASK, dtype_name
from ..formula.graph import Broadcast, Node, ancestors, operand, substituted
from ..torch_private import without_modes
from .errors import NeedsSizes, Unsupported
from .moves import Follower, Move, moves_of
from .views import ALONG_CHANNELS, ANY_SIZE, AS_TABLE, Source, shares_memory, take_views


class Leaves:
    def __init__(self, has_dynamic_axes: bool) -> None:
        self.has_dynamic_axes = has_dynamic_axes
        self.inputs: list[Tensor] = []
        # Each is a tensor, with what it stands for. Its sources have negative indices, from -1 down.
        self.deferred: list[tuple[Tensor, Any]] = []
        self.sources: dict[Node, Source] = {}
        self.by_view: dict[Hashable, Node] = {}
        self.tensors: dict[Source, Tensor] = {}
        self.row_axis, self.groups = -1, 0  # The first reduction sets one of these.

    def depends_on(self, size: int) -> None:
        if self.has_dynamic_axes and size and size % ANY_SIZE == 0:
            raise NeedsSizes("it depends on a size that changes")

    def tensor_of(self, source: Source) -> Tensor:
        index, views = source
        if not views:
            return self.inputs[index] if index >= 0 else self.deferred[-1 - index][0]
        if source not in self.tensors:
            self.tensors[source] = take_views(self.tensor_of(Source(index, views[:-1])), views[-1:])
        return self.tensors[source]

    def shape_of(self, leaf: Node) -> tuple[int, ...]:
        return tuple(self.tensor_of(self.sources[leaf]).shape)

    def view_key(self, source: Source) -> Hashable:
        """Returns a key that is equal for sources that are the same view, however it is spelt."""
        tensor = self.tensor_of(Source(source.index_))
        if not tensor.dim() or {ALONG_CHANNELS, AS_TABLE}.intersection(source.views):
            return source
        with without_modes():
            view = take_views(dense := torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), source.views)
            strides = tuple(stride for size, stride in zip(view.shape, view.stride(), strict=True) if size != 1)
            return (source.index_, view.shape, strides, view.storage_offset()) if shares_memory(view, dense) else source

    def leaf(self, source: Source, dtypes: Sequence[str] = (*FLOATS, MASK)) -> Node:
        """Returns the node of a source. Every leaf counts as an element until the whole shape is known."""
        dtype = dtype_name(self.tensor_of(source).dtype)
        if dtype not in dtypes:
            raise Unsupported(f"on a tensor of {dtype}")
        if (key := self.view_key(source)) not in self.by_view:
            self.by_view[key] = operand(f"leaf {len(self.sources)}", Broadcast.ELEMENT, dtype)
            self.sources[self.by_view[key]] = source
        return self.by_view[key]

    def defer(self, tensor: Tensor, meaning: Any) -> Node:
        self.deferred.append((tensor, meaning))
        return self.leaf(Source(-len(self.deferred)))

    def read_by(self, roots: Iterable[Node]) -> dict[Node, Source]:
        nodes = set(ancestors(roots))
        return {leaf: source for leaf, source in self.sources.items() if leaf in nodes}

    def deferred_in(self, root: Node, kind: type) -> dict[Node, Any]:
        """Returns the leaves of a node that stand for a deferred value of that kind, each with that value."""
        meanings = {
            leaf: self.deferred[-1 - index][1] for leaf, (index, _) in self.read_by([root]).items() if index < 0
        }
        return {leaf: meaning for leaf, meaning in meanings.items() if isinstance(meaning, kind)}

    def moves_of(self, source: Source) -> Sequence[Move] | None:
        return moves_of(tuple(self.tensor_of(Source(source.index_)).shape), source.views)

    def followed(self, source: Source, moves: Sequence[Move]) -> Source | None:
        """Returns the source with the views by which it follows these moves, if it can."""
        index, shape = source.index_, tuple(self.tensor_of(source).shape)
        if source.views[-1:] == (AS_TABLE,):  # Its rows are not the result's, so it follows only parts of the columns.
            columns = [each._replace(before=shape, after=shape) for each in moves if each.axis == -1]
            table = self.followed(Source(index, source.views[:-1]), columns)
            return table and Source(index, (*table.views, AS_TABLE))
        follower = Follower(
            source.views, shape, self.depends_on, lambda views: self.tensor_of(Source(index, views)).shape
        )
        return Source(index, follower.views + follower.picks) if not shape or all(map(follower.follow, moves)) else None

    def moved(self, root: Node, moves: Sequence[Move] | None) -> Node | None:
        """Returns the node of a value after these moves, or None if they cannot be made before its steps."""
        nodes = ancestors(steps.expanded([root]))
        ops, has_strangers = (
            {each.op for each in nodes},
            any(each.broadcast and each not in self.sources for each in nodes),
        )
        if moves is None or (moves and has_strangers):  # Dropout's keys and a rotation's pieces have no source.
            return None
        has_rows = any(each.reduces for each in nodes) or not ops.isdisjoint(("rotate", "angles"))
        for move in moves:
            if has_rows and (self.groups or not move.keeps(self.row_axis)):
                return None
            if "pick" in ops and not (move.keeps(-1) or (move.axis == -1 and len(move.entries) > 1)):
                return None
        followed = {}
        for leaf, source in self.read_by([root]).items():
            if (new := self.followed(source, moves)) is None:
                return None
            followed[leaf] = self.leaf(new, (*FLOATS, MASK, *INDICES))
        return substituted([root], followed)[0]

"""Turns the leaves that one part of a formula reads into its operands, and finds the windows among those."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import torch

from ..formula import steps
from ..formula.dtypes import INDICES
from ..formula.graph import Broadcast, Node, ancestors, operand
from ..formula.windows import Cut, Cuts, Window, overlap
from .errors import FusionError
from .leaves import Leaves
from .moves import Shape, is_pick
from .views import ALONG_CHANNELS, AS_TABLE, NEW_FIRST_AXIS, Source, ViewStep


class Read(NamedTuple):
    leaf: Node
    operand: Node
    source: Source  # With these views, its rows lie along the last axis.
    spans_rows: bool = False  # It has an entry for each row, so its gradient is no sum and can be a window.


def rows_last(leaves: Leaves, rank: int) -> tuple[ViewStep, ...]:
    """Returns the view that moves the reduced axis to the end."""
    if leaves.row_axis == -1 or not rank:
        return ()
    if rank < -leaves.row_axis:
        return (ViewStep("unsqueeze", "default", (-1,)),)
    return (ViewStep("movedim", "int", (leaves.row_axis, -1)),)


def cuts_with_rows_last(leaves: Leaves, cuts: Cuts) -> Cuts:
    row = leaves.row_axis
    return tuple(sorted(cut._replace(axis=-1 if cut.axis == row else cut.axis - (cut.axis > row)) for cut in cuts))


class OperandList:
    """Collects the operands of all parts. Each part has its own, even where two read the same tensor."""

    def __init__(self, leaves: Leaves, names: Sequence[str]) -> None:
        self.leaves, self.names, self.reads = leaves, names, list[Read]()

    def add(self, leaf: Node, broadcast: Broadcast, source: Source, spans_rows: bool = False) -> Node:
        name = self.names[source.index_]
        name = f"view {len(self.reads)} of {name}" if any(each.operand.name == name for each in self.reads) else name
        self.reads.append(Read(leaf, operand(name, broadcast, str(leaf.dtype)), source, spans_rows))
        return self.reads[-1].operand

    def in_order(self, roots: Sequence[Node]) -> list[tuple[Node, Source]]:
        return sorted(self.leaves.read_by(roots).items(), key=lambda item: item[1].index_)

    def of_rows(self, roots: Sequence[Node], least: Shape) -> tuple[dict[Node, Node], torch.Size]:
        """Returns what each leaf becomes, and the shape that they broadcast to, which is `least` or more."""
        tables = {each.inputs[0] for each in ancestors(roots) if each.op in ("angles", "pick")}
        sources = {
            leaf: Source(index, views + rows_last(self.leaves, len(self.leaves.shape_of(leaf))))
            for leaf, (index, views) in self.in_order(roots)
        }
        shapes = {leaf: self.leaves.tensor_of(source).shape for leaf, source in sources.items()}
        own = torch.broadcast_shapes(
            *(
                shape[-1:] if AS_TABLE in sources[leaf].views else (*shape[:-1], 1) if leaf in tables else shape
                for leaf, shape in shapes.items()
            )
        )
        full, plain = torch.broadcast_shapes(own, least), [leaf for leaf in sources if leaf not in tables]
        if full != own and plain:  # A tile such as a class token is the same for many rows.
            for size in full:
                self.leaves.depends_on(size)
            index, views = sources[plain[0]]
            sources[plain[0]], shapes[plain[0]] = (
                Source(index, (*views, ViewStep("expand", "default", (tuple(full),)))),
                full,
            )
        made = {}
        for leaf, (index, views) in sources.items():
            shape = shapes[leaf]
            broadcast = Broadcast.COLUMN if shape[-1:] == full[-1:] else Broadcast.ROW
            broadcast = Broadcast.TABLE if leaf in tables else Broadcast.ELEMENT if shape == full else broadcast
            broadcast = Broadcast.INDEX if leaf.dtype in INDICES else broadcast
            source = Source(index, tuple(each for each in views if each != AS_TABLE))
            made[leaf] = self.add(leaf, broadcast, source, leaf not in tables and shape[:-1] == full[:-1])
        return made, full

    def of_groups(self, roots: Sequence[Node]) -> tuple[dict[Node, Node], torch.Size]:
        if along_rows := [each.op for each in ancestors(roots) if each.op in ("dropout", "rotate", steps.pick.name)]:
            raise FusionError(f"fuse takes no {along_rows[0]} beside a norm over groups of channels")
        read = self.in_order(roots)
        shapes = {leaf: self.leaves.shape_of(leaf) for leaf, source in read if ALONG_CHANNELS not in source.views}
        full, made = torch.broadcast_shapes(*shapes.values()), {}
        for leaf, (index, views) in read:
            shape, name = shapes.get(leaf), self.names[index]
            if shape is None:
                views = views[:-1]
            elif shape != full:
                lined_up = (*[1] * (len(full) - len(shape)), *shape)
                if any(size != 1 for size in lined_up[2:]) or full not in shapes.values():
                    raise FusionError(
                        f"{name} must have the shape of GroupNorm's input, or one value for all of its pixels"
                    )
                views += (NEW_FIRST_AXIS,) * (len(full) - len(shape))
                if lined_up[1] != full[1]:
                    self.leaves.depends_on(full[1])
                    views += (ViewStep("expand", "default", ((-1, full[1], *[-1] * (len(full) - 2)),)),)
            made[leaf] = self.add(leaf, Broadcast.ELEMENT if shape == full else Broadcast.COLUMN, Source(index, views))
        return made, full

    def as_window(self, read: Read) -> tuple[Source, Cuts]:
        """Returns an operand as a window, if its last views take entries or runs of some axes."""
        leaves, source = self.leaves, self.leaves.sources[read.leaf]
        moves, turn = leaves.moves_of(source), rows_last(leaves, len(leaves.shape_of(read.leaf)))
        is_as_traced = read.spans_rows and read.source.views == source.views + turn
        standard = leaves.followed(Source(source.index_), moves) if moves and is_as_traced else None
        if standard is None:
            return read.source, ()
        views, entries, cuts = list(standard.views), list[int](), list[Cut]()
        while views and is_pick(views[-1]):
            entries.insert(0, views.pop().arguments[1])
        if views and views[-1].op == "slice" and views[-1].arguments[3] == 1:
            axis, start, stop, _ = views.pop().arguments
            cuts.append(Cut(axis, start, stop, leaves.tensor_of(Source(source.index_, tuple(views))).shape[axis]))
        whole = leaves.tensor_of(Source(source.index_, tuple(views))).shape
        cuts += [
            Cut(axis - len(whole), entry, entry + 1, whole[axis], drops=True) for axis, entry in enumerate(entries)
        ]
        return Source(source.index_, (*views, *turn)), cuts_with_rows_last(leaves, tuple(cuts))

    def windows(self, may_share: bool) -> tuple[list[Source], list[Window]]:
        """Returns the tensors of the launch, and each operand's window. Slices that lie apart share their tensor."""
        found, by_whole = [self.as_window(each) for each in self.reads], defaultdict(list)
        for whole, cuts in found:
            by_whole[whole].append(cuts)
        shared = {
            whole
            for whole, boxes in by_whole.items()
            if may_share and len(boxes) > 1 and not any(overlap(*pair) for pair in combinations(boxes, 2))
        }
        tensors, windows = list[Source](), []
        for read, (whole, cuts) in zip(self.reads, found, strict=True):
            if whole not in shared or whole not in tensors:
                tensors.append(whole if whole in shared else read.source)
            windows.append(Window(tensors.index(whole), cuts) if whole in shared else Window(len(tensors) - 1))
        return tensors, windows

"""Recognises a rotation, however it is spelt: some of a row's columns are taken out, worked on, and joined again.

Until it is joined, such a piece is a leaf. The two members of a pair are each written in terms of the row and of its
rotation. If they then come out the same, that is the joined row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..formula import steps
from ..formula.dtypes import dtype_name
from ..formula.graph import Broadcast, Node, ancestors, operand, rewritten, substituted
from ..formula.pairing import Pairing
from ..formula.steps import rounded
from .errors import FusionError, Unsupported
from .leaves import Leaves
from .views import Intermediate, Source, ViewStep, row_view

NO_ROTATION = "other than to join the pairs of a rotation along the last axis"


class Piece(NamedTuple):
    row: Node
    columns: range
    width: int  # This is the width of the whole row.


def with_signs_outside(roots: Sequence[Node]) -> list[Node]:
    """Rewrites the roots in a form that depends neither on where a minus sign stands nor on the order of two terms.

    No bit changes.
    """
    seen: dict[Node, int] = {}

    def rule(node: Node) -> Node:
        signs = [each.op == "negate" for each in node.inputs]
        plain = [each.inputs[0] if sign else each for each, sign in zip(node.inputs, signs, strict=True)]
        in_order = sorted(plain, key=lambda each: seen.setdefault(each, len(seen)))
        if node.op == "negate":
            node, is_negative = plain[0], not signs[0]
        elif node.op == "round":
            node, is_negative = rounded(plain[0], str(node.dtype)), signs[0]
        elif node.op == "multiply":
            node, is_negative = in_order[0] * in_order[1], signs[0] != signs[1]
        elif node.op in ("add", "subtract") and (signs[0] == signs[1]) == (node.op == "add"):
            node, is_negative = in_order[0] + in_order[1], signs[0]
        elif node.op in ("add", "subtract"):
            node, is_negative = plain[signs[0]] - plain[not signs[0]], False
        else:
            is_negative = False
        return -node if is_negative else node

    return rewritten(roots, rule)


class KnownTensors(Protocol):
    """What the joiner asks of the recogniser. Inside `with` it, ops are recognised as the traced code's are."""

    kept: list[Tensor]
    leaves: Leaves

    def __enter__(self) -> Any: ...
    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> Any: ...
    def lookup(self, tensor: Tensor) -> Intermediate: ...
    def remember(self, tensor: Tensor, traced: Intermediate) -> None: ...
    def exact(self, value: Tensor | float) -> Node: ...


class Joiner:
    def __init__(self, recogniser: KnownTensors) -> None:
        self.recogniser = recogniser
        self.pieces: dict[Node, Piece] = {}
        self.views: dict[Node, str] = {}  # the op that made each
        self.complexes: dict[int, Sequence[Tensor]] = {}  # the real and the imaginary part
        self.unfilled: dict[int, dict[range, Node]] = {}  # what has been written to each empty tensor

    def piece(self, piece: Piece, op: str) -> Node:
        made = operand(f"piece {len(self.pieces)}", Broadcast.ELEMENT, piece.row.dtype or "float64")
        leaf = next((leaf for leaf, each in self.pieces.items() if each == piece), made)
        self.pieces[leaf], self.views[leaf] = piece, op
        return leaf

    def check_whole(self, roots: Sequence[Node]) -> None:
        nodes = ancestors(roots)
        for leaf in (each for each in nodes if each in self.pieces):
            raise FusionError(
                f"fuse cannot take aten.{self.views[leaf]} of a result, other than in a rotation; "
                "take this view before the norm or after the last step"
            )
        if self.recogniser.leaves.row_axis != -1 and any(each.op == "rotate" for each in nodes):
            raise FusionError("fuse takes a rotation only with norms along the last axis")

    def translate(self, name: str, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Returns the op's result, or None if it is no part of a rotation."""
        if name in ("cat", "stack"):
            return self.concatenate(op(*args, **kwargs), name == "stack", *args, **kwargs)
        # torch adds the second.
        if name == "empty_like" or (name == "detach" and self.unfilled.get(id(args[0])) == {}):
            self.recogniser.remember(result := op(*args, **kwargs), Intermediate(result))
            self.unfilled[id(result)] = {}
            return result
        if name == "copy_" and id(self.recogniser.lookup(args[0]).base) in self.unfilled:
            return self.assign(*args[:2])
        is_product = name == "mul" and all(isinstance(each, Tensor) and each.is_complex() for each in args)
        if name == "view_as_complex" or is_product or (name == "view_as_real" and id(args[0]) in self.complexes):
            return self.complex_op(name, op, args)
        return None

    def complex_op(self, name: str, op: Any, args: Sequence[Tensor]) -> Tensor:
        result = op(*args)
        with self.recogniser:
            if name == "view_as_real":
                return torch.stack(list(self.complexes[id(args[0])]), -1)
            if name == "view_as_complex":
                self.complexes[id(result)] = args[0].unbind(-1)
            else:
                (a, b), (c, d) = (self.complexes.get(id(each)) or torch.view_as_real(each).unbind(-1) for each in args)
                self.complexes[id(result)] = a * c - b * d, a * d + b * c
        self.recogniser.remember(result, Intermediate(result))
        return result

    def concatenate(self, result: Tensor, stacks: bool, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
        if dim not in (-1, result.dim() - 1) or not parts[0].dim():
            raise Unsupported(NO_ROTATION)
        nodes = [rounded(self.recogniser.exact(each), dtype_name(result.dtype)) for each in parts]
        base = result.flatten(-2) if stacks else result
        node = self.join(nodes, [each.shape[-1] for each in parts], stacks, base)
        views = (ViewStep("unflatten", "int", (-1, (-1, 2))),) if stacks else ()
        self.recogniser.remember(result, Intermediate(base, node, views=views))
        self.recogniser.kept.append(base)
        return result

    def assign(self, target: Tensor, value: Tensor) -> Tensor:
        traced = self.recogniser.lookup(target)
        base, view = traced.base, row_view(traced.base.shape, traced.views)
        if view is None or view.is_permuted or value.shape != target.shape:
            raise Unsupported(NO_ROTATION)
        written = self.unfilled[id(base)]
        written[view.columns] = rounded(self.recogniser.exact(value), dtype_name(base.dtype))
        if sorted(column for columns in written for column in columns) == list(range(base.shape[-1])):
            ranges = sorted(self.unfilled.pop(id(base)), key=lambda columns: columns.start)
            if len({columns.step for columns in ranges}) > 1:
                raise Unsupported(NO_ROTATION)
            node = self.join([written[each] for each in ranges], [*map(len, ranges)], ranges[0].step > 1, base)
            self.recogniser.remember(base, Intermediate(base, node))
        return target

    def pieces_of(self, nodes: Sequence[Node], leading: Sequence[int]) -> dict[Node, Piece]:
        """Finds the runs of columns that the nodes read. Where no norm comes first, they are slices of arguments."""
        used, leaves = ancestors(nodes), self.recogniser.leaves
        found = {leaf: self.pieces[leaf] for leaf in used if leaf in self.pieces}
        for leaf, (index, views) in [] if found else leaves.read_by(nodes).items():
            for kept in reversed(range(len(views))):
                whole = leaves.tensor_of(source := Source(index, views[:kept]))
                view = row_view(whole.shape, views[kept:])
                if view and not view.is_permuted and whole.shape == (*leading, 2 * len(view.columns)):
                    found[leaf] = Piece(leaves.leaf(source), view.columns, whole.shape[-1])
                    break
        return found

    def with_tables(self, node: Node, pieces: dict[Node, Node], pairing: Pairing, size: int) -> Node:
        """Turns the arguments that meet a piece of `size` columns into tables."""
        if any(each.op == "pick" for each in ancestors([node])):
            raise Unsupported("of a rotation whose table is picked by an index; pick its rows outside of fuse")
        tables = {
            leaf: steps.angles(leaf, pairing.head, size, *pairing)
            for leaf in self.recogniser.leaves.read_by([node])
            if self.recogniser.leaves.shape_of(leaf)[-1:] == (size,)
        }
        return substituted([node], tables | pieces)[0]

    def join(self, nodes: Sequence[Node], sizes: Sequence[int], interleave: bool, result: Tensor) -> Node:
        pieces = self.pieces_of(nodes, result.shape[:-1])
        if len({each.width for each in pieces.values()}) != 1:
            raise Unsupported(NO_ROTATION)
        places = [range(sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]
        stays = all(
            pieces[leaf].columns == place
            for node, place in zip(nodes, places, strict=True)
            for leaf in ancestors([node])
            if leaf in pieces
        )
        return (
            self.with_the_rest(nodes, places, pieces)
            if stays and not interleave
            else self.paired(nodes, sizes, interleave, pieces)
        )

    def paired(self, nodes: Sequence[Node], sizes: Sequence[int], adjacent: bool, pieces: dict[Node, Piece]) -> Node:
        half, start = sizes[0], min(each.columns.start for each in pieces.values())
        pairing = Pairing(next(iter(pieces.values())).width, start, 2 * half, int(adjacent))
        rotated = range(start, start + 2 * half)
        members = (rotated[::2], rotated[1::2]) if adjacent else (rotated[:half], rotated[half:])
        if list(sizes) != [half] * 2 or {each.columns for each in pieces.values()} != set(members):
            raise Unsupported(NO_ROTATION)
        meanings, firsts, seconds = dict[Node, Node](), {}, {}
        for leaf, (row, columns, _) in pieces.items():
            number = [each.row for each in pieces.values()].index(row)
            own, turned = (
                operand(f"{name} {number}", Broadcast.ELEMENT, str(leaf.dtype)) for name in ("own", "turned")
            )
            rotation = steps.rotate(row, *pairing)
            meanings |= {own: row, turned: rounded(rotation, row.dtype) if row.dtype else rotation}
            firsts[leaf], seconds[leaf] = (own, turned) if columns == members[0] else (-turned, own)
        first, second = with_signs_outside([*substituted(nodes[:1], firsts), *substituted(nodes[1:], seconds)])
        if first is not second:
            raise Unsupported(NO_ROTATION)
        row = self.with_tables(first, meanings, pairing, half)
        return row if pairing.size == pairing.head else self.piece(Piece(row, rotated, pairing.head), "cat")

    def with_the_rest(self, nodes: Sequence[Node], places: Sequence[range], pieces: dict[Node, Piece]) -> Node:
        """Joins columns that have been rotated with those on either side of them."""
        rows, width = {leaf: each.row for leaf, each in pieces.items()}, places[-1].stop
        inside, outside = [], set()
        for node, place in zip(nodes, places, strict=True):
            (widened,) = substituted([node], rows)
            found = {Pairing.of(each) for each in ancestors([widened]) if each.op == "rotate"}
            if fitting := [each for each in found if each[:3] == (width, place.start, len(place))]:
                inside.append((self.with_tables(node, rows, fitting[0], len(place)), fitting[0]))
            elif self.with_tables(node, rows, Pairing(width, 0, width, 0), len(place)) is widened:
                outside.add(widened)
            else:
                raise Unsupported(NO_ROTATION)
        if len(inside) != 1 or len(outside) != 1:
            raise Unsupported(NO_ROTATION)
        ((rotated, pairing),), (rest,) = inside, outside
        row = steps.if_rotated(rotated, rest, *pairing)
        return rounded(row, rotated.dtype) if rotated.dtype and rotated.dtype == rest.dtype else row

"""Steps on the heads of a row that was normalised as a whole, such as RoPE after a norm across heads.

While the code is traced, the heads are the rows of a new leaf. In the end the steps are widened to the whole row, and
what is the same for each head becomes a table.
"""

from typing import NamedTuple

from torch import Tensor

from ..formula import steps
from ..formula.graph import Node, ancestors, literal, rewritten, substituted
from ..formula.pairing import Pairing
from ..formula.steps import rounded
from .errors import FusionError
from .leaves import Leaves
from .moves import Move, moves_of, permutation
from .views import Intermediate, Source, ViewStep, shares_memory, take_views


class Heads(NamedTuple):
    row: Node


def splits_the_row(move: Move) -> bool:
    return bool(move.reshape) and move.after[:-2] == move.before[:-1] and 1 not in move.after[-2:]


def as_heads(leaves: Leaves, node: Node, traced: Intermediate) -> Node | None:
    """Returns the node of a result whose views split its rows into heads, or None if they do not."""
    moves = moves_of(tuple(traced.base.shape), traced.views) or ()
    count = next((index + 1 for index, move in enumerate(moves) if splits_the_row(move)), 0)
    if not count or leaves.row_axis != -1 or leaves.groups or not (row := leaves.moved(node, moves[: count - 1])):
        return None
    heads = take_views(traced.base, traced.views[:count])
    known = (
        -1 - at
        for at, (each, meaning) in enumerate(leaves.deferred)
        if meaning == Heads(row) and each.shape == heads.shape
    )
    index = next(known, None)
    return leaves.moved(leaves.leaf(Source(index)) if index else leaves.defer(heads, Heads(row)), moves[count:])


def dense_copy(leaves: Leaves, table: Node) -> Node:
    """Has torch copy a strided table, which every head would otherwise read an element at a time."""
    index, views = leaves.sources[table]
    return leaves.leaf(Source(index, (*views, ViewStep("contiguous", "default", ()))))


def widened(leaves: Leaves, root: Node, result: Tensor) -> tuple[Node, Tensor, tuple[ViewStep, ...]]:
    """Returns a value as whole rows: its node, its tensor, and the views that lead back to `result`."""
    if not (found := leaves.deferred_in(root, Heads)):
        return root, result, ()
    refusal = FusionError("after a row is split into heads, fuse takes only a rotation and pointwise steps")
    moves = leaves.moves_of(leaves.sources[next(iter(found))])
    heads = leaves.tensor_of(Source(leaves.sources[next(iter(found))].index_))
    view = leaves.tensor_of(leaves.sources[next(iter(found))])
    if moves is None or view.shape != result.shape or view.dim() != heads.dim() or view.numel() != heads.numel():
        raise refusal
    # The strides of a dense tensor name its axes. Any choice serves among those of size 1.
    dense = take_views(heads.new_empty(heads.shape), leaves.sources[next(iter(found))].views)
    back = sorted(range(view.dim()), key=lambda axis: (-dense.stride()[axis], view.shape[axis] != 1))
    node, tensor = leaves.moved(root, [permutation(tuple(view.shape), back)]), result.permute(back)
    if (
        node is None
        or tensor.shape != heads.shape
        or any(each.reduces or each.op == "pick" for each in ancestors(steps.expanded([node])))
    ):
        raise refusal
    if not shares_memory(rows := tensor.flatten(-2), result):
        raise FusionError("fuse needs the heads of a result to follow each other in memory, as those of its input do")

    (count, size), tables = heads.shape[-2:], {each.inputs[0] for each in ancestors([node]) if each.op == "angles"}
    wide: dict[Node, Node] = {}
    for leaf, (index, views) in leaves.read_by([node]).items():
        own = (1, 1, *leaves.shape_of(leaf))[-2:]
        flat = (
            leaves.leaf(Source(index, (*views, ViewStep("flatten", "using_ints", (-2, -1)))))
            if leaves.shape_of(leaf)[1:]
            else leaf
        )
        if heads_of := leaves.deferred_in(leaf, Heads).get(leaf):
            if views or own != (count, size):
                raise refusal
            wide[leaf] = heads_of.row
        elif own in ((count, size), (1, 1)) and leaf not in tables or (own[0] == 1 and leaf in tables):
            is_strided = leaf in tables and leaves.tensor_of(leaves.sources[flat]).stride(-1) != 1
            wide[leaf] = dense_copy(leaves, flat) if is_strided else flat
        elif own == (1, size) and size % 2 == 0 and leaf.dtype != "bool":
            wide[leaf] = rounded(steps.angles(flat, count * size, size, *Pairing(size, 0, size, 0)), str(leaf.dtype))
        else:
            raise refusal

    def rule(each: Node) -> Node:
        return (
            each.with_inputs([each.inputs[0], literal(count * size), *each.inputs[2:]]) if each.op == "angles" else each
        )

    forth = ViewStep("permute", "default", (tuple(back.index(axis) for axis in range(len(back))),))
    return (
        substituted(rewritten([node], rule), wide)[0],
        rows,
        (ViewStep("unflatten", "int", (-1, (count, size))), forth),
    )

"""What each tensor of a trace stands for, and the node that gives its value, whatever views were taken on the way."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from ..formula import steps
from ..formula.dtypes import FLOATS, INDICES
from ..formula.graph import Node, ancestors, literal, number, operand, substituted
from ..formula.steps import rounded
from ..ops.checks import LARGEST_FLOAT
from .aten import Axes
from .errors import Unsupported
from .frames import opposite_views
from .heads import as_heads
from .leaves import Leaves
from .moves import moves_of
from .pieces import Joiner, Piece
from .placing import Reframing, has_rows
from .views import (
    ALONG_CHANNELS,
    AS_TABLE,
    PERMUTATIONS,
    Intermediate,
    RowView,
    Source,
    ViewStep,
    changes_nothing,
    row_view,
    shares_memory,
    take_views,
)

LITERALS = (0, 1, -1, 2, 0.5)  # Other numbers are passed at launch, so that a new value compiles nothing.


class TracedTensors:
    """The state of a trace. The rules of aten.py ask it for the nodes of an op's arguments."""

    def __init__(self, has_dynamic_axes: bool) -> None:
        self.leaves = Leaves(has_dynamic_axes)
        self.tensors, self.depends_on = self.leaves.inputs, self.leaves.depends_on
        self.kept: list[Tensor] = []  # Every tensor is kept alive, so that no id is used twice.
        self.traced: dict[int, Intermediate] = {}
        self.reframings: list[Reframing] = []
        self.numbers: dict[Node, float] = {}
        self.masks: dict[tuple[Node, Node], Tensor] = {}  # It holds each dropout's keys, and its input.
        self.joiner = Joiner(cast(Any, self))  # It also enters the mode that a Recogniser is.
        self.reduced_sizes: list[int] = []
        self.dtype = "float32"  # The present op computes in this dtype.

    @property
    def device(self) -> torch.device:
        return next((each.device for each in self.tensors if each.is_cuda), torch.device("cpu"))

    def add_input(self, tensor: Tensor) -> None:
        self.remember(tensor, Intermediate(tensor, argument=len(self.tensors)))
        self.tensors.append(tensor)

    def is_number_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and not tensor.dim() and self.device.type == "cuda"

    def lookup(self, tensor: Tensor) -> Intermediate:
        if id(tensor) not in self.traced:
            raise Unsupported("on a tensor that was written through another view")
        return self.traced[id(tensor)]

    def remember(self, tensor: Tensor, traced: Intermediate) -> None:
        self.kept.append(tensor)
        self.traced[id(tensor)] = traced

    def number(self, value: float) -> Node:
        self.numbers[made := number(f"number {len(self.numbers)}")] = float(value)
        return made

    def exact(self, value: Tensor | float) -> Node:
        if not isinstance(value, Tensor):
            if not isinstance(value, int | float) or not abs(value) <= LARGEST_FLOAT:
                raise Unsupported(f"with {value!r}, which is no finite fp32 number")
            return literal(value) if value in LITERALS else self.number(value)
        traced = self.lookup(value)
        if traced.argument is not None:
            moves = [ViewStep("number_to_device", "", (self.device,))] if self.is_number_on_host(value) else []
            return self.leaves.leaf(Source(traced.argument, (*traced.views, *moves)))
        if traced.stored:
            raise Unsupported("on codes or scales, which can only be returned")
        if traced.node is None:
            raise Unsupported("on a tensor that is complex or not yet filled, other than in a rotation")
        return self.through_views(traced.node, traced) if traced.views else traced.node

    def follows_any_view(self, node: Node, traced: Intermediate) -> bool:
        """Tests for pointwise arithmetic whose leaves can take its views just as they are."""
        nodes = ancestors(steps.expanded([node]))
        if any(each.reduces or each.op in ("dropout", "rotate") or each in self.joiner.pieces for each in nodes):
            return False
        shapes = {self.leaves.shape_of(leaf) for leaf in self.leaves.read_by([node])} - {()}
        return shapes <= {traced.base.shape} or all(step.op in PERMUTATIONS for step in traced.views)

    def view_of_rows(self, node: Node, traced: Intermediate) -> RowView | None:
        view = (
            row_view(traced.base.shape, traced.views) if self.leaves.row_axis == -1 and not self.leaves.groups else None
        )
        return None if view and view.is_permuted and any(each.op == "dropout" for each in ancestors([node])) else view

    def through_views(self, node: Node, traced: Intermediate) -> Node:
        """Returns the node of a view of a result. The tensors that it is computed from take that view instead."""
        view, moves = self.view_of_rows(node, traced), moves_of(tuple(traced.base.shape), traced.views)
        is_piece = view and len(view.columns) < traced.base.shape[-1] and not self.follows_any_view(node, traced)
        if moves and not (is_piece and has_rows(node)) and (moved := self.leaves.moved(node, moves)):
            is_picked = any(each.op == "pick" for each in ancestors([node]))
            if all(each.axis is None for each in moves):
                whole = (
                    leaf for leaf in self.leaves.read_by([node]) if self.leaves.shape_of(leaf) == traced.base.shape
                )
                self.reframings.append(Reframing(traced, frozenset(whole)))
            if is_picked or not is_piece:
                return moved
        if view:
            return self.columns_of(node, view, traced)
        for count in range(len(moves or ()) - 1, 0, -1):  # It may first take some rows, and then some of their columns.
            rest = Intermediate(take_views(traced.base, traced.views[:count]), views=traced.views[count:])
            if moves and self.view_of_rows(node, rest) and (rows := self.leaves.moved(node, moves[:count])):
                return self.through_views(rows, rest)
        if heads := as_heads(self.leaves, node, traced):
            return heads
        raise Unsupported(f"on aten.{traced.views[0].op} of a result; take this view before the norm")

    def columns_of(self, node: Node, view: RowView, traced: Intermediate) -> Node:
        width = traced.base.shape[-1]
        if not self.joiner.pieces.keys().isdisjoint(ancestors([node])):
            return self.viewed_operands(node, view, width)
        row = self.viewed_operands(node, view._replace(columns=range(width)), width)
        is_whole = len(view.columns) == width
        return row if is_whole else self.joiner.piece(Piece(row, view.columns, width), traced.views[-1].op)

    def frame_among(self, tensors: Sequence[Tensor], result: Tensor) -> Intermediate | None:
        """Finds a result with views that its operands cannot be given."""
        for tensor, traced in zip(tensors, map(self.lookup, tensors), strict=True):
            if not (traced.node and traced.views and tensor.shape == result.shape and tensor.numel()):
                continue
            if not (self.follows_any_view(traced.node, traced) or self.view_of_rows(traced.node, traced)):
                return traced
        return None

    def in_frame(self, frame: Intermediate, tensor: Tensor, is_result: bool = False) -> Tensor:
        traced = Intermediate(tensor) if is_result else self.lookup(tensor)
        if (traced.views, traced.base.shape) == (frame.views, frame.base.shape):
            views, moved = tuple[ViewStep, ...](), traced.base.view(traced.base.shape)
        elif tensor.dim():
            opposite = opposite_views(frame, tensor, (lambda size: None) if is_result else self.depends_on)
            views, moved = traced.views + (opposite or ()), take_views(tensor, opposite or ())
            if opposite is None or (is_result and not shares_memory(moved, tensor)):
                raise Unsupported(f"on aten.{frame.views[0].op} of a result; take this view before the norm")
        else:
            return tensor
        self.remember(moved, replace(traced, views=() if changes_nothing(traced.base, views) else views))
        return moved

    def viewed_operands(self, node: Node, view: RowView, width: int) -> Node:
        nodes, moved = ancestors([node]), {}
        for leaf, source in self.leaves.read_by([node]).items():
            if AS_TABLE not in source.views:
                views = view.steps_for(self.leaves.tensor_of(source), width)
                moved[leaf] = self.leaves.leaf(Source(source.index_, source.views + views), [str(leaf.dtype)])
        for leaf, (row, columns, whole) in [each for each in self.joiner.pieces.items() if each[0] in nodes]:
            row = self.viewed_operands(row, view._replace(columns=range(whole)), whole)
            columns = columns[view.columns.start : view.columns.stop : view.columns.step]
            moved[leaf] = self.joiner.piece(Piece(row, columns, whole), "slice")
        return substituted([node], moved)[0]

    def promoted(self, value: Tensor | float) -> Node:
        is_rounded = isinstance(value, Tensor) and not self.is_number_on_host(value)
        return rounded(self.exact(value), self.dtype) if is_rounded else self.exact(value)

    def along(self, tensor: Tensor, axes: Axes) -> Node:
        listed = [axes] if isinstance(axes, int) else list(axes or range(tensor.dim()))
        if len(listed) != 1 or not tensor.dim():
            raise Unsupported(f"over {len(listed)} axes; a row is one axis")
        axis = listed[0] % tensor.dim() - tensor.dim()
        if self.leaves.groups:
            raise Unsupported("along a row, after a norm over groups of channels")
        if self.reduced_sizes and axis != self.leaves.row_axis:
            raise Unsupported(f"along axis {axis}, after a reduction along axis {self.leaves.row_axis}")
        self.leaves.row_axis = axis
        self.reduced_sizes.append(tensor.shape[axis])
        return self.exact(tensor)

    def in_groups(self, tensor: Tensor, groups: int) -> Node:
        self.depends_on(groups)
        if self.reduced_sizes or self.leaves.groups not in (0, groups):
            raise Unsupported("after a reduction over other elements")
        self.leaves.groups = groups
        return self.exact(tensor)

    def per_channel(self, vector: Tensor | None) -> Node | None:
        if vector is None:
            return None
        read = self.leaves.read_by([node := self.exact(vector)])
        marked = {
            leaf: Source(index, (*views, ALONG_CHANNELS))
            for leaf, (index, views) in read.items()
            if self.leaves.shape_of(leaf)
        }
        return substituted([node], {leaf: self.leaves.leaf(source) for leaf, source in marked.items()})[0]

    def picked(self, table: Tensor, index: Tensor) -> Node:
        traced, node = self.lookup(index), self.exact(table)
        if (
            traced.argument is None
            or has_rows(node)
            or any(each.op in ("pick", "dropout") for each in ancestors([node]))
        ):
            raise Unsupported("other than on a matrix of parameters, with an argument as the index")
        column = ViewStep("unsqueeze", "default", (-1,))
        position, rows = self.leaves.leaf(Source(traced.argument, (*traced.views, column)), INDICES), {}
        for leaf, (home, views) in self.leaves.read_by([node]).items():
            if self.leaves.shape_of(leaf) == table.shape and home >= 0:
                whole = self.leaves.leaf(Source(home, (*views, AS_TABLE)), FLOATS)
                rows[leaf] = rounded(steps.pick(whole, position), str(leaf.dtype))
            elif len(self.leaves.shape_of(leaf)) > 1:
                raise Unsupported("on a matrix that is computed from others of another shape")
        if not rows:
            raise Unsupported("on a matrix whose rows are all the same")
        return substituted([node], rows)[0]

    def mask_keys(self, tensor: Tensor) -> tuple[Node, Node]:
        first, second = (operand(f"key {len(self.masks)}.{index}", "row", "float32") for index in range(2))
        self.masks[first, second] = tensor
        return first, second

    def width(self) -> int:
        self.depends_on(self.reduced_sizes[-1])
        return self.reduced_sizes[-1]

"""Turns torch ops into a formula, one at a time, as they run on tensors that have no memory.

Arithmetic becomes steps, each followed by the rounding that eager torch makes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from ..dtypes import FLOATS, dtype_name
from ..formula import steps
from ..formula.graph import Node, ancestors, literal, number, operand, substituted
from ..formula.steps import rounded
from ..ops.checks import LARGEST_FLOAT
from ..torch_private import DispatchMode, tree_flatten, tree_map_only
from .aten import Axes, group_norm, instance_norm, rule_for
from .errors import MOST_NORMS, MOST_OPS, FusionError, Unsupported, check_limit
from .pieces import Joiner, Piece
from .views import ALONG_CHANNELS, Intermediate, RowView, Source, ViewStep, row_view, same_elements, take_views

# The size that stands for a leading axis of any size. It is a prime, so it shows in the sizes that are made from it.
ANY_SIZE = 1009
# Which axes get it: all but the last, all but the channels of (N, C, ...), or none.
StandIns = Literal["leading", "images", ""]
LITERALS = (0, 1, -1, 2, 0.5)  # other numbers are passed at launch, so that a new value compiles nothing
# Views that do the same for any size, and those that take a part of one axis, with the place of their `dim` argument.
VIEWS = {"alias", "unsqueeze", "squeeze", "t", "mT", "transpose", "permute", "movedim", "flatten", "view", "reshape"}
VIEWS |= {"view_as_real"}
PARTS = {
    "select": 0,
    "slice": 0,
    "narrow": 0,
    "unbind": 0,
    "unflatten": 0,
    "chunk": 1,
    "split": 1,
    "split_with_sizes": 1,
}


class NeedsSizes(Exception):
    """The function depends on the size of an axis that was traced as ANY_SIZE."""


class Recogniser(DispatchMode):
    """Run it under inference_mode, where composite ops arrive whole, with autocast's casts before them."""

    def __init__(
        self, tensors: Sequence[Tensor], originals: dict[int, Tensor], stand_ins: StandIns, autocast: Callable[[], Any]
    ) -> None:
        """`originals` maps the ids of real tensors that the function may reach to their places in `tensors`."""
        super().__init__()
        self.tensors, self.originals, self.stand_ins = tensors, originals, stand_ins
        self.autocast = autocast
        self.kept = list(tensors)  # so that no id is used twice
        self.traced = {id(tensor): Intermediate(tensor, argument=index) for index, tensor in enumerate(tensors)}
        self.viewed: set[int] = set()
        self.leaves: dict[Source, Node] = {}
        self.numbers: dict[Node, float] = {}
        self.masks: dict[tuple[Node, Node], Tensor] = {}  # each dropout's keys, and its input
        self.joiner, self.groups = Joiner(self), 0
        self.axis, self.reduced_sizes = -1, set[int]()
        self.ops, self.dtype = 0, "float32"

    def depends_on(self, size: int) -> None:
        if self.stand_ins and size and size % ANY_SIZE == 0:
            raise NeedsSizes

    def lookup(self, tensor: Tensor) -> Intermediate:
        if id(tensor) not in self.traced:
            raise Unsupported("on a tensor that fuse cannot find again at each call; pass it as an argument")
        return self.traced[id(tensor)]

    def remember(self, tensor: Tensor, traced: Intermediate) -> None:
        self.kept.append(tensor)
        self.traced[id(tensor)] = traced

    def tensor_of(self, source: Source) -> Tensor:
        return take_views(self.tensors[source.index_], source.views)

    def leaf(self, source: Source) -> Node:
        """Every leaf counts as an element until the whole shape is known."""
        dtype = dtype_name(self.tensor_of(source).dtype)
        if dtype not in FLOATS:
            raise Unsupported(f"on a tensor of {dtype}")
        return self.leaves.setdefault(source, operand(f"leaf {len(self.leaves)}", "element", dtype))

    def exact(self, value: Tensor | float) -> Node:
        if not isinstance(value, Tensor):
            if not isinstance(value, int | float) or not abs(value) <= LARGEST_FLOAT:
                raise Unsupported(f"with {value!r}, which is no finite fp32 number")
            if value in LITERALS:
                return literal(value)
            self.numbers[made := number(f"number {len(self.numbers)}")] = float(value)
            return made
        traced = self.lookup(value)
        if traced.argument is not None:
            return self.leaf(Source(traced.argument, traced.views))
        if traced.node is None:
            raise Unsupported("on a tensor that is complex or not yet filled, other than in a rotation")
        return self.through_views(traced.node, traced) if traced.views else traced.node

    def through_views(self, node: Node, traced: Intermediate) -> Node:
        """A view of pointwise arithmetic is that arithmetic on views of its operands."""
        nodes = ancestors(steps.expanded([node]))
        sources = {
            leaf: source for source, leaf in self.leaves.items() if leaf in nodes and self.tensor_of(source).dim()
        }
        has_pieces = not self.joiner.pieces.keys().isdisjoint(nodes)
        is_pointwise = not any(each.reduces or each.step in ("dropout", "rotate") for each in nodes)
        if (
            is_pointwise
            and not has_pieces
            and all(self.tensor_of(each).shape == traced.base.shape for each in sources.values())
        ):
            moved = {leaf: self.leaf(Source(index, views + traced.views)) for leaf, (index, views) in sources.items()}
            return substituted([node], moved)[0]
        view, width = row_view(traced.base.shape, traced.views), traced.base.shape[-1]
        if (
            view is None
            or self.axis != -1
            or self.groups
            or (view.is_permuted and any(each.step == "dropout" for each in nodes))
        ):
            raise Unsupported(
                f"on aten.{traced.views[0].op} of a result; views go before the norm or after the last step"
            )
        if has_pieces:
            return self.viewed_operands(node, view, width)
        row = self.viewed_operands(node, view._replace(columns=range(width)), width)
        return (
            row
            if len(view.columns) == width
            else self.joiner.piece(Piece(row, view.columns, width), traced.views[-1].op)
        )

    def viewed_operands(self, node: Node, view: RowView, width: int) -> Node:
        nodes, moved = ancestors([node]), {}
        for source, leaf in [each for each in self.leaves.items() if each[1] in nodes]:
            moved[leaf] = self.leaf(Source(source.index_, source.views + view.steps_for(self.tensor_of(source), width)))
        for leaf, (row, columns, whole) in [each for each in self.joiner.pieces.items() if each[0] in nodes]:
            row = self.viewed_operands(row, view._replace(columns=range(whole)), whole)
            columns = columns[view.columns.start : view.columns.stop : view.columns.step]
            moved[leaf] = self.joiner.piece(Piece(row, columns, whole), "slice")
        return substituted([node], moved)[0]

    def promoted(self, value: Tensor | float) -> Node:
        return rounded(self.exact(value), self.dtype) if isinstance(value, Tensor) else self.exact(value)

    def along(self, tensor: Tensor, axes: Axes) -> Node:
        listed = [axes] if isinstance(axes, int) else list(axes or range(tensor.dim()))
        if len(listed) != 1 or not tensor.dim():
            raise Unsupported(f"over {len(listed)} axes; a row is one axis")
        axis = listed[0] % tensor.dim() - tensor.dim()
        if self.groups:
            raise Unsupported("along a row, after a norm over groups of channels")
        if self.reduced_sizes and axis != self.axis:
            raise Unsupported(f"along axis {axis}, after a reduction along axis {self.axis}")
        self.axis = axis
        self.reduced_sizes.add(tensor.shape[axis])
        return self.exact(tensor)

    def in_groups(self, tensor: Tensor, groups: int) -> Node:
        self.depends_on(groups)
        if self.reduced_sizes or self.groups not in (0, groups):
            raise Unsupported("after a reduction over other elements")
        self.groups = groups
        return self.exact(tensor)

    def per_channel(self, vector: Tensor | None) -> Node | None:
        if vector is None:
            return None
        nodes = ancestors([node := self.exact(vector)])
        used = [
            (source, leaf) for source, leaf in self.leaves.items() if leaf in nodes and self.tensor_of(source).dim()
        ]
        return substituted(
            [node], {leaf: self.leaf(Source(index, (*views, ALONG_CHANNELS))) for (index, views), leaf in used}
        )[0]

    def mask_keys(self, tensor: Tensor) -> tuple[Node, Node]:
        first, second = (operand(f"key {len(self.masks)}.{index}", "row", "float32") for index in range(2))
        self.masks[first, second] = tensor
        return first, second

    def width(self) -> int:
        self.depends_on(max(self.reduced_sizes))
        return max(self.reduced_sizes)

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda each: self.originals.get(id(each), each), (args, kwargs or {}))
        if op.namespace == "prim":  # a question about a tensor, such as its device
            return op(*args, **kwargs)
        try:
            if not torch.is_grad_enabled():
                raise Unsupported("under no_grad or in a custom autograd.Function; use detach()")
            for tensor in tree_flatten((args, kwargs))[0]:
                if isinstance(tensor, Tensor):
                    self.lookup(tensor)
            return self.translate(op, args, kwargs)
        except Unsupported as reason:
            raise FusionError(f"fuse cannot take {op.overloadpacket} {reason}".strip()) from None

    def translate(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, _, overload = op.name().removeprefix("aten::").partition(".")
        if (joined := self.joiner.translate(name, op, args, kwargs)) is not None:
            return joined
        if (name in VIEWS or name in PARTS) and overload != "dtype" and not kwargs:
            return self.view(op, ViewStep(name, overload or "default", tuple(map(frozen, args[1:]))), args[0])
        if name in ("expand", "expand_as"):  # operands broadcast anyway
            self.remember(result := op(*args, **kwargs), Intermediate(result, self.exact(args[0])))
            self.viewed |= {id(result), id(self.lookup(args[0]).base)}
            return result
        if name.removesuffix("_") == "dropout" and not (args[1] and args[2]):  # torch returns the same tensor
            return args[0]
        if (rule := rule_for(name.removesuffix("_"), overload)) and "out" not in kwargs:
            return self.arithmetic(op, rule, args, kwargs, in_place=name.endswith("_"))
        if name.endswith("_as") and name != "type_as":  # it will spell out the other tensor's sizes
            self.depends_on(args[1].numel())
        try:
            # An op inside another meets autocast too, which torch has set aside by the time it gets here.
            with self, self.autocast():
                result = op.decompose(*args, **kwargs)
        except FusionError as inner:
            raise Unsupported(f"(inside it, {inner})") from None
        if result is NotImplemented:
            raise Unsupported("")
        return result

    def view(self, op: Any, step: ViewStep, tensor: Tensor) -> Any:
        takes_all = (
            step.op == "slice" and step.arguments[1:2] == (0,) and step.arguments[2] > 2**62 and len(step.arguments) < 4
        )
        if step.op in PARTS and not takes_all:
            self.depends_on(tensor.shape[(*step.arguments, 0, 0)[PARTS[step.op]]])
        results, traced = op(tensor, *step.arguments), self.lookup(tensor)
        several = isinstance(results, list | tuple)
        for index, result in enumerate(results if several else [results]):
            views = (*traced.views, step._replace(part=index if several else None))
            self.remember(result, replace(traced, views=() if same_elements(result, traced.base) else views))
            self.viewed |= {id(result), id(traced.base)} if result is not tensor else set()
        return results

    def arithmetic(self, op: Any, rule: Callable[..., Any], args: Any, kwargs: Any, in_place: bool) -> Any:
        self.ops += 1
        check_limit(self.ops, MOST_OPS, "ops")
        if in_place and (self.lookup(args[0]).argument is not None or id(args[0]) in self.viewed):
            raise Unsupported("on an argument or a view, since it writes in place")
        results = op(*args, **kwargs)
        if rule in (group_norm, instance_norm):  # torch's may change the memory format, which would take a slow kernel
            results = torch.empty_like(args[0], dtype=results.dtype)
        tensors = results if isinstance(results, tuple) else (results,)
        self.dtype = dtype = dtype_name(tensors[0].dtype)
        if dtype not in FLOATS:
            raise Unsupported(f"with a result of {dtype}")
        if in_place and len(args) > 1 and isinstance(args[1], Tensor):  # it computes in the wider dtype
            self.dtype = dtype_name(torch.result_type(*args[:2]))
        nodes = rule(self, *args, **kwargs)
        for tensor, node in zip(tensors, nodes if isinstance(nodes, tuple) else (nodes,), strict=True):
            traced = Intermediate(tensor, node if dtype == "float64" else rounded(rounded(node, self.dtype), dtype))
            if tensor.dim() < args[0].dim():  # a reduction without keepdim
                squeeze = ViewStep("squeeze", "dim", (self.axis,))
                traced = replace(traced, base=tensor.unsqueeze(self.axis), views=(squeeze,))
            self.remember(tensor, traced)
            check_limit(count_norms([node]), MOST_NORMS, "norms")
        return results


def frozen(argument: Any) -> Any:
    return tuple(argument) if isinstance(argument, list) else argument


def count_norms(roots: Sequence[Node]) -> int:
    """Each has one root of a reduction."""
    nodes = ancestors(steps.expanded(roots))
    roots_of_rows = (each for each in nodes if each.step in ("sqrt", "rsqrt") and not each.is_wide)
    return sum(any(source.reduces for source in ancestors([each])) for each in roots_of_rows)

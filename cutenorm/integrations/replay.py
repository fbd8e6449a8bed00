"""Shows a region of Dynamo's graph to the recogniser, and puts the formula's op in its place."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from ..formula.text import from_text, to_text
from ..fusion.assembly import Program
from ..fusion.errors import FusionError
from ..fusion.tracing import Blank, apart, trace
from ..fusion.views import ANY_SIZE, Source, ViewStep
from ..ops.dropout import draw_keys
from ..ops.evaluation import WHERE_IT_PAYS
from ..ops.library import ops
from .graph_nodes import OURS, hint, is_tensor, is_view, name_of, tensors_of, value_of
from .regions import Region


class RefusedStep(FusionError):
    def __init__(self, place: int, reason: str) -> None:
        super().__init__(reason)
        self.place = place


class OtherDtype(Exception):
    """A step's result does not have the dtype that it has in the graph, which means another state of autocast."""


class Replay:
    """A symbolic size is traced as a multiple of ANY_SIZE, so a formula that is found holds for every value of it."""

    def __init__(self, region: Region) -> None:
        self.region, self.factors = region, dict[Any, int]()
        self.tensors = [node for node in region.inputs if is_tensor(node)]
        self.numbers = {node: self.number(node) for node in region.inputs if not is_tensor(node)}
        self.blanks = [self.blank(f"input {index}", value_of(node)) for index, node in enumerate(self.tensors)]

    def stand_in(self, size: Any) -> int:
        if has_static_value(size):
            return int(size)
        total = 1
        for factor, power in size.node.expr.as_powers_dict().items():
            value = factor if factor.is_number else self.factors.setdefault(factor, ANY_SIZE * (1 + len(self.factors)))
            total *= value**power
        return int(total)

    def number(self, node: Node) -> Any:
        value = value_of(node)
        if isinstance(value, torch.SymFloat) and value.node.has_hint():
            return guard_scalar(value)  # such as eps, which dynamic=True makes symbolic
        only_shapes = all(is_view(user) for user in node.users if user in self.region.nodes)
        if isinstance(value, torch.SymInt) and (has_static_value(value) or only_shapes):
            return self.stand_in(value)
        if isinstance(value, torch.Size) and only_shapes:
            return tuple(map(self.stand_in, value))
        if isinstance(value, float):
            return value
        reader = next(user for user in node.users if user in self.region.nodes)
        raise RefusedStep(self.region.nodes.index(reader), f"{name_of(reader)} takes a value that changes")

    def blank(self, name: str, example: Tensor) -> Blank:
        strides = [hint(stride) for stride in example.stride()]
        order = tuple(sorted(range(example.dim()), key=lambda axis: -strides[axis]))
        shape, expanded = tuple(map(self.stand_in, example.shape)), tuple(stride == 0 for stride in strides)
        return Blank(name, example.dtype, example.device, shape, order, expanded)

    @property
    def key(self) -> str:
        """Equal for regions that trace alike, as those of a model's layers do."""
        region = self.region
        places = {node: f"#{index}" for index, node in enumerate([*self.tensors, *region.nodes])} | self.numbers
        steps = [
            (node.target, map_arg((node.args, node.kwargs), places.get), [each.dtype for each in tensors_of(node)])
            for node in region.nodes
        ]
        return repr((self.blanks, steps, [places[node] for node in region.outputs]))

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(self.tensors, tensors, strict=True)) | self.numbers
        for place, node in enumerate(self.region.nodes):
            arguments, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                function: Any = node.target if callable(node.target) else getattr(Tensor, node.target)
                value = values[node] = function(*arguments, **keywords)
            except Exception as error:
                raise RefusedStep(place, str(error) or f"{name_of(node)} depends on a size that changes") from None
            if isinstance(value, Tensor) and value.dtype != value_of(node).dtype:
                raise OtherDtype
        return [values[node] for node in self.region.outputs]

    def program(self) -> Program:
        stand_ins = "leading" if self.factors else ""
        for autocast in (None, torch.bfloat16):
            try:
                return following_layout(apart(trace, self.run, self.blanks, [], autocast, stand_ins))
            except OtherDtype:
                continue
            except FusionError:
                raise
            except Exception as error:
                raise FusionError(str(error) or "it depends on a size that changes") from None
        raise FusionError("its dtypes depend on something that the graph does not show")

    def with_sizes(self, step: ViewStep) -> ViewStep:
        """With the graph's own sizes where it has stand-ins."""
        if not self.factors or step.op not in ("reshape", "unflatten"):
            return step
        nodes = {value: node for node, value in self.numbers.items() if isinstance(value_of(node), torch.SymInt)}
        sizes = [size if size % ANY_SIZE else nodes.get(size, -1) for size in step.arguments[-1]]
        if sizes.count(-1) > 1:
            raise FusionError("a reshape in it has several sizes that change")
        return step._replace(arguments=(*step.arguments[:-1], sizes))

    def sources(self, listed: Sequence[Source | None]) -> list[Source]:
        return [Source(each.index_, tuple(map(self.with_sizes, each.views))) for each in listed if each]

    def put_in_place(self, program: Program) -> None:
        region, read, results = self.region, self.sources(program.operands), self.sources(program.results)
        graph = region.nodes[0].graph

        def emit(target: Any, arguments: tuple[Any, ...]) -> Node:
            node = graph.call_function(target, arguments)
            node.meta[OURS] = True
            return node

        def viewed(nodes: Sequence[Node], source: Source) -> Node:
            node = nodes[source.index_]
            for op, overload, arguments, part in source.views:
                node = emit(getattr(getattr(torch.ops.aten, op), overload), (node, *arguments))
                node = node if part is None else emit(operator.getitem, (node, part))
            return node

        def parts(node: Node, count: int) -> list[Node]:
            return [emit(operator.getitem, (node, index)) for index in range(count)]

        with graph.inserting_before(min(region.first_reader, region.nodes[-1].next)):
            operands = [viewed(self.tensors, source) for source in read]
            operands += [key for index in program.masks for key in parts(emit(draw_keys, (operands[index],)), 2)]
            launch = emit(ops._call.default, (operands, WHERE_IT_PAYS, program.formula, list(program.numbers)))
            made = [*self.tensors, *parts(launch, len(from_text(program.formula).outputs))]
            new = list(map(partial(viewed, made), results))
        for old, node in zip(region.outputs, new, strict=True):
            node.meta.setdefault("example_value", value_of(old))
            old.replace_all_uses_with(node, lambda user: user not in region.nodes)
        for node in reversed(region.nodes):
            graph.erase_node(node)


def following_layout(program: Program) -> Program:
    """GroupNorm's results lie as its input does when it runs, which an earlier one may have changed."""
    formula = from_text(program.formula)
    if not formula.groups:
        return program
    first = [each.step for each in formula.operands].index("element")
    outputs = tuple(replace(output, like=first, order=None) for output in formula.outputs)
    return program._replace(formula=to_text(replace(formula, outputs=outputs)))

"""Shows a region of Dynamo's graph to the recogniser, and puts the formula's op in its place."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value, statically_known_true

from ..formula.text import from_text
from ..ops.dropout import draw_keys
from ..ops.evaluation import WHERE_IT_PAYS
from ..ops.library import ops
from ..tracing.assembly import Program
from ..tracing.errors import FusionError
from ..tracing.tensor_meta import TensorMeta, irregular_axes
from ..tracing.trace import Trace, autocast_to
from ..tracing.views import ANY_SIZE, Source, ViewStep
from .dry_run import Layout
from .examples import elements_of, hint, is_dtensor, is_tensor, tensors_of, value_of
from .graph_nodes import OURS, facts, is_barrier, is_in_order, is_matrix_product, is_view, name_of
from .regions import Region

KEPT_METADATA = ("custom", "nn_module_stack", "stack_trace")
ANY_LAYOUT_VIEWS = {"permute", "transpose", "reshape", "flatten"}  # Unlike `view`, these work whatever the strides are.


class RefusedStep(FusionError):
    def __init__(self, place: int | None, reason: str, op: str) -> None:
        """`place` is the op's among the region's nodes, if it is one of them."""
        super().__init__(reason)
        self.place, self.op = place, op


class OtherDtype(Exception):
    """A step's result does not have the dtype that it has in the graph, which means another state of autocast."""


def layout_of(example: Tensor, trains: bool = False) -> Layout:
    shape, strides = (tuple(map(hint, each)) for each in (example.shape, example.stride()))
    return Layout(shape, strides, example.dtype, trains and example.requires_grad)


def hides_its_layout(node: Node) -> bool:
    """Tests whether all its readers would give the same results, strides included, if it were channels-last."""

    def is_indifferent(user: Node) -> bool:
        known = facts(user)
        if not known.ops or not is_tensor(user) or is_barrier(user):
            return False
        if known.ops == ("convolution",):
            result = layout_of(value_of(user))
            return result.strides[1] == 1 < result.shape[1]
        if is_matrix_product(user):
            return not known.written and is_in_order(user)
        return ANY_LAYOUT_VIEWS.issuperset(known.ops) and hides_its_layout(user)

    return all(map(is_indifferent, node.users))


class Replay:
    """Runs a region's nodes under the recogniser, and replaces them with the op.

    A symbolic size is traced as a multiple of ANY_SIZE, so a formula that is found holds for every value of it.

    A kernel is for one width and takes eps as a constant. Those are `pinned`, and the graph is tied to them, but only
    once the region has been taken.
    """

    def __init__(self, region: Region) -> None:
        self.region, self.factors = region, dict[Any, int]()
        self.sizes_by_hint = defaultdict[int, list[torch.SymInt]](list)
        reduced = [
            value_of(next(filter(is_tensor, node.all_input_nodes))).shape[axis]
            for node in region.steps
            for axis in facts(node).reduced or ()
        ]
        self.pinned: list[Any] = [size for size in reduced if isinstance(size, torch.SymInt)]
        self.widths = {size.node.expr: hint(size) for size in self.pinned}
        self.tensors = [node for node in region.inputs if is_tensor(node)]
        self.numbers = {node: self.number(node) for node in region.inputs if not is_tensor(node)}
        self.metas = [self.meta_of(value_of(node)) for node in self.tensors]

    def is_fixed(self, size: Any) -> bool:
        return has_static_value(size) or size.node.expr.subs(self.widths).is_number

    def first_equal_to(self, size: torch.SymInt) -> torch.SymInt:
        """Returns one expression for sizes that a guard makes equal, such as a convolution's height and its input's."""
        alike = self.sizes_by_hint[hint(size)]
        alike.append(size)
        return next((each for each in alike if statically_known_true(each == size)), size)

    def traced_size(self, size: Any) -> int:
        if self.is_fixed(size):
            return int(size) if has_static_value(size) else hint(size)
        total = 1
        for factor, power in self.first_equal_to(size).node.expr.subs(self.widths).as_powers_dict().items():
            value = factor if factor.is_number else self.factors.setdefault(factor, ANY_SIZE * (1 + len(self.factors)))
            total *= value**power
        return int(total)

    def number(self, node: Node) -> Any:
        value, readers = value_of(node), [user for user in node.users if user in self.region.steps]
        if isinstance(value, torch.SymFloat) and value.node.has_hint():
            is_fixed = value.node.expr.subs(self.widths).is_number  # The root of the width is fixed, for example.
            if is_fixed or all(map(self.takes_eps, readers)):
                self.pinned += [] if is_fixed else [value]
                return hint(value)
        only_shapes = all(map(is_view, readers))
        if isinstance(value, torch.SymInt) and value.node.has_hint() and (self.is_fixed(value) or only_shapes):
            return self.traced_size(value)
        if isinstance(value, torch.Size) and (only_shapes or all(map(self.is_fixed, value))):
            return tuple(map(self.traced_size, value))
        if isinstance(value, float):
            return value
        raise RefusedStep(self.region.steps.index(readers[0]), "it takes a value that changes", name_of(readers[0]))

    def takes_eps(self, node: Node) -> bool:
        """Tests for a norm's own op, or for a step on a row's statistic just before or after the root."""
        if facts(node).reduced is not None:
            return True
        beside = [each for each in (*node.users, *node.all_input_nodes) if elements_of(each) == elements_of(node)]
        return any(facts(each).is_root for each in beside) and elements_of(node) < max(map(elements_of, self.tensors))

    def meta_of(self, example: Tensor) -> TensorMeta:
        shape, strides, dtype, _ = layout_of(example)
        order = tuple(sorted(range(example.dim()), key=lambda axis: -strides[axis]))
        traced_shape = tuple(map(self.traced_size, example.shape))
        return TensorMeta(dtype, example.device, traced_shape, order, *irregular_axes(shape, strides, order))

    def layouts(self) -> list[Layout]:
        return [layout_of(value_of(node), self.region.trains) for node in self.tensors]

    @property
    def key(self) -> str:
        """Returns a text that is equal for regions that trace and run alike, as those of a model's layers do."""
        region = self.region
        places = {node: f"#{index}" for index, node in enumerate([*self.tensors, *region.steps])} | self.numbers
        steps = [
            (node.target, map_arg((node.args, node.kwargs), places.get), [each.dtype for each in tensors_of(node)])
            for node in region.steps
        ]
        results = [(places[node], layout_of(value_of(node), True), hides_its_layout(node)) for node in region.outputs]
        examples = [each for each in map(value_of, [*self.tensors, *region.outputs]) if is_dtensor(each)]
        placements = [(each.device_mesh, each.placements) for each in examples]
        return repr((self.metas, self.layouts(), steps, results, placements))

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(self.tensors, tensors, strict=True)) | self.numbers
        for place, node in enumerate(self.region.steps):
            call: Any = map_arg((node.args, node.kwargs), values.__getitem__)
            arguments, keywords = call
            try:
                function: Any = node.target if callable(node.target) else getattr(Tensor, node.target)
                if facts(node).written:  # No other node sees its target.
                    arguments = (arguments[0].clone(), *arguments[1:])
                value = values[node] = function(*arguments, **keywords)
            except Exception as error:
                raise RefusedStep(place, str(error), name_of(node)) from None
            if isinstance(value, Tensor) and value.dtype != value_of(node).dtype:
                raise OtherDtype
        return [values[node] for node in self.region.outputs]

    def program(self, channels_last_ranks: tuple[int, ...]) -> Program:
        for autocast in (None, torch.bfloat16):
            trace = Trace("leading" if self.factors else "none", channels_last_ranks)
            blanks = [trace.blank(f"input {index}", meta) for index, meta in enumerate(self.metas)]
            try:
                with autocast_to(autocast), trace.recording():
                    results = self.run(blanks)
            except OtherDtype:
                continue
            return trace.program(results)
        raise FusionError("its dtypes depend on something that the graph does not show")

    def at_present_sizes(self, program: Program) -> Program:
        operands, results = (tuple(self.sources(each)) for each in (program.operands, program.results))
        sized: Any = program._replace(operands=operands, results=results)
        return map_arg(sized, lambda node: hint(value_of(node)))

    def looks_the_same(self, results: Sequence[Tensor]) -> bool:
        """Tests whether later nodes could not tell these from the region's own results."""
        for node, result in zip(self.region.outputs, results, strict=True):
            own, new = layout_of(value_of(node)), layout_of(result)
            strides = zip(own.shape, own.strides, new.strides, strict=False)
            has_strides = all(size == 1 or first == second for size, first, second in strides) or hides_its_layout(node)
            if (own.shape, own.dtype) != (new.shape, new.dtype) or not has_strides:
                return False
        return True

    def with_sizes(self, step: ViewStep) -> ViewStep:
        """Returns the view with the graph's own sizes in place of those that were made up for the trace."""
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
        graph, metadata = region.nodes[0].graph, region.nodes[-1].meta
        for number in self.pinned:
            guard_scalar(number)

        def emit(target: Any, arguments: tuple[Any, ...], kind: str = "launch") -> Node:
            node = graph.call_function(target, arguments)
            node.meta |= {key: metadata[key] for key in KEPT_METADATA if key in metadata} | {OURS: kind}
            return node

        def viewed(nodes: Sequence[Node], source: Source) -> Node:
            node = nodes[source.index_]
            for op, overload, arguments, part in source.views:
                node = emit(getattr(getattr(torch.ops.aten, op), overload), (node, *arguments), "view")
                node = node if part is None else emit(operator.getitem, (node, part), "view")
            return node

        def parts(node: Node, count: int) -> list[Node]:
            return [emit(operator.getitem, (node, index)) for index in range(count)]

        with graph.inserting_before(min(region.first_reader, region.nodes[-1].next)):
            operands = [viewed(self.tensors, source) for source in read]
            operands += [key for index in program.masks for key in parts(emit(draw_keys, (operands[index],)), 2)]
            launch = emit(ops._call.default, (operands, WHERE_IT_PAYS, program.formula, list(program.numbers)))
            made = [*self.tensors, *parts(launch, from_text(program.formula).result_count)]
            new = list(map(partial(viewed, made), results))
        for old, node in zip(region.outputs, new, strict=True):
            node.meta.setdefault("example_value", value_of(old))
            old.replace_all_uses_with(node, lambda user: user not in region.nodes)
        for node in reversed(region.nodes):
            graph.erase_node(node)
        for node in reversed(region.borrowed):
            if not node.users:
                graph.erase_node(node)

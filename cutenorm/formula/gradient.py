"""A formula's backward pass, derived by reverse mode: what the forward saves, and the formula of the gradients."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import combinations

from .definition import Formula, Output, undetached
from .dtypes import FLOATS, ITEMSIZE
from .graph import Node, ancestors, operand, substituted
from .steps import STEPS, constant, expanded, row_sum

# For each operand: None if no gradient is wanted, and else which of its axes are longer than 1. An element operand's
# gradient is summed over nothing, so it has () here.
Wanted = tuple[tuple[bool, ...] | None, ...]


def varying(roots: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """Returns the nodes through which a gradient reaches one of `sources`."""
    found = set(sources)
    for each in ancestors(roots):
        if not found.isdisjoint(each.inputs) and STEPS[each.op].derivative is not constant:
            found.add(each)
    return found


def reverse_mode(seeds: Sequence[tuple[Node, Node]], sources: Sequence[Node]) -> dict[Node, Node]:
    """Takes (a value, its gradient) pairs, and returns the gradient of each source that they reach, not yet summed over
    rows.
    """
    roots = expanded((value for value, _ in seeds), keep_derivatives=True)
    live = varying(roots, sources)
    # Keyed by (the node, whether the term still has to be summed over the columns), so that each node needs one sum.
    terms: dict[tuple[Node, bool], Node] = {}

    def add(value: Node, term: Node, over_columns: bool) -> None:
        key = value, over_columns and not value.is_wide
        terms[key] = term + terms[key] if key in terms else term

    for root, (_, seed) in zip(roots, seeds, strict=True):
        add(root, seed, seed.is_wide)
    gradients = {}
    for each in reversed([each for each in ancestors(roots) if each in live]):
        if (each, True) in terms:
            add(each, row_sum(terms[each, True]), False)
        gradient, step = terms.get((each, False)), STEPS.get(each.op)
        if gradient and each in sources:
            gradients[each] = gradient
        elif gradient and step and step.derivative:
            for source, term in zip(each.inputs, step.derivative(gradient, each, *each.inputs), strict=True):
                if term and source in live:
                    add(source, term, each.is_wide or each.reduces)
    return dict(zip(gradients, expanded(gradients.values()), strict=True))


def unused_name(name: str, formula: Formula) -> str:
    """Returns a name that the formula does not use yet.

    A higher derivative meets the names that the one before it made.
    """
    return unused_name(f"{name}'", formula) if any(each.name == name for each in formula.operands) else name


def gradient_operand(output: Output, formula: Formula) -> Node:
    broadcast = "row" if output.extent == "row" else "element" if output.spans is None else "column"
    return operand(unused_name(f"the gradient of {output.name}", formula), broadcast, output.dtype)


def leaves(roots: Iterable[Node], known: Mapping[Node, object] | set[Node]) -> list[Node]:
    return [each for each in ancestors(roots, known) if each in known or each.broadcast]


@dataclass(frozen=True)
class BackwardPass:
    """The formula of a backward pass, and where its operands come from.

    Its tensors are counted through the saved ones and then the incoming gradients, absent ones included.
    """

    formula: Formula | None  # None if there is nothing to compute
    operands: tuple[int, ...]  # The formula reads these tensors.
    # For each operand of the forward, where its gradient is: counted through the tensors, then the formula's outputs.
    results: tuple[int | None, ...]


def backward_pass(
    forward: Formula,
    gradients: Mapping[Node, Node],
    wanted: Wanted,
    saved: Mapping[Node, Node],
    tensors: Sequence[Node | None],
    separate: Container[Node] = (),
) -> BackwardPass:
    """Builds a backward pass.

    `saved` gives the operand that stands for each saved value, and `tensors` all operands that could be read. Each of
    the `separate` operands gets an output of its own, even if its gradient is also another tensor.
    """
    values = dict(zip(gradients, substituted(gradients.values(), saved), strict=True))
    outputs: dict[tuple[object, ...], Output] = {}
    results: list[int | None] = []
    homes = []

    def is_incoming(value: Node, source: Node) -> bool:
        return value.is_full_size and value.dtype == source.dtype and value not in saved.values()

    for source, spans in zip(forward.operands, wanted, strict=True):
        value, summed = values.get(source), not source.is_full_size
        if value is None:
            results.append(None)
        elif not summed and source not in separate and is_incoming(value, source):
            results.append(tensors.index(value))  # An incoming gradient is passed on as it is.
        else:
            key = value, source.dtype, source.is_wide, spans if summed else None, source if source in separate else None
            if key not in outputs:
                extent = "element" if source.is_wide else "row"
                part = forward.part_of(source)
                outputs[key] = Output(
                    f"d{source.name}", value, str(source.dtype), extent, spans=spans if summed else None, part=part
                )
                homes.append(saved.get(source))
            results.append(len(tensors) + list(outputs).index(key))
    if not outputs:
        return BackwardPass(None, (), tuple(results))
    used = set(ancestors(output.node for output in outputs.values()))
    if not any(each.is_full_size for each in used):  # Some operand must give the shape.
        used |= {each for each in tensors if each}
    read = [each for each in tensors if each in used]

    def first_full_size(output: Output) -> int | None:
        own = ancestors([output.node]) if len(forward.parts) > 1 else read
        return next((index for index, each in enumerate(read) if each.is_full_size and each in own), None)

    laid_out = [
        output
        if output.spans is not None
        else replace(output, like=read.index(home) if home in read else first_full_size(output))
        for output, home in zip(outputs.values(), homes, strict=True)
    ]
    formula = Formula(tuple(read), forward.numbers, tuple(laid_out), is_gradient=True, groups=forward.groups)
    return BackwardPass(formula, tuple(map(tensors.index, read)), tuple(results))


class Derivation:
    """The gradients of some of a formula's operands."""

    def __init__(self, formula: Formula, wanted: Wanted) -> None:
        self.formula, self.wanted = formula, wanted
        self.sources = [each for each, spans in zip(formula.operands, wanted, strict=True) if spans is not None]
        self.outputs = formula.expanded.outputs
        live = varying((output.node for output in self.outputs), self.sources)
        self.differentiable = [
            output.node in live and output.dtype in FLOATS and output.extent in ("element", "row")
            for output in self.outputs
        ]
        needed = list(self.gradients(self.differentiable).values())
        self.values, self.saved_bytes = self.cheapest_values(needed)
        self.statistics = self.row_statistics(needed)

    def gradients(self, incoming: Sequence[bool]) -> dict[Node, Node]:
        present = zip(self.formula.outputs, incoming, self.differentiable, strict=True)
        return reverse_mode(
            [(each.node, gradient_operand(each, self.formula)) for each, *flags in present if all(flags)], self.sources
        )

    def cheapest_values(self, needed: list[Node]) -> tuple[dict[Node, int], int]:
        """Returns the inputs and outputs from which all else follows with the fewest bytes.

        Each comes with its index among them, and the bytes for one element follow.
        """
        formula, reached = self.formula, set(ancestors(needed))
        inputs = {each: index for index, each in enumerate(formula.operands)}
        stored = {
            output.node: len(inputs) + index
            for index, output in enumerate(self.outputs)
            if output.node.is_wide and formula.stores_exactly(output)
        }
        candidates = [each for each in stored if each in reached and each not in inputs]

        def chosen(outputs: Sequence[Node]) -> list[Node]:
            return [each for each in leaves(needed, set(outputs)) if each in inputs or each in outputs]

        def cost(outputs: Sequence[Node]) -> int:
            return sum(
                ITEMSIZE[self.outputs[stored[each] - len(inputs)].dtype if each in outputs else str(each.dtype)]
                for each in chosen(outputs)
                if each in outputs or each.is_full_size
            )

        # In a tie the inputs win, since a caller may write to an output.
        subsets = (subset for size in range(len(candidates) + 1) for subset in combinations(candidates, size))
        best = min(subsets, key=cost)
        found = {each: stored[each] if each in best else inputs[each] for each in chosen(best)}
        if not any(each.is_full_size or each in best for each in found) and not any(
            flag and output.extent == "element" and output.spans is None
            for flag, output in zip(self.differentiable, self.outputs, strict=True)
        ):
            found = inputs  # Nothing else has the full shape.
        return dict(
            sorted(found.items(), key=lambda item: (not (item[0].is_full_size or item[0].inputs), item[1]))
        ), cost(best)

    def row_statistics(self, needed: list[Node]) -> list[Node]:
        """Returns the fewest per-row values of the forward that spare the backward every one of its reductions."""
        forward, after_reduction = set(self.formula.expanded.nodes), set[Node]()
        for each in self.formula.expanded.nodes:
            if not each.is_wide and (each.reduces or not after_reduction.isdisjoint(each.inputs)):
                after_reduction.add(each)
        found = [each for each in ancestors(needed, {*self.values, *after_reduction}) if each in after_reduction]
        for each in list(found):
            others = set(found) - {each}
            if not any(
                source.reduces and source in forward and source not in others for source in ancestors([each], others)
            ):
                found.remove(each)
        return found

    @cached_property
    def forward(self) -> Formula:
        """Returns the formula, with the statistics as further outputs where they are not among its own."""
        extra = [each for each in self.statistics if self.holder(self.formula, each) is None]
        dtype = self.formula.working_dtype
        outputs = [
            Output(f"statistic {index}", each, dtype, "row", part=self.formula.part_of(each))
            for index, each in enumerate(extra)
        ]
        return replace(self.formula, outputs=(*self.formula.outputs, *outputs))

    @staticmethod
    def holder(formula: Formula, statistic: Node) -> int | None:
        for index, output in enumerate(formula.expanded.outputs):
            if undetached(output.node) is statistic and formula.stores_exactly(output):
                return len(formula.operands) + index
        return None

    @cached_property
    def saved(self) -> list[int]:
        """Returns the indices of the tensors that the backward needs, counted through the forward's operands and then
        its outputs.
        """
        statistics = (self.holder(self.forward, each) for each in self.statistics)
        return [*self.values.values(), *(index for index in statistics if index is not None)]

    def backward(
        self, incoming: Sequence[bool], needed: Sequence[bool], recompute: bool, separate: Container[Node] = ()
    ) -> BackwardPass:
        """Returns the backward pass from gradients of the outputs that `incoming` marks to those of the operands that
        `needed` marks.

        Saved statistics are constants to autograd, so a backward that will itself be differentiated recomputes them.
        """
        count, stand_ins = len(self.formula.operands), {}
        tensors: list[Node | None] = []
        for value, index in zip([*self.values, *self.statistics], self.saved, strict=True):
            if index < count:
                stand_ins[value] = value
            elif value in self.values or not recompute:
                output = self.forward.outputs[index - count]
                stand_ins[value] = operand(
                    unused_name(f"the saved {output.name}", self.formula), output.extent, output.dtype
                )
            tensors.append(stand_ins.get(value))
        for output, present in zip(self.formula.outputs, incoming, strict=True):
            tensors.append(gradient_operand(output, self.formula) if present else None)
        unneeded = [each for each, flag in zip(self.formula.operands, needed, strict=True) if not flag]
        gradients = {source: value for source, value in self.gradients(incoming).items() if source not in unneeded}
        return backward_pass(self.formula, gradients, self.wanted, stand_ins, tensors, separate)


@lru_cache(maxsize=1024)
def derive(formula: Formula, wanted: Wanted) -> Derivation:
    """Derives a formula's gradients.

    A norm's rounded input becomes one more output where that saves memory and moves no more bytes in all.

    A post-norm then saves its sum, and not the two tensors that it adds.
    """
    best = Derivation(formula, wanted)
    for row in dict.fromkeys(each.inputs[0] for each in formula.nodes if each.reduces or each.op in ("rms", "layer")):
        like = next((index for index, each in enumerate(formula.operands) if each.is_full_size), None)
        if row.op == "round" and row.is_wide and len(formula.parts) == 1 and not formula.is_gradient:
            extra = Output(f"row {len(best.outputs)}", row, str(row.dtype), like=like)
            other = Derivation(replace(best.formula, outputs=(*best.formula.outputs, extra)), wanted)
            best = other if other.saved_bytes + ITEMSIZE[extra.dtype] <= best.saved_bytes else best
    return best

"""Evaluates a formula in one pass: what holds for all of a thread's pixels once, and the rest for each vector."""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce

from cutlass import Float32, cute

from ...formula.graph import Node, ancestors
from ...formula.hoisting import factored, hoisted, multiplied_out, term_of, varies
from ...formula.steps import STEPS
from ...specs.rows import Role
from ..common import arithmetic
from ..common.arithmetic import Value
from ..common.convert import pack, unpack, unpack_word
from ..common.low_level import when
from ..common.reduce import MOMENTS, State
from ..common.values import (
    Index,
    NoLoopState,
    Predicate,
    Scalar,
    Vector,
    elements,
    pairwise,
    registers,
    select,
    vector_of,
)
from .coordinates import SlabCoordinates
from .merging import merge_any_moments
from .slab_copies import SlabCopies


class Constants(NoLoopState):
    """Values that depend on no pixel. Each has one number for each of the thread's channels."""

    def __init__(self, coordinates: SlabCoordinates, copies: SlabCopies) -> None:
        self.coordinates, self.copies, self.values = coordinates, copies, dict[Node, Value]()
        read = [each for role in (Role.PARAMETER, Role.SIDE) for each in coordinates.spec.having(role)]
        self.bits = {operand.name: copies.constant_bits(operand) for operand in read}

    def learn(self, reductions: list[Node], totals: Sequence[State]) -> None:
        for index, node in enumerate(reductions):
            self.values[node] = by_channel([state[MOMENTS.get(node.op, index)] for state in totals])

    def value(self, node: Node) -> Value:
        if node not in self.values:
            if node.name in self.bits and not node.inputs:
                self.values[node] = by_channel([unpack_word(bits, str(node.dtype))[0] for bits in self.bits[node.name]])
            elif node.op in ("number", "per_column"):
                self.values[node] = self.coordinates.arguments[node.name or node.op]
            else:
                self.values[node] = arithmetic.evaluate(node, self.value)
        return self.values[node]


def by_channel(values: Sequence[Scalar]) -> Value:
    return vector_of(values) if len(values) > 1 else values[0]


class Pass(NoLoopState):
    def __init__(self, constants: Constants, number: int) -> None:
        spec = constants.coordinates.spec
        self.constants, self.copies, self.size = constants, constants.copies, spec.tiling.vector_size
        self.reductions, self.outputs = spec.reductions_of(number), spec.outputs_of(number)
        takes_moments = any(STEPS[each.op].merge == "moments" for each in self.reductions)
        self.row = hoisted(self.reductions[0].inputs[0]) if takes_moments else None
        self.stored = {
            each.name: multiplied_out(hoisted(each.node))
            for each in self.outputs
            if each.extent == "element" and each.spans is None
        }
        self.summed = {each.name: each.node for each in self.outputs if each.spans is not None}
        self.terms = [] if takes_moments else [*map(term_of, self.reductions)]
        # Each element of a vector has its own state: its sums, or Welford's mean and M2 with a shared count.
        self.totals = {
            factored(hoisted(each))[0]: registers(self.size) for each in (*self.terms, *self.summed.values())
        }
        self.count, self.mean, self.m2 = registers(1), registers(self.size), registers(self.size)
        self.coordinates, self.edges = constants.coordinates, registers(3)
        roots = [*self.stored.values(), *self.totals, *filter(None, [self.row])]
        for node in (each for each in ancestors(roots, constants.values) if not varies(each)):
            constants.value(node)  # It is computed here, so that its first use is not inside the loop.

    def take(self, iteration: Index, step: int) -> None:
        values = dict(self.constants.values)

        def value(node: Node) -> Value:
            if node not in values and node.inputs:
                values[node] = arithmetic.evaluate(node, value)
            elif node not in values:
                values[node] = unpack(self.copies.words(node.name, iteration, step), str(node.dtype))
            return values[node]

        def vector(node: Node) -> Vector:
            return value(node) if isinstance(value(node), cute.TensorSSA) else vector_of([value(node)] * self.size)

        # A product stays in two factors, so that one instruction multiplies and adds.
        terms = {term: term.inputs if term.op == "multiply" and varies(term) else (term,) for term in self.totals}
        row, factors = self.row and vector(self.row), {term: [*map(vector, own)] for term, own in terms.items()}
        is_whole = self.coordinates.is_whole(pixel := self.coordinates.pixel(iteration, step))
        with when(is_whole):
            self.add(row, factors)
        if is_whole is not True and (self.row or factors):
            with when(~is_whole):
                self.add_edge(row, factors, [self.coordinates.is_own(pixel, each) for each in range(self.size)])
        for name, node in self.stored.items():
            operand = self.copies.operands[name]
            self.copies.store(operand, iteration, step, pack(vector(node), operand.dtype))

    def add(self, row: Vector | None, factors: Mapping[Node, list[Vector]]) -> None:
        if row is not None:
            self.add_to_moments(row)
        for term, own in factors.items():
            total = self.totals[term]
            total.store(arithmetic.fma(*own, total.load()) if own[1:] else total.load() + own[0])

    def add_edge(self, row: Vector | None, factors: Mapping[Node, list[Vector]], is_own: list[Predicate]) -> None:
        """Adds a vector of which only the start or the end is this channel's. Its moments have a state of their own."""

        def masked(values: Vector) -> Vector:
            return vector_of([select(flag, each, 0.0) for flag, each in zip(is_own, elements(values), strict=True)])

        self.add(None, {term: [masked(reduce(operator.mul, own))] for term, own in factors.items()})
        if row is not None:
            count = pairwise([select(flag, Float32(1), 0.0) for flag in is_own], operator.add)
            pivot = select(is_own[0], row[0], row[self.size - 1])
            state = arithmetic.masked_moments([row], lambda _, values: masked(values), count, pivot)
            self.edges.store(vector_of(merge_any_moments(elements(self.edges.load()), state)))

    def add_to_moments(self, values: Vector) -> None:
        self.count[0] = self.count[0] + 1.0
        distance = values - self.mean.load()
        self.mean.store(arithmetic.fma(distance, cute.arch.rcp_approx(self.count[0]), self.mean.load()))
        self.m2.store(arithmetic.fma(distance, values - self.mean.load(), self.m2.load()))

    def sum_of(self, node: Node) -> list[Float32]:
        """Returns a node's running sum, for each element of a vector."""
        term, factor = factored(hoisted(node))
        return elements(self.totals[term].load() * self.constants.value(factor) if factor else self.totals[term].load())

    def states(self) -> list[State]:
        """Returns the state of the reductions, for each element of a vector."""
        if self.row:
            own = zip(elements(self.mean.load()), elements(self.m2.load()), strict=True)
            edges = [elements(self.edges.load())] if self.coordinates.tiling.has_edges else []
            return [*([self.count[0], *state] for state in own), *edges]
        return [list(state) for state in zip(*map(self.sum_of, self.terms), strict=True)]

    def sums(self) -> dict[str, list[Float32]]:
        return {name: self.sum_of(node) for name, node in self.summed.items()}

    def store_statistics(self) -> None:
        for output in (each for each in self.outputs if each.extent == "row"):
            value = self.constants.value(output.node)
            values = elements(value) if isinstance(value, cute.TensorSSA) else [Float32(value)] * self.size
            self.copies.store_statistic(self.copies.operands[output.name], values)

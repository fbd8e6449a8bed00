"""Evaluates a formula in one pass: what holds for all of a thread's pixels once, and the rest for each vector."""

from collections.abc import Sequence

from cutlass import Float32, cute

from ...formula.graph import Node, ancestors
from ...formula.hoisting import factored, hoisted, multiplied_out, varies
from ...formula.steps import STEPS
from ...specs.rows import Role
from ..common import arithmetic
from ..common.arithmetic import Value
from ..common.convert import pack, unpack, unpack_word
from ..common.reduce import MOMENTS, State
from ..common.values import Index, NoLoopState, Scalar, Vector, elements, registers, vector_of
from .coordinates import SlabCoordinates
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
        self.terms = [
            each.inputs[0] * each.inputs[0] if each.op == "squares" else each.inputs[0]
            for each in self.reductions
            if not takes_moments
        ]
        # Each element of a vector has its own state: its sums, or Welford's mean and M2 with a shared count.
        self.totals = {
            factored(hoisted(each))[0]: registers(self.size) for each in (*self.terms, *self.summed.values())
        }
        self.count, self.mean, self.m2 = registers(1), registers(self.size), registers(self.size)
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

        if self.row:
            self.add_to_moments(vector(self.row))
        for term, total in self.totals.items():
            is_product = term.op == "multiply" and varies(term)
            total.store(
                arithmetic.fma(*map(vector, term.inputs), total.load()) if is_product else total.load() + vector(term)
            )
        for name, node in self.stored.items():
            operand = self.copies.operands[name]
            self.copies.store(operand, iteration, step, pack(vector(node), operand.dtype))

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
            return [
                [self.count[0], *state]
                for state in zip(elements(self.mean.load()), elements(self.m2.load()), strict=True)
            ]
        return [list(state) for state in zip(*map(self.sum_of, self.terms), strict=True)]

    def sums(self) -> dict[str, list[Float32]]:
        return {name: self.sum_of(node) for name, node in self.summed.items()}

    def store_statistics(self) -> None:
        for output in (each for each in self.outputs if each.extent == "row"):
            value = self.constants.value(output.node)
            values = elements(value) if isinstance(value, cute.TensorSSA) else [Float32(value)] * self.size
            self.copies.store_statistic(self.copies.operands[output.name], values)

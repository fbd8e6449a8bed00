"""Evaluates a formula in one pass: what holds for all of a thread's pixels once, and the rest for each vector."""

from collections.abc import Sequence

from cutlass import Float32, cute

from ...formula.graph import Node, ancestors
from ...formula.steps import STEPS
from ...spec import Role
from .. import arithmetic
from ..arithmetic import Value
from ..convert import pack, unpack, unpack_word
from ..fragments import MOMENTS
from ..reduce import State
from ..values import Index, Invariant, Scalar, Vector, elements, registers, vector_of
from .place import Place
from .slab_copies import SlabCopies


class Constants(Invariant):
    """Values that depend on no pixel. Each has one number for each of the thread's channels."""

    def __init__(self, place: Place, copies: SlabCopies) -> None:
        self.place, self.copies, self.values = place, copies, dict[Node, Value]()
        read = [each for role in (Role.PARAMETER, Role.SIDE) for each in place.spec.having(role)]
        self.bits = {operand.name: copies.constant_bits(operand) for operand in read}

    def learn(self, reductions: list[Node], totals: Sequence[State]) -> None:
        for index, node in enumerate(reductions):
            self.values[node] = by_channel([state[MOMENTS.get(node.step, index)] for state in totals])

    def value(self, node: Node) -> Value:
        if node not in self.values:
            if node.name in self.bits and not node.inputs:
                self.values[node] = by_channel([unpack_word(bits, str(node.dtype))[0] for bits in self.bits[node.name]])
            elif node.step in ("number", "per_column"):
                self.values[node] = self.place.arguments[node.name or node.step]
            else:
                self.values[node] = arithmetic.evaluate(node, self.value)
        return self.values[node]


def by_channel(values: Sequence[Scalar]) -> Value:
    return vector_of(values) if len(values) > 1 else values[0]


class Sweep(Invariant):
    def __init__(self, constants: Constants, number: int) -> None:
        spec = constants.place.spec
        self.constants, self.copies, self.size = constants, constants.copies, spec.tiling.vector_size
        self.reductions, self.outputs = spec.reductions_of(number), spec.outputs_of(number)
        self.takes_moments = any(STEPS[each.step].merge == "moments" for each in self.reductions)
        varying = set[Node]()
        for node in ancestors(spec.roots_of(number), constants.values):
            if node.step == "element" or (node not in constants.values and not varying.isdisjoint(node.inputs)):
                varying.add(node)
            else:
                constants.value(node)  # here, and not first inside the loop
        # Each element of a vector has a state of its own: a sum, or Welford's mean and M2 beside a count that they share.
        self.count = registers(1)
        self.totals = [registers(self.size) for _ in range(2 if self.takes_moments else len(self.reductions))]
        self.sums = {output.name: registers(self.size) for output in self.outputs if output.spans is not None}

    def take(self, turn: Index, step: int) -> None:
        values = dict(self.constants.values)

        def value(node: Node) -> Value:
            if node not in values and node.inputs:
                values[node] = arithmetic.evaluate(node, value)
            elif node not in values:
                values[node] = unpack(self.copies.words(node.name, turn, step), str(node.dtype))
            return values[node]

        def vector(node: Node) -> Vector:
            return value(node) if isinstance(value(node), cute.TensorSSA) else vector_of([value(node)] * self.size)

        if self.takes_moments:
            self.add_to_moments(vector(self.reductions[0].inputs[0]))
        for node, total in [] if self.takes_moments else zip(self.reductions, self.totals, strict=True):
            term = vector(node.inputs[0])
            total.store(total.load() + (term * term if node.step == "squares" else term))
        for output in self.outputs:
            if output.name in self.sums:
                self.sums[output.name].store(self.sums[output.name].load() + vector(output.node))
            elif output.extent == "element":
                self.copies.store(
                    self.copies.operands[output.name],
                    self.constants.place.pixel(turn, step),
                    pack(vector(output.node), output.dtype),
                )

    def add_to_moments(self, values: Vector) -> None:
        mean, m2 = self.totals
        self.count[0] = self.count[0] + 1.0
        distance = values - mean.load()
        mean.store(arithmetic.fma(distance, cute.arch.rcp_approx(self.count[0]), mean.load()))
        m2.store(arithmetic.fma(distance, values - mean.load(), m2.load()))

    def states(self) -> list[State]:
        """One for each element of a vector."""
        count = [self.count[0]] if self.takes_moments else []
        return [[*count, *state] for state in zip(*(elements(total.load()) for total in self.totals), strict=True)]

    def store_statistics(self) -> None:
        for output in (each for each in self.outputs if each.extent == "row"):
            value = self.constants.value(output.node)
            values = elements(value) if isinstance(value, cute.TensorSSA) else [Float32(value)] * self.size
            self.copies.store_statistic(self.copies.operands[output.name], values)

"""Evaluates a formula on one thread's channels of one sample. Asking for a node emits what it still lacks."""

import operator
from collections.abc import Mapping
from functools import cache

from cutlass import Float32, Int32

from ...formula.definition import Output
from ...formula.graph import Node
from ...formula.hoisting import factored, hoisted, multiplied_out, term_of, varies
from ...formula.steps import STEPS
from ...specs.rows import Role
from ..common import arithmetic
from ..common.coordinates import Columns
from ..common.reduce import MOMENTS, State
from ..common.values import NoLoopState, pairwise, vector_of
from .channel_copies import ChannelCopies


class ChannelValues(NoLoopState):
    def __init__(self, copies: ChannelCopies, parameters: Mapping[str, list[Float32]], iteration: Int32) -> None:
        """Issues the loads from global memory. Those from shared memory follow where they are needed."""
        self.copies, self.spec, self.iteration = copies, copies.spec, iteration
        self.elements, self.has_sample = range(copies.tiling.vector_size), copies.has_sample(iteration)
        self.operands, self.known = {each.name: each for each in self.spec.operands}, dict(parameters)
        self.fetched = {
            name: copies.fetch(each, iteration)
            for name, each in self.operands.items()
            if not (each.written or each in copies.rings or name in parameters)
        }
        self.values: dict[tuple[Node, int], Float32] = {}
        self.over_pixels = cache(self.add_up_pixels)

    def value(self, node: Node, element: int = 0) -> Float32:
        """Returns a node's value at one element. Those that are equal for a channel or a group are computed once."""
        place = element if varies(node) else element // self.spec.pixels if node.is_wide else 0
        if (node, place) not in self.values:
            self.values[node, place] = self.compute(node, element, place)
        return self.values[node, place]

    def compute(self, node: Node, element: int, place: int) -> Float32:
        if node.op == "number":
            return self.copies.arguments[node.name]
        if node.op == "per_column":
            return Float32(self.spec.groups / (self.spec.channels * self.spec.pixels))
        if node.op != "operand":
            return arithmetic.evaluate(node, lambda each: self.value(each, element))
        if node.name not in self.known:
            fetched = self.fetched.get(node.name) or self.copies.fetch(self.operands[node.name], self.iteration)
            self.known[node.name] = fetched()
        return self.known[node.name][place]

    def add_up_pixels(self, term: Node, first: int) -> Float32:
        return pairwise([self.value(term, first + pixel) for pixel in range(self.spec.pixels)], operator.add)

    def channel_sums(self, node: Node) -> list[Float32]:
        """Returns a node's sum over the pixels of each channel. Sums that differ only by a factor share their work."""
        term, factor = factored(hoisted(node))
        return [
            self.over_pixels(term, first) * self.value(factor, first) if factor else self.over_pixels(term, first)
            for first in self.elements[:: self.spec.pixels]
        ]

    def share(self, reductions: list[Node]) -> State:
        """Returns what this thread's elements contribute to these reductions."""
        if STEPS[reductions[0].op].merge == "moments":
            row, tiling = hoisted(reductions[0].inputs[0]), self.copies.tiling
            columns = Columns(tiling.tile_columns, tiling, self.copies.thread)
            return arithmetic.thread_moments([vector_of([self.value(row, each) for each in self.elements])], columns)
        return [pairwise(self.channel_sums(term_of(each)), operator.add) for each in reductions]

    def learn(self, reductions: list[Node], total: State) -> None:
        self.values |= {(node, 0): total[MOMENTS.get(node.op, index)] for index, node in enumerate(reductions)}

    def store(self, output: Output) -> None:
        operand, stores = self.operands[output.name], self.has_sample
        if operand.role is Role.FULL_SIZE:
            values = [self.value(multiplied_out(hoisted(output.node)), each) for each in self.elements]
        elif operand.role is Role.SIDE:
            values, stores = [self.value(output.node)], stores & self.copies.thread.leads
        else:
            values = self.channel_sums(output.node)
        self.copies.store(operand, self.iteration, values, stores)

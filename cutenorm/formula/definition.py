"""A whole formula: operands and numbers in, outputs out."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from .dtypes import QUANT_BLOCK, holds_exactly
from .graph import Node, ancestors, number, operand, substituted
from .steps import expanded
from .windows import WindowMap, tensor_count

# What an output holds: a value for each element, for each row, for each block of its columns, or one in all.
EXTENTS = ("element", "row", "block", "one")


@dataclass(frozen=True)
class Output:
    name: str
    node: Node
    dtype: str
    extent: str = "element"
    # Where its elements lie: as those of the operand with this index, or with the axes in `order`, outermost first.
    like: int | None = None
    order: tuple[int, ...] | None = None
    # Makes it a sum over rows. It has one axis for each flag, counted from the end; False is an axis of size 1.
    spans: tuple[bool, ...] | None = None
    part: int = 0  # The outputs of one part have rows of one shape.
    block: int | None = None  # A block has this many columns. None means 128.
    # Lays the blocks' values out in swizzled tiles. The first so many axes are a batch, and the others a matrix's rows.
    swizzled: int | None = None

    @property
    def block_size(self) -> int:
        return self.block or QUANT_BLOCK


class Part(NamedTuple):
    """The outputs that share one shape of rows, as Q's and K's each do, with the operands that they read."""

    formula: "Formula"
    operands: tuple[int, ...]  # These are their places in the whole formula.
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Formula:
    operands: tuple[Node, ...]
    numbers: tuple[Node, ...]
    outputs: tuple[Output, ...]
    is_gradient: bool = False  # It runs in the backward kernel, the one that can sum outputs over rows.
    # With it, a row is one of that many groups of a sample's channels, with all of their pixels.
    groups: int | None = None
    windows: WindowMap | None = None  # Without them, each operand and each output is a tensor of its own.

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors(output.node for output in self.outputs)

    @cached_property
    def working_dtype(self) -> str:
        return "float64" if any(each.dtype == "float64" for each in self.operands) else "float32"

    @property
    def input_count(self) -> int:
        return tensor_count(self.windows.operands) if self.windows else len(self.operands)

    @property
    def result_count(self) -> int:
        return tensor_count(self.windows.outputs) if self.windows else len(self.outputs)

    @cached_property
    def part_numbers(self) -> list[int]:
        return sorted({output.part for output in self.outputs})

    @cached_property
    def parts(self) -> list[Part]:
        if len(self.part_numbers) == 1:
            return [Part(self, tuple(range(len(self.operands))), tuple(range(len(self.outputs))))]
        parts = []
        for part in self.part_numbers:
            own = {
                index: replace(each, like=None, part=0) for index, each in enumerate(self.outputs) if each.part == part
            }
            used = ancestors(output.node for output in own.values())
            read = {index: each for index, each in enumerate(self.operands) if each in used}
            formula = replace(self, operands=tuple(read.values()), outputs=tuple(own.values()), windows=None)
            parts.append(Part(formula, tuple(read), tuple(own)))
        return parts

    def part_index(self, output: Output) -> int:
        return self.part_numbers.index(output.part)

    def part_of(self, value: Node) -> int:
        """Returns the number of the last part that has an operand, or a node of the expanded formula."""
        pairs = zip(self.part_numbers, self.parts, strict=True)
        return max((number for number, part in pairs if value in part.formula.expanded.nodes), default=0)

    def with_nodes(self, nodes: Iterable[Node]) -> "Formula":
        outputs = tuple(replace(output, node=new) for output, new in zip(self.outputs, nodes, strict=True))
        return replace(self, outputs=outputs)

    @cached_property
    def expanded(self) -> "Formula":
        return self.with_nodes(expanded(output.node for output in self.outputs))

    def stores_exactly(self, output: Output) -> bool:
        """Tests whether reading the output back gives the value that later steps saw."""
        whole = output.spans is None and output.extent == ("element" if output.node.is_wide else "row")
        return whole and holds_exactly(output.dtype, output.node.dtype or self.working_dtype)

    @cached_property
    def anonymous(self) -> "Formula":
        """Returns the formula as a kernel sees it, so that formulas which differ only in names and output layouts share
        their kernels.
        """
        operands = [operand(f"in{index}", each.broadcast, str(each.dtype)) for index, each in enumerate(self.operands)]
        numbers = [number(f"number{index}") for index in range(len(self.numbers))]
        renamed = dict(zip((*self.operands, *self.numbers), (*operands, *numbers), strict=True))
        nodes = substituted((output.node for output in self.expanded.outputs), renamed)
        outputs = [
            replace(
                old, name=f"out{index}", node=undetached(new), spans=old.spans and (), like=None, order=None, part=0
            )
            for index, (old, new) in enumerate(zip(self.outputs, nodes, strict=True))
        ]
        return replace(self, operands=tuple(operands), numbers=tuple(numbers), outputs=tuple(outputs))


def undetached(value: Node) -> Node:
    return undetached(value.inputs[0]) if value.op == "detach" else value

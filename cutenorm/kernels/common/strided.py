"""Low-level: rows at any strides, moved an element at a time. The faster copies build on it.

`fetch` only issues loads, so that a kernel can put all of them in flight before it waits for one. Whatever lies outside
the tensor is not touched, and reads as zero.
"""

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Int32, Int64, cute

from ...specs.rows import NormSpec, Operand
from ...specs.tiling import Tiling
from .addresses import SharedMemory, load_element, store_element
from .convert import element_bits, joined
from .coordinates import Arguments, Columns, Row, ThreadIndex
from .low_level import when
from .values import Index, NoLoopState, Words, both, elements, registers

Pending = Callable[[], Words]  # Calling one gives a vector's words, and so waits for them.


@dataclass(frozen=True)
class Context:
    spec: NormSpec
    tiling: Tiling
    arguments: Arguments
    thread: ThreadIndex
    shared: SharedMemory


def pending_in(words: cute.Tensor) -> Pending:
    return lambda: elements(words.load())


class StridedCopy(NoLoopState):
    def __init__(self, operand: Operand, context: Context) -> None:
        self.operand, self.context, self.tiling = operand, context, context.tiling
        self.itemsize = operand.itemsize
        self.vector_words = self.tiling.vector_size * self.itemsize // 4
        self.column_stride = context.arguments.get(f"{operand.name}_column_stride", self.itemsize)

    def address(self, row: Row, column: Index = 0) -> Int64:
        return row.address(self.operand, self.context.arguments) + Int64(column) * self.column_stride

    def element_addresses(self, row: Row, columns: Columns, k: int) -> list[Int64]:
        first = self.address(row, columns.start(k))
        return [first + index * self.column_stride for index in range(min(self.tiling.vector_size, columns.width))]

    def runs(self, columns: Columns, k: int) -> list[range]:
        """Splits a vector's elements into runs that are inside the row or outside it together."""
        count = min(self.tiling.vector_size, columns.width)
        edge = columns.tail if columns.may_hold_tail(k) else 0
        return [run for run in (range(edge), range(edge, count)) if run]

    def fetch(self, row: Row, columns: Columns, k: int) -> Pending:
        bits, addresses = registers(self.tiling.vector_size, Int32), self.element_addresses(row, columns, k)
        for run in self.runs(columns, k):
            with when(both(row.valid, columns.holds(k, run[0]))):
                for index in run:
                    bits[index] = load_element(addresses[index], self.itemsize)
        return lambda: joined(elements(bits.load()), self.itemsize)

    def prefetch(self, row: Row, columns: Columns) -> None:
        """Asks for a row in the L2 cache, which only dense rows gain from."""

    def store_the_rest(self, row: Row, columns: Columns, k: int, words: Words) -> None:
        """Stores whatever of vector `k` the kernel's own tiled copy does not, which here is all of it."""
        addresses = self.element_addresses(row, columns, k)
        for run in self.runs(columns, k):
            with when(both(row.valid, columns.holds(k, run[0]))):
                for index in run:
                    store_element(addresses[index], self.itemsize, element_bits(words, index, self.itemsize))

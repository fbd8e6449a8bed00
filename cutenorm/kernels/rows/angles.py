"""Reads a rotation's table: for each of a thread's columns, the entry of its place in the head, or of its pair."""

from cutlass import Int32, Int64

from ...formula.graph import Node
from ...formula.pairing import Pairing
from ...specs.rows import Access
from ..common.addresses import load_element, load_words, prefetch_l2
from ..common.convert import interleave, joined
from ..common.coordinates import Columns, Row, widened
from ..common.low_level import when
from ..common.strided import Pending, StridedCopy
from ..common.values import Predicate, Words, both, elements, registers, vector_of
from .rotation import column_of, known


class TableRow:
    """What one `angles` step reads for one row."""

    def __init__(self, step: Node, copy: StridedCopy, row: Row, position: Int64 | None) -> None:
        self.copy, self.pairing, self.size = copy, Pairing.of(step), copy.tiling.vector_size
        self.per_pair = float(step.inputs[2].name) < self.pairing.size
        row = row if position is None else row.picked(copy.operand, position, copy.context.arguments)
        self.address, self.valid = copy.address(row), row.valid

    def entry(self, columns: Columns, k: int, element: int = 0) -> tuple[Predicate, Int64]:
        """Returns whether a column has an entry in the table, and that entry's address."""
        index = (self.pairing.pair if self.per_pair else self.pairing.place)(column_of(columns, k, element))
        exists = both(both(self.valid, columns.holds(k, element)), known(columns, k, self.pairing.rotates, element))
        return exists, self.address + widened(index) * self.copy.column_stride

    def fetch(self, columns: Columns, k: int) -> Pending:
        copy, whole = self.copy, self.pairing.keeps_whole(self.size)
        doubled = bool(whole and self.per_pair and self.pairing.adjacent)
        if whole and copy.operand.access is Access.VECTOR:
            words, (exists, address) = registers(copy.vector_words >> doubled, Int32), self.entry(columns, k)
            with when(exists):
                words.store(vector_of(load_words(address, copy.vector_words >> doubled), Int32))
            return lambda: self.each_twice(elements(words.load())) if doubled else elements(words.load())
        bits = registers(self.size, Int32)
        for element in range(0, self.size, 1 + doubled):
            exists, address = self.entry(columns, k, element)
            with when(exists):
                bits[element] = load_element(address, copy.itemsize)
        return lambda: joined([bits[element - element % (1 + doubled)] for element in range(self.size)], copy.itemsize)

    def each_twice(self, words: Words) -> Words:
        if self.copy.itemsize == 4:
            return [word for word in words for _ in range(2)]
        return [interleave(word, word, selector) for word in words for selector in (0x1010, 0x3232)]

    def prefetch(self, columns: Columns) -> None:
        for k in range(self.copy.tiling.vectors):
            exists, address = self.entry(columns, k)
            with when(exists):
                prefetch_l2(address)

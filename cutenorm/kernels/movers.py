"""Movers carry an operand's chunks between memory and registers. There is one for each kind of access.

`fetch` issues the loads and returns a function that gives the fp32 values, so that a kernel can put all of its loads
in flight before it waits for one. Whatever lies outside the tensor is not touched, and reads as zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32, Int64, cute

from ..spec import Operand
from ..tiling import Tiling, ring_stages, slot_bytes
from .convert import element_bits, joined, unpack, unpack_word
from .dsl import (
    SharedMemory,
    Value,
    Vector,
    async_atom,
    both,
    copy_words,
    elements,
    load_element,
    memory,
    pointer,
    prefetch_l2,
    registers,
    store_element,
    vector_of,
    when,
    word_atom,
)
from .geometry import Arguments, Piece, Place, Row, split_index

Pending = Callable[[], Vector]


@dataclass(frozen=True)
class Context:
    arguments: Arguments
    tiling: Tiling
    place: Place
    shared: SharedMemory


class Ring:
    """Shared memory with a slot for each stage, row and warp. A warp reads only what it copied itself."""

    def __init__(self, operand: Operand, context: Context) -> None:
        tiling, size = context.tiling, slot_bytes(operand, context.tiling)
        self.row_bytes = tiling.threads // tiling.lanes * size
        self.stage_bytes = self.row_bytes * tiling.rows_per_thread
        warp, _ = split_index(context.place.thread, tiling.lanes)
        self.start = context.shared.take(self.stage_bytes * ring_stages(operand, tiling)) + warp * size

    def slot(self, row: Row, stage: Value = 0) -> Value:
        return self.start + stage * self.stage_bytes + row.index * self.row_bytes


class Mover:
    """Moves an element at a time, at any stride. The others replace that with something faster."""

    def __init__(self, operand: Operand, context: Context) -> None:
        self.operand, self.context, self.tiling = operand, context, context.tiling
        self.itemsize = operand.itemsize
        self.chunk_words = self.tiling.chunk * self.itemsize // 4
        self.step = context.arguments.get(f"{operand.name}_step", self.itemsize)

    def address(self, row: Row, column: Value = 0) -> Value:
        return row.address(self.operand, self.context.arguments) + Int64(column) * self.step

    def element_addresses(self, row: Row, piece: Piece, k: int) -> list[Value]:
        first = self.address(row, piece.column(k))
        return [first + index * self.step for index in range(min(self.tiling.chunk, piece.width))]

    def gather(self, row: Row, piece: Piece, k: int) -> list[Value]:
        """The chunk's elements, one in each word."""
        bits = registers(self.tiling.chunk, Int32)
        addresses = self.element_addresses(row, piece, k)
        for run in self.runs(piece, k):
            with when(both(row.valid, piece.holds(k, run[0]))):
                for index in run:
                    bits[index] = load_element(addresses[index], self.itemsize)
        return elements(bits.load())

    def runs(self, piece: Piece, k: int) -> list[range]:
        """A chunk's elements, in runs that are inside the row or outside it together."""
        count = min(self.tiling.chunk, piece.width)
        edge = piece.tail if piece.may_hold_tail(k) else 0
        return [run for run in (range(edge), range(edge, count)) if run]

    def fetch(self, row: Row, piece: Piece, k: int) -> Pending:
        bits = self.gather(row, piece, k)
        return lambda: vector_of([unpack_word(word, self.operand.dtype)[0] for word in bits])

    def store(self, row: Row, piece: Piece, k: int, words: Sequence[Value]) -> None:
        addresses = self.element_addresses(row, piece, k)
        for run in self.runs(piece, k):
            with when(both(row.valid, piece.holds(k, run[0]))):
                for index in run:
                    store_element(addresses[index], self.itemsize, element_bits(words, index, self.itemsize))


class VectorMover(Mover):
    """Aligned rows: a tiled copy in which the lanes of a warp move neighbouring vectors."""

    def __init__(self, operand: Operand, context: Context) -> None:
        super().__init__(operand, context)
        self.atom = word_atom(self.chunk_words)
        lanes, words = cute.make_layout(self.tiling.lanes), cute.make_layout(self.chunk_words)
        self.lane_copy = cute.make_tiled_copy_tv(self.atom, lanes, words).get_slice(context.place.lane)

    def chunk_of(self, piece_address: Value, k: int) -> cute.Tensor:
        """This lane's `k`th chunk of the piece at that address, as words."""
        layout = cute.make_layout(self.tiling.lanes * self.tiling.chunks * self.chunk_words)
        words = cute.make_tensor(pointer(piece_address, Int32, min(self.chunk_words * 4, 16)), layout)
        return cute.coalesce(self.lane_copy.partition_S(words)[None, k])

    def prefetch(self, row: Row, piece: Piece) -> None:
        for k in range(self.tiling.chunks):
            offset = (piece.lane + k * self.tiling.lanes) * 4 * self.chunk_words
            with when(both(row.valid, piece.holds(k))):
                prefetch_l2(self.address(row, piece.first) + Int64(offset))

    def read(self, piece_address: Value, row: Row, piece: Piece, k: int) -> Pending:
        words = registers(self.chunk_words, Int32)
        with when(both(row.valid, piece.holds_all(k))):
            copy_words(self.atom, self.chunk_of(piece_address, k), words)
        if piece.may_hold_tail(k):
            with when(piece.holds_tail(k)):
                words.store(vector_of(joined(self.gather(row, piece, k), self.itemsize), Int32))
        return lambda: unpack(elements(words.load()), self.operand.dtype)

    def fetch(self, row: Row, piece: Piece, k: int) -> Pending:
        return self.read(self.address(row, piece.first), row, piece, k)

    def store(self, row: Row, piece: Piece, k: int, words: Sequence[Value]) -> None:
        source = registers(self.chunk_words, Int32)
        source.store(vector_of(words, Int32))
        with when(both(row.valid, piece.holds_all(k))):
            copy_words(self.atom, source, self.chunk_of(self.address(row, piece.first), k))
        if piece.may_hold_tail(k):
            with when(piece.holds_tail(k)):
                super().store(row, piece, k, words)


class StagedMover(VectorMover):
    """Aligned rows that wait in a ring of shared memory, where bytes in flight cost no registers."""

    def __init__(self, operand: Operand, context: Context) -> None:
        super().__init__(operand, context)
        self.ring = Ring(operand, context)

    def start(self, row: Row, piece: Piece, stage: Value) -> None:
        source, target = self.address(row, piece.first), self.ring.slot(row, stage)
        for k in range(self.tiling.chunks):
            with when(both(row.valid, piece.holds_all(k))):
                copy_words(async_atom(self.chunk_words), self.chunk_of(source, k), self.chunk_of(target, k))

    def fetch_staged(self, row: Row, piece: Piece, k: int, stage: Value) -> dict[int, Pending]:
        return {k: self.read(self.ring.slot(row, stage), row, piece, k)}


class ScalarMover:
    """One fp32 number a row: a statistic or a scale. It can ride in the ring beside the row."""

    def __init__(self, operand: Operand, context: Context, staged: bool) -> None:
        self.operand, self.context = operand, context
        self.ring = Ring(operand, context) if staged else None

    def start(self, row: Row, piece: Piece, stage: Value) -> None:
        assert self.ring is not None
        with when(both(row.valid, piece.lane == 0)):
            source = memory(row.address(self.operand, self.context.arguments), Int32)
            copy_words(async_atom(1), source, memory(self.ring.slot(row, stage), Int32))

    def load(self, row: Row, stage: Value = 0) -> Value:
        value = registers(1)
        with when(row.valid):
            address = self.ring.slot(row, stage) if self.ring else row.address(self.operand, self.context.arguments)
            value[0] = memory(address, Float32)[0]
        return value[0]

    def store(self, row: Row, value: Value) -> None:
        with when(both(row.valid, self.context.place.leads)):
            memory(row.address(self.operand, self.context.arguments), Float32)[0] = value

"""Dense rows that start anywhere (odd widths, sliced views), still moved in aligned 16-byte vectors."""

from collections.abc import Sequence

from cutlass import Int32, Int64, cute

from .convert import unpack
from .dsl import (
    Value,
    both,
    elements,
    load_element,
    load_words,
    ptx,
    registers,
    select,
    store_element,
    store_words,
    vector_of,
    when,
)
from .geometry import Piece, Row, split_index
from .movers import Context, Mover, Pending
from ..spec import VECTOR_BYTES, Operand


def skip_bytes(words: Sequence[Value], shift: Value, count: int, itemsize: int) -> list[Value]:
    """`count` words that begin `shift` bytes into `words`. Registers cannot be indexed, so this is selects."""
    window = list(words)
    for jump in (2, 1):
        if jump < len(words) - count:
            taken = (shift & (4 * jump)) != 0
            window = [select(taken, window[index + jump], window[index]) for index in range(count + jump)]
    if itemsize == 4:
        return window[:count]
    funnel = "shf.r.wrap.b32 {$w0}, {$r0}, {$r1}, {$r2};"
    return [
        ptx(funnel, write_only_types=[Int32], read_only_args=[window[index], window[index + 1], shift * 8])
        for index in range(count)
    ]


class ShiftedMover(Mover):
    def __init__(self, operand: Operand, context: Context) -> None:
        super().__init__(operand, context)
        if operand.written:
            tiling = self.tiling
            self.piece_bytes = tiling.lanes * tiling.chunks * self.chunk_words * 4
            self.buffer_bytes = (self.piece_bytes // VECTOR_BYTES + 2) * VECTOR_BYTES
            buffers = context.shared.take(tiling.threads // tiling.lanes * tiling.rows_per_thread * self.buffer_bytes)
            warp, _ = split_index(context.place.thread, tiling.lanes)
            self.buffers = buffers + warp * (tiling.rows_per_thread * self.buffer_bytes)

    def fetch(self, row: Row, piece: Piece, k: int) -> Pending:
        """Loads the aligned vectors on both sides of the chunk; the neighbouring lane's copy hits the L1 cache."""
        unit = min(self.chunk_words, 4)
        raw = registers(self.chunk_words + unit, Int32)
        shift = Int32(self.address(row) & (4 * unit - 1))
        start = self.address(row, piece.column(k)) - Int64(shift)
        lowest = self.context.arguments[self.operand.name]
        highest = lowest + self.context.arguments[f"{self.operand.name}_span"] - 4 * (self.chunk_words + unit)
        wanted, inside_tensor = both(row.valid, piece.holds(k)), (start >= lowest) & (start <= highest)
        with when(both(wanted, inside_tensor)):
            vectors = [load_words(start + 4 * first, unit) for first in range(0, self.chunk_words + unit, unit)]
            raw.store(vector_of([word for vector in vectors for word in vector], Int32))
        with when(both(wanted, inside_tensor == 0)):
            raw.store(vector_of(self.gather_words(row, piece, k) + [0] * unit, Int32))

        def values() -> Value:
            words = skip_bytes(elements(raw.load()), select(inside_tensor, shift, 0), self.chunk_words, self.itemsize)
            chunk = unpack(words, self.operand.dtype)
            return piece.masked(k, chunk) if piece.may_hold_tail(k) else chunk

        return values

    def store(self, row: Row, piece: Piece, k: int, words: Sequence[Value]) -> None:
        """Collects the warp's piece in shared memory, and writes it out with the last chunk."""
        buffer = self.buffers + row.index * self.buffer_bytes
        store_words(buffer + (piece.lane + k * self.tiling.lanes) * (4 * self.chunk_words), words)
        if k == self.tiling.chunks - 1:
            cute.arch.sync_warp()
            with when(row.valid):
                self.write_out(buffer, self.address(row, piece.first), piece)
            cute.arch.sync_warp()

    def write_out(self, buffer: Value, target: Value, piece: Piece) -> None:
        lanes, per_vector = self.tiling.lanes, VECTOR_BYTES // self.itemsize
        left = piece.width - piece.first
        size = Int32(select(left < piece.size, left, piece.size)) * self.itemsize
        head = Int32((0 - target) & (VECTOR_BYTES - 1))
        for first in range(0, self.piece_bytes - VECTOR_BYTES + 1, lanes * VECTOR_BYTES):
            offset = first + piece.lane * VECTOR_BYTES
            with when(head + offset + VECTOR_BYTES <= size):
                raw = load_words(buffer + offset, 4) + load_words(buffer + offset + VECTOR_BYTES, 4)
                store_words(target + Int64(head + offset), skip_bytes(raw, head, 4, self.itemsize))
        # What is left before the first vector and after the last goes an element to a lane.
        rest = head + select(size > head, (size - head) & -VECTOR_BYTES, 0)
        for first in range(0, 2 * per_vector, lanes):
            edge = first + piece.lane
            offset = select(edge < per_vector, edge * self.itemsize, rest + (edge - per_vector) * self.itemsize)
            with when((offset < size) & ((edge >= per_vector) | (offset < head))):
                store_element(target + Int64(offset), self.itemsize, load_element(buffer + offset, self.itemsize))

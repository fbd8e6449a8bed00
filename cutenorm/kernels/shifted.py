"""Dense rows that start anywhere (odd widths, sliced views), still moved in aligned 16-byte vectors.

A warp's piece goes through shared memory. On its global side the vectors are aligned to memory, on its register side
to the row, and a funnel shift gets from one to the other.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from cutlass import Int32, Int64, cute

from ..spec import VECTOR_BYTES
from .convert import funnelled, unpack
from .dsl import (
    LINE,
    Value,
    async_atom,
    both,
    copy_words,
    elements,
    load_element,
    loop,
    memory,
    ptx,
    registers,
    select,
    store_element,
    store_words,
    vector_of,
    when,
)
from .geometry import Piece, Row
from .movers import Pending, StagedMover


def load_shifted(addresses: Sequence[Value], count: int, shift: Value, itemsize: int) -> Iterator[list[list[Value]]]:
    """`count` words from `shift` bytes past each of these aligned addresses of shared memory.

    Registers cannot be indexed, so the caller's loop body is emitted once for each whole number of words in the shift,
    and a warp runs one copy. Selecting among the words takes 11 more instructions a vector.
    """
    unit, bits = min(count, 4), shift * 8
    starts = [address + (shift & -(4 * unit)) for address in addresses]
    spans = [[memory(start + 4 * first, Int32, unit) for first in range(0, count + unit, unit)] for start in starts]
    for skipped in range(unit):
        with when(((shift >> 2) & (unit - 1)) == skipped):
            loaded = [[word for vector in span for word in elements(vector.load())] for span in spans]
            yield [funnelled(words[skipped : skipped + count + 1], bits, itemsize) for words in loaded]


class ShiftedMover(StagedMover):
    def bytes_inside(self, row: Row, piece: Piece) -> Value:
        """How much of the piece is inside the row. It is negative for a piece that starts past its end."""
        left = piece.width - piece.first
        return select(row.valid, Int32(select(left < piece.size, left, piece.size)) * self.itemsize, -VECTOR_BYTES)

    def vector_offsets(self, piece: Piece, size: int) -> Iterator[tuple[int, Value]]:
        """This lane's vectors in a buffer of that size, each with the offset of lane 0's."""
        stride = self.tiling.lanes * VECTOR_BYTES
        for first in range(0, size, stride):
            offset = first + piece.lane * VECTOR_BYTES
            with when(first + stride <= size or offset < size):
                yield first, offset

    def start(self, row: Row, piece: Piece, stage: Value) -> None:
        slot, covered = self.ring.slot(row, stage), piece.size * self.itemsize + VECTOR_BYTES
        shift = Int32(self.address(row, piece.first) & (VECTOR_BYTES - 1))
        source, lowest = self.address(row, piece.first) - Int64(shift), self.context.arguments[self.operand.name]
        ordinary = both(row.valid, (piece.first <= piece.width - covered // self.itemsize) & (source >= lowest))
        with when(ordinary):
            for first, offset in self.vector_offsets(piece, covered):
                vector = source + Int64(piece.lane * VECTOR_BYTES) + first
                copy_words(async_atom(4), memory(vector, Int32, 4), memory(slot + offset, Int32, 4))
        with when(ordinary == 0):
            end = shift + self.bytes_inside(row, piece)
            for _, offset in self.vector_offsets(piece, covered):
                self.start_edge(slot + offset, source + Int64(offset), shift - offset, end - offset)

    def start_edge(self, target: Value, source: Value, first: Value, end: Value) -> None:
        """A vector of which only bytes `first` to `end` belong to the piece. The bytes after them become zeros."""
        lowest = self.context.arguments[self.operand.name]
        highest = lowest + self.context.arguments[f"{self.operand.name}_span"] - VECTOR_BYTES
        size = cute.math.min(end, Int32(VECTOR_BYTES))
        inside_tensor = (size > 0) & (source >= lowest) & (source <= highest)
        with when(inside_tensor):
            ptx("cp.async.cg.shared.global [{$r0}], [{$r1}], 16, {$r2};", read_only_args=[target, source, size])
        with when(inside_tensor == 0):
            store_words(target, [0] * 4)
            with loop(cute.math.max(first, Int32(0)), size, self.itemsize) as offset:
                store_element(target + offset, self.itemsize, load_element(source + Int64(offset), self.itemsize))

    def fetch_staged(self, row: Row, piece: Piece, k: int, stage: Value) -> dict[int, Pending]:
        """All of the row's chunks at once, so that they share one branch."""
        shift, chunk_bytes = Int32(self.address(row, piece.first) & (VECTOR_BYTES - 1)), 4 * self.chunk_words
        first = self.ring.slot(row, stage) + piece.lane * chunk_bytes
        addresses = [first + index * self.tiling.lanes * chunk_bytes for index in range(self.tiling.chunks)]
        chunks = [registers(self.chunk_words, Int32) for _ in addresses]
        for loaded in load_shifted(addresses, self.chunk_words, shift, self.itemsize):
            for chunk, words in zip(chunks, loaded, strict=True):
                chunk.store(vector_of(words, Int32))
        return {
            index: partial(unpack, elements(words.load()), self.operand.dtype) for index, words in enumerate(chunks)
        }

    def store(self, row: Row, piece: Piece, k: int, words: Sequence[Value]) -> None:
        """Collects the warp's piece, and writes it out with the last chunk."""
        store_words(self.ring.slot(row) + (piece.lane + k * self.tiling.lanes) * (4 * self.chunk_words), words)
        if k == self.tiling.chunks - 1:
            cute.arch.sync_warp()
            self.write_out(self.ring.slot(row), self.address(row, piece.first), self.bytes_inside(row, piece), piece)
            cute.arch.sync_warp()

    def write_out(self, slot: Value, target: Value, size: Value, piece: Piece) -> None:
        lanes, per_vector, full = self.tiling.lanes, VECTOR_BYTES // self.itemsize, piece.size * self.itemsize
        head = Int32((0 - target) & (VECTOR_BYTES - 1))
        # Turning the vectors round among the lanes makes each store cover whole cache lines.
        turn = (Int32(target & (LINE - 1)) + head) & (LINE - 1) if full % max(LINE, lanes * VECTOR_BYTES) == 0 else 0
        offsets = []
        for first in range(0, full - VECTOR_BYTES + 1, lanes * VECTOR_BYTES):
            offset = first + piece.lane * VECTOR_BYTES
            offsets.append(select(offset < turn, offset + full, offset) - turn if first < LINE else offset - turn)
        # Lanes past the end of a piece that is no whole number of rounds read its start, and store nothing.
        sources = [
            slot + select(full % (lanes * VECTOR_BYTES) == 0 or offset <= full - VECTOR_BYTES, offset, 0)
            for offset in offsets
        ]
        stores = [(offset <= size - head - VECTOR_BYTES, target + Int64(head + offset)) for offset in offsets]
        for loaded in load_shifted(sources, 4, head, self.itemsize):
            for (inside, address), words in zip(stores, loaded, strict=True):
                with when(inside):
                    store_words(address, words)
        # What is left before the first vector and after the last goes an element to a lane.
        rest = head + select(size > head, (size - head) & -VECTOR_BYTES, 0)
        for first in range(0, 2 * per_vector, lanes):
            edge = first + piece.lane
            offset = select(edge < per_vector, edge * self.itemsize, rest + (edge - per_vector) * self.itemsize)
            with when((offset < size) & ((edge >= per_vector) | (offset < head))):
                store_element(target + Int64(offset), self.itemsize, load_element(slot + offset, self.itemsize))

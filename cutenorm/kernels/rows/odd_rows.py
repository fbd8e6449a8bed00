"""Low-level: dense rows that start anywhere (odd widths, sliced views), still moved in aligned 16-byte vectors.

A warp's columns go through shared memory. On the global side the vectors are aligned to memory, on the register side
to the row, and a funnel shift gets from one to the other.
"""

from collections.abc import Iterator, Sequence

from cutlass import Int32, Int64, cute

from ...specs.rows import VECTOR_BYTES
from ...specs.tiling import LINE, ring_bytes, slot_bytes
from ..common.addresses import copy_words, load_element, memory, store_element, store_words, word_atom
from ..common.convert import funnelled
from ..common.coordinates import Columns, Row, split_index
from ..common.low_level import loop, when
from ..common.strided import Pending, pending_in
from ..common.values import Index, Words, both, elements, ptx, registers, select, vector_of
from .copies import StagedCopy


def load_shifted(addresses: Sequence[Int32], count: int, shift: Index, itemsize: int) -> Iterator[list[list[Index]]]:
    """Returns `count` words from `shift` bytes past each of these aligned addresses of shared memory.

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


def copy_and_fill(target: Index, source: Index, size: Index) -> None:
    """Starts the copy of a vector's first bytes. The others become zeros."""
    ptx("cp.async.cg.shared.global [{$r0}], [{$r1}], 16, {$r2};", read_only_args=[target, source, size])


class ShiftedCopy(StagedCopy):
    def allocate_ring(self) -> Int32:
        """Allocates the ring, and returns the address of this warp's first slot.

        A slot is one vector longer than the warp's columns.
        """
        warp, _ = split_index(self.context.thread.in_block, self.tiling.lanes)
        start = self.context.shared.address(ring_bytes(self.operand, self.tiling))
        return start + warp * slot_bytes(self.operand, self.tiling)

    def slot(self, row: Row, stage: Index = 0) -> Int32:
        row_bytes = self.tiling.threads // self.tiling.lanes * slot_bytes(self.operand, self.tiling)
        return self.ring + (stage * self.tiling.rows_per_thread + row.index) * row_bytes

    def bytes_inside(self, row: Row, columns: Columns) -> Index:
        """Returns how many bytes of the warp's columns are inside the row.

        It is negative if they start past its end.
        """
        left = columns.width - columns.first
        return select(
            row.valid, Int32(select(left < columns.per_warp, left, columns.per_warp)) * self.itemsize, -VECTOR_BYTES
        )

    def vector_offsets(self, columns: Columns, size: int) -> Iterator[tuple[int, Index]]:
        """Returns this lane's vectors in a buffer of that size, each with the offset of lane 0's."""
        stride = self.tiling.lanes * VECTOR_BYTES
        for first in range(0, size, stride):
            offset = first + columns.lane * VECTOR_BYTES
            with when(first + stride <= size or offset < size):
                yield first, offset

    def start(self, row: Row, columns: Columns, stage: Index) -> None:
        slot, covered = self.slot(row, stage), columns.per_warp * self.itemsize + VECTOR_BYTES
        shift = Int32(self.address(row, columns.first) & (VECTOR_BYTES - 1))
        source, lowest = self.address(row, columns.first) - Int64(shift), self.context.arguments[self.operand.name]
        ordinary = both(row.valid, (columns.first <= columns.width - covered // self.itemsize) & (source >= lowest))
        with when(ordinary):
            for first, offset in self.vector_offsets(columns, covered):
                vector = source + Int64(columns.lane * VECTOR_BYTES) + first
                copy_words(word_atom(4, asynchronous=True), memory(vector, Int32, 4), memory(slot + offset, Int32, 4))
        with when(ordinary == 0):
            end, highest = (
                shift + self.bytes_inside(row, columns),
                lowest + self.context.arguments[f"{self.operand.name}_span"],
            )
            in_tensor = (source >= lowest) & (source <= highest - covered)
            with when(in_tensor):  # Every row's last warp comes here, and the others wait for it.
                for _, offset in self.vector_offsets(columns, covered):
                    size = cute.math.max(cute.math.min(end - offset, Int32(VECTOR_BYTES)), Int32(0))
                    copy_and_fill(slot + offset, source + Int64(offset), size)
            with when(in_tensor == 0):
                for _, offset in self.vector_offsets(columns, covered):
                    self.start_edge(slot + offset, source + Int64(offset), shift - offset, end - offset)

    def start_edge(self, target: Index, source: Index, first: Index, end: Index) -> None:
        """Starts the copy of a vector of which only bytes `first` to `end` belong to the warp.

        The bytes after them become zeros.
        """
        lowest = self.context.arguments[self.operand.name]
        highest = lowest + self.context.arguments[f"{self.operand.name}_span"] - VECTOR_BYTES
        size = cute.math.min(end, Int32(VECTOR_BYTES))
        inside_tensor = (size > 0) & (source >= lowest) & (source <= highest)
        with when(inside_tensor):
            copy_and_fill(target, source, size)
        with when(inside_tensor == 0):
            store_words(target, [0] * 4)
            with loop(cute.math.max(first, Int32(0)), size, self.itemsize) as offset:
                store_element(target + offset, self.itemsize, load_element(source + Int64(offset), self.itemsize))

    def fetch_staged(self, row: Row, columns: Columns, k: int, stage: Index) -> dict[int, Pending]:
        """Reads all of the row's vectors from the ring at once, so that they share one branch."""
        shift, vector_bytes = Int32(self.address(row, columns.first) & (VECTOR_BYTES - 1)), 4 * self.vector_words
        first = self.slot(row, stage) + columns.lane * vector_bytes
        addresses = [first + index * self.tiling.lanes * vector_bytes for index in range(self.tiling.vectors)]
        vectors = [registers(self.vector_words, Int32) for _ in addresses]
        for loaded in load_shifted(addresses, self.vector_words, shift, self.itemsize):
            for vector, words in zip(vectors, loaded, strict=True):
                vector.store(vector_of(words, Int32))
        return dict(enumerate(map(pending_in, vectors)))

    def store_the_rest(self, row: Row, columns: Columns, k: int, words: Words) -> None:
        """Collects the warp's columns, and writes them out with the last vector."""
        store_words(self.slot(row) + (columns.lane + k * self.tiling.lanes) * (4 * self.vector_words), words)
        if k == self.tiling.vectors - 1:
            cute.arch.sync_warp()
            self.write_out(self.slot(row), self.address(row, columns.first), self.bytes_inside(row, columns), columns)
            cute.arch.sync_warp()

    def write_out(self, slot: Index, target: Index, size: Index, columns: Columns) -> None:
        lanes, per_vector, full = self.tiling.lanes, VECTOR_BYTES // self.itemsize, columns.per_warp * self.itemsize
        head = Int32((0 - target) & (VECTOR_BYTES - 1))
        # Turning the vectors round among the lanes makes each store cover whole cache lines.
        lead = (Int32(target & (LINE - 1)) + head) & (LINE - 1) if full % max(LINE, lanes * VECTOR_BYTES) == 0 else 0
        offsets = []
        for first in range(0, full - VECTOR_BYTES + 1, lanes * VECTOR_BYTES):
            offset = first + columns.lane * VECTOR_BYTES
            offsets.append(select(offset < lead, offset + full, offset) - lead if first < LINE else offset - lead)
        # Lanes that are left over at the end of the warp's columns read their start, and store nothing.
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
            edge = first + columns.lane
            offset = select(edge < per_vector, edge * self.itemsize, rest + (edge - per_vector) * self.itemsize)
            with when((offset < size) & ((edge >= per_vector) | (offset < head))):
                store_element(target + Int64(offset), self.itemsize, load_element(slot + offset, self.itemsize))

"""Rows whose neighbours, not whose columns, are next to each other in memory: a norm over a channel axis.

The block copies a tile of rows through shared memory with its lanes running along the rows, so that global accesses
coalesce. Each thread then picks the chunks that it would own in any other layout.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cutlass import Int32, Int64

from .dsl import WARP, Value, async_atom, copy_words, load_element, loop, memory, prefetch_l2, store_element, when
from .geometry import Piece, Row, split_index
from .movers import Context, Mover
from ..spec import Access, Operand

SECTOR = 32  # bytes that the L2 cache fetches at a time


class TransposedMover(Mover):
    def __init__(self, operand: Operand, context: Context, width: int, reused: "TransposedMover | None") -> None:
        """An output can take over the tile of an input: each element is read and written by the same thread."""
        super().__init__(operand, context)
        self.width = width
        self.column_bytes = self.tiling.tile_rows * self.itemsize
        # The skew puts the lanes of a warp, which are a chunk of columns apart, in different banks.
        self.chunk_bytes = self.tiling.chunk * self.column_bytes + max(4, WARP // self.tiling.lanes * self.itemsize)
        self.chunks = -(-width // self.tiling.chunk)
        self.tile: Value = reused.tile if reused else context.shared.take(self.chunks * self.chunk_bytes)
        self.unit = 4 if operand.access is Access.TRANSPOSED_PAIRS else self.itemsize

    def element_addresses(self, row: Row, piece: Piece, k: int) -> list[Value]:
        chunk, _ = split_index(piece.column(k), self.tiling.chunk)
        first = self.tile + chunk * self.chunk_bytes + row.slot * self.itemsize
        return [first + index * self.column_bytes for index in range(self.tiling.chunk)]

    @contextmanager
    def tile_copy(self, row_at: Callable[[Value], Row]) -> Iterator[list[tuple[Value, list[tuple[Value, Value]]]]]:
        """Loops over this thread's share of the tile. Gives runs of (global, shared) addresses, each with a guard."""
        size, units = self.tiling.chunk, self.column_bytes // self.unit
        first_chunk, unit = split_index(self.context.place.thread, units)
        row = row_at(unit * (self.unit // self.itemsize))
        with when(row.valid), loop(first_chunk, self.chunks, self.tiling.threads // units) as chunk:
            outside = self.address(row, Int64(chunk) * size)
            inside = self.tile + chunk * self.chunk_bytes + unit * self.unit
            pairs = [(outside + index * self.step, inside + index * self.column_bytes) for index in range(size)]
            tail = self.width % size
            yield [(True, pairs[:tail]), (chunk < self.chunks - 1, pairs[tail:])] if tail else [(True, pairs)]

    def prefetch_tile(self, row_at: Callable[[Value], Row]) -> None:
        sectors = max(1, self.column_bytes // SECTOR)
        first_column, sector = split_index(self.context.place.thread, sectors)
        row = row_at(sector * (SECTOR // self.itemsize))
        with when(row.valid), loop(first_column, self.width, self.tiling.threads // sectors) as column:
            prefetch_l2(self.address(row, column))

    def copy_run(self, pairs: list[tuple[Value, Value]]) -> None:
        loaded = [load_element(source, self.unit) for source, _ in pairs]
        for (_, target), bits in zip(pairs, loaded, strict=True):
            store_element(target, self.unit, bits)

    def fill(self, row_at: Callable[[Value], Row]) -> None:
        with self.tile_copy(row_at) as runs:
            for guard, pairs in runs:
                with when(guard):
                    if self.unit == 4:
                        for outside, inside in pairs:
                            copy_words(async_atom(1), memory(outside, Int32), memory(inside, Int32))
                    else:
                        self.copy_run(pairs)

    def drain(self, row_at: Callable[[Value], Row]) -> None:
        with self.tile_copy(row_at) as runs:
            for guard, pairs in runs:
                with when(guard):
                    self.copy_run([(inside, outside) for outside, inside in pairs])

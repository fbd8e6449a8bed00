"""Rows whose neighbours, not whose columns, are next to each other in memory: a norm over a channel axis.

The block's lanes run along the rows, so that global accesses coalesce. Each thread moves a patch of one chunk's columns
by a run of rows, and transposes it in registers. In shared memory the tile is made of ordinary dense rows.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cutlass import Int32, Int64, cute

from ..spec import Operand
from ..tiling import SECTOR, ceil_div, tile_pitch
from .convert import element_bits, joined, transpose_words, unpack
from .dsl import (
    Value,
    both,
    elements,
    load_element,
    load_words,
    loop,
    memory,
    prefetch_l2,
    registers,
    store_element,
    store_words,
    vector_of,
    when,
)
from .geometry import Piece, Row, split_index
from .movers import Context, Mover, Pending

Lines = list[list[Value]]  # the words of each
RowAt = Callable[[Value], Row]


class Patch(NamedTuple):
    exists: Value
    columns: list[tuple[Value, Value]]  # whether each is inside the row, and its global address
    rows: list[Value]  # addresses in the tile


def transposed(lines: Lines, itemsize: int) -> Lines:
    per_word = 4 // itemsize
    squares = [
        [
            transpose_words([line[word] for line in lines[first : first + per_word]])
            for first in range(0, len(lines), per_word)
        ]
        for word in range(len(lines[0]))
    ]
    return [[square[line] for square in band] for band in squares for line in range(per_word)]


class TransposedMover(Mover):
    def __init__(self, operand: Operand, context: Context, width: int, tile: Value) -> None:
        super().__init__(operand, context)
        self.width, self.run, self.tile = width, operand.run, tile
        self.runs_per_tile = self.tiling.tile_rows // self.run
        self.pitch = tile_pitch(operand, width, self.tiling)

    def chunk_address(self, row: Row, piece: Piece, k: int) -> Value:
        """The tile has the first row of every run, then the second of each, which spreads them over the banks."""
        run, within = split_index(row.slot, self.run)
        return self.tile + (within * self.runs_per_tile + run) * self.pitch + piece.column(k) * self.itemsize

    def fetch(self, row: Row, piece: Piece, k: int) -> Pending:
        words = registers(self.chunk_words, Int32)
        with when(both(row.valid, piece.holds(k))):
            words.store(memory(self.chunk_address(row, piece, k), Int32, self.chunk_words).load())
        return lambda: unpack(elements(words.load()), self.operand.dtype)

    def store(self, row: Row, piece: Piece, k: int, words: Sequence[Value]) -> None:
        with when(piece.holds(k)):
            store_words(self.chunk_address(row, piece, k), words)

    def patches(self, row_at: RowAt, at_once: int) -> Iterator[list[Patch]]:
        """Loops over this thread's patches, a few at a time."""
        size, chunks = self.tiling.chunk, ceil_div(self.width, self.tiling.chunk)
        first_chunk, run = split_index(self.context.place.thread, self.runs_per_tile)
        row, stride = row_at(run * self.run), self.tiling.threads // self.runs_per_tile

        def patch(chunk: Value, exists: Value) -> Patch:
            outside, inside = self.address(row, Int64(chunk * size)), self.tile + chunk * (4 * self.chunk_words)
            guards = [both(exists, index < (self.width % size or size) or chunk < chunks - 1) for index in range(size)]
            rows = [inside + (within * self.runs_per_tile + run) * self.pitch for within in range(self.run)]
            return Patch(exists, [(guard, outside + index * self.step) for index, guard in enumerate(guards)], rows)

        at_once = min(at_once, ceil_div(chunks, stride))
        with when(row.valid), loop(first_chunk, chunks, stride * at_once) as chunk:
            others = [chunk + turn * stride for turn in range(1, at_once)]
            yield [
                patch(chunk, True),
                *(patch(other, chunks % (stride * at_once) == 0 or other < chunks) for other in others),
            ]

    def load_column(self, guard: Value, address: Value) -> cute.Tensor:
        words = self.run * self.itemsize // 4
        column = registers(max(1, words), Int32)
        with when(guard):
            loaded = load_words(address, words) if words else [load_element(address, self.itemsize)]
            column.store(vector_of(loaded, Int32))
        return column

    def fill(self, row_at: RowAt) -> None:
        for patches in self.patches(row_at, self.tiling.patches):
            loaded = [[self.load_column(*column) for column in patch.columns] for patch in patches]
            for patch, columns in zip(patches, loaded, strict=True):
                lines = [elements(column.load()) for column in columns]
                if self.run * self.itemsize >= 4:
                    rows = transposed(lines, self.itemsize)
                else:
                    rows = [joined([bits for (bits,) in lines], self.itemsize)]
                with when(patch.exists):
                    for address, words in zip(patch.rows, rows, strict=True):
                        store_words(address, words)

    def drain(self, row_at: RowAt) -> None:
        for (patch,) in self.patches(row_at, 1):
            rows = [load_words(address, self.chunk_words) for address in patch.rows]
            columns = transposed(rows, self.itemsize) if self.run * self.itemsize >= 4 else None
            for index, (guard, address) in enumerate(patch.columns):
                with when(guard):
                    if columns:
                        store_words(address, columns[index])
                    else:
                        store_element(address, self.itemsize, element_bits(rows[0], index, self.itemsize))

    def prefetch_tile(self, tile: Value) -> None:
        """Neighbouring tiles of a dense batch cover whole images, so each asks for its share in memory order."""
        if self.operand.axes != 2:
            return
        arguments, size = self.context.arguments, self.tiling.tile_rows * self.width * self.itemsize
        image = arguments[f"{self.operand.name}_stride0"]
        dense = (image == self.step * self.width) & (self.step == arguments["size1"] * self.itemsize)
        inside = (Int64(tile) + 1) * self.tiling.tile_rows <= arguments["rows"]
        start, stride = self.context.place.thread * SECTOR, self.tiling.threads * SECTOR
        with when(dense & inside & (image <= self.tiling.lookahead * size)), loop(start, size, stride) as offset:
            prefetch_l2(arguments[self.operand.name] + Int64(tile) * size + Int64(offset))

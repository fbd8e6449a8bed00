"""Low-level: rows whose neighbours, not whose columns, are next to each other in memory: a norm over a channel axis.

The block's lanes run along the rows, so global accesses coalesce. Each thread moves a patch of one vector's columns
by a run of rows, and transposes it in registers. In shared memory the tile is made of ordinary dense rows.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from cutlass import Float32, Int32, Int64, cute

from ...specs.rows import Operand
from ...specs.tiling import SECTOR, ForwardTiling, ceil_div, next_tile_bytes, tile_pitch
from ..common.addresses import (
    copy_if,
    load_element,
    load_words,
    memory,
    prefetch_l2,
    store_element,
    store_words,
    word_atom,
)
from ..common.convert import element_bits, joined, transpose_words
from ..common.coordinates import Columns, Row, split_index
from ..common.low_level import loop, when
from ..common.strided import Context, Pending, StridedCopy, pending_in
from ..common.values import Index, Predicate, Words, both, elements, registers, select, vector_of
from .copies import ScalarCopy

Lines = list[list[Index]]  # Each line is a list of words.
RowAt = Callable[[Index], Row]
NARROW_PATCHES = 4


class Patch(NamedTuple):
    exists: Predicate
    # Each says whether a column is inside the row, and gives its global address.
    columns: list[tuple[Predicate, Int64]]
    rows: list[Index]  # These are addresses in the tile.
    staged: list[Index]  # These are the addresses at which the columns wait for their turn.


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


class ColumnMajorCopy(StridedCopy):
    def __init__(self, operand: Operand, context: Context, tile: Index) -> None:
        super().__init__(operand, context)
        self.width, self.run, self.tile = context.spec.width, operand.run, tile
        self.runs_per_tile = self.tiling.tile_rows // self.run
        self.pitch = tile_pitch(operand, self.width, self.tiling)
        self.stage_bytes = next_tile_bytes(operand, self.width, self.tiling)
        self.stage = context.shared.address(self.stage_bytes) if self.stage_bytes else 0

    def vector_address(self, row: Row, columns: Columns, k: int) -> Index:
        """Returns the address of a vector in the shared tile.

        The tile has the first row of every run, then the second of each, which spreads them over the banks.
        """
        run, within = split_index(row.slot, self.run)
        return self.tile + (within * self.runs_per_tile + run) * self.pitch + columns.start(k) * self.itemsize

    def fetch(self, row: Row, columns: Columns, k: int) -> Pending:
        words = registers(self.vector_words, Int32)
        with when(both(row.valid, columns.holds(k))):
            words.store(memory(self.vector_address(row, columns, k), Int32, self.vector_words).load())
        return pending_in(words)

    def store_the_rest(self, row: Row, columns: Columns, k: int, words: Words) -> None:
        with when(columns.holds(k)):
            store_words(self.vector_address(row, columns, k), words)

    def patches(self, row_at: RowAt, at_once: int) -> Iterator[list[Patch]]:
        """Loops over this thread's patches, a few at a time."""
        size, vectors = self.tiling.vector_size, ceil_div(self.width, self.tiling.vector_size)
        first_vector, run = split_index(self.context.thread.in_block, self.runs_per_tile)
        row, stride = row_at(run * self.run), self.tiling.threads // self.runs_per_tile

        def patch(vector: Index, exists: Predicate) -> Patch:
            outside, inside = self.address(row, Int64(vector * size)), self.tile + vector * (4 * self.vector_words)
            guards = [
                both(exists, index < (self.width % size or size) or vector < vectors - 1) for index in range(size)
            ]
            rows = [inside + (within * self.runs_per_tile + run) * self.pitch for within in range(self.run)]
            staged = [
                self.stage + ((index * vectors + vector) * self.runs_per_tile + run) * (self.run * self.itemsize)
                for index in range(size)
            ]
            return Patch(
                exists,
                [(guard, outside + index * self.column_stride) for index, guard in enumerate(guards)],
                rows,
                staged,
            )

        at_once = min(at_once, ceil_div(vectors, stride))
        with when(row.valid), loop(first_vector, vectors, stride * at_once) as vector:
            others = [vector + index * stride for index in range(1, at_once)]
            yield [
                patch(vector, True),
                *(patch(other, vectors % (stride * at_once) == 0 or other < vectors) for other in others),
            ]

    def load_column(self, guard: Predicate, address: Index) -> cute.Tensor:
        words = self.run * self.itemsize // 4
        column = registers(max(1, words), Int32)
        with when(guard):
            loaded = load_words(address, words) if words else [load_element(address, self.itemsize)]
            column.store(vector_of(loaded, Int32))
        return column

    def start_tile(self, row_at: RowAt) -> None:
        """Starts the copies of a tile. A thread copies its own patches, and so needs no barrier to read them."""
        words = self.run * self.itemsize // 4
        for (patch,) in self.patches(row_at, 1) if self.stage_bytes else ():
            for (guard, address), staged in zip(patch.columns, patch.staged, strict=True):
                copy_if(
                    guard,
                    word_atom(words, asynchronous=True),
                    memory(address, Int32, words),
                    memory(staged, Int32, words),
                )

    def load_patch(self, patch: Patch) -> list[cute.Tensor]:
        pairs = zip(patch.columns, patch.staged, strict=True)
        return [self.load_column(guard, staged if self.stage_bytes else address) for (guard, address), staged in pairs]

    def fill(self, row_at: RowAt) -> None:
        at_once = self.tiling.patches if isinstance(self.tiling, ForwardTiling) else 1
        # A patch of single elements is too little to have in flight, and cp.async cannot fetch it ahead.
        for patches in self.patches(row_at, NARROW_PATCHES if self.run * self.itemsize < 4 else at_once):
            loaded = [self.load_patch(patch) for patch in patches]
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
            rows = [load_words(address, self.vector_words) for address in patch.rows]
            columns = transposed(rows, self.itemsize) if self.run * self.itemsize >= 4 else None
            for index, (guard, address) in enumerate(patch.columns):
                with when(guard):
                    if columns:
                        store_words(address, columns[index])
                    else:
                        store_element(address, self.itemsize, element_bits(rows[0], index, self.itemsize))

    def prefetch_tile(self, tile: Index) -> None:
        """Asks for a tile in the L2 cache.

        Neighbouring tiles of a dense batch cover whole images, so each asks for its share in memory order.
        """
        if self.operand.axes != 2:
            return
        arguments, size = self.context.arguments, self.tiling.tile_rows * self.width * self.itemsize
        image = arguments[f"{self.operand.name}_stride0"]
        dense = (image == self.column_stride * self.width) & (self.column_stride == arguments["size1"] * self.itemsize)
        inside = (Int64(tile) + 1) * self.tiling.tile_rows <= arguments["rows"]
        start, stride = self.context.thread.in_block * SECTOR, self.tiling.threads * SECTOR
        with when(dense & inside & (image <= self.tiling.lookahead * size)), loop(start, size, stride) as offset:
            prefetch_l2(arguments[self.operand.name] + Int64(tile) * size + Int64(offset))


class TileStatistic(ScalarCopy):
    """One number for each row of a column-major tile. The next tile's are always on their way."""

    def __init__(self, operand: Operand, context: Context) -> None:
        super().__init__(operand, context, staged=False)
        self.rows = context.tiling.tile_rows
        self.table = context.shared.tensor(Float32, cute.make_layout((self.rows, 2)))

    def slots(self) -> Iterator[Index]:
        with loop(self.context.thread.in_block, self.rows, self.context.tiling.threads) as slot:
            yield slot

    def start_tile(self, row_at: RowAt) -> None:
        for slot in self.slots():
            row, target = row_at(slot), Int32((self.table.iterator + self.rows + slot).toint())
            source = memory(row.address(self.operand, self.context.arguments), Int32)
            copy_if(row.valid, word_atom(1, asynchronous=True), source, memory(target, Int32))

    def fill(self, row_at: RowAt) -> None:
        for slot in self.slots():
            with when(row_at(slot).valid):
                self.table[slot, 0] = self.table[slot, 1]

    def load(self, row: Row, stage: Index) -> Float32:
        return select(row.valid, self.table[row.slot, 0], 0.0)

"""Matrices of any size and strides, still moved in aligned vectors where their rows are dense.

Each source row lies in shared memory at its own misalignment. A thread then gathers the elements of an aligned vector
of the target from down a column.
"""

from cutlass import Int32, Int64, cute

from ...specs.rows import VECTOR_BYTES
from ...specs.tiling import LINE, TRANSPOSE_THREADS
from ..common.addresses import SharedMemory, copy_words, load_element, memory, store_element, store_words, word_atom
from ..common.convert import element_bits, funnelled, joined
from ..common.coordinates import split_index
from ..common.low_level import loop, when
from ..common.values import Index, elements, registers, select
from .square import Square

LANES = LINE // VECTOR_BYTES  # This many lanes store side by side.
ELEMENTS_IN_FLIGHT = 16


class Buffer:
    """The square and its lead. Rows `first_row` to `height` and columns up to `width` are inside the matrix."""

    def __init__(self, tile: Square, shared: SharedMemory) -> None:
        self.tile, self.rows, self.per_vector = tile, tile.side + tile.lead, VECTOR_BYTES // tile.itemsize
        self.pitch = tile.side * tile.itemsize + VECTOR_BYTES
        # A band is the rows that make one vector. An odd number of vectors puts eight bands in different banks.
        self.band_bytes = self.per_vector * self.pitch + VECTOR_BYTES
        self.start = shared.address(self.rows // self.per_vector * self.band_bytes)
        self.first_row = Int32(cute.math.max(0 - tile.top, Int64(0)))
        self.height = Int32(cute.math.min(tile.height, Int64(self.rows)))
        self.width = Int32(cute.math.min(tile.width, Int64(tile.side)))

    def source(self, row: Index) -> Index:
        return self.tile.source + Int64(row) * self.tile.source_stride

    def shift(self, row: Index) -> Index:
        """Returns a row's shift, which is the same in every band."""
        return (Int32(self.tile.source) + row * Int32(self.tile.source_stride)) & (VECTOR_BYTES - 1)

    def line(self, row: Index) -> Index:
        band, within = split_index(row, self.per_vector)
        return self.start + band * self.band_bytes + within * self.pitch

    def holds(self, row: Index) -> Index:
        return (row >= self.first_row) & (row < self.height)


def transpose_ragged(tile: Square, shared: SharedMemory) -> None:
    buffer = Buffer(tile, shared)
    first, end = buffer.source(buffer.first_row), buffer.source(buffer.height - 1) + Int64(buffer.width * tile.itemsize)
    inside_tensor = ((first & -VECTOR_BYTES) >= tile.tensor_start) & (end <= (tile.tensor_end & -VECTOR_BYTES))
    by_vectors = (tile.source_column_stride == tile.itemsize) & inside_tensor
    with when(by_vectors):
        fill_by_vectors(buffer)
    with when(by_vectors == 0):
        fill_by_elements(buffer)
    cute.arch.barrier()
    drain(buffer)


def fill_by_vectors(buffer: Buffer) -> None:
    size, thread = buffer.tile.itemsize, cute.arch.thread_idx()[0]
    vectors = buffer.tile.side * size // VECTOR_BYTES

    def start(row: Index, offset: Index) -> None:
        with when(buffer.holds(row) & (offset < buffer.shift(row) + buffer.width * size)):
            source = memory((buffer.source(row) & -VECTOR_BYTES) + Int64(offset), Int32, 4)
            copy_words(word_atom(4, asynchronous=True), source, memory(buffer.line(row) + offset, Int32, 4))

    own_row, lane = split_index(thread, vectors)
    for first in range(0, buffer.rows, TRANSPOSE_THREADS // vectors):
        start(first + own_row, lane * VECTOR_BYTES)
    start(thread, Int32(vectors * VECTOR_BYTES))  # A shifted row ends in one more.
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)


def fill_by_elements(buffer: Buffer) -> None:
    tile, rows_at_once = buffer.tile, TRANSPOSE_THREADS // buffer.tile.side
    own_row, column = split_index(cute.arch.thread_idx()[0], tile.side)
    first_row, stride = buffer.first_row + own_row, rows_at_once * ELEMENTS_IN_FLIGHT
    with when(column < buffer.width), loop(first_row, buffer.height, stride) as first:
        rows, loaded = [first + step for step in range(0, stride, rows_at_once)], registers(ELEMENTS_IN_FLIGHT, Int32)
        for index, row in enumerate(rows):
            with when(row < buffer.height):
                loaded[index] = load_element(
                    buffer.source(row) + Int64(column) * tile.source_column_stride, tile.itemsize
                )
        for row, bits in zip(rows, elements(loaded.load()), strict=True):
            with when(row < buffer.height):
                store_element(buffer.line(row) + buffer.shift(row) + column * tile.itemsize, tile.itemsize, bits)


def rotated(words: list[Index], count: Index, itemsize: int) -> list[Index]:
    """Returns a vector with its first `count` bytes, modulo 16, moved to its end."""
    words = words * 2
    for jump in (2, 1):
        words = [
            select((count & (4 * jump)) != 0, later, word) for word, later in zip(words, words[jump:], strict=False)
        ]
    return funnelled(words, count * 8, itemsize)


def drain(buffer: Buffer) -> None:
    """Writes the buffer out, transposed.

    A warp reads eight bands of four columns that are a word apart, always at the same place in each band.
    """
    tile, size, per_vector = buffer.tile, buffer.tile.itemsize, buffer.per_vector
    slot, lane = split_index(cute.arch.thread_idx()[0], LANES)
    warp, word = split_index(slot, 4)
    vector, byte = split_index(warp * size, 4)
    column = split_index(vector * VECTOR_BYTES + word * 4 + byte, size)[0]
    target = tile.target + Int64(column) * tile.target_stride
    head = Int32((0 - target) & (tile.lead * size - 1))  # It is the same for all of a thread's columns.
    own_row = split_index(head, size)[0] + lane * per_vector
    rows = [own_row + ((within - own_row) & (per_vector - 1)) for within in range(per_vector)]
    cells = [buffer.line(row) + buffer.shift(within) + column * size for within, row in enumerate(rows)]

    with loop(0, buffer.width - column, TRANSPOSE_THREADS // LANES) as left:
        for band in range(0, tile.side // per_vector, LANES):
            gathered = [load_element(cell + band * buffer.band_bytes + left * size, size) for cell in cells]
            words, row = rotated(joined(gathered, size), head, size), own_row + band * per_vector
            address = target + Int64(left) * tile.target_stride + Int64(row * size)
            whole = buffer.holds(row) & buffer.holds(row + per_vector - 1)
            with when(whole):
                store_words(address, words)
            with when(whole == 0):
                for index in range(per_vector):
                    with when(buffer.holds(row + index)):
                        store_element(address + index * size, size, element_bits(words, index, size))

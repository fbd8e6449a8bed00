"""A batched 2-D transpose through a tile of shared memory, with no bank conflicts on either side of it."""

from dataclasses import dataclass

from cutlass import Int32, Int64, Uint32, cute

from ..spec import VECTOR_BYTES, Target, TransposeSpec
from ..tiling import TRANSPOSE_THREADS, transpose_lead, transpose_tile
from .block import follow_previous_kernel
from .convert import funnelled, joined, transpose_words
from .dsl import (
    LINE,
    SharedMemory,
    Value,
    elements,
    load_element,
    load_words,
    loop,
    memory,
    registers,
    select,
    store_element,
    store_words,
    when,
)
from .geometry import Arguments, coordinates, split_index, widened


@dataclass(frozen=True)
class Tile:
    """A block's part of one matrix. `height` and `width` are what is left of the matrix from its corner on."""

    rows: int
    columns: int
    top: Value
    source: Value
    target: Value
    height: Value
    width: Value
    source_stride: Value
    source_step: Value
    target_stride: Value


def transpose(spec: TransposeSpec, target: Target, arguments: Arguments, shared: SharedMemory) -> None:
    (rows, columns), lead, size = transpose_tile(spec), transpose_lead(spec), spec.itemsize
    height, width = arguments["height"], arguments["width"]
    down, across = Uint32((height + (lead + rows - 1)) // rows), Uint32((width + (columns - 1)) // columns)
    block = Uint32(cute.arch.block_idx()[0])
    top, left, matrix = (
        Int64(block % down) * rows - lead,
        Int64(block // down % across) * columns,
        Int32(block // down // across),
    )
    source = arguments["x"] + top * arguments["row_stride"] + left * arguments["x_step"]
    for axis, coordinate in enumerate(coordinates(matrix, range(spec.axes), arguments)):
        source = source + widened(coordinate) * arguments[f"x_stride{axis}"]
    corner = arguments["y"] + ((Int64(matrix) * width + left) * height + top) * size
    tile = Tile(
        rows,
        columns,
        top,
        source,
        corner,
        height - top,
        width - left,
        arguments["row_stride"],
        arguments["x_step"],
        height * size,
    )
    follow_previous_kernel(target)
    (transpose_vectors if spec.vectors else transpose_unaligned)(tile, size, shared)


def transpose_vectors(tile: Tile, size: int, shared: SharedMemory) -> None:
    """Works in squares of 128 bytes a side. A vector's place in its shared line is XORed with its source column."""
    per_word, per_vector, square = 4 // size, VECTOR_BYTES // size, LINE // size
    corners = [(top, left) for top in range(0, tile.rows, square) for left in range(0, tile.columns, square)]
    buffers = [shared.take(square * LINE) for _ in corners]
    line, lane = split_index(cute.arch.thread_idx()[0], LINE // VECTOR_BYTES)

    loaded = [[registers(4, Int32) for _ in range(per_word)] for _ in corners]
    for (top, left), vectors in zip(corners, loaded, strict=True):
        row, column = Int64(top + line * per_word), Int64(left + lane * per_vector)
        with when((row < tile.height) & (column < tile.width)):
            for index, vector in enumerate(vectors):
                vector.store(memory(tile.source + (row + index) * tile.source_stride + column * size, Int32, 4).load())
    for buffer, vectors in zip(buffers, loaded, strict=True):
        start = buffer + lane * (per_vector * LINE) + ((line >> 2) ^ lane) * VECTOR_BYTES + (line & 3) * 4
        by_word = zip(*(elements(vector.load()) for vector in vectors), strict=True)
        for index, word in enumerate(word for words in by_word for word in transpose_words(list(words))):
            store_words(start + index * LINE, [word])
    cute.arch.barrier()

    for (top, left), buffer in zip(corners, buffers, strict=True):
        for first in range(0, square, TRANSPOSE_THREADS * VECTOR_BYTES // LINE):
            source_lane, _ = split_index(first + line, per_vector)
            row, column = Int64(left + first + line), Int64(top + lane * per_vector)
            with when((row < tile.width) & (column < tile.height)):
                words = load_words(buffer + (first + line) * LINE + (lane ^ source_lane) * VECTOR_BYTES, 4)
                store_words(tile.target + row * tile.target_stride + column * size, words)


def transpose_unaligned(tile: Tile, size: int, shared: SharedMemory) -> None:
    """Any strides. Loads are an element at a time, but stores are aligned vectors, which the L2 cache needs more.

    A thread reads down one column, a vector further than its share, and shifts that to its target row's alignment.
    """
    per_vector, vectors = VECTOR_BYTES // size, tile.rows * size // VECTOR_BYTES
    own_vectors, pitch = vectors * tile.columns // TRANSPOSE_THREADS, (vectors + 1) * VECTOR_BYTES
    buffer, thread = shared.take(tile.columns * pitch), cute.arch.thread_idx()[0]
    height, width = (Int32(cute.math.min(length, Int64(2 * tile.rows))) for length in (tile.height, tile.width))
    first_row = Int32(cute.math.max(0 - tile.top, Int64(0)))

    def head(column: Value) -> Value:
        return Int32((0 - tile.target - Int64(column) * tile.target_stride) & (VECTOR_BYTES - 1))

    band, column = split_index(thread, tile.columns)
    top, loaded = band * (own_vectors * per_vector), registers((own_vectors + 1) * per_vector - 1, Int32)
    source = tile.source + Int64(top) * tile.source_stride + Int64(column) * tile.source_step
    inner = (first_row == 0) & (height >= tile.rows + per_vector)
    with when(inner & (column < width)):  # guards would be half of the instructions
        for index in range(cute.size(loaded)):
            loaded[index] = load_element(source + index * tile.source_stride, size)
    with when((inner == 0) & (column < width)):
        for index in range(cute.size(loaded)):
            with when((top + index >= first_row) & (top + index < height)):
                loaded[index] = load_element(source + index * tile.source_stride, size)
    bits, shift = [*elements(loaded.load()), 0], head(column)
    words = joined(bits, size)
    for jump in (2, 1):
        words = [
            select((shift & (4 * jump)) != 0, later, word) for word, later in zip(words, words[jump:], strict=False)
        ]
    store_words(buffer + column * pitch + band * (own_vectors * VECTOR_BYTES), funnelled(words, shift * 8, size))
    cute.arch.barrier()

    line, lane = split_index(thread, vectors)
    for first in range(0, tile.columns, TRANSPOSE_THREADS // vectors):
        column = first + line
        inside, offset = buffer + column * pitch + lane * VECTOR_BYTES, head(column) + lane * VECTOR_BYTES
        target, row = tile.target + Int64(column) * tile.target_stride + Int64(offset), split_index(offset, size)[0]
        whole, words = (row >= first_row) & (row + per_vector <= height), load_words(inside, 4)
        with when(whole & (column < width)):
            store_words(target, words)
        start, stop = cute.math.max(first_row - row, Int32(0)), cute.math.min(height - row, Int32(per_vector))
        with when((whole == 0) & (column < width)), loop(start, stop) as index:
            store_element(target + Int64(index * size), size, load_element(inside + index * size, size))

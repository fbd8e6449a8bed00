"""A batched 2-D transpose through a tile of shared memory, with no bank conflicts on either side of it."""

from dataclasses import dataclass

from cutlass import Int32, Int64, Uint32, cute

from .block import follow_previous_kernel
from .dsl import (
    LINE,
    WARP,
    SharedMemory,
    Value,
    elements,
    load_element,
    load_words,
    memory,
    ptx,
    registers,
    store_element,
    store_words,
    when,
)
from .geometry import Arguments, coordinates, split_index
from ..spec import VECTOR_BYTES, Target, TransposeSpec
from ..tiling import TRANSPOSE_THREADS, transpose_tile


@dataclass(frozen=True)
class Tile:
    """A block's square of one matrix. `height` and `width` are what is left of the matrix from its corner on."""

    side: int
    source: Value
    target: Value
    height: Value
    width: Value
    source_stride: Value
    source_step: Value
    target_stride: Value


def transpose(spec: TransposeSpec, target: Target, arguments: Arguments, shared: SharedMemory) -> None:
    side, size = transpose_tile(spec), spec.itemsize
    height, width = arguments["height"], arguments["width"]
    down, across = (Uint32((length + (side - 1)) // side) for length in (height, width))
    block = Uint32(cute.arch.block_idx()[0])
    top, left, matrix = Int64(block % down) * side, Int64(block // down % across) * side, Int64(block // down // across)
    source = arguments["x"] + top * arguments["row_stride"] + left * arguments["x_step"]
    for axis, coordinate in enumerate(coordinates(matrix, range(spec.axes), arguments)):
        source = source + coordinate * arguments[f"x_stride{axis}"]
    corner = arguments["y"] + ((matrix * width + left) * height + top) * size
    tile = Tile(side, source, corner, height - top, width - left, arguments["row_stride"], arguments["x_step"], height * size)
    follow_previous_kernel(target)
    (transpose_vectors if spec.vectors else transpose_elements)(tile, size, shared)


def interleave(first: Value, second: Value, selector: int) -> Value:
    return ptx(f"prmt.b32 {{$w0}}, {{$r0}}, {{$r1}}, {selector};", write_only_types=[Int32], read_only_args=[first, second])


def transpose_words(words: list[Value]) -> list[Value]:
    """Transposes the 1x1, 2x2 or 4x4 elements that one word from each of as many rows holds."""
    if len(words) == 1:
        return words
    if len(words) == 2:
        return [interleave(words[0], words[1], selector) for selector in (0x5410, 0x7632)]
    upper, lower = ([interleave(a, b, selector) for selector in (0x5140, 0x7362)] for a, b in (words[:2], words[2:]))
    return [word for pair in zip(upper, lower, strict=True) for word in transpose_words(list(pair))]


def transpose_vectors(tile: Tile, size: int, shared: SharedMemory) -> None:
    """Works in squares of 128 bytes a side. A vector's place in its shared line is XORed with its source column."""
    per_word, per_vector, square = 4 // size, VECTOR_BYTES // size, LINE // size
    corners = [(top, left) for top in range(0, tile.side, square) for left in range(0, tile.side, square)]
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


def transpose_elements(tile: Tile, size: int, shared: SharedMemory) -> None:
    """Any strides and alignment. Each element has a word of shared memory, in lines of an odd length."""
    pitch = 4 * (tile.side + 1)
    buffer = shared.take(tile.side * pitch)
    warp, lane = split_index(cute.arch.thread_idx()[0], WARP)
    cells = [(a, b) for a in range(0, tile.side, TRANSPOSE_THREADS // WARP) for b in range(0, tile.side, WARP)]

    loaded = registers(len(cells), Int32)
    source = tile.source + Int64(warp) * tile.source_stride + Int64(lane) * tile.source_step
    for index, (row, column) in enumerate(cells):
        with when((Int64(warp + row) < tile.height) & (Int64(lane + column) < tile.width)):
            loaded[index] = load_element(source + row * tile.source_stride + column * tile.source_step, size)
    for index, (row, column) in enumerate(cells):
        store_words(buffer + (warp + row) * pitch + (lane + column) * 4, [loaded[index]])
    cute.arch.barrier()

    target = tile.target + Int64(warp) * tile.target_stride + Int64(lane * size)
    for row, column in cells:
        bits = load_words(buffer + (lane + column) * pitch + (warp + row) * 4, 1)[0]
        with when((Int64(warp + row) < tile.width) & (Int64(lane + column) < tile.height)):
            store_element(target + row * tile.target_stride + column * size, size, bits)

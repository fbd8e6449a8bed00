"""Matrices whose rows are whole, aligned vectors on both sides."""

from cutlass import Int32, Int64, cute

from ...specs.rows import VECTOR_BYTES
from ...specs.tiling import LINE, TRANSPOSE_THREADS
from ..common.addresses import SharedMemory, load_words, memory, store_words
from ..common.convert import transpose_words
from ..common.coordinates import split_index
from ..common.low_level import when
from ..common.values import elements, registers
from .square import Square


def transpose_aligned(tile: Square, shared: SharedMemory) -> None:
    """Works in patches of 128 bytes a side. A vector's place in its shared line is XORed with its source column."""
    size = tile.itemsize
    per_word, per_vector, patch = 4 // size, VECTOR_BYTES // size, LINE // size
    corners = [(top, left) for top in range(0, tile.side, patch) for left in range(0, tile.side, patch)]
    buffers = [shared.address(patch * LINE) for _ in corners]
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
        for first in range(0, patch, TRANSPOSE_THREADS * VECTOR_BYTES // LINE):
            source_lane, _ = split_index(first + line, per_vector)
            row, column = Int64(left + first + line), Int64(top + lane * per_vector)
            with when((row < tile.width) & (column < tile.height)):
                words = load_words(buffer + (first + line) * LINE + (lane ^ source_lane) * VECTOR_BYTES, 4)
                store_words(tile.target + row * tile.target_stride + column * size, words)

"""Brings each column its partner in a rotation: within a vector, from another of the warp's, or through shared memory.

Values move as 32-bit words, so a row that has been rounded to 16 bits takes half the instructions.
"""

from collections.abc import Callable

from cutlass import Float32, Int32, Uint32, cute

from ...formula.dtypes import ITEMSIZE
from ...formula.pairing import Pairing
from ...specs.tiling import rotates_in_registers, rotation_bytes
from ..common.addresses import load_words, store_words
from ..common.convert import interleave
from ..common.coordinates import Columns
from ..common.low_level import when
from ..common.strided import Context
from ..common.values import Index, NoLoopState, Predicate, Words, both, elements, registers, select, vector_of

SIGN, BOTH_SIGNS, LOWER_SIGN = -(2**31), -(2**31) + 2**15, 2**15


def column_of(columns: Columns, k: int, element: int = 0) -> Uint32:
    return Uint32(columns.start(k)) + element


def known(columns: Columns, k: int, test: Callable[[Index], Predicate], element: int = 0) -> Predicate:
    """Applies `test` to an element's column. The result is a plain bool where all threads get the same."""
    tiling = columns.tiling
    firsts = [
        warp * columns.per_warp + lane * tiling.vector_size
        for warp in range(tiling.warps)
        for lane in range(tiling.lanes)
    ]
    answers = {test(first + k * tiling.lanes * tiling.vector_size + element) for first in firsts}
    return answers.pop() if len(answers) == 1 else test(column_of(columns, k, element))


def if_rotated(pairing: Pairing, columns: Columns, k: int, inside: Words, outside: Words) -> list[Int32]:
    """Picks `inside` for the columns that rotate, and `outside` for the others.

    Words of 16-bit values need a pairing that keeps them whole.
    """
    per_word, whole = columns.tiling.vector_size // len(inside), pairing.keeps_whole(columns.tiling.vector_size)
    flags = [known(columns, k, pairing.rotates, 0 if whole else index * per_word) for index in range(len(inside))]
    return [select(flag, Int32(a), Int32(b)) for flag, a, b in zip(flags, inside, outside, strict=True)]


class Rotator(NoLoopState):
    def __init__(self, context: Context) -> None:
        self.tiling, size = context.tiling, rotation_bytes(context.spec, context.tiling)
        if size:
            self.row = context.shared.address(size) + context.thread.row * (4 * self.tiling.tile_columns)

    def rotated(
        self, pairing: Pairing, columns: Columns, dtype: str, row: Callable[[int], Words], k: int
    ) -> dict[int, Words]:
        """Returns vector `k` of the rotated row, and any others that come with it. `row` gives the input's vectors."""
        if not rotates_in_registers(pairing, self.tiling):
            return self.through_shared_memory(
                pairing, columns, dtype, [row(each) for each in range(self.tiling.vectors)]
            )
        words = self.in_registers(pairing, columns, dtype, row, k)
        return {k: if_rotated(pairing, columns, k, words, [0] * len(words))}

    def in_registers(
        self, pairing: Pairing, columns: Columns, dtype: str, row: Callable[[int], Words], k: int
    ) -> Words:
        if pairing.adjacent and dtype != "float32":
            return [interleave(word, word, 0x1032) ^ LOWER_SIGN for word in row(k)]
        if pairing.adjacent:
            words = row(k)
            return [each for a, b in zip(words[::2], words[1::2], strict=True) for each in (negated(b, dtype, True), a)]
        apart, lanes = pairing.distance // self.tiling.vector_size, self.tiling.lanes
        words = (
            row(k ^ (apart // lanes))
            if apart >= lanes
            else [cute.arch.shuffle_sync_bfly(word, apart) for word in row(k)]
        )
        leads = known(columns, k, lambda column: (column & pairing.distance) == 0)
        return [negated(word, dtype, leads) for word in words]

    def through_shared_memory(
        self, pairing: Pairing, columns: Columns, dtype: str, vectors: list[Words]
    ) -> dict[int, Words]:
        wait, itemsize = cute.arch.barrier if self.tiling.warps > 1 else cute.arch.sync_warp, ITEMSIZE[dtype]
        wait()  # The last row has been read.
        for k, words in enumerate(vectors):
            store_words(self.row + columns.start(k) * itemsize, words)
        wait()
        run = self.tiling.vector_size if pairing.keeps_whole(self.tiling.vector_size) else 1
        return {
            k: [
                word
                for first in range(0, self.tiling.vector_size, run)
                for word in self.partners(pairing, columns, dtype, k, first, run)
            ]
            for k in range(len(vectors))
        }

    def partners(self, pairing: Pairing, columns: Columns, dtype: str, k: int, first: int, run: int) -> Words:
        """Returns the partners of `run` columns that rotate together."""
        leads, count = known(columns, k, pairing.leads, first), run * ITEMSIZE[dtype] // 4
        partner = columns.start(k) + first + select(leads, Int32(pairing.distance), Int32(-pairing.distance))
        words = registers(count, Int32)
        with when(both(known(columns, k, pairing.rotates, first), columns.holds(k, first))):
            loaded = load_words(self.row + partner * ITEMSIZE[dtype], count)
            words.store(vector_of([negated(word, dtype, leads) for word in loaded], Int32))
        return elements(words.load())


def negated(word: Int32, dtype: str, where: Predicate) -> Int32:
    if where is True and dtype == "float32":  # The instruction that uses it takes the sign for nothing.
        return (-Int32(word).bitcast(Float32)).bitcast(Int32)
    return word if where is False else word ^ select(where, Int32(SIGN if dtype == "float32" else BOTH_SIGNS), 0)

"""The main path: aligned rows, moved by a tiled copy straight into registers or through a ring of shared memory.

Every dtype is moved as 32-bit words. Given halves, the compiler would convert each one inside the branch that
loads it, and the loads would then wait for each other.
"""

from cutlass import Float32, Int32, Int64, const_expr, cute

from ...specs.rows import Operand
from ...specs.tiling import ceil_div, ring_stages
from ..common.addresses import copy_if, load_element, memory, pointer, prefetch_l2, store_element, word_atom
from ..common.convert import pack, unpack_word
from ..common.coordinates import Columns, Row, split_index
from ..common.strided import Context, Pending, StridedCopy
from ..common.values import Index, NoLoopState, Words, both, elements, registers, vector_of


class VectorCopy(StridedCopy):
    def __init__(self, operand: Operand, context: Context) -> None:
        super().__init__(operand, context)
        self.atom = word_atom(self.vector_words)
        self.block_words = self.tiling.threads_per_row * self.tiling.vectors * self.vector_words

    def global_vectors(self, row: Row, columns: Columns) -> list[cute.Tensor]:
        """Cuts this block's tile out of a row, and returns this thread's vectors of it."""
        start = pointer(self.address(row), Int32, min(4 * self.vector_words, 16))
        blocks = ceil_div(columns.width, self.tiling.block_columns)
        whole_row = cute.make_tensor(start, cute.make_layout(blocks * self.block_words))
        tile = cute.local_tile(whole_row, (self.block_words,), (columns.block,))
        return columns.partition(self.atom, tile, self.vector_words)

    @cute.jit
    def read(self, source: cute.Tensor, row: Row, columns: Columns, k: int) -> cute.Tensor:
        words = registers(self.vector_words, Int32)
        copy_if(both(row.valid, columns.holds_all(k)), self.atom, source, words)
        if const_expr(columns.may_hold_tail(k)):  # noqa: SIM102  (the first test is made by the compiler)
            if columns.holds_tail(k):
                words.store(vector_of(StridedCopy.fetch(self, row, columns, k)(), Int32))
        return words

    def fetch(self, row: Row, columns: Columns, k: int) -> Pending:
        words = self.read(self.global_vectors(row, columns)[k], row, columns, k)
        return lambda: elements(words.load())

    @cute.jit
    def store(self, row: Row, columns: Columns, k: int, words: Words) -> None:
        source = cute.make_rmem_tensor(self.vector_words, Int32)
        source.store(vector_of(words, Int32))
        copy_if(both(row.valid, columns.holds_all(k)), self.atom, source, self.global_vectors(row, columns)[k])
        if const_expr(columns.may_hold_tail(k)):  # noqa: SIM102
            if columns.holds_tail(k):
                StridedCopy.store(self, row, columns, k, words)

    def prefetch(self, row: Row, columns: Columns) -> None:
        for k, vector in enumerate(self.global_vectors(row, columns)):
            prefetch_if(both(row.valid, columns.holds(k)), vector)


@cute.jit
def prefetch_if(inside: bool, vector: cute.Tensor) -> None:
    if inside:
        prefetch_l2(Int64(vector.iterator.toint()))


class StagedCopy(VectorCopy):
    """Brings aligned rows through a ring of shared memory, with cp.async.

    Bytes in flight to shared memory cost no registers. A thread reads back only what it copied itself.
    """

    def __init__(self, operand: Operand, context: Context) -> None:
        super().__init__(operand, context)
        self.ring = self.allocate_ring()

    def allocate_ring(self) -> cute.Tensor:
        tiling = self.tiling
        shape = (self.block_words, tiling.block_rows, tiling.rows_per_thread, ring_stages(self.operand, tiling))
        return self.context.shared.tensor(Int32, cute.make_layout(shape))

    def shared_vectors(self, row: Row, columns: Columns, stage: Index) -> list[cute.Tensor]:
        tile = self.ring[None, self.context.thread.row, row.index, stage]
        return columns.partition(self.atom, tile, self.vector_words)

    def start(self, row: Row, columns: Columns, stage: Index) -> None:
        cp_async = word_atom(self.vector_words, asynchronous=True)
        pairs = zip(self.global_vectors(row, columns), self.shared_vectors(row, columns, stage), strict=True)
        for k, (source, target) in enumerate(pairs):
            copy_if(both(row.valid, columns.holds_all(k)), cp_async, source, target)

    def fetch_staged(self, row: Row, columns: Columns, k: int, stage: Index) -> dict[int, Pending]:
        words = self.read(self.shared_vectors(row, columns, stage)[k], row, columns, k)
        return {k: lambda: elements(words.load())}


class ScalarCopy(NoLoopState):
    """Moves one number for each row: a statistic or a scale.

    It can ride in the ring beside the row, once for each warp.
    """

    def __init__(self, operand: Operand, context: Context, staged: bool) -> None:
        self.operand, self.context, self.staged = operand, context, staged
        if staged:
            tiling = context.tiling
            shape = (1, tiling.threads // tiling.lanes, tiling.rows_per_thread, tiling.stages)
            self.ring = context.shared.tensor(Int32, cute.make_layout(shape))
            self.warp, _ = split_index(context.thread.in_block, tiling.lanes)

    def start(self, row: Row, columns: Columns, stage: Index) -> None:
        source = memory(row.address(self.operand, self.context.arguments), Int32)
        target = self.ring[None, self.warp, row.index, stage]
        copy_if(both(row.valid, columns.lane == 0), word_atom(1, asynchronous=True), source, target)

    @cute.jit
    def load(self, row: Row, stage: Index) -> Float32:
        bits = Int32(0)
        if row.valid:
            if const_expr(self.staged):
                bits = self.ring[0, self.warp, row.index, stage]
            else:
                bits = load_element(row.address(self.operand, self.context.arguments), self.operand.itemsize)
        return unpack_word(bits, self.operand.dtype)[0]

    @cute.jit
    def load_index(self, row: Row) -> Int64:
        index = Int64(-1)
        if row.valid:
            dtype = Int64 if const_expr(self.operand.itemsize == 8) else Int32
            index = Int64(memory(row.address(self.operand, self.context.arguments), dtype)[0])
        return index

    @cute.jit
    def store(self, row: Row, value: Float32) -> None:
        bits = pack(vector_of([value] * 4), self.operand.dtype)[0]
        if both(row.valid, self.context.thread.leads):
            store_element(row.address(self.operand, self.context.arguments), self.operand.itemsize, bits)

"""The main path: aligned rows, moved by a tiled copy straight into registers or through a ring of shared memory.

Every dtype is moved as 32-bit words. Given halves, the compiler would convert each one inside the branch that
loads it, and the loads would then wait for each other.
"""

from cutlass import Float32, Int32, Int64, const_expr, cute

from ...specs.rows import Operand
from ...specs.tiling import ceil_div, ring_stages
from ..common.addresses import copy_if, load_element, memory, pointer, prefetch_l2, store_element, word_atom
from ..common.convert import pack, unpack_word
from ..common.coordinates import Columns, Row, row_layout, split_index
from ..common.strided import Context, Pending, StridedCopy, pending_in
from ..common.values import Index, NoLoopState, Words, both, registers, vector_of


class VectorCopy(StridedCopy):
    """Describes aligned rows for a tiled copy. The kernels' own bodies copy the full-size ones."""

    def __init__(self, operand: Operand, context: Context) -> None:
        super().__init__(operand, context)
        self.load_atom = self.atom = word_atom(self.vector_words)
        self.tile_shape = (self.tiling.threads_per_row * self.vector_words, self.tiling.vectors)

    def whole_row(self, row: Row) -> cute.Tensor:
        start = pointer(self.address(row), Int32, min(4 * self.vector_words, 16))
        blocks = ceil_div(self.context.spec.width, self.tiling.block_columns)
        return cute.make_tensor(start, row_layout(self.tiling, self.vector_words, blocks))

    def tile(self, row: Row, columns: Columns) -> cute.Tensor:
        return cute.local_tile(self.whole_row(row), self.tile_shape, (0, columns.block))

    def partition(self, tile: cute.Tensor) -> cute.Tensor:
        """Returns this thread's part of a tile, in which `[None, 0, k]` is vector `k`."""
        threads, words = cute.make_layout(self.tiling.threads_per_row), cute.make_layout(self.vector_words)
        return (
            cute.make_tiled_copy_tv(self.atom, threads, words).get_slice(self.context.thread.in_row).partition_S(tile)
        )

    @cute.jit
    def read(self, tile: cute.Tensor, row: Row, columns: Columns, k: int) -> cute.Tensor:
        source, words = self.partition(tile)[None, 0, k], registers(self.vector_words, Int32)
        copy_if(both(row.valid, columns.holds_all(k)), self.atom, cute.coalesce(source), words)
        if const_expr(columns.may_hold_tail(k)):  # noqa: SIM102  (The compiler makes the first test.)
            if columns.holds_tail(k):
                words.store(vector_of(StridedCopy.fetch(self, row, columns, k)(), Int32))
        return words

    def fetch(self, row: Row, columns: Columns, k: int) -> Pending:
        return pending_in(self.read(self.tile(row, columns), row, columns, k))

    @cute.jit
    def store_the_rest(self, row: Row, columns: Columns, k: int, words: Words) -> None:
        if const_expr(columns.may_hold_tail(k)):  # noqa: SIM102
            if columns.holds_tail(k):
                StridedCopy.store_the_rest(self, row, columns, k, words)

    def prefetch(self, row: Row, columns: Columns) -> None:
        own = self.partition(self.tile(row, columns))
        for k in range(self.tiling.vectors):
            prefetch_if(both(row.valid, columns.holds(k)), own[None, 0, k])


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
        self.load_atom, self.ring = word_atom(self.vector_words, asynchronous=True), self.allocate_ring()

    def allocate_ring(self) -> cute.Tensor:
        tiling = self.tiling
        slots = (tiling.block_rows, tiling.rows_per_thread, ring_stages(self.operand, tiling))
        return self.context.shared.tensor(Int32, cute.make_layout((cute.size(self.tile_shape), *slots)))

    def ring_slot(self, row: Row, stage: Index) -> cute.Tensor:
        """Returns the tile of shared memory through which a row comes."""
        slot = self.ring[None, self.context.thread.row, row.index, stage]
        return cute.make_tensor(slot.iterator, row_layout(self.tiling, self.vector_words))

    def start(self, row: Row, columns: Columns, stage: Index) -> None:
        """Starts whatever copies the kernel's own tiled copy does not, which here is none."""

    def fetch_staged(self, row: Row, columns: Columns, k: int, stage: Index) -> dict[int, Pending]:
        return {k: pending_in(self.read(self.ring_slot(row, stage), row, columns, k))}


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

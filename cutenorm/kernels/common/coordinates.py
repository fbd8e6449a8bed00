"""Which rows and columns a thread owns.

Each warp owns one run of a row's columns, and lane `l` owns vectors `l`, `l + lanes`, `l + 2 * lanes` ... of that run.
This is the same for every operand and every way of reaching it, which is why strides cannot change a row's bits.
"""

from dataclasses import dataclass, replace

from cutlass import Float32, Int32, Int64, Numeric, Uint32, Uint64, cute

from ...specs.rows import Operand
from ...specs.tiling import Tiling
from .values import Index, NoLoopState, Predicate, Scalar, Vector, both, elements, select, vector_of

Arguments = dict[str, Numeric]  # the kernel's parameters, by name


def split_index(index: Index, divisor: int) -> tuple[Int32, Int32]:
    unsigned = Uint32(index)
    return Int32(unsigned // divisor), Int32(unsigned % divisor)


def widened(index: Index) -> Int64:
    """Widens an index to 64 bits.

    Indices are never negative, and multiplying by an unsigned one takes fewer instructions.
    """
    return index if isinstance(index, Int64) else Int64(Uint64(Uint32(index)))


def unravel(index: Index, axes: range, arguments: Arguments) -> list[Index]:
    """Splits an index into coordinates as `cute.idx2crd` does, but the host has turned each division into a
    multiplication and a shift.
    """
    found: list[Index] = []
    signed, unsigned = (Int64, Uint64) if isinstance(index, Int64) else (Int32, Uint32)
    for axis in reversed(axes[1:]):
        magic = arguments[f"magic{axis}"] if signed is Int64 else (arguments[f"magic{axis}"] >> 32) + 1
        quotient = signed(cute.arch.mul_hi(unsigned(magic), unsigned(index * 2)) >> unsigned(arguments[f"shift{axis}"]))
        found.insert(0, index - quotient * signed(arguments[f"size{axis}"]))
        index = quotient
    return [index, *found] if axes else []


@dataclass(frozen=True, eq=False)
class Row(NoLoopState):
    coordinates: list[Index]  # There is one for each leading axis.
    valid: Predicate = True  # It is False past the last row.
    index: int = 0  # This is its place among the rows that this thread holds at once.
    slot: Index = 0  # This is its place among the rows of the block's tile.
    offset: Int64 | None = None  # In a table, an index has picked the row that lies this many bytes on.

    def address(self, operand: Operand, arguments: Arguments) -> Int64:
        address = arguments[operand.name] if self.offset is None else arguments[operand.name] + self.offset
        for axis in range(operand.axes):
            address = address + widened(self.coordinates[axis]) * arguments[f"{operand.name}_stride{axis}"]
        return address

    def picked(self, table: Operand, index: Int64, arguments: Arguments) -> "Row":
        """Returns the row of a table that an index names. Outside the table it is not valid, and so reads as zero."""
        inside = Uint64(index) < Uint64(arguments[f"{table.name}_count"])
        return replace(self, valid=both(self.valid, inside), offset=index * arguments[f"{table.name}_pitch"])


@dataclass(frozen=True, eq=False)
class BlockIndex(NoLoopState):
    """A block's position in its grid, which in a pair is that of its part."""

    x: Index
    y: Index
    width: Index
    height: Index
    part: str = ""

    @staticmethod
    def in_launch() -> "BlockIndex":
        return BlockIndex(*cute.arch.block_idx()[:2], *cute.arch.grid_dim()[:2])


class ThreadIndex:
    """A thread's position in its block, and among the threads that share its row."""

    def __init__(self, tiling: Tiling, block: Index) -> None:
        self.in_block = cute.arch.thread_idx()[0]
        self.row: Index = 0  # It counts the rows that the block works on side by side.
        self.in_row = self.in_block
        if tiling.block_rows > 1:
            self.row, self.in_row = split_index(self.in_block, tiling.threads_per_row)
        warp, self.lane = split_index(self.in_row, tiling.lanes)
        self.cluster, rank = split_index(block, tiling.cluster)
        self.rank: Index = 0 if tiling.cluster == 1 else rank  # This is the block's place in its cluster.
        self.warp = (0 if tiling.warps == 1 else warp) + self.rank * tiling.warps  # Warps are counted along the row.
        self.leads = (self.in_row == 0) & (rank == 0)


def row_layout(tiling: Tiling, values: int, blocks: int = 1) -> cute.Layout:
    """Returns a row as ((a warp's values, the warps), (a thread's vectors, the blocks)). A vector has `values`."""
    run, vectors = tiling.lanes * values, tiling.vectors
    shape = ((run, tiling.warps), (vectors, blocks))
    return cute.make_layout(shape, stride=((1, run * vectors), (run, run * vectors * tiling.warps)))


class Columns(NoLoopState):
    """A thread's columns in one column tile, and which of them are inside the row."""

    def __init__(self, width: int, tiling: Tiling, thread: ThreadIndex, column_tile: Index = 0) -> None:
        self.width, self.tiling, self.thread, self.lane = width, tiling, thread, thread.lane
        self.per_warp = tiling.lanes * tiling.vectors * tiling.vector_size
        self.first = Int32(thread.warp * self.per_warp)  # This is the warp's first column.
        self.block = thread.rank  # The block holds this block-sized part of the row.
        if tiling.column_tiles > 1:  # The padded width may pass 2^31.
            self.first = Int64(self.first) + Int64(column_tile) * tiling.tile_columns
            self.block = Int64(column_tile) * tiling.cluster + Int64(thread.rank)
        self.last_first = tiling.tile_columns * tiling.column_tiles - self.per_warp
        self.tail = width % tiling.vector_size  # This many elements follow the last whole vector.

    def start(self, k: int) -> Index:
        """Returns the first column of vector `k`."""
        return self.first + (self.lane + k * self.tiling.lanes) * self.tiling.vector_size

    def holds(self, k: int, element: int = 0) -> Predicate:
        """Tests whether that element of vector `k` is inside the row. Plain True where it is for every thread."""
        if self.last_first + ((k + 1) * self.tiling.lanes - 1) * self.tiling.vector_size + element < self.width:
            return True
        return self.start(k) < (self.width if element < self.tail else self.width - self.tail)

    def holds_all(self, k: int) -> Predicate:
        return self.holds(k, self.tiling.vector_size - 1)

    def may_hold_tail(self, k: int) -> bool:
        """Tests whether vector `k` is, for some thread, the one in which the row ends early."""
        return self.tail > 0 and self.width // self.tiling.vector_size // self.tiling.lanes % self.tiling.vectors == k

    def holds_tail(self, k: int) -> Predicate:
        return self.start(k) == self.width - self.tail

    def masked(self, k: int, values: Vector) -> Vector:
        """Returns `values` with zeros past the end of the row."""
        if self.holds_all(k) is True:
            return values
        return vector_of([select(self.holds(k, index), value, 0.0) for index, value in enumerate(elements(values))])

    def count(self) -> Scalar:
        """Returns how many elements of the row this thread holds."""
        size, total = self.tiling.vector_size, 0.0
        for k in range(self.tiling.vectors):
            if self.holds_all(k) is True:
                total = total + size
                continue
            partial = select(self.holds(k), Float32(self.tail), 0.0) if self.may_hold_tail(k) else 0.0
            total = total + select(self.holds_all(k), Float32(size), partial)
        return total

"""Low-level: stores of less than a vector. These are the scales of blocks, and FP4 codes."""

from cutlass import Int32, Int64, Uint32

from ...formula.scales import TILE_BLOCKS, TILE_ROWS
from ...specs.rows import Access, Operand
from ...specs.tiling import ceil_div
from ..common.addresses import store_element
from ..common.convert import element_bits
from ..common.coordinates import Columns, Row
from ..common.low_level import loop, when
from ..common.strided import Context, StridedCopy
from ..common.values import Index, Words, both

TILE_BYTES = TILE_ROWS * TILE_BLOCKS


class PackedCopy(StridedCopy):
    """Stores FP4 codes. A byte holds two, so a vector's codes fit in one word."""

    def store_the_rest(self, row: Row, columns: Columns, k: int, words: Words) -> None:
        size = self.tiling.vector_size // 2
        address = self.address(row, columns.start(0) >> 1) + k * self.tiling.lanes * size * self.column_stride
        with when(both(row.valid, columns.holds(k))):
            if self.operand.access is Access.VECTOR:
                store_element(address, size, words[0])
            else:
                for index in range(size):
                    store_element(address + index * self.column_stride, 1, element_bits(words, index, 1))


class ScaleCopy(StridedCopy):
    """Stores the scale of each block of columns.

    A block is the same vector of neighbouring lanes. All of them store its scale, which saves a branch.
    """

    def __init__(self, operand: Operand, context: Context, block: int) -> None:
        super().__init__(operand, context)
        self.block = block
        # A thread's vectors are this many blocks apart.
        self.spacing = self.tiling.lanes * self.tiling.vector_size // block

    def store_the_rest(self, row: Row, columns: Columns, k: int, words: Words) -> None:
        address = self.address(row, Uint32(columns.start(0)) // self.block) + k * self.spacing * self.column_stride
        with when(both(row.valid, columns.holds(k))):
            store_element(address, self.itemsize, words[0])


class SwizzledCopy(ScaleCopy):
    """Stores one-byte scales in the tiles that Blackwell's matrix instructions read.

    A tile has a word for each of its rows, in the order 0, 32, 64, 96, 1, 33... The operand's strides count rows, and
    not bytes: each matrix has `count` rows, and starts `pitch` rows after the one before.
    """

    def __init__(self, operand: Operand, context: Context, block: int) -> None:
        super().__init__(operand, context, block)
        self.start, self.blocks = context.arguments[operand.name], context.spec.width // block
        self.tiles = ceil_div(self.blocks, TILE_BLOCKS)  # This many tiles lie side by side.

    def store_the_rest(self, row: Row, columns: Columns, k: int, words: Words) -> None:
        number = row.address(self.operand, self.context.arguments) - self.start
        band, within = Uint32(number >> 7), Int32(number) & (TILE_ROWS - 1)
        first_tile = self.start + Int64(band) * (self.tiles * TILE_BYTES)
        own = first_tile + Int64((within & 31) * 16 + (within >> 5) * 4)
        tiles, blocks = divmod(k * self.spacing, TILE_BLOCKS)
        address = own + self.offset(Uint32(columns.start(0)) // self.block + blocks) + tiles * TILE_BYTES
        with when(both(row.valid, columns.holds(k))):
            store_element(address, 1, words[0])
        if k == self.tiling.vectors - 1:
            # Only the first column tile does this.
            with when(both(row.valid, columns.block == self.context.thread.rank)):
                self.clear_last_blocks(own)
                self.clear_last_rows(first_tile, band, within)

    def offset(self, block: Index) -> Int64:
        return Int64(block // TILE_BLOCKS) * TILE_BYTES + Int64(block % TILE_BLOCKS)

    def clear_last_blocks(self, own: Int64) -> None:
        """Writes zeros to the padding after a row's last scale.

        A matrix product reads the padding too, and a stray NaN there would spread.
        """
        for block in range(self.blocks, self.tiles * TILE_BLOCKS):
            with when(self.context.thread.leads):
                store_element(own + self.offset(block), 1, Int32(0))

    def clear_last_rows(self, first_tile: Int64, band: Uint32, within: Int32) -> None:
        """Writes zeros to the padding rows of the scales, from the threads of a matrix's last row."""
        count, pitch = (self.context.arguments[f"{self.operand.name}_{name}"] for name in ("count", "pitch"))
        thread, bands = self.context.thread, Uint32(pitch >> 7)
        first = thread.in_row + thread.rank * self.tiling.threads_per_row
        with (
            when(within + 1 == (Int32(count) & (TILE_ROWS - 1))),
            when((band + 1) % bands == 0),
            loop(0, self.tiles) as tile,
            loop(first, TILE_ROWS, self.tiling.threads_per_row * self.tiling.cluster) as word,
            when((word >> 2) + (word & 3) * 32 > within),
        ):
            store_element(first_tile + Int64(tile) * TILE_BYTES + Int64(word * 4), 4, Int32(0))

"""What the forward and backward kernels share: a block's rows, a copy for each operand, and the prefetches."""

from functools import partial

from cutlass import Int32, Int64, cute

from ...specs.rows import Access, NormSpec, Operand, Role
from ...specs.tiling import Variant, comes_with_tile, is_staged, tile_bytes, tile_owners
from ..common.addresses import SharedMemory
from ..common.coordinates import Arguments, BlockIndex, Columns, Row, ThreadIndex, unravel
from ..common.reduce import RowReducer
from ..common.strided import Context, StridedCopy
from ..common.values import Index, NoLoopState
from .block_scaled import PackedCopy, ScaleCopy, SwizzledCopy
from .column_major import ColumnMajorCopy, TileStatistic
from .copies import ScalarCopy, StagedCopy, VectorCopy
from .odd_rows import ShiftedCopy
from .rotation import Rotator


class ThreadBlock(NoLoopState):
    """One thread's view of its block."""

    def __init__(self, variant: Variant, arguments: Arguments, shared: SharedMemory, index: BlockIndex) -> None:
        spec, tiling = variant.spec, variant.tiling
        assert isinstance(spec, NormSpec) and tiling is not None
        self.spec, self.tiling, self.target, self.shared = spec, tiling, variant.target, shared
        self.arguments, self.index, self.thread = arguments, index, ThreadIndex(tiling, index.x)
        self.context = Context(spec, tiling, self.arguments, self.thread, shared)
        self.reducer, self.rotator = RowReducer(self.context), Rotator(self.context)
        self.segment = unravel(self.thread.cluster, range(spec.segment_axes), self.arguments)
        self.index_type = Int64 if spec.long_indices else Int32
        self.row_count = self.index_type(self.arguments["rows"])

        self.streams, self.parameters = spec.having(Role.STREAM), spec.having(Role.PARAMETER)
        self.angles = [each for each in spec.formula.nodes if each.step == "angles"]
        columns = {each.name for each in spec.formula.operands if each.step == "column"}
        self.column_tables = [each for each in spec.having(Role.TABLE) if each.name in columns]
        self.copies_ahead = spec.kernel == "backward" and tiling.stages > 0  # Its loop keeps the ring filled.
        self.tiles: dict[str, Index] = {}
        self.copies: dict[str, StridedCopy] = {}
        self.scalar_copies: dict[str, ScalarCopy] = {}
        self.staged: dict[str, StagedCopy | ScalarCopy] = {}
        for operand in spec.operands:
            if comes_with_tile(spec, operand):
                self.scalar_copies[operand.name] = TileStatistic(operand, self.context)
            elif operand.access is Access.SCALAR:
                self.scalar_copies[operand.name] = ScalarCopy(operand, self.context, is_staged(spec, operand, tiling))
            else:
                self.copies[operand.name] = self.copy_for(operand)
            copy = self.scalar_copies.get(operand.name) or self.copies[operand.name]
            if is_staged(spec, operand, tiling) and isinstance(copy, StagedCopy | ScalarCopy):
                self.staged[operand.name] = copy
        self.column_major = [copy for copy in self.copies.values() if isinstance(copy, ColumnMajorCopy)]
        statistics = [copy for copy in self.scalar_copies.values() if isinstance(copy, TileStatistic)]
        read = [copy for copy in self.column_major if not copy.operand.written]
        self.tile_inputs: list[TileStatistic | ColumnMajorCopy] = [*statistics, *read]
        self.shares_tables = spec.table_run > 1 and spec.table_run % tiling.rows_per_thread == 0

    def copy_for(self, operand: Operand) -> StridedCopy:
        blocks = {each.name: each.block_size for each in self.spec.formula.outputs if each.extent == "block"}
        if operand.name in blocks:
            kind = SwizzledCopy if operand.access is Access.SWIZZLED else ScaleCopy
            return kind(operand, self.context, blocks[operand.name])
        if operand.role is Role.PACKED:
            return PackedCopy(operand, self.context)
        if operand.access is Access.COLUMN_MAJOR:
            owner = tile_owners(self.spec)[operand.name]
            if owner not in self.tiles:
                self.tiles[owner] = self.shared.address(tile_bytes(operand, self.spec.width, self.tiling))
            return ColumnMajorCopy(operand, self.context, self.tiles[owner])
        if operand.access is Access.VECTOR:
            return (StagedCopy if is_staged(self.spec, operand, self.tiling) else VectorCopy)(operand, self.context)
        return (ShiftedCopy if operand.access is Access.SHIFTED else StridedCopy)(operand, self.context)

    def columns(self, column_tile: Index = 0) -> Columns:
        return Columns(self.spec.width, self.tiling, self.thread, column_tile)

    def row(self, tile: Index, slot: Index, index: int = 0) -> Row:
        number = self.index_type(tile) * self.tiling.tile_rows + self.index_type(slot)
        grid_is_exact = self.spec.kernel == "forward" and self.tiling.tile_rows == 1
        inner = unravel(number, range(self.spec.segment_axes, self.spec.axes), self.arguments)
        return Row(self.segment + inner, grid_is_exact or number < self.row_count, index, slot)

    def rows(self, tile: Index, pass_index: Index = 0) -> list[Row]:
        """Returns the rows of a tile that this thread holds at once."""
        held, stride = self.tiling.rows_per_thread, self.tiling.block_rows
        if self.shares_tables:  # The rows are neighbours, which differ in their last coordinate alone.
            first = self.row(tile, (pass_index * stride + self.thread.row) * held)
            *outer, last = first.coordinates
            return [Row([*outer, last + index], first.valid, index, first.slot + index) for index in range(held)]
        return [self.row(tile, (pass_index * held + index) * stride + self.thread.row, index) for index in range(held)]

    def start_copies(self, rows: list[Row], columns: Columns, stage: Index) -> None:
        """Starts the copies of `rows` into a stage of the ring, as one cp.async group."""
        cute.arch.sync_warp()  # The other lanes have read what was there.
        for row in rows:
            for copy in self.staged.values():
                copy.start(row, columns, stage)
        cute.arch.cp_async_commit_group()

    def wait_for_copies(self, still_in_flight: int = 0) -> None:
        cute.arch.cp_async_wait_group(still_in_flight)
        cute.arch.sync_warp()

    def start_tile(self, tile: Index) -> None:
        """In a backward, starts the copies of a later column-major tile."""
        if self.tile_inputs and self.spec.kernel == "backward":
            for copy in self.tile_inputs:
                copy.start_tile(partial(self.row, tile))
            cute.arch.cp_async_commit_group()

    def begin_tile(self, tile: Index) -> None:
        """Prepares a tile whose operands may be column-major.

        Column-major inputs are transposed into shared memory first. DRAM then fetches a later tile meanwhile.
        """
        if self.tile_inputs and self.spec.kernel == "backward":
            cute.arch.cp_async_wait_group(0)
        for copy in self.tile_inputs:
            copy.fill(partial(self.row, tile))
        self.start_tile(self.index_type(tile) + self.index_type(self.index.height))
        if self.column_major:
            cute.arch.barrier()
        if self.tiling.lookahead:
            self.look_ahead(self.index_type(tile) + self.tiling.lookahead)

    def begin_pass(self) -> None:
        if self.tiling.passes > 1 and not self.tiling.early_parameters:
            cute.arch.sync_warp()  # Without this, the compiler keeps the parameters in registers across the passes.

    def end_tile(self, tile: Index) -> None:
        """Transposes a tile's column-major outputs out of shared memory, where they have been collected."""
        if self.column_major:
            cute.arch.barrier()
        for copy in self.column_major:
            if copy.operand.written:
                copy.drain(partial(self.row, tile))
        if self.column_major and self.spec.kernel == "backward":
            cute.arch.barrier()

    def prefetch_rows(self, tile: Index) -> None:
        """Asks for a tile's inputs in the L2 cache. That is coherent, so it is safe while the previous kernel runs."""
        for copy in (self.copies[operand.name] for operand in self.streams):
            if isinstance(copy, ColumnMajorCopy):
                copy.prefetch_tile(tile)
            elif isinstance(copy, VectorCopy):
                for row in self.rows(tile):
                    copy.prefetch(row, self.columns())

    @cute.jit
    def look_ahead(self, tile: Index) -> None:
        """Asks for a later tile in the L2 cache.

        The blocks of the first wave start together, so each of them has asked for its own tile already.
        """
        later = tile >= self.index_type(self.arguments.get("first_wave", 0))
        if later & (tile * self.tiling.tile_rows < self.row_count):
            self.prefetch_rows(tile)

    @cute.jit
    def prefetch_parameters(self, tile: Index) -> None:
        """Asks for the parameters in the L2 cache, from one block.

        A prefetch skips the L1 cache, so those of many blocks would queue for the same lines.
        """
        if tile == 0:
            prefetch_each([self.copies[each.name] for each in self.parameters], self.row(tile, 0), self.columns())


def prefetch_each(copies: list[StridedCopy], row: Row, columns: Columns) -> None:
    for copy in copies:
        if isinstance(copy, VectorCopy):
            copy.prefetch(row, columns)

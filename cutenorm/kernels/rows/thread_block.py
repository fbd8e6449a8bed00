"""What the forward and backward kernels share: a block's rows, and a copy for each operand."""

from cutlass import Int32, Int64

from ...formula.graph import Broadcast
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
        self.reducer, self.rotator = RowReducer(spec, tiling, self.thread, shared), Rotator(self.context)
        self.segment = unravel(self.thread.cluster, range(spec.segment_axes), self.arguments)
        self.index_type = Int64 if spec.long_indices else Int32
        self.row_count = self.index_type(self.arguments["rows"])

        self.full_size_inputs, self.parameters = spec.having(Role.FULL_SIZE), spec.having(Role.PARAMETER)
        self.table_steps = [each for each in spec.formula.nodes if each.op in ("angles", "pick")]
        columns = {each.name for each in spec.formula.operands if each.broadcast is Broadcast.COLUMN}
        self.column_tables = [each for each in spec.having(Role.TABLE) if each.name in columns]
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
        # The kernels' own bodies move these with a tiled copy.
        vectors = {name: copy for name, copy in self.copies.items() if isinstance(copy, VectorCopy)}
        self.aligned = {name: copy for name, copy in vectors.items() if not isinstance(copy, ShiftedCopy)}
        self.rings = {name: copy for name, copy in self.aligned.items() if isinstance(copy, StagedCopy)}
        is_whole = spec.width % tiling.vector_size == 0 and tiling.column_tiles == 1
        self.aligned_inputs = [each.name for each in self.full_size_inputs if is_whole and each.name in self.aligned]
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

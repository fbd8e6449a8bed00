"""What the forward and backward kernels share: a block's rows, its movers, and the copies that it starts early."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from cutlass import Int32, Int64, cute

from ..spec import Access, NormSpec, Operand, Target
from ..tiling import Tiling, is_staged, tile_bytes, tile_owners
from .dsl import SharedMemory, Value, loop, when
from .geometry import Arguments, Piece, Place, Row, coordinates
from .movers import Context, Mover, ScalarMover, StagedMover, VectorMover
from .reduce import TeamReducer
from .shifted import ShiftedMover
from .transposed import TransposedMover


def follow_previous_kernel(target: Target) -> None:
    """Waits until the previous kernel's writes are visible, then lets the next kernel start loading."""
    if target.dependent_launch:
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()


class Block:
    """One thread's view of its block: where its rows are, and a mover for each operand."""

    def __init__(
        self, spec: NormSpec, tiling: Tiling, target: Target, arguments: Arguments, shared: SharedMemory
    ) -> None:
        self.spec, self.tiling, self.target, self.arguments, self.shared = spec, tiling, target, arguments, shared
        self.place = Place(tiling)
        self.context = Context(arguments, tiling, self.place, shared)
        self.reducer = TeamReducer(self.context)
        self.segment = coordinates(self.place.unit, range(spec.segment_axes), arguments)
        self.index_type = Int64 if spec.long_indices else Int32
        self.row_count = self.index_type(arguments["rows"])
        self.scalars: dict[str, ScalarMover] = {}
        self.movers: dict[str, Mover] = {}
        self.tiles: dict[str, Value] = {}
        for operand in spec.operands:
            if operand.access is Access.SCALAR:
                self.scalars[operand.name] = ScalarMover(operand, self.context, is_staged(spec, operand, tiling))
            else:
                self.movers[operand.name] = self.mover_for(operand)
        everything: dict[str, Any] = self.movers | self.scalars
        self.staged = {
            operand.name: everything[operand.name] for operand in spec.operands if is_staged(spec, operand, tiling)
        }

    def mover_for(self, operand: Operand) -> Mover:
        if operand.access is Access.TRANSPOSED:
            owner = tile_owners(self.spec)[operand.name]
            if owner not in self.tiles:
                self.tiles[owner] = self.shared.take(tile_bytes(operand, self.spec.width, self.tiling))
            return TransposedMover(operand, self.context, self.spec.width, self.tiles[owner])
        if operand.access is Access.VECTOR:
            return (StagedMover if is_staged(self.spec, operand, self.tiling) else VectorMover)(operand, self.context)
        return (ShiftedMover if operand.access is Access.SHIFTED else Mover)(operand, self.context)

    def piece(self, round_index: Value = 0) -> Piece:
        return Piece(self.spec.width, self.tiling, self.place, round_index)

    def row(self, tile: Value, slot: Value, index: int = 0) -> Row:
        number = self.index_type(tile) * self.tiling.tile_rows + self.index_type(slot)
        grid_is_exact = self.spec.kernel == "forward" and self.tiling.tile_rows == 1
        inner = coordinates(number, range(self.spec.segment_axes, self.spec.axes), self.arguments)
        return Row(self.segment + inner, grid_is_exact or number < self.row_count, index, slot)

    def rows(self, tile: Value, pass_index: Value = 0) -> list[Row]:
        """The rows that this thread holds at once."""
        held, groups = self.tiling.rows_per_thread, self.tiling.groups
        return [self.row(tile, (pass_index * held + index) * groups + self.place.group, index) for index in range(held)]

    @contextmanager
    def passes(self, tile: Value) -> Iterator[list[Row]]:
        """Goes over a tile's rows. Transposed operands are copied in before, and out after."""
        tiles = [mover for mover in self.movers.values() if isinstance(mover, TransposedMover)]
        for mover in tiles:
            if not mover.operand.written:
                mover.fill(partial(self.row, tile))
        if tiles:
            cute.arch.barrier()
        if self.tiling.lookahead:  # here, so that DRAM is busy while a transposed tile is worked on
            self.look_ahead(self.index_type(tile) + self.tiling.lookahead)
        with loop(0, self.tiling.passes) as pass_index:
            if self.tiling.passes > 1 and not self.tiling.early_parameters:
                cute.arch.sync_warp()  # or the compiler keeps the parameters in registers across the passes
            yield self.rows(tile, pass_index)
        if tiles:
            cute.arch.barrier()
        for mover in tiles:
            if mover.operand.written:
                mover.drain(partial(self.row, tile))
        if tiles and self.spec.kernel == "backward":
            cute.arch.barrier()

    def start_copies(self, rows: list[Row], piece: Piece, stage: Value) -> None:
        """Starts the copies of `rows` into a stage of the ring, as one cp.async group."""
        cute.arch.sync_warp()  # the other lanes have read what was there
        for row in rows:
            for mover in self.staged.values():
                mover.start(row, piece, stage)
        cute.arch.cp_async_commit_group()

    def wait_for_copies(self, still_in_flight: int = 0) -> None:
        cute.arch.cp_async_wait_group(still_in_flight)
        cute.arch.sync_warp()

    def prefetch_rows(self, tile: Value) -> None:
        """Asks for a tile's inputs in the L2 cache. That is coherent, so it is safe while the previous kernel runs."""
        for mover in self.movers.values():
            if isinstance(mover, TransposedMover) and not mover.operand.written:
                mover.prefetch_tile(tile)
            elif isinstance(mover, VectorMover) and not mover.operand.written and not mover.operand.is_parameter:
                for row in self.rows(tile):
                    mover.prefetch(row, self.piece())

    def look_ahead(self, tile: Value) -> None:
        """The blocks of the first wave start together, so each of them has asked for its own tile already."""
        later = tile >= self.index_type(self.arguments.get("first_wave", 0))
        with when(later & (tile * self.tiling.tile_rows < self.row_count)):
            self.prefetch_rows(tile)

    def prefetch_parameters(self, tile: Value) -> None:
        """One block is enough. A prefetch skips the L1 cache, so those of many blocks queue for the same lines."""
        with when(tile == 0):
            for mover in self.movers.values():
                if isinstance(mover, VectorMover) and mover.operand.is_parameter:
                    mover.prefetch(self.row(tile, 0), self.piece())

"""The load, reduce and store steps that the forward and backward kernels share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from cutlass import Int32, Int64, cute

from ..spec import SHARING_ROWS, Access, NormSpec, Operand, Target
from ..tiling import Tiling, is_staged
from .convert import pack
from .dsl import SharedMemory, Value, Vector, elements, loop, registers, vector_of, when
from .geometry import Arguments, Piece, Place, Row, coordinates
from .movers import Context, Mover, Pending, ScalarMover, StagedMover, VectorMover
from .reduce import Merge, State, TeamReducer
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
        self.spare_tiles: list[TransposedMover] = []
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
            spare = [
                tile
                for tile in self.spare_tiles
                if operand.written and (tile.itemsize, tile.run) == (operand.itemsize, operand.run)
            ]
            mover = TransposedMover(operand, self.context, self.spec.width, spare[0] if spare else None)
            if spare:
                self.spare_tiles.remove(spare[0])
            if not operand.written:
                self.spare_tiles.append(mover)
            return mover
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
            ahead = self.index_type(tile) + self.tiling.lookahead
            with when(ahead * self.tiling.tile_rows < self.row_count):
                self.prefetch_rows(ahead)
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

    def start_copies(self, rows: list[Row], piece: Piece, stage: Value, names: Iterable[str] | None = None) -> None:
        """Starts the copies of `rows` into a stage of the ring, as one cp.async group."""
        cute.arch.sync_warp()  # the other lanes have read what was there
        for row in rows:
            for name in self.staged if names is None else names:
                self.staged[name].start(row, piece, stage)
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

    def prefetch_parameters(self, tile: Value) -> None:
        """One block is enough. A prefetch skips the L1 cache, so those of many blocks queue for the same lines."""
        with when(tile == 0):
            for mover in self.movers.values():
                if isinstance(mover, VectorMover) and mover.operand.is_parameter:
                    mover.prefetch(self.row(tile, 0), self.piece())


class Part:
    """The chunks of some rows that a thread holds in one round, fetched once and converted when first read."""

    def __init__(self, block: Block, rows: list[Row], piece: Piece, stage: Value = 0) -> None:
        self.block, self.rows, self.piece, self.stage = block, rows, piece, stage
        self.pending: dict[tuple[str, int, int], Pending] = {}
        self.values: dict[tuple[str, int, int], Vector] = {}
        self.chunks = range(block.tiling.chunks)

    def fetch(self, name: str, row: Row, k: int) -> tuple[str, int, int]:
        mover = self.block.movers[name]
        if mover.operand.axes <= self.block.spec.segment_axes:
            row = Row(self.block.segment)
        elif (
            mover.operand.axes < self.block.spec.axes
            and SHARING_ROWS % (len(self.rows) * self.block.tiling.groups) == 0
        ):
            row = self.rows[0]
        key = (name, row.index, k)
        if key not in self.pending:
            if isinstance(mover, StagedMover):
                fetched = mover.fetch_staged(row, self.piece, k, self.stage)
                self.pending |= {(name, row.index, chunk): pending for chunk, pending in fetched.items()}
            else:
                self.pending[key] = mover.fetch(row, self.piece, k)
        return key

    def request(self, *names: str) -> None:
        """Puts the loads of these operands in flight, where the variant has them and they are not in the ring."""
        for name in filter(self.block.spec.has, names):
            for row in self.rows if name not in self.block.staged else []:
                for k in self.chunks:
                    self.fetch(name, row, k)

    def forget_staged(self) -> None:
        """Frees registers: what waits in shared memory is read again when it is next needed."""
        for key in [key for key in self.pending if key[0] in self.block.staged]:
            del self.pending[key]
            self.values.pop(key, None)

    def share(self, other: "Part") -> None:
        """Takes over what `other` has fetched already."""
        self.pending.update(other.pending)

    def read(self, name: str, row: Row, k: int) -> Vector:
        key = self.fetch(name, row, k)
        if key not in self.values:
            self.values[key] = self.pending[key]()
        return self.values[key]

    def write(self, name: str, row: Row, k: int, values: Vector) -> None:
        if mover := self.block.movers.get(name):
            mover.store(row, self.piece, k, pack(values, mover.operand.dtype, self.block.target.fp8_convert))


class Sweep:
    """Goes over whole rows. They are loaded once if they fit on the chip, and round by round each time if not."""

    def __init__(self, block: Block, rows: list[Row], load: Callable[[Piece], Part]) -> None:
        self.block, self.rows, self.load = block, rows, load
        self.resident = load(block.piece()) if block.tiling.rounds == 1 else None

    @contextmanager
    def parts(self) -> Iterator[Part]:
        with loop(0, self.block.tiling.rounds, dtype=Int32) as round_index:
            yield self.resident or self.load(self.block.piece(round_index))

    def reduce(self, summarise: Callable[[Part, Row], State], merge: Merge, size: int) -> list[State]:
        """For each row, the merge of the `size` numbers that `summarise` gives for every thread's part of it."""
        if self.resident:
            return self.block.reducer.reduce([summarise(self.resident, row) for row in self.rows], merge)
        totals = [registers(size) for _ in self.rows]
        with self.parts() as part:
            for row, total in zip(self.rows, totals, strict=True):
                total.store(vector_of(merge(elements(total.load()), summarise(part, row))))
        return self.block.reducer.reduce([elements(total.load()) for total in totals], merge)

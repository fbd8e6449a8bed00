"""The load, reduce and store steps, on the part of some rows that one thread holds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cutlass import Int32

from ..spec import SHARING_ROWS
from .block import Block
from .convert import pack
from .dsl import Value, Vector, elements, loop, registers, vector_of
from .geometry import Piece, Row
from .movers import Pending, StagedMover
from .reduce import Merge, State


class Part:
    """The chunks of some rows that a thread holds in one round, fetched once and converted when first read."""

    def __init__(self, block: Block, rows: list[Row], piece: Piece, stage: Value = 0) -> None:
        self.block, self.rows, self.piece, self.stage = block, rows, piece, stage
        self.pending: dict[tuple[str, int, int], Pending] = {}
        self.values: dict[tuple[str, int, int], Vector] = {}
        self.chunks = range(block.tiling.chunks)

    def fetch(self, name: str, row: Row, k: int) -> tuple[str, int, int]:
        mover, spec = self.block.movers[name], self.block.spec
        if mover.operand.axes <= spec.segment_axes:
            row = Row(self.block.segment)
        elif mover.operand.axes < spec.axes and SHARING_ROWS % (len(self.rows) * self.block.tiling.groups) == 0:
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

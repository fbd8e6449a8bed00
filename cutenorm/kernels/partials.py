"""A block's share of a weight or bias gradient: summed in fp32, and left in the workspace for the finishing kernel."""

from cutlass import Float32, Int64, cute

from ..tiling import padded_width
from .block import Block
from .dsl import Value, Vector, loop, memory, registers, when
from .geometry import Piece, Row
from .reduce import pairwise


class PartialSums:
    """The sums stay in registers. Only rows that are too wide for the chip add into the workspace as they go."""

    def __init__(self, block: Block, name: str, split: Value) -> None:
        self.block, self.name, self.tiling = block, name, block.tiling
        self.pitch = padded_width(block.spec.width, self.tiling)
        self.address = block.movers[name].address(Row(block.segment)) + Int64(split) * (4 * self.pitch)
        self.sums = [registers(self.tiling.chunk) for _ in range(self.tiling.chunks)]
        if self.tiling.rounds > 1:
            with loop(0, self.tiling.rounds) as round_index:
                self.store(block.piece(round_index))

    def in_workspace(self, piece: Piece, k: int) -> cute.Tensor:
        return memory(self.address + Int64(piece.column(k)) * 4, Float32, self.tiling.chunk)

    def store(self, piece: Piece) -> None:
        for k, sums in enumerate(self.sums):
            with when(piece.holds(k)):
                self.in_workspace(piece, k).store(sums.load())

    def add(self, piece: Piece, k: int, values: Vector, factor: Vector | None) -> None:
        streaming = self.tiling.rounds > 1
        with when(piece.holds(k) if streaming else True):
            sums = self.in_workspace(piece, k) if streaming else self.sums[k]
            sums.store(sums.load() + values if factor is None else cute.math.fma(values, factor, sums.load()))

    def write_out(self) -> None:
        if self.tiling.groups > 1:
            self.store_sum_of_groups()
        elif self.tiling.rounds == 1:
            self.store(self.block.piece())

    def store_sum_of_groups(self) -> None:
        block, groups = self.block, self.tiling.groups
        piece, row_bytes = block.piece(), 4 * self.tiling.columns_per_round
        block.shared.release_all()
        table = block.shared.take(groups * row_bytes)
        for k, sums in enumerate(self.sums):
            address = table + block.place.group * row_bytes + piece.column(k) * 4
            memory(address, Float32, self.tiling.chunk).store(sums.load())
        cute.arch.barrier()
        with loop(block.place.thread, self.pitch, self.tiling.threads) as column:
            total, batch = registers(1), min(groups, 16)
            with loop(0, groups, batch) as first:
                cells = [memory(table + (first + group) * row_bytes + column * 4, Float32)[0] for group in range(batch)]
                total[0] = total[0] + pairwise(cells, lambda a, b: a + b)
            memory(self.address + Int64(column) * 4, Float32)[0] = total[0]

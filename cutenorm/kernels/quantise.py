"""Quantised output: where a chunk's scale comes from. The stored value is the output divided by it."""

from collections.abc import Callable

from cutlass import Float32, cute

from ..spec import QUANT_BLOCK, QUANT_MAX
from .dsl import Value, Vector, both, elements, memory, when
from .geometry import Row
from .parts import Part, Sweep
from .reduce import State, butterfly, larger, pairwise

Output = Callable[[Part, Row, int], Vector]


class Quantiser:
    def __init__(self, sweep: Sweep, output: Output) -> None:
        self.block, self.output = sweep.block, output
        self.scaling = self.block.spec.formula.scaling
        self.largest_code = QUANT_MAX[self.block.movers["q"].operand.dtype]
        self.number = self.block.arguments["scale_number"]  # the scale, or a dynamic scale's smallest peak
        if self.scaling == "token":
            self.scales = [self.scale_for(peak) for (peak,) in sweep.reduce(self.row_peak, larger, 1)]
            for row in sweep.rows:
                self.block.scalars["scale"].store(row, self.scales[row.index])
        else:
            self.scales = [self.block.scalars["scale"].load(Row([])) if self.scaling == "tensor" else self.number]
        if self.scaling == "number" and self.block.spec.has("scale"):  # returned as a tensor, with no second launch
            self.block.scalars["scale"].store(Row([], self.block.place.unit == 0), self.number)

    def chunk_peak(self, part: Part, row: Row, k: int) -> State:
        sizes = cute.math.abs(part.piece.masked(k, self.output(part, row, k)))
        return pairwise([[size] for size in elements(sizes)], larger)

    def row_peak(self, part: Part, row: Row) -> State:
        return pairwise([self.chunk_peak(part, row, k) for k in part.chunks], larger)

    def scale_for(self, peak: Value) -> Value:
        return larger([peak], [self.number])[0] * (1 / self.largest_code)

    def block_scale(self, part: Part, row: Row, k: int) -> Value:
        """A block of 128 elements is the same chunk of neighbouring lanes."""
        lanes = QUANT_BLOCK // self.block.tiling.chunk
        scale = self.scale_for(butterfly(self.chunk_peak(part, row, k), larger, lanes)[0])
        with when(both(both(row.valid, part.piece.holds(k)), (part.piece.lane & (lanes - 1)) == 0)):
            memory(self.block.movers["scale"].address(row, part.piece.column(k) // QUANT_BLOCK), Float32)[0] = scale
        return scale

    def write(self, part: Part, row: Row, k: int) -> None:
        if self.scaling == "block":
            scale = self.block_scale(part, row, k)
        else:
            scale = self.scales[row.index if self.scaling == "token" else 0]
        part.write("q", row, k, self.output(part, row, k) * cute.math.rcp(scale, approx=True))

"""Keeps persistent blocks in step, so that DRAM sees one stream of neighbouring rows. tuning/pace.py sets the rate."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, cute
from cutlass._mlir.dialects import llvm

from .dsl import Value

HEAD_START_NANOSECONDS = 3000.0  # what the prefetch and the ring hold; half of it took 1.5% longer
# Elapsed time is unsigned, so a timer that is set back or forward ends the wait. A negative deadline converts to 0.
WAIT = """{
.reg .pred early; .reg .u32 due, elapsed;
cvt.rzi.u32.f32 due, $1;
again: mov.u32 elapsed, %globaltimer_lo; sub.u32 elapsed, elapsed, $0; setp.lt.u32 early, elapsed, due;
@early bra again;
}"""


def assembly(text: str, constraints: str, result: Any, arguments: Sequence[Value]) -> Any:
    """`inline_ptx` takes the % of a special register for an operand."""
    return llvm.inline_asm(result, [value.ir_value() for value in arguments], text, constraints, has_side_effects=True)


class Timetable:
    """Tile t is requested no sooner than t * `tile_nanoseconds` after the start. A block that is late never waits."""

    def __init__(self, tile_nanoseconds: Value) -> None:
        self.tile_nanoseconds = tile_nanoseconds
        self.start = Int32(assembly("mov.u32 $0, %globaltimer_lo;", "=r", Int32.mlir_type, []))

    def wait_for(self, tile: Value) -> None:
        due = cute.math.fma(Float32(tile), self.tile_nanoseconds, Float32(-HEAD_START_NANOSECONDS))
        assembly(WAIT, "r,f", None, [self.start, due])

"""Keeps persistent blocks in step, so that DRAM sees one stream of neighbouring rows. tuning/pace.py sets the rate.

A timetable only helps blocks that run together. If another stream holds some SMs, the last blocks start when the first
have ended, and then nobody should wait. So the first and the last block of a launch write down when they started, and a
block keeps to its timetable only if both did so at about the time that it did.
"""

from cutlass import Float32, Int32, Uint32, const_expr, cute

from .low_level import assembly
from .thread_block import ThreadBlock
from .values import Index, Invariant, registers, select

HEAD_START_NANOSECONDS = 3000.0  # what the prefetch and the ring hold; half of it took 1.5% longer
TOGETHER_NANOSECONDS = 8000  # a paced launch takes longer than this, so the starts of the one before it do not count
LOOKS = 3  # a block may look before the others have written, so it does so again before its next waits
IN_STEP = -1

# The two starts lie in a variable of the kernel's own. Launches that overlap can spoil them, which costs only the pace.
DECLARE = ".global .align 8 .u32 launch_starts[2]; mov.u32 $0, %globaltimer_lo;"
RECORD = "st.relaxed.gpu.global.u32 [launch_starts+OFFSET], $1; mov.u32 $0, 0;"
READ = "ld.relaxed.gpu.global.u32 $0, [launch_starts+OFFSET];"


def now() -> Int32:
    return assembly("mov.u32 $0, %globaltimer_lo;", "=r", Int32)


class Timetable(Invariant):
    """Tile t is requested no sooner than t * `tile_nanoseconds` after the start."""

    def __init__(self, block: ThreadBlock) -> None:
        self.applies = block.target.throttled and block.tiling.stages > 0
        if self.applies:
            self.tile_nanoseconds, self.start = block.arguments["tile_nanoseconds"], assembly(DECLARE, "=r", Int32)
            self.state = registers(1, Int32)  # how often the block has looked, or IN_STEP
            self.record_start(block.thread.in_block == 0)

    @cute.jit
    def record_start(self, leads: bool) -> None:
        (x, y, _), (width, height, _) = cute.arch.block_idx(), cute.arch.grid_dim()
        if leads & (x == 0) & (y == 0):
            assembly(RECORD.replace("OFFSET", "0"), "=r,r", Int32, self.start)
        if leads & (x == width - 1) & (y == height - 1):
            assembly(RECORD.replace("OFFSET", "4"), "=r,r", Int32, self.start)

    def started_together(self) -> bool:
        first, last = (assembly(READ.replace("OFFSET", offset), "=r", Int32) - self.start for offset in "04")
        return (Uint32(first + TOGETHER_NANOSECONDS) < 2 * TOGETHER_NANOSECONDS) & (
            Uint32(last + TOGETHER_NANOSECONDS) < 2 * TOGETHER_NANOSECONDS
        )

    def is_early(self, due: Uint32) -> bool:
        """Elapsed time is unsigned, so a timer that is set back or forward ends the wait."""
        return Uint32(now() - self.start) < due

    @cute.jit
    def wait_for(self, tile: Index) -> None:
        if const_expr(self.applies):
            state = self.state
            deadline = cute.math.fma(Float32(tile), self.tile_nanoseconds, Float32(-HEAD_START_NANOSECONDS))
            due = assembly("cvt.rzi.u32.f32 $0, $1;", "=r,f", Uint32, deadline)  # a negative one becomes 0
            if self.is_early(due):
                if Uint32(state[0]) < LOOKS:
                    state[0] = select(self.started_together(), Int32(IN_STEP), state[0] + 1)
                if state[0] == IN_STEP:
                    while self.is_early(due):
                        pass

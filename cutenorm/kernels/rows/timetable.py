"""Keeps persistent blocks in step, so that DRAM sees one stream of neighbouring rows. tuning/pace.py sets the rate.

A timetable only helps blocks that run together. If another stream holds some SMs, the last blocks start when the first
have ended, and then nobody should wait. So the first and the last block of a launch write down when they started, and a
block keeps to its timetable only if both did so at about the time that it did.
"""

from cutlass import Boolean, Float32, Int32, Uint32, const_expr, cute

from ...specs.tiling import LINE
from ..common.low_level import assembly
from ..common.values import Index, NoLoopState, registers, select
from .thread_block import ThreadBlock

HEAD_START_NANOSECONDS = 3000.0  # The prefetch and the ring hold this much. Half of it took 1.5% longer.
TOGETHER_NANOSECONDS = 8000  # A paced launch takes longer than this, so the starts of the one before it do not count.
LOOKS = 5  # A block may look before the others have written, so it looks at each of its first tiles.

# The two starts lie in a variable of the kernel's own. Launches that overlap can spoil them, which costs only the pace.
# Each look has its own cache line, so that it can go through the L1 cache: all warps asking the L2 cache for one line
# held the first blocks up.
DECLARE = f".global .align {LINE} .u8 launch_starts{{part}}[{LOOKS * LINE}]; mov.u32 $0, %globaltimer_lo;"
RECORD = "st.relaxed.gpu.global.u32 [launch_starts{part}+{offset}], $1; mov.u32 $0, 0;"
LOOK = """{{
.reg .u64 line; mov.u64 line, launch_starts{part}; mad.wide.u32 line, $1, {line}, line;
ld.global.ca.u32 $0, [line+{offset}];
}}"""


class Timetable(NoLoopState):
    """Paces a persistent block's reads. Tile t is requested no sooner than t * `tile_nanoseconds` after the start."""

    def __init__(self, block: ThreadBlock) -> None:
        self.applies = block.target.throttled and block.tiling.stages > 0
        if self.applies:
            self.tile_nanoseconds, self.index = block.arguments["tile_nanoseconds"], block.index
            self.start = assembly(DECLARE.format(part=self.index.part), "=r", Int32)
            self.starts, self.looks = registers(2, Int32), registers(1, Int32)
            # It becomes `tile_nanoseconds` once the block knows that all blocks started together.
            self.pace = registers(1)
            self.starts.fill(self.start + 2**30)
            self.looks[0] = select(self.tile_nanoseconds > 0.0, Int32(0), LOOKS)
            self.record_start(block.thread.in_block == 0)

    @cute.jit
    def record_start(self, leads: Boolean) -> None:
        x, y, width, height = self.index.x, self.index.y, self.index.width, self.index.height
        leads = leads & (self.tile_nanoseconds > 0.0)
        if leads & (x == 0) & (y == 0):
            self.record(0)
        if leads & (x == width - 1) & (y == height - 1):
            self.record(4)

    def record(self, offset: int) -> None:
        for look in range(LOOKS):
            assembly(RECORD.format(part=self.index.part, offset=look * LINE + offset), "=r,r", Int32, self.start)

    def started_together(self) -> Boolean:
        first, last = (Uint32(self.starts[index] - self.start + TOGETHER_NANOSECONDS) for index in range(2))
        return (first < 2 * TOGETHER_NANOSECONDS) & (last < 2 * TOGETHER_NANOSECONDS)

    def look(self) -> None:
        """Judges what the look before it found, and starts the next. So nothing waits for the loads."""
        self.pace[0] = select(self.started_together(), self.tile_nanoseconds, 0.0)
        for index in range(2):
            text = LOOK.format(part=self.index.part, line=LINE, offset=4 * index)
            self.starts[index] = assembly(text, "=r,r", Int32, self.looks[0])
        self.looks[0] += 1

    def elapsed(self) -> Uint32:
        """Returns the nanoseconds since the start.

        They are unsigned, so a timer that is set back or forward ends a wait.
        """
        return Uint32(assembly("mov.u32 $0, %globaltimer_lo;", "=r", Int32) - self.start)

    @cute.jit
    def wait_for(self, tile: Index) -> None:
        if const_expr(self.applies):
            if self.looks[0] < LOOKS:
                self.look()
            deadline = cute.math.fma(Float32(tile), self.pace[0], Float32(-HEAD_START_NANOSECONDS))
            due = assembly("cvt.rzi.u32.f32 $0, $1;", "=r,f", Uint32, deadline)  # A negative one becomes 0.
            while self.elapsed() < due:
                pass

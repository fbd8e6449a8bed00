"""One reduction over a row: shuffles in a warp, shared memory in a block, st.async in a cluster."""

from collections.abc import Callable

from cutlass import Float32, Int32, Int64, cute, range_constexpr

from ...formula.graph import Node
from ...formula.steps import STEPS
from ...specs.rows import FormulaSpec
from ...specs.tiling import Tiling, exchanged_values, power_of_two
from .addresses import SharedMemory
from .coordinates import ThreadIndex
from .values import NoLoopState, Scalar, pairwise, registers, select

# What a thread knows about a row. An entry that is a Python float is the same in every thread and is not exchanged.
# All zeros must be the identity of the merge.
State = list[Scalar]
Merge = Callable[[State, State], State]

# Up to this many warps, each thread reads every warp's state: fewer steps than a second round of shuffles.
READ_ALL_LIMIT = 8


def add(first: State, second: State) -> State:
    return [a + b for a, b in zip(first, second, strict=True)]


def larger(first: State, second: State) -> State:
    return [cute.arch.fmax(first[0], second[0], nan=True)]


def merge_moments(first: State, second: State) -> State:
    """Merges two (count, mean, M2) states by Chan's formula. It is exact on a constant row."""
    (count_a, mean_a, m2_a), (count_b, mean_b, m2_b) = first, second
    count, delta = count_a + count_b, mean_b - mean_a
    # This form is symmetric, so both lanes of a shuffle get the same bits.
    if isinstance(count, float) and count_a == count_b:
        spread = cute.math.fma(delta * delta, Float32(count_a / 2), m2_a + m2_b)
        return [count, cute.math.fma(mean_a, Float32(0.5), mean_b * 0.5), spread]  # Their sum could overflow.
    if isinstance(count, float):
        share = Float32(count_b / count)
    else:
        share = count_b * cute.arch.rcp_approx(cute.arch.fmax(count, Float32(1)))
    step = delta * share
    return [count, mean_a + step, cute.math.fma(step * count_a, delta, m2_a + m2_b)]


MOMENTS = {"centre": 1, "deviations": 2}  # Where each of these steps finds its value in (count, mean, M2).
MERGES: dict[str | None, Merge] = {"sum": add, "max": larger, "moments": merge_moments}


def merge_of(reductions: list[Node]) -> Merge:
    return MERGES[STEPS[reductions[0].op].merge]


def each_varying(state: State, change: Callable[[Float32], Float32]) -> State:
    return [value if isinstance(value, float) else change(value) for value in state]


def butterfly(state: State, merge: Merge, lanes: int) -> State:
    """Merges each aligned run of `lanes` lanes, and leaves the same bits in all of them."""
    for step in range(lanes.bit_length() - 1):
        partner = each_varying(state, lambda value: cute.arch.shuffle_sync_bfly(value, 1 << step))  # noqa: B023
        state = merge(state, partner)
    if merge is merge_moments and not isinstance(state[0], float) and lanes > 1:
        leader = cute.arch.lane_idx() & -lanes  # Unequal counts merge differently on the two sides.
        state = each_varying(state, lambda value: cute.arch.shuffle_sync(value, leader))
    return state


class RowReducer(NoLoopState):
    def __init__(self, spec: FormulaSpec, tiling: Tiling, thread: ThreadIndex, shared: SharedMemory) -> None:
        self.tiling, self.thread = tiling, thread
        self.warps = self.tiling.warps * self.tiling.cluster  # This many warps share a row.
        if self.warps == 1:
            return
        # (warp, value, row, buffer). Two buffers take turns, so one barrier for each round is enough.
        shape = (power_of_two(self.warps), exchanged_values(spec, self.tiling), self.tiling.block_rows, 2)
        self.buffers = shared.tensor(Float32, cute.make_layout(shape))
        self.rounds_done = registers(1, Int32)
        if self.tiling.cluster > 1:
            self.barriers = shared.tensor(Int64, cute.make_layout(2)).iterator
            self.initialise_barriers()

    @cute.jit
    def initialise_barriers(self) -> None:
        if self.thread.in_block == 0:
            cute.arch.mbarrier_init(self.barriers, 1)
            cute.arch.mbarrier_init(self.barriers + 1, 1)
        cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()

    def across_warps(self, states: list[State], merge: Merge) -> list[State]:
        """Takes this warp's state of each row that this thread holds, and returns the whole rows' states."""
        if self.warps == 1:
            return states
        number = self.rounds_done[0]
        self.rounds_done[0] = number + 1
        values = [value for state in states for value in state if not isinstance(value, float)]
        lists = [self.buffers[None, index, self.thread.row, number & 1] for index in range(len(values))]
        (self.exchange_in_block if self.tiling.cluster == 1 else self.exchange_in_cluster)(values, lists, number)
        unread = iter(lists)
        return [self.collect(each_varying(state, lambda _: next(unread)), merge) for state in states]

    @cute.jit
    def exchange_in_block(self, values: list[Float32], lists: list[cute.Tensor], number: Int32) -> None:
        """Puts each of this warp's values in its list, and waits for the other warps'."""
        if self.thread.lane == 0:
            for index in range_constexpr(len(values)):
                cells = lists[index]
                cells[self.thread.warp] = values[index]
        cute.arch.barrier()

    @cute.jit
    def exchange_in_cluster(self, values: list[Float32], lists: list[cute.Tensor], number: Int32) -> None:
        """Sends each of this warp's values to every block of the cluster, and waits for the others'. Lane i writes to
        block i.

        Each block's barrier counts the bytes that have arrived.
        """
        barrier = self.barriers + (number & 1)
        if self.thread.in_block == 0:
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, 4 * len(values) * self.warps * self.tiling.block_rows)
        if self.thread.lane < self.tiling.cluster:
            for index in range_constexpr(len(values)):
                cell = cute.recast_ptr(lists[index].iterator + self.thread.warp, dtype=Int32)
                cute.arch.store_async_dsmem(cell, Float32.bitcast(values[index], Int32), barrier, self.thread.lane)
        cute.arch.mbarrier_wait(barrier, (number >> 1) & 1)

    def collect(self, lists: State, merge: Merge) -> State:
        """Merges the warps' states. Each entry of `lists` that is no float is a tensor with a value for each warp."""
        if self.warps <= READ_ALL_LIMIT:
            loaded = each_varying(lists, lambda cells: cells.load())
            by_warp = [each_varying(loaded, lambda values: values[warp]) for warp in range(self.warps)]  # noqa: B023
            return pairwise(by_warp, merge)
        lanes = min(power_of_two(self.warps), self.tiling.lanes)
        mine = [self.state_of(lists, first, lanes) for first in range(0, self.warps, lanes)]
        return butterfly(pairwise(mine, merge), merge, lanes)

    def state_of(self, lists: State, first: int, lanes: int) -> State:
        warp = first + (self.thread.lane & (lanes - 1))
        state = each_varying(lists, lambda cells: cells[warp])
        if self.warps % lanes == 0:
            return state
        return [select(warp < self.warps, Float32(value), 0.0) for value in state]

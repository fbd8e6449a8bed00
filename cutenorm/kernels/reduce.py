"""One reduction over a row's team: shuffles in a warp, shared memory in a block, st.async in a cluster."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from cutlass import Float32, Int32, Int64, cute

from ..tiling import power_of_two, reduction_bytes
from .dsl import Value, memory, pointer, registers, select, when
from .movers import Context

# What a thread knows about a row. An entry that is a Python float is the same in every thread and is not exchanged.
# All zeros must be the identity of the merge.
State = list[Value]
Merge = Callable[[State, State], State]
Item = TypeVar("Item")

# Up to this many warps, each thread reads every warp's state: fewer steps than a second round of shuffles.
READ_ALL_LIMIT = 8


def pairwise(items: Sequence[Item], merge: Callable[[Item, Item], Item]) -> Item:
    middle = (len(items) + 1) // 2
    return items[0] if len(items) == 1 else merge(pairwise(items[:middle], merge), pairwise(items[middle:], merge))


def add(first: State, second: State) -> State:
    return [a + b for a, b in zip(first, second, strict=True)]


def larger(first: State, second: State) -> State:
    return [cute.arch.fmax(first[0], second[0], nan=True)]


def merge_moments(first: State, second: State) -> State:
    """Chan's merge of (count, mean, M2). It is exact on a constant row."""
    (count_a, mean_a, m2_a), (count_b, mean_b, m2_b) = first, second
    count, delta = count_a + count_b, mean_b - mean_a
    if isinstance(count, float) and count_a == count_b:  # symmetric, so both lanes of a shuffle get the same bits
        spread = cute.math.fma(delta * delta, Float32(count_a / 2), m2_a + m2_b)
        return [count, (mean_a + mean_b) * 0.5, spread]
    if isinstance(count, float):
        share = Float32(count_b / count)
    else:
        share = count_b * cute.arch.rcp_approx(cute.arch.fmax(count, Float32(1)))
    step = delta * share
    return [count, mean_a + step, cute.math.fma(step * count_a, delta, m2_a + m2_b)]


def each_varying(state: State, change: Callable[[Value], Value]) -> State:
    return [value if isinstance(value, float) else change(value) for value in state]


def butterfly(state: State, merge: Merge, lanes: int) -> State:
    """Merges each aligned run of `lanes` lanes, and leaves the same bits in all of them."""
    for step in range(lanes.bit_length() - 1):
        partner = each_varying(state, lambda value: cute.arch.shuffle_sync_bfly(value, 1 << step))  # noqa: B023
        state = merge(state, partner)
    if merge is merge_moments and not isinstance(state[0], float) and lanes > 1:
        leader = cute.arch.lane_idx() & -lanes  # unequal counts merge differently on the two sides
        state = each_varying(state, lambda value: cute.arch.shuffle_sync(value, leader))
    return state


class TeamReducer:
    def __init__(self, context: Context) -> None:
        self.tiling, self.place = context.tiling, context.place
        self.parties = self.tiling.warps * self.tiling.cluster
        if self.parties == 1:
            return
        self.padded = power_of_two(self.parties)
        self.team_bytes = reduction_bytes(self.tiling)
        # Two buffers take turns, so one barrier for each exchange is enough.
        self.buffers = context.shared.take(2 * self.tiling.groups * self.team_bytes)
        self.turn = registers(1, Int32)
        if self.tiling.cluster > 1:
            self.barriers = context.shared.take(16)
            with when(self.place.thread == 0):
                for side in range(2):
                    cute.arch.mbarrier_init(pointer(self.barriers + 8 * side, Int64, 8), 1)
            cute.arch.mbarrier_init_fence()
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

    def reduce(self, states: list[State], merge: Merge) -> list[State]:
        """Takes a state for each row that this thread holds, and returns the whole rows' states."""
        states = [butterfly(state, merge, self.tiling.lanes) for state in states]
        if self.parties == 1:
            return states
        turn = self.turn[0]
        self.turn[0] = turn + 1
        buffer = self.buffers + ((turn & 1) * self.tiling.groups + self.place.group) * self.team_bytes
        values = [value for state in states for value in state if not isinstance(value, float)]
        lists = [buffer + 4 * self.padded * index for index in range(len(values))]
        self.exchange(values, lists, turn)
        unread = iter(lists)
        return [self.collect(each_varying(state, lambda _: next(unread)), merge) for state in states]

    def exchange(self, values: list[Value], lists: list[Value], turn: Value) -> None:
        """Puts each of this warp's values in its list, in every block of the team, and waits for the others'."""
        slots = [start + 4 * self.place.warp for start in lists]
        if self.tiling.cluster == 1:
            with when(self.place.lane == 0):
                for slot, value in zip(slots, values, strict=True):
                    memory(slot, Float32)[0] = value
            cute.arch.barrier()
            return
        barrier = pointer(self.barriers + 8 * (turn & 1), Int64, 8)
        with when(self.place.thread == 0):
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, 4 * len(values) * self.parties * self.tiling.groups)
        with when(self.place.lane < self.tiling.cluster):
            for slot, value in zip(slots, values, strict=True):
                cute.arch.store_async_dsmem(pointer(slot, Int32, 4), value.bitcast(Int32), barrier, self.place.lane)
        cute.arch.mbarrier_wait(barrier, (turn >> 1) & 1)

    def collect(self, lists: State, merge: Merge) -> State:
        if self.parties <= READ_ALL_LIMIT:
            loaded = each_varying(lists, lambda start: memory(start, Float32, self.padded).load())
            by_warp = [each_varying(loaded, lambda values: values[warp]) for warp in range(self.parties)]  # noqa: B023
            return pairwise(by_warp, merge)
        lanes = min(self.padded, self.tiling.lanes)
        mine = [self.entry(lists, first, lanes) for first in range(0, self.parties, lanes)]
        return butterfly(pairwise(mine, merge), merge, lanes)

    def entry(self, lists: State, first: int, lanes: int) -> State:
        warp = first + (self.place.lane & (lanes - 1))
        state = each_varying(lists, lambda start: memory(start + 4 * warp, Float32)[0])
        if self.parties % lanes == 0:
            return state
        return [select(warp < self.parties, Float32(value), 0.0) for value in state]

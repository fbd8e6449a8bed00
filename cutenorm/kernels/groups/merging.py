"""Merges the threads' states into their groups', and their sums into their channels', always in the same order."""

import operator
from collections.abc import Callable, Iterator, Mapping

from cutlass import Float32, Int32, Int64, cute

from ...formula.steps import STEPS
from ...specs.groups import state_pitch, state_size
from ...specs.tiling import WARP, ceil_div, power_of_two
from ..common.addresses import SharedMemory, memory
from ..common.coordinates import split_index, widened
from ..common.low_level import loop, when
from ..common.partial_sums import store_partial_sums
from ..common.reduce import Merge, State, add, butterfly, merge_moments
from ..common.values import Index, NoLoopState, elements, pairwise, registers, select, vector_of
from .coordinates import SlabCoordinates

IN_FLIGHT = 4  # A thread reads this many entries of a list at once.


def merge_any_moments(first: State, second: State) -> State:
    """Merges two (count, mean, M2) states, exactly on a constant group even where `first` is empty."""
    count, mean, m2 = merge_moments(first, second)
    return [count, select(first[0] > 0.0, mean, second[1]), m2]


class GroupMerger(NoLoopState):
    def __init__(self, coordinates: SlabCoordinates, shared: SharedMemory) -> None:
        self.coordinates, self.spec, self.tiling = coordinates, coordinates.spec, coordinates.tiling
        self.table = shared.tensor(Float32, cute.make_layout(self.spec.table_floats)).iterator
        shapes = [(self.spec.slab_groups, state_size(each)) for each in self.spec.rounds]
        self.totals = [shared.tensor(Float32, cute.make_layout(shape)) for shape in shapes]
        self.inboxes = [shared.tensor(Float32, cute.make_layout((*shape, self.tiling.cluster))) for shape in shapes]
        self.has_peers = self.tiling.cluster > 1 and self.spec.passes[0] < len(shapes)
        if self.has_peers:
            self.barriers = shared.tensor(Int64, cute.make_layout(len(shapes))).iterator
            with when(coordinates.thread == 0):
                for index in range(len(shapes)):
                    cute.arch.mbarrier_init(self.barriers + index, 1)
            cute.arch.mbarrier_init_fence()
            cute.arch.cluster_arrive_relaxed()  # The wait for the others comes after the first pass.

    def merge_of(self, number: int) -> Merge:
        return merge_any_moments if STEPS[self.spec.rounds[number][0].op].merge == "moments" else add

    def merged_lists(
        self, lists: int, length: Index, size: int, read: Callable[[Index, Index], State], merge: Merge
    ) -> Iterator[tuple[Index, State]]:
        """Merges each list of states into one.

        A few lanes take each list. The caller's loop body runs in one of them, with the list and its state.
        """
        threads = self.tiling.threads
        lanes = min(
            WARP,
            power_of_two(threads // lists + 1) // 2 or 1,
            power_of_two(length) if isinstance(length, int) else WARP,
        )
        at_once = min(IN_FLIGHT, ceil_div(length, lanes)) if isinstance(length, int) else IN_FLIGHT
        team, lane = split_index(self.coordinates.thread, lanes)
        with loop(0, lists, threads // lanes) as first:
            own, total = first + team, registers(size)
            with when(own < lists), loop(lane, Int32(length), lanes * at_once) as start:
                entries = [registers(size) for _ in range(at_once)]
                for index, entry in enumerate(entries):
                    with when(not index or start + index * lanes < Int32(length)):
                        entry.store(vector_of(read(own, start + index * lanes)))
                total.store(
                    vector_of(
                        merge(elements(total.load()), pairwise([elements(each.load()) for each in entries], merge))
                    )
                )
            state = butterfly(elements(total.load()), merge, lanes)
            with when((own < lists) & (lane == 0)):
                yield own, state

    def over_block(self, states: list[State], lists: int, merge: Merge) -> Iterator[tuple[Index, State]]:
        """Merges the states of a block's threads.

        Each thread has states for some neighbouring columns of a table, and each list is a run of its columns.
        """
        coordinates, tiling, size = self.coordinates, self.tiling, len(states[0])
        columns, lanes = tiling.channel_slots * len(states), tiling.pixel_lanes
        strides = (1, columns) if tiling.threads_along == "channels" else (lanes, 1)
        table = cute.make_tensor(
            self.table, cute.make_layout((columns, lanes, size), stride=(*strides, columns * lanes))
        )
        width = tiling.channels_per_thread // len(states)  # A column has this many channels.
        cute.arch.barrier()  # The last table has been read.
        with when(coordinates.works):
            for index, state in enumerate(states):
                for part, value in enumerate(state):
                    table[coordinates.slot * len(states) + index, coordinates.lane, part] = select(
                        coordinates.holds(index * width), value, 0.0
                    )
        cute.arch.barrier()
        run = tiling.channels // width // lists

        def read(own: Index, entry: Index) -> State:
            lane, column = (
                split_index(entry, run) if tiling.threads_along == "channels" else split_index(entry, lanes)[::-1]
            )
            return [table[own * run + column, lane, part] for part in range(size)]

        return self.merged_lists(lists, run * lanes, size, read, merge)

    def merge(self, number: int, by_element: list[State]) -> None:
        """Leaves the whole groups' states in `totals`, or else this block's in the workspace."""
        merge, groups, size = self.merge_of(number), self.spec.slab_groups, len(by_element[0])
        run = self.spec.unit if self.tiling.vectors_along == "channels" else len(by_element)
        states = [pairwise(by_element[first : first + run], merge) for first in range(0, len(by_element), run)]
        merged = self.over_block(states, groups, merge)
        if self.has_peers:
            inbox = self.exchange(number, merged)
            merged = self.merged_lists(
                groups,
                self.tiling.cluster,
                size,
                lambda group, rank: [inbox[group, part, rank] for part in range(size)],
                merge,
            )
        for group, state in merged:
            if self.spec.is_on_chip:
                self.keep(number, group, state)
                continue
            cell = self.in_workspace(
                number, group, self.coordinates.split * self.spec.parts + self.coordinates.part, "written_length"
            )
            cell.store(vector_of(state + [0.0] * (cute.size(cell) - size)))

    def exchange(self, number: int, merged: Iterator[tuple[Index, State]]) -> cute.Tensor:
        """Each block sends its states to all of the cluster. A block's barrier counts the bytes that have arrived."""
        inbox, barrier = self.inboxes[number], self.barriers + number
        if number == self.spec.passes[0]:
            cute.arch.cluster_wait()
        with when(self.coordinates.thread == 0):
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, 4 * cute.size(inbox))
        for group, state in merged:
            for part, value in enumerate(state):
                cell = cute.recast_ptr(inbox.iterator + inbox.layout((group, part, self.coordinates.rank)), dtype=Int32)
                for peer in range(self.tiling.cluster):
                    cute.arch.store_async_dsmem(cell, Float32.bitcast(value, Int32), barrier, Int32(peer))
        cute.arch.mbarrier_wait(barrier, 0)
        return inbox

    def keep(self, number: int, group: Index, state: State) -> None:
        for part, value in enumerate(state):
            self.totals[number][group, part] = value

    def totals_of(self, number: int) -> list[State]:
        """Returns the state of the whole group, for each of this thread's channels."""
        cute.arch.barrier()
        totals, size = self.totals[number], state_size(self.spec.rounds[number])
        groups = map(self.coordinates.group, range(0, self.tiling.channels_per_thread, self.spec.unit))
        return [state for group in groups for state in [[totals[group, part] for part in range(size)]] * self.spec.unit]

    def in_workspace(self, number: int, group: Index, entry: Index, length: str) -> cute.Tensor:
        """Finds a state in the workspace, whose axes are (sample, group, entry, state)."""
        coordinates, pitch = self.coordinates, state_pitch(self.spec.rounds[number])
        own_list = widened(coordinates.sample) * self.spec.groups + widened(coordinates.first_group + group)
        offset = (own_list * coordinates.arguments[length] + widened(entry)) * (4 * pitch)
        return memory(coordinates.arguments[f"states{number}"] + offset, Float32, pitch)

    def from_workspace(self, number: int) -> list[State]:
        """Loads the totals that an earlier launch has left in the workspace."""
        size, length = state_size(self.spec.rounds[number]), self.coordinates.arguments["read_length"]

        def read(group: Index, entry: Index) -> State:
            return elements(self.in_workspace(number, group, entry, "read_length").load())[:size]

        for group, state in self.merged_lists(self.spec.slab_groups, length, size, read, self.merge_of(number)):
            self.keep(number, group, state)
        return self.totals_of(number)

    def write_sums(self, sums: Mapping[str, list[Float32]]) -> None:
        """Writes this block's partial sums for the finishing kernel.

        The axes of each workspace are (sample, split, channel).
        """
        coordinates = self.coordinates
        row = widened(coordinates.sample) * coordinates.arguments["splits"] + widened(coordinates.split)
        along_channels, names, at_once = self.tiling.vectors_along == "channels", [*sums], self.tiling.sums_at_once
        for together in (names[first : first + at_once] for first in range(0, len(names), at_once)):
            own = [sums[name] if along_channels else [pairwise(sums[name], operator.add)] for name in together]
            for channel, totals in self.over_block([*map(list, zip(*own, strict=True))], self.tiling.channels, add):
                first = coordinates.first_channel + channel
                with when(isinstance(coordinates.channels, int) or channel < coordinates.channels):
                    for name, total in zip(together, totals, strict=True):
                        store_partial_sums(coordinates.arguments[name], row, first, [total], self.spec.channels)

"""The GroupNorm kernel, forward and backward: a formula whose row is a group of channels, with all of their pixels.

It makes a pass over its slab for each exchange, and one more for the outputs. Where a cluster can hold a slab, one
launch runs all passes from shared memory. Otherwise each pass is a launch, and hands its states on in a workspace.
Blocks wait only for those of their own cluster, which the card starts together.
"""

import cutlass
from cutlass import Constexpr, Numeric, const_expr, cute, range_constexpr

from ...specs.tiling import Variant
from ..common.addresses import SharedMemory, SharedRegion
from ..common.entry import follow_previous_kernel, named_arguments
from .merging import GroupMerger
from .place import Place
from .slab_copies import SlabCopies
from .sweep import Constants, Sweep


@cute.kernel
def cutenorm_groups(variant: Constexpr[Variant], shared: Constexpr[SharedMemory], values: tuple[Numeric, ...]) -> None:
    # Tile: the block index picks a sample, a slab and some pixels, and the thread index this thread's channels.
    spec, start = variant.spec, shared.address(variant.spec.shared_bytes)
    place = Place(spec, named_arguments(variant, values))
    merger, copies = GroupMerger(place, SharedRegion(start)), SlabCopies(place, start + spec.shared_bytes)

    if const_expr(spec.passes[0] == 0):
        for turn in cutlass.range(spec.tiling.prefetched_turns, unroll=1):
            copies.prefetch(turn)
    follow_previous_kernel(variant.target)

    # Copy: the first turns are on their way while the parameters and the earlier launches' states are read.
    for turn in cutlass.range(spec.tiling.ahead, unroll=1):
        copies.start_turn(turn)
    constants = Constants(place, copies)
    for earlier in range_constexpr(spec.passes[0]):
        constants.learn(spec.exchanges[earlier], merger.from_workspace(earlier))

    for index in range_constexpr(len(spec.passes)):
        number = spec.passes[index]
        sweep = Sweep(constants, number)
        for turn in cutlass.range(place.turns, unroll=1):
            if const_expr(index == 0):
                copies.start_turn(turn + spec.tiling.ahead)
                cute.arch.cp_async_wait_group(spec.tiling.ahead)
            # Evaluate: add each vector to the thread's states and sums, and store its outputs.
            for step in range_constexpr(spec.tiling.batch):
                if place.pixel(turn, step) < place.end:
                    sweep.take(turn, step)

        # Reduce: over a thread's channels, then the block, then the cluster.
        if const_expr(number < len(spec.exchanges)):
            merger.merge(number, sweep.states())
            if const_expr(spec.is_on_chip):
                constants.learn(spec.exchanges[number], merger.totals_of(number))
        merger.write_sums(sweep.sums())
        sweep.store_statistics()

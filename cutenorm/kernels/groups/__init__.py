"""The GroupNorm kernel, forward and backward: a formula whose row is a group of channels, with all of their pixels.

It makes a pass over its slab for each reduction round, and one more for the outputs. Where a cluster can hold a slab,
one launch runs all passes from shared memory. Otherwise each pass is a launch, and hands its states on in a workspace.
Blocks wait only for those of their own cluster, which the card starts together.
"""

import cutlass
from cutlass import Constexpr, Numeric, const_expr, cute, range_constexpr

from ...specs.tiling import Variant
from ..common.addresses import SharedMemory, SharedRegion
from ..common.entry import follow_previous_kernel, named_arguments
from .coordinates import SlabCoordinates
from .merging import GroupMerger
from .one_pass import Constants, Pass
from .slab_copies import SlabCopies


@cute.kernel
def cutenorm_groups(variant: Constexpr[Variant], shared: Constexpr[SharedMemory], values: tuple[Numeric, ...]) -> None:
    # Tile: the block index picks a sample, a slab and some pixels, and the thread index this thread's channels.
    spec, start = variant.spec, shared.address(variant.spec.shared_bytes)
    coordinates = SlabCoordinates(spec, named_arguments(variant, values))
    merger, copies = GroupMerger(coordinates, SharedRegion(start)), SlabCopies(coordinates, start + spec.shared_bytes)

    if const_expr(spec.passes[0] == 0):
        for iteration in cutlass.range(spec.tiling.prefetched_iterations, unroll=1):
            copies.prefetch(iteration)
    follow_previous_kernel(variant.target)

    # Copy: the first iterations are on their way while the parameters and the earlier launches' states are read.
    for iteration in cutlass.range(spec.tiling.ahead, unroll=1):
        copies.start_iteration(iteration)
    constants = Constants(coordinates, copies)
    for earlier in range_constexpr(spec.passes[0]):
        constants.learn(spec.rounds[earlier], merger.from_workspace(earlier))

    for index in range_constexpr(len(spec.passes)):
        number = spec.passes[index]
        this_pass = Pass(constants, number)
        for iteration in cutlass.range(coordinates.iterations, unroll=1):
            if const_expr(index == 0):
                copies.start_iteration(iteration + spec.tiling.ahead)
                cute.arch.cp_async_wait_group(spec.tiling.ahead)
            # Evaluate: add each vector to the thread's states and sums, and store its outputs.
            for step in range_constexpr(spec.tiling.batch):
                if coordinates.pixel(iteration, step) < coordinates.end:
                    this_pass.take(iteration, step)

        # Reduce: over a thread's channels, then the block, then the cluster.
        if const_expr(number < len(spec.rounds)):
            merger.merge(number, this_pass.states())
            if const_expr(spec.is_on_chip):
                constants.learn(spec.rounds[number], merger.totals_of(number))
        merger.write_sums(this_pass.sums())
        this_pass.store_statistics()

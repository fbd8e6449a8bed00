"""The GroupNorm kernel for small images, forward and backward. It is a row norm whose rows are the groups.

A thread holds every pixel of a few channels. The grid covers some samples at once and then moves on to the next ones,
so a thread keeps to its channels, and their parameters and sums stay in its registers.
"""

import cutlass
from cutlass import Constexpr, Int32, Numeric, cute, range_constexpr

from ...specs.tiling import Variant
from ..common.addresses import SharedMemory
from ..common.entry import follow_previous_kernel, named_arguments
from ..common.reduce import RowReducer, butterfly, merge_of
from .channel_copies import ChannelCopies
from .channel_sums import ChannelSums
from .channel_values import ChannelValues


def store(own: ChannelValues, sums: ChannelSums) -> None:
    for output in own.spec.formula.outputs:
        if output in sums.totals:
            sums.add(own, output)
        else:
            own.store(output)


@cute.kernel
def cutenorm_few_pixels(
    variant: Constexpr[Variant], shared: Constexpr[SharedMemory], values: tuple[Numeric, ...]
) -> None:
    spec, tiling, arguments = variant.spec, variant.tiling, named_arguments(variant, values)
    copies, ahead = ChannelCopies(spec, tiling, arguments, shared), max(tiling.stages - 1, 0)
    reducer, sums = RowReducer(spec, tiling, copies.thread, shared), ChannelSums(copies)
    follow_previous_kernel(variant.target)
    for first in range_constexpr(ahead):
        copies.start(Int32(first))
    parameters = copies.fetch_shared_parameters()

    for iteration in cutlass.range(Int32(arguments["iterations"]), unroll=1):
        # Copy: later samples start on their way to shared memory, and these ones come from there.
        copies.start(iteration + ahead)
        own = ChannelValues(copies, parameters, iteration)
        cute.arch.cp_async_wait_group(ahead)
        cute.arch.sync_warp()

        # Reduce: over a thread's elements, and then over the threads that share its group.
        for reductions in spec.rounds:
            merge = merge_of(reductions)
            (total,) = reducer.across_warps([butterfly(own.share(reductions), merge, tiling.lanes)], merge)
            own.learn(reductions, total)
        store(own, sums)

    sums.write_out()

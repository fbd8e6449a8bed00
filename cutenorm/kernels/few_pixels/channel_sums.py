"""The outputs that are sums over all samples, such as the weight's gradient. The finishing kernel completes them."""

from cutlass import Float32, Int32, cute

from ...formula.definition import Output
from ..common.low_level import loop, when
from ..common.partial_sums import store_partial_sums
from ..common.values import NoLoopState, elements, registers, vector_of
from .channel_copies import ChannelCopies
from .channel_values import ChannelValues


class ChannelSums(NoLoopState):
    def __init__(self, copies: ChannelCopies) -> None:
        self.copies, spec = copies, copies.spec
        summed = (each for each in spec.formula.outputs if each.spans is not None and each.name not in spec.per_sample)
        self.totals = {each: registers(copies.held) for each in summed}

    def add(self, own: ChannelValues, output: Output) -> None:
        total, sums = self.totals[output], vector_of(own.channel_sums(output.node))
        with when(own.has_sample):
            total.store(total.load() + sums)

    def add_up_in_block(self) -> None:
        """Leaves the block's sums in its first threads, of which there is one for each slot of a sample."""
        copies, thread = self.copies, self.copies.thread.in_block
        layout = cute.make_layout((copies.held, copies.tiling.threads, len(self.totals)))
        table = copies.shared.tensor(Float32, layout)
        for index, total in enumerate(self.totals.values()):
            table[None, thread, index].store(total.load())
        cute.arch.barrier()
        later = loop(thread + copies.sample_threads, copies.tiling.threads, copies.sample_threads)
        with when(thread < copies.sample_threads), later as other:
            for index, total in enumerate(self.totals.values()):
                total.store(total.load() + table[None, other, index].load())

    def write_out(self) -> None:
        if not self.totals:
            return
        copies, channels = self.copies, self.copies.spec.channels
        row, writes = copies.first_sample, copies.has_sample(Int32(0))
        if copies.sample_threads <= copies.tiling.threads:
            self.add_up_in_block()
            row, writes = copies.block, copies.thread.in_block < copies.sample_threads
        with when(writes):
            for output, total in self.totals.items():
                store_partial_sums(copies.arguments[output.name], row, copies.channel, elements(total.load()), channels)

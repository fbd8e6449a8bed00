"""Which sample, channels and pixels a thread works on."""

from cutlass import Int32, Int64, Uint32, cute

from ...specs.groups import GroupSpec
from ..common.coordinates import Arguments, split_index
from ..common.values import Index, NoLoopState, Predicate, both, select


class SlabCoordinates(NoLoopState):
    def __init__(self, spec: GroupSpec, arguments: Arguments) -> None:
        self.spec, self.tiling, self.arguments = spec, spec.tiling, arguments
        tiling, self.index_type = spec.tiling, Int64 if spec.long_indices else Int32
        # Every other launch goes backwards, and so starts with what the one before it left in the L2 cache.
        # A formula with no reductions is the last stage of a sharded norm, and so a second launch too.
        self.goes_back = not spec.is_on_chip and (spec.passes[0] % 2 == 1 or not spec.rounds)
        cluster, self.rank = split_index(cute.arch.block_idx()[0], tiling.cluster)
        self.sample, slab = split_index(
            cute.arch.grid_dim()[0] - 1 - cluster if self.goes_back else cluster, spec.slabs
        )
        # `split` is the block's place among those that share the slab.
        self.split, self.iterations = self.rank, Int32(arguments["iterations"])
        if not spec.is_on_chip:
            both_of, splits = Uint32(self.sample), Uint32(arguments["splits"])
            self.sample, self.split = Int32(both_of // splits), Int32(both_of % splits)

        first, self.part = split_index(slab, spec.parts)
        self.first_group = first * spec.slab_groups
        self.first_channel = self.first_group * spec.group_size + self.part * tiling.channels
        self.channels: Index = tiling.channels  # This slab has that many.
        if spec.group_size % tiling.channels and spec.parts > 1:
            self.channels = cute.math.min(Int32(tiling.channels), spec.group_size - self.part * tiling.channels)

        self.thread = cute.arch.thread_idx()[0]
        if tiling.threads_along == "channels":
            self.lane, self.slot = split_index(self.thread, tiling.channel_slots)
        else:
            self.slot, self.lane = split_index(self.thread, tiling.pixel_lanes)
        working = tiling.channel_slots * tiling.pixel_lanes
        self.works = working == tiling.threads or self.thread < working

        # Pixels are counted from the start of the channel's first vector, so its own are `shift` to `limit`.
        self.shift, self.limit = self.index_type(0), self.index_type(arguments["pixels"])
        if tiling.has_edges:
            before = (self.first_channel + self.channel(0)) * Int32(arguments["pixels"])
            self.shift = self.index_type(before & (tiling.vector_size - 1))
            self.limit += self.shift
        start = self.index_type(self.split) * self.index_type(arguments["split_pixels"])
        end = cute.math.min(start + self.index_type(arguments["span"]), self.limit)
        self.first_pixel = start + self.index_type(self.lane * (tiling.step_pixels // tiling.pixel_lanes))
        self.end = select(both(self.works, self.holds(0)), end, 0)

    def channel(self, index: int) -> Int32:
        """Returns one of this thread's channels, counted within the slab."""
        return self.slot * self.tiling.channels_per_thread + index

    def holds(self, index: int) -> Predicate:
        last = (self.tiling.channel_slots - 1) * self.tiling.channels_per_thread + index
        return (isinstance(self.channels, int) and last < self.channels) or self.channel(index) < self.channels

    def readable_channel(self, index: int) -> Int32:
        """Returns one of this thread's channels, or another of the slab's where the thread has no such channel."""
        return select(both(self.works, self.holds(index)), self.channel(index), 0)

    def group(self, index: int) -> Int32:
        """Returns the group of one of this thread's channels, counted within the slab."""
        return split_index(self.readable_channel(index - index % self.spec.unit), self.spec.group_size)[0]

    def is_own(self, pixel: Index, element: int) -> Predicate:
        """Tests whether one element of the vector at `pixel` is this thread's."""
        if self.tiling.has_edges:
            return (pixel + element >= self.shift) & (pixel + element < self.limit)
        return self.tiling.vectors_along == "pixels" or self.holds(element)

    def is_whole(self, pixel: Index) -> Predicate:
        """Tests that the vector at `pixel` is no edge."""
        return not self.tiling.has_edges or self.is_own(pixel, 0) & self.is_own(pixel, self.tiling.vector_size - 1)

    def pixel(self, iteration: Int32, step: int) -> Index:
        iteration = self.iterations - 1 - iteration if self.goes_back else iteration
        start = self.first_pixel + self.index_type(iteration) * self.index_type(self.arguments["iteration_pixels"])
        return start + step * self.tiling.step_pixels

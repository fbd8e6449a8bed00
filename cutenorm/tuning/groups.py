"""How a sample is cut up for GroupNorm. The cut ignores the batch size, so a sample's bits cannot depend on it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ..formula.dtypes import ITEMSIZE
from ..specs.groups import SlabTiling
from ..specs.rows import VECTOR_BYTES
from ..specs.target import Target
from ..specs.tiling import SECTOR, WARP
from .row_split import LARGEST_CLUSTER

KIB, MIB = 2**10, 2**20
MOST_THREADS, SMS = 512, 132
# These limit a sample that is spread over several launches. The first bounds the workspace.
MOST_BLOCKS, LEAST_BLOCK_BYTES = 8 * SMS, 60 * KIB
FEWEST_BLOCKS = 8
MOST_STATES = 4608  # A block merges no more states than this by itself.
SMALL_SAMPLE = 24 * MIB  # It stays in the L2 cache between the passes, and each block's start and end count.
# Past this size of a whole call, blocks come in waves, and prefetching only adds instructions.
MOST_PREFETCHED = 48 * MIB
STEPS_WITH_SILU = 20  # A backward with more steps spills with the 96 registers that 640 threads leave.
LONG_CHANNEL = 1024  # A channel with this many pixels keeps a warp busy, and eight times as many a block.
FEWEST_THREADS = 64
SHORTEST_RUN = 64  # Neighbouring threads take at least this many bytes that lie side by side.


@dataclass(frozen=True)
class Sample:
    channels: int
    groups: int
    pixels: int
    dtype: str
    channels_last: bool
    element_bytes: int  # A pass reads this many bytes for each element.
    inputs: int  # This many are of the full size.
    parameters: int  # This many parameters lie along the channels.
    is_gradient: bool
    rounds: bool  # It rounds between its steps, which keeps their factors from being merged.
    steps: int  # Each element takes this many.
    is_flat: bool  # Its spatial axes merge into one.
    is_tuned: bool = True  # On other architectures than the tuned one, tilings leave registers to spare.
    most_threads: int = MOST_THREADS  # Fewer threads in a block make narrower slabs, which need less shared memory.
    has_short_vectors: bool = False  # A thread holds four channels, whatever their dtype.

    @property
    def group_size(self) -> int:
        return self.channels // self.groups

    @property
    def vector_size(self) -> int:
        """Returns the elements in 16 bytes, or four where only those divide a short channel: 2.4 -> 1.5 at 14 x 14."""
        is_short = not self.channels_last and self.is_flat and self.pixels < LONG_CHANNEL
        if self.has_short_vectors or (is_short and self.pixels % 8 == 4):
            return 4
        return VECTOR_BYTES // ITEMSIZE[self.dtype]

    @property
    def fewest_lanes(self) -> int:
        return 1 if self.channels_last else SHORTEST_RUN // (self.vector_size * ITEMSIZE[self.dtype])

    @property
    def least_vectors(self) -> int:
        """Returns how many vectors a thread should take, since it spends some hundred instructions beside them."""
        return 12 if self.has_short_vectors or (self.has_edges and self.inputs == 1) else 4 if self.inputs == 1 else 8

    @property
    def has_edges(self) -> bool:
        """Tests whether vectors divide a contiguous sample, but not its channels."""
        size = self.vector_size
        is_odd = not self.channels_last and self.is_flat and self.pixels > size and self.pixels % size
        return bool(is_odd and self.channels * self.pixels % size == 0)

    @property
    def vectors_along(self) -> Literal["channels", "pixels"]:
        """Picks the axis along which a thread's vectors lie.

        Where none fits the pixels, a thread gathers one of channels, and its neighbours the next pixels.
        """
        return "channels" if self.channels_last or (self.pixels % self.vector_size and not self.has_edges) else "pixels"

    @property
    def most_channels(self) -> int:
        if self.vectors_along == "pixels":
            return self.most_threads // self.fewest_lanes
        return self.vector_size * (self.most_threads if self.channels_last else self.most_threads // WARP)

    @property
    def is_small(self) -> bool:
        return bool(self.bytes_of(self.channels) <= self.inputs * SMALL_SAMPLE)

    @property
    def least_share(self) -> int:
        """Returns the fewest bytes that are worth a block's start and end, in a launch for each pass."""
        return 32_000 if not self.is_gradient else 75_000 if self.channels_last else 150_000

    @property
    def is_tiny(self) -> bool:
        """Tests whether the sample is too small for a block on each SM, so that only a batch fills the card.

        With 132 blocks for each sample, channels-last 32 x 64 x 128 x 128 took 5.9, and with 33 it took 1.8.
        """
        return bool(self.bytes_of(self.channels) < SMS * (150_000 if self.is_gradient else self.least_share))

    @property
    def is_small_gradient(self) -> bool:
        """Tests for a backward in which each block's start and end count, on the card that it was timed on."""
        return self.is_gradient and self.is_tuned and self.is_small

    def slab_sizes(self) -> list[int]:
        """Returns the channels of whole groups that one block can hold; those that make whole vectors, if any do."""
        sizes = range(self.group_size, min(self.channels, self.most_channels) + 1, self.group_size)
        dividing = [size for size in sizes if self.channels % size == 0]
        if self.vectors_along == "pixels":
            return dividing
        return [size for size in dividing if size % self.vector_size == 0] or dividing[-1:]

    def bytes_of(self, channels: int) -> int:
        return channels * self.element_bytes * self.pixels


def tiling_of(sample: Sample, channels: int, cluster: int, threads: int) -> SlabTiling:
    """Returns a tiling with about that many threads, and with two vectors in each iteration if they are small."""
    threads_along: Literal["channels", "pixels"] = "channels" if sample.channels_last else "pixels"
    batch = 2 if sample.element_bytes <= 4 else 1
    tiling = SlabTiling(sample.vector_size, sample.vectors_along, threads_along, channels, batch=batch, cluster=cluster)
    slots, lanes = tiling.channel_slots, 1
    while sample.pixels > (step := cluster * lanes * tiling.step_pixels):
        is_busy = sample.pixels >= 2 * step * sample.least_vectors or lanes * slots < FEWEST_THREADS
        has_room = 2 * lanes * slots <= min(1.5 * threads, sample.most_threads)
        if lanes >= sample.fewest_lanes and not (is_busy and has_room):
            break
        lanes *= 2
    tiling = replace(tiling, pixel_lanes=lanes, has_edges=sample.has_edges)
    if sample.inputs > 1:
        is_long = sample.parameters > 2 or sample.steps > STEPS_WITH_SILU
        needs_registers = (is_long and sample.rounds) or not sample.is_tuned
        resident = 512 if needs_registers and sample.vectors_along == "channels" else 640
        resident = 960 if sample.has_short_vectors and sample.element_bytes == 4 and not is_long else resident
        return replace(tiling, blocks_per_sm=max(1, min(4, resident // tiling.threads)))
    # A vector of channels needs registers for each one's parameters, and spills with the 64 that 1024 threads leave.
    resident = 1024 if sample.vectors_along == "pixels" else 768 if sample.parameters <= 2 else 512
    return replace(tiling, blocks_per_sm=max(1, resident // tiling.threads))


def cluster_for(sample: Sample, channels: int, target: Target) -> int:
    """Picks the size of the cluster that holds a slab.

    Pairs of blocks are best while they have room: 2 x 1280 x 32 x 32 took 1.24 so, and 1.69 in fours.
    """
    cluster, slab = 1, sample.bytes_of(channels)
    while cluster < (LARGEST_CLUSTER if target.clusters else 1):
        too_few = sample.channels // channels * cluster < 64 and slab >= cluster * 32 * KIB
        if not (too_few or slab > cluster * (84 if cluster <= 2 else 40) * KIB):
            break
        cluster *= 2
    return cluster


def narrowest_slab(sample: Sample, least_run: int, least_bytes: int) -> int:
    """Returns the fewest channels that make that many bytes, and in a channels-last image that many of each pixel."""
    sizes, least = sample.slab_sizes(), least_run // ITEMSIZE[sample.dtype] if sample.channels_last else 0
    return next((size for size in sizes if size >= least and sample.bytes_of(size) >= least_bytes), sizes[-1])


def paired_gradient_tiling(sample: Sample) -> SlabTiling | None:
    """Returns a backward's tiling in which one or two blocks hold a slab, even if each then has an SM to itself.

    Larger clusters leave SMs idle: 6 x 640 x 48 x 48 took 2.5 in fours, and 1.7 in pairs. With short vectors, a thread
    has half as many parameters and sums: channels-last 32 x 1280 x 16 x 16 took 2.8 with long ones, and 1.7 so.
    """
    if not (sample := replace(sample, has_short_vectors=sample.channels_last)).slab_sizes():
        return None
    if sample.channels_last:
        channels, most = narrowest_slab(sample, 2 * SHORTEST_RUN, 24 * KIB), 168 * KIB
    else:
        channels, most = narrowest_slab(sample, 0, 4 * KIB), 200 * KIB
    if sample.bytes_of(channels) > 2 * most:
        return None
    tiling = tiling_of(sample, channels, 1 if sample.bytes_of(channels) <= most // 2 else 2, 256)
    if sample.channels_last:
        return replace(tiling, ahead=4, prefetched_iterations=2)
    return replace(tiling, batch=1, ahead=6, prefetched_iterations=3)


def on_chip_tiling(sample: Sample, target: Target) -> SlabTiling | None:
    """Returns a tiling in which a cluster holds a slab in its shared memory, and so reads it once."""
    if not sample.slab_sizes():
        return None
    if sample.is_small_gradient and (paired := paired_gradient_tiling(sample)):
        return paired
    channels = narrowest_slab(sample, SHORTEST_RUN, 8 * KIB if sample.channels_last else 4 * KIB)
    if sample.is_small_gradient and sample.channels_last and channels * ITEMSIZE[sample.dtype] % SECTOR:
        return None  # Slabs that share sectors took 2.3 at 16 x 320 x 48 x 48, and two passes 2.0.
    cluster = cluster_for(sample, channels, target)
    # A block loads, waits and then stores, so an SM needs several. With 40 KB of x in each, channels-last
    # 2 x 640 x 64 x 64 took 2.3 on the chip, and 1.68 in two passes.
    most = 84 if cluster <= 2 else min(64, 32 * sample.inputs) if sample.channels_last else 64
    if sample.bytes_of(channels) > cluster * min(most * KIB, target.shared_memory // 2):
        return None
    if sample.inputs == 1:
        tiling = replace(
            tiling_of(sample, channels, cluster, 256), ahead=8, prefetched_iterations=8 if cluster <= 2 else 3
        )
        return replace(tiling, batch=1) if sample.has_edges else tiling
    if sample.channels_last and cluster > 2:
        return replace(tiling_of(sample, channels, cluster, 128), ahead=4, prefetched_iterations=2)
    return replace(tiling_of(sample, channels, cluster, 256), batch=1, ahead=6, prefetched_iterations=3)


def spread_tilings(sample: Sample, target: Target) -> Iterator[SlabTiling]:
    """Yields the tilings for a launch for each pass: the fastest, and then ones that need ever less shared memory."""
    for threads in (MOST_THREADS, 256, 128, 64, WARP):
        yield (tiling := spread_tiling(replace(sample, most_threads=threads), target))
        yield replace(tiling, batch=1, ahead=2)
    yield replace(tiling, batch=1, ahead=0)


def spread_tiling(sample: Sample, target: Target) -> SlabTiling:
    """Returns the fastest tiling for a launch for each pass.

    A block merges all its groups' states, so a small sample gets narrow slabs.
    """
    if sample.is_small_gradient and sample.is_tiny and sample.channels_last:
        sample = replace(sample, has_short_vectors=True)
    sizes, is_small = sample.slab_sizes() or [sample.most_channels], sample.is_small and sample.channels_last
    narrow = next((size for size in sizes if size >= 128), sizes[-1]) if is_small else sizes[-1]
    threads = MOST_THREADS if is_small and sample.inputs == 1 and not sample.is_tiny else 256
    channels = narrow if sample.channels_last else sizes[0]
    if sample.has_edges and sample.pixels >= LONG_CHANNEL:  # Its runs start inside sectors, so they should be long.
        channels, threads = (1, 128) if sample.pixels >= 8 * LONG_CHANNEL else (min(channels, threads // WARP), threads)
    tiling = tiling_of(sample, channels, 1, threads)
    ring = (tiling.ahead + 1) * tiling.batch * tiling.threads * tiling.vector_size * sample.element_bytes
    batch = tiling.batch if ring <= target.shared_memory * 2 // 5 else 1
    return replace(tiling, batch=batch, prefetched_iterations=3 if sample.inputs == 1 else 2)


def splits_of(sample: Sample, tiling: SlabTiling, slabs: int) -> int:
    """Returns how many blocks share a slab.

    A sample's blocks come to a multiple of the SMs, which then end together.
    """
    # A backward is as fast with one block on each SM, and gets more only to keep a thread's sums short.
    blocks, least = SMS, 8 * MIB if sample.is_small or sample.is_gradient else LEAST_BLOCK_BYTES
    while blocks < MOST_BLOCKS and sample.bytes_of(sample.channels) >= 2 * blocks * least:
        blocks *= 2
    if sample.is_tiny:
        blocks = SMS // 2
        while blocks > FEWEST_BLOCKS and sample.bytes_of(sample.channels) < blocks * sample.least_share:
            blocks //= 2
    splits = max(1, blocks // slabs)
    while splits > 1 and sample.pixels < splits * tiling.step_pixels:
        splits //= 2
    return splits


def block_limit(tiling: SlabTiling, blocks: int, multiprocessors: int, is_last_stage: bool) -> int:
    """Returns the most blocks of a backward's pass that an SM should get, or 0 for no limit.

    A pass that starts early would crowd onto the SMs that are free first. Channels-last 3 x 960 x 56 x 56 took 3.4 so,
    and 2.2 with at most two blocks on each.

    The last stage of a sharded norm follows a tiny launch, so it finds all SMs idle.
    """
    fills_card = blocks == multiprocessors and not is_last_stage
    limits = range(1, 1 if fills_card else max(2, tiling.blocks_per_sm))
    return next((limit for limit in limits if blocks <= limit * multiprocessors), 0)


def for_batch(tiling: SlabTiling, sample: Sample, samples: int) -> SlabTiling:
    """Sets all of a tiling that depends on the batch size. That changes no bit of a result."""
    fits = samples * sample.bytes_of(sample.channels) <= MOST_PREFETCHED
    return tiling if fits else replace(tiling, prefetched_iterations=0)

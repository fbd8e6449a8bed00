"""How a sample is cut up for GroupNorm. Nothing here knows the batch size, so a sample's bits cannot depend on it."""

from dataclasses import dataclass, replace
from typing import Literal

from ..dtypes import ITEMSIZE
from ..slabs import SlabTiling
from ..spec import VECTOR_BYTES, Target
from ..tiling import WARP, ceil_div
from .row_split import LARGEST_CLUSTER

KIB = 1024
THREADS, MOST_THREADS = 256, 512
SMS, MOST_BLOCKS = 132, 1056
MOST_STATES = 4608
LEAST_BLOCK_BYTES = 64 * KIB  # of a spread sample
WANTED_STASH, MOST_STASH = 40 * KIB, 84 * KIB
SPREAD_AHEAD, ON_CHIP_AHEAD = 3, 6
SHORTEST_RUN = 64  # bytes of a pixel that a channels-last slab holds


@dataclass(frozen=True)
class Sample:
    channels: int
    groups: int
    pixels: int
    dtype: str
    channels_last: bool
    element_bytes: int  # that a pass reads
    streams: int

    @property
    def group_size(self) -> int:
        return self.channels // self.groups

    @property
    def vector_size(self) -> int:
        return VECTOR_BYTES // ITEMSIZE[self.dtype]

    @property
    def vectors_along(self) -> Literal["channels", "pixels"]:
        """Where no vector divides the pixels, a thread gathers one of channels, and its neighbours the next pixels."""
        return "channels" if self.channels_last or self.pixels % self.vector_size else "pixels"

    @property
    def most_channels(self) -> int:
        if self.vectors_along == "pixels":
            return MOST_THREADS // 4
        return self.vector_size * (MOST_THREADS if self.channels_last else MOST_THREADS // WARP)

    def slab_sizes(self) -> list[int]:
        """The channels of whole groups that one block can hold; those that make whole vectors, if any do."""
        sizes = range(self.group_size, min(self.channels, self.most_channels) + 1, self.group_size)
        dividing = [size for size in sizes if self.channels % size == 0]
        if self.vectors_along == "pixels":
            return dividing
        return [size for size in dividing if size % self.vector_size == 0] or dividing[-1:]

    def bytes_of(self, channels: int) -> int:
        return channels * self.element_bytes * self.pixels


def tiling_of(sample: Sample, channels: int, cluster: int, threads: int = THREADS) -> SlabTiling:
    threads_along: Literal["channels", "pixels"] = "channels" if sample.channels_last else "pixels"
    batch = 2 if sample.element_bytes <= 2 else 1
    tiling = SlabTiling(
        sample.vector_size, sample.vectors_along, threads_along, channels, 1, batch, SPREAD_AHEAD, cluster, 0
    )
    slots, lanes = tiling.channel_slots, 1
    while (2 * lanes * slots <= 1.5 * threads or lanes < 4 * (threads_along == "pixels")) and (
        sample.pixels > cluster * lanes * tiling.step_pixels
    ):
        lanes *= 2
    tiling = replace(tiling, pixel_lanes=lanes)
    return replace(tiling, blocks_per_sm=max(1, (1024 if sample.streams == 1 else 640) // tiling.threads))


def on_chip_tiling(sample: Sample, target: Target) -> SlabTiling | None:
    """One in which a cluster holds a slab in its shared memory, and so reads it once."""
    if not (sizes := sample.slab_sizes()):
        return None
    long_enough = SHORTEST_RUN // ITEMSIZE[sample.dtype] if sample.channels_last else 0
    fitting = (size for size in sizes if size >= long_enough and sample.bytes_of(size) >= 8 * KIB)
    channels, cluster = next(fitting, sizes[-1]), 1
    while cluster < (LARGEST_CLUSTER if target.clusters else 1):
        too_few = sample.channels // channels * cluster < 128 and sample.bytes_of(channels) >= cluster * 32 * KIB
        if not (too_few or sample.bytes_of(channels) > cluster * WANTED_STASH):
            break
        cluster *= 2
    most = min(MOST_STASH, target.shared_memory // 2)
    if sample.bytes_of(channels) > cluster * most:
        return None
    return replace(tiling_of(sample, channels, cluster), ahead=ON_CHIP_AHEAD)


def spread_tiling(sample: Sample, target: Target) -> SlabTiling:
    """For a launch for each pass."""
    sizes = sample.slab_sizes() or [sample.most_channels]
    return tiling_of(sample, sizes[-1 if sample.channels_last else 0], 1)


def splits_of(sample: Sample, tiling: SlabTiling, slabs: int) -> int:
    """The blocks that share a slab. A sample's come to a multiple of the SMs, which then end together."""
    blocks = SMS
    while blocks < MOST_BLOCKS and sample.bytes_of(sample.channels) >= 2 * blocks * LEAST_BLOCK_BYTES:
        blocks *= 2
    splits = max(1, blocks // slabs)
    while splits > 1 and sample.pixels < splits * tiling.step_pixels:
        splits //= 2
    return splits

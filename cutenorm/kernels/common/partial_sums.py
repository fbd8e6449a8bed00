"""GroupNorm's partial sums over pixels, which the finishing kernel adds up. Each row has one for every channel."""

from collections.abc import Sequence

from cutlass import Float32, Int64

from ...specs.tiling import sum_pitch
from .addresses import memory
from .coordinates import widened
from .low_level import when
from .values import Index


def store_partial_sums(workspace: Int64, row: Index, first: Index, sums: Sequence[Float32], channels: int) -> None:
    """Stores the sums of the channels from `first` on. Zeros follow the last channel, up to a whole vector."""
    start = workspace + (widened(row) * sum_pitch(channels) + widened(first)) * 4
    for index, value in enumerate(sums):
        memory(start + 4 * index, Float32).fill(value)
    for index in range(len(sums), len(sums) + sum_pitch(channels) - channels):
        with when(first + len(sums) == channels):
            memory(start + 4 * index, Float32).fill(0.0)

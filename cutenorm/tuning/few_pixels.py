"""Tilings of the GroupNorm kernel in which a thread holds every pixel of a few channels."""

from collections.abc import Sequence
from dataclasses import replace

from ..specs.groups import has_ring
from ..specs.rows import Operand
from ..specs.tiling import RowSplit, Tiling
from .row_split import whole_warps

# Past 4 x 4 an image suits the slab kernel, unless it is contiguous and its vectors would be mostly edges.
MOST_PIXELS, MOST_ODD_PIXELS = 16, 49
# These limit what one thread holds. In a contiguous image, threads with 32 elements meet in shared memory's banks.
MOST_CHANNELS, USUAL_ELEMENTS, USUAL_CHANNELS_LAST_ELEMENTS = 8, 24, 32
THREADS, MOST_THREADS = 128, 512


def few_pixels_tiling(group_size: int, pixels: int, channels_last: bool) -> Tiling | None:
    """Returns a tiling whose rows are groups, and whose vectors are whole channels; or None if the image is too large.

    It depends on nothing but the arguments, since it fixes the order of summation.
    """
    if pixels > MOST_PIXELS and (channels_last or pixels > MOST_ODD_PIXELS or pixels % 8 == 0):
        return None
    pixels, usual = int(pixels), USUAL_CHANNELS_LAST_ELEMENTS if channels_last else USUAL_ELEMENTS
    counts = range(1, min(MOST_CHANNELS, max(1, usual // pixels)) + 1)
    channels = max(
        (each for each in counts if group_size % each == 0),
        key=lambda each: (channels_last and each % 2 == 0, each),  # Two 16-bit channels make a word.
    )
    split = RowSplit(channels * pixels, group_size // channels, 1)
    tiling = Tiling(**vars(split), block_rows=whole_warps(split, THREADS // split.threads_per_row))
    return tiling if tiling.threads <= MOST_THREADS // (1 if split.vector_size <= USUAL_ELEMENTS else 2) else None


def with_ring(tiling: Tiling, operands: Sequence[Operand]) -> Tiling:
    """Adds a ring of two stages. With five, 65536 x 64 took 1.41 against 1.13."""
    return replace(tiling, stages=2) if any(has_ring(each) and not each.written for each in operands) else tiling

"""Tilings for operands that go through a column-major tile, best first."""

from collections.abc import Iterator
from dataclasses import replace

from ..specs.rows import NormSpec
from ..specs.target import Target
from ..specs.tiling import WARP, Tiling, power_of_two
from .counts import row_bytes, streams

TILE_BYTES = 48 * 1024  # Twice that took 1.26 at width 768, against 1.15.
LOOKAHEAD_BYTES = {"forward": 8 * 2**20, "backward": 9 * 2**19}
FEWEST_TILE_ROWS = 16  # That many 16-bit values fill a sector.


def is_too_wide(width: int, element_bytes: int, target: Target) -> bool:
    """Tests whether column-major rows are too wide for a tile that is worth having."""
    return FEWEST_TILE_ROWS * width * element_bytes > 0.6 * target.shared_memory


def column_major_tilings(spec: NormSpec, plain: Tiling) -> Iterator[Tiling]:
    """Yields the tilings for column-major operands, the best first.

    A tile of 64 rows makes whole cache lines. Wider rows get 32, or as many as fit.
    """
    if plain.cluster > 1 or plain.column_tiles > 1:
        return
    forward, narrow = spec.kernel == "forward", spec.width < 256
    is_busy = forward and spec.costly_steps and streams(spec) == 1  # More streams would spill in its few registers.
    block_rows = max(WARP // plain.lanes, power_of_two((128 if narrow else 256) // plain.threads_per_row + 1) // 2)
    tiling = Tiling(
        plain.vector_size, plain.threads_per_row, plain.vectors, block_rows=block_rows, early_parameters=True
    )
    if forward and not narrow:
        # Few warps fit beside such a tile, so each needs more in flight. With the lookahead, 1.40 -> 1.15 at width 768.
        paired = plain.vectors < 4 and streams(spec) == 1
        blocks = max(1, 512 // tiling.threads)
        tiling = replace(tiling, rows_per_thread=1 + paired, patches=3, blocks_per_sm=blocks, early_parameters=False)
    elif is_busy:  # Each tile gets more warps: 1.37 -> 1.20 with SiLU at width 192.
        tiling = replace(tiling, block_rows=2 * block_rows, blocks_per_sm=3 if plain.vectors > 2 else 4)
    # A backward that has an SM to itself gains from the tallest tile: 1.27 -> 1.24 at width 384.
    most_bytes = 2 * TILE_BYTES if not forward and not narrow else TILE_BYTES
    tallest = 128 if is_busy and 256 * row_bytes(spec) <= TILE_BYTES else 64
    for rows in (tallest, 32, 16, 8) if 64 * row_bytes(spec) <= most_bytes else (32, 16, 8):
        tiled = replace(tiling, passes=max(1, rows // (tiling.block_rows * tiling.rows_per_thread)))
        ahead = 0 if spec.segment_axes else LOOKAHEAD_BYTES[spec.kernel] // (row_bytes(spec) * tiled.tile_rows)
        if not forward:  # Copying the next tile ahead took 1.24 -> 1.12 at width 96, and 1.64 -> 1.27 at width 384.
            yield replace(tiled, next_tile=True)
        yield replace(tiled, prefetched_tiles=ahead * forward, lookahead=ahead)

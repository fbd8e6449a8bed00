"""Tilings for operands that go through a column-major tile, best first."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from ..specs.rows import NormSpec, Role
from ..specs.target import Target
from ..specs.tiling import WARP, BackwardTiling, ForwardTiling, RowSplit, Tiling, power_of_two
from .counts import accumulators, column_sums, full_size_count, is_16_bit, row_bytes

TILE_BYTES = 48 * 1024  # Twice that took 1.26 at width 768, against 1.15.
LOOKAHEAD_BYTES = {"forward": 8 * 2**20, "backward": 9 * 2**19}
FEWEST_TILE_ROWS = 16  # That many 16-bit values fill a sector.
NARROW = 256  # Rows of fewer elements get small blocks.
Kind = TypeVar("Kind", bound=Tiling)


def is_too_wide(width: int, element_bytes: int, target: Target) -> bool:
    """Tests whether column-major rows are too wide for a tile that is worth having."""
    return FEWEST_TILE_ROWS * width * element_bytes > 0.6 * target.shared_memory


def column_major_tilings(spec: NormSpec, target: Target, plain: RowSplit) -> Iterator[Tiling]:
    """Yields the tilings for column-major operands, the best first."""
    if plain.cluster == 1 and plain.column_tiles == 1:
        threads = 128 if spec.width < NARROW else 256
        block_rows = max(WARP // plain.lanes, power_of_two(threads // plain.threads_per_row + 1) // 2)
        split = plain.vector_size, plain.threads_per_row, plain.vectors
        if spec.kernel == "forward":
            yield from forward_tiles(spec, ForwardTiling(*split, block_rows=block_rows, early_parameters=True))
        else:
            yield from backward_tiles(
                spec, target, BackwardTiling(*split, block_rows=block_rows, early_parameters=True)
            )


def with_heights(spec: NormSpec, tiling: Kind, tallest: int, most_bytes: int) -> Iterator[Kind]:
    """Yields ever lower tiles. One of 64 rows makes whole cache lines. Wider rows get 32, or as many as fit."""
    for rows in (tallest, 32, 16, 8) if 64 * row_bytes(spec) <= most_bytes else (32, 16, 8):
        tiled = replace(tiling, passes=max(1, rows // (tiling.block_rows * tiling.rows_per_thread)))
        ahead = 0 if spec.segment_axes else LOOKAHEAD_BYTES[spec.kernel] // (row_bytes(spec) * tiled.tile_rows)
        yield replace(tiled, lookahead=ahead)


def forward_tiles(spec: NormSpec, tiling: ForwardTiling) -> Iterator[ForwardTiling]:
    has_one_input = full_size_count(spec) == 1
    is_busy = spec.costly_steps and has_one_input  # More inputs would spill in its few registers.
    if spec.width >= NARROW:
        # Few warps fit beside such a tile, so each needs more in flight. With the lookahead, 1.40 -> 1.15 at width 768.
        held, blocks = 2 if tiling.vectors < 4 and has_one_input else 1, max(1, 512 // tiling.threads)
        tiling = replace(tiling, rows_per_thread=held, patches=3, blocks_per_sm=blocks, early_parameters=False)
    elif is_busy:  # Each tile gets more warps: 1.37 -> 1.20 with SiLU at width 192.
        tiling = replace(tiling, block_rows=2 * tiling.block_rows, blocks_per_sm=3 if tiling.vectors > 2 else 4)
    for each in with_heights(spec, tiling, 128 if is_busy and 256 * row_bytes(spec) <= TILE_BYTES else 64, TILE_BYTES):
        yield replace(each, prefetched_tiles=each.lookahead)


def backward_tiles(spec: NormSpec, target: Target, tiling: BackwardTiling) -> Iterator[BackwardTiling]:
    has_narrow_loads = any(each.run * each.itemsize < 4 for each in spec.having(Role.FULL_SIZE))
    is_light = full_size_count(spec) == 2 and max(accumulators(spec), column_sums(spec), spec.costly_steps) <= 1
    if has_narrow_loads and is_light and is_16_bit(spec) and tiling.block_rows >= 32 and target.is_tuned:
        # Those cannot be copied ahead, so more blocks must hide them: 1.55 -> 1.27 for a padded gradient on an H100.
        yield replace(tiling, next_tile=True, blocks_per_sm=512 // tiling.threads)
    # A backward that has an SM to itself gains from the tallest tile: 1.27 -> 1.24 at width 384.
    for each in with_heights(spec, tiling, 64, TILE_BYTES if spec.width < NARROW else 2 * TILE_BYTES):
        # Copying the next tile ahead took 1.24 -> 1.12 at width 96, and 1.64 -> 1.27 at width 384.
        yield replace(each, next_tile=True, lookahead=0)
        yield each

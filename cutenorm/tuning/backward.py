"""Tilings of the backward kernel, best first: one persistent block on each SM, with about 64 KB in its ring."""

from collections.abc import Iterator
from dataclasses import replace

from ..formula.analysis import pairings
from ..specs.rows import NormSpec
from ..specs.target import Target
from ..specs.tiling import WARP, BackwardTiling, RowSplit, ceil_div, shared_memory_bound, vector_size_of
from .counts import accumulators, column_sums, full_size_count, is_16_bit, is_crowded, is_long, row_bytes
from .row_split import best_split, cluster_split, rotated_split, row_split, whole_warps

KIB = 1024


def has_short_segments(segments: int, rows: int, width: int) -> bool:
    return bool(segments >= 1024 and rows <= 16 * KIB // width)


def is_heavy(spec: NormSpec) -> bool:
    """Tests whether a backward needs many registers, and many instructions for each byte."""
    return column_sums(spec) > 1 or is_crowded(spec)


def rotates_two_wide_rows(spec: NormSpec, split: RowSplit) -> bool:
    """Tests for Q and K normalised across heads, all in 16 bits. Two tokens then just fit in an SM's registers."""
    is_plain = bool(pairings(spec.formula)) and not is_crowded(spec) and column_sums(spec) == accumulators(spec) == 2
    fills_half = full_size_count(spec) == 4 and (split.threads_per_row, split.vectors) == (256, 2)
    return is_plain and is_16_bit(spec) and fills_half


def holds_two_rows(spec: NormSpec, tiling: BackwardTiling) -> bool:
    """Tests whether a thread with four sums has registers for a second row: 1.50 -> 1.38 for two modulations."""
    is_light = full_size_count(spec) == 2 and len(spec.rounds) == 1 and not spec.costly_steps and not is_long(spec)
    fits = tiling.threads <= 192 and tiling.vectors <= 2 and tiling.tile_columns == spec.width
    return is_light and fits and accumulators(spec) == 4 and is_16_bit(spec)


def most_threads(spec: NormSpec, vectors: int) -> int:
    """Returns the most threads that a block can have before its kernel spills. Kernels that spilled took 1.2 to 2.0.

    Rows of odd width need many warps to hide their instructions: 4097 took 1.79 with 192 threads, and 1.33 with 384.
    """
    if spec.width % vector_size_of(spec.row_dtype) and vectors <= 3 and not is_crowded(spec):
        return 640 if vectors < 3 else 384 if is_heavy(spec) else 512
    return 256 if vectors > 2 else 384 if is_heavy(spec) else 512


def wide_shapes(spec: NormSpec, target: Target) -> list[tuple[int, int]]:
    """Returns the (threads, vectors) that a block of a wide row may have. A row that fits in none is read twice."""
    if is_crowded(spec):
        return [(512, 2), (512, 4)] if target.is_tuned else [(256, 2), (256, 3)]
    is_light = full_size_count(spec) < 3 and not is_heavy(spec)
    return [(256, 4), (512, 4)] if target.is_tuned or is_light else [(256, 4)]


def odd_width_split(spec: NormSpec, target: Target, size: int) -> RowSplit | None:
    """Returns the split of an odd width of which most fit in a block.

    A warp's edges cost as much as a vector, so three vectors win a tie.
    """
    if is_heavy(spec) and not is_crowded(spec) and 3 * WARP * size < spec.width <= 4 * WARP * size:
        return row_split(spec.width, size, 4)  # One warp needs no barrier: LayerNorm at width 1001, 1.33 -> 1.21.
    fewest = cluster_split(spec.width, size, target, [(most_threads(spec, 3), 3)])
    if fewest.column_tiles > 1:
        return None
    splits = [fewest, row_split(spec.width, size, 2, fewest.cluster)]
    return max(splits, key=lambda each: most_threads(spec, each.vectors) // each.threads_per_row)


def backward_split(spec: NormSpec, target: Target) -> tuple[RowSplit, int]:
    """Returns the split of a row, and how many rows a thread holds at once."""
    width, size = spec.width, vector_size_of(spec.row_dtype)
    if spec.table_run > 1 and width <= WARP * size:
        return row_split(width, size, 1), spec.table_run if target.is_tuned or full_size_count(spec) < 3 else 2
    if pairings(spec.formula):
        return rotated_split(spec) or best_split(spec, range(1, 4), idle_cost=1.0), 1
    if width % size and width > 64 * size and (odd := odd_width_split(spec, target, size)):
        return odd, 1
    wide = cluster_split(width, size, target, wide_shapes(spec, target))
    if is_crowded(spec):  # It spills with four vectors.
        is_wide = width > (1024 if target.is_tuned else 512) * size
        split = wide if is_wide else best_split(spec, range(1, 4), idle_cost=1.0)
        if target.is_tuned and len(spec.rounds) > 1 and split.vectors == 2 and 128 < split.threads_per_row <= 192:
            # Two such rows in a block spill. A sandwich at 2560 took 1.05 so, 1.24 with late parameters, and 1.04 thus.
            return row_split(width, size, 1), 2
        return split, 1
    if width <= 768 * size:
        return best_split(spec, range(1, 4), idle_cost=1.0), 1
    paired = row_split(width, size, 3, wide.cluster)
    # Two rows share each reduction round within a large cluster: LayerNorm at width 18432, 1.20 -> 1.06.
    return (paired, 2) if wide.cluster > 2 and paired.threads_per_row <= 256 else (wide, 1)


def backward_tilings(spec: NormSpec, target: Target, short_segments: bool) -> Iterator[BackwardTiling]:
    split, held = backward_split(spec, target)
    tiling = BackwardTiling(**vars(split), rows_per_thread=held)
    if short_segments:  # A block ends before a ring would fill, so many small ones hide each other's waits.
        yield replace(tiling, block_rows=whole_warps(tiling, 1))
    if spec.table_run > 1 and tiling.vectors == 1:
        # Rows that share their tables are one step's work. Q and K took 1.15 so, and up to 1.67 a row at a time.
        block_rows = whole_warps(
            tiling, (512 if full_size_count(spec) < 3 and target.is_tuned else 256) // tiling.threads_per_row
        )
        tiling = replace(tiling, block_rows=block_rows, blocks_per_sm=1, early_parameters=True, prefetched_tiles=1)
        yield from (replace(tiling, stages=stages) for stages in range(6 - min(4, tiling.rows_per_thread), 1, -1))
    elif tiling.column_tiles == 1:
        if spec.width % tiling.vector_size and (tiling.warps > 1 or tiling.vectors > 3) and tiling.cluster == 1:
            # Rows in blocks of their own share no barrier: 1.34 -> 1.18 at width 3001, and 1.30 -> 1.13 at 4097.
            blocks = most_threads(spec, tiling.vectors) // tiling.threads_per_row
            own = replace(tiling, stages=2, blocks_per_sm=blocks, early_parameters=True, prefetched_tiles=1)
            if blocks > 1 and blocks * shared_memory_bound(spec, own) < target.shared_memory - blocks * KIB:
                yield own
        bytes_per_row = row_bytes(spec) * tiling.rows_per_thread // tiling.cluster
        # Larger tiles only lengthen the first and last steps: 32 KB took 1.015 at width 3840, and 16 KB 0.997.
        most_bytes = 32 * KIB if tiling.threads_per_row < WARP and not is_heavy(spec) else 26 * KIB
        most_bytes = 56 * KIB if spec.width % tiling.vector_size else most_bytes
        # Eight warps hide a long formula's instructions: a gated adaLN took 1.17 with six, and 1.12 with twelve.
        least_rows = ceil_div(256, tiling.threads_per_row) * (is_crowded(spec) or is_long(spec))
        spares_registers = is_crowded(spec) and not target.is_tuned
        threads = 256 if spares_registers else most_threads(spec, tiling.vectors)
        most_rows = min(max(most_bytes // bytes_per_row, least_rows), threads // tiling.threads_per_row)
        block_rows = whole_warps(tiling, most_rows if tiling.cluster == 1 else 1)
        if is_two_rows := target.is_tuned and rotates_two_wide_rows(spec, tiling):
            block_rows = 2
        early = (tiling.vectors < 4 or tiling.threads_per_row <= 256) and not spares_registers
        tiling = replace(tiling, block_rows=block_rows, blocks_per_sm=1, early_parameters=early, prefetched_tiles=1)
        if (is_two_rows or accumulators(spec) > 3) and block_rows == 2 and tiling.warps > 1:
            # The rows then share no barrier: 1.28 -> 1.14 for Q and K across heads.
            apart = replace(tiling, block_rows=1, blocks_per_sm=2, stages=3)
            if target.is_tuned and holds_two_rows(spec, apart):
                apart = replace(apart, rows_per_thread=2)
            if 2 * shared_memory_bound(spec, apart) < target.shared_memory - 2 * KIB:
                yield apart
        # At width 5120, two stages (40 KB) took 1.14, three 1.03 and four 1.02.
        for stages in range(max(3, min(6, ceil_div(64 * KIB, block_rows * bytes_per_row))), 1, -1):
            yield replace(tiling, stages=stages)
    elif not target.is_tuned:  # With no bound on its blocks, the compiler may spill to make room for a second one.
        tiling = replace(tiling, blocks_per_sm=1)
    yield tiling

"""Backward tilings, best first: one block on each SM, with about 64 KB in its ring."""

from collections.abc import Iterator
from dataclasses import replace

from ..spec import NormSpec, Target
from ..tiling import WARP, Tiling, ceil_div, chunk_elements
from .teams import best_team, row_bytes, team, whole_warps, wide_team

KIB = 1024


def is_heavy(spec: NormSpec) -> bool:
    """In registers, and in instructions for each byte."""
    return spec.formula.center or spec.has("gate")


def most_threads(spec: NormSpec, chunks: int) -> int:
    """In a block, before its kernel spills, which took 1.2 to 2.0.

    Rows of odd width need many warps to hide their instructions: 4097 took 1.79 with 192 threads, and 1.33 with 384.
    """
    if spec.width % chunk_elements(spec.row_dtype) and chunks <= 3 and not spec.has("gate"):
        return 640 if chunks < 3 else 384 if spec.formula.center else 512
    return 256 if chunks > 2 else 384 if is_heavy(spec) else 512


def odd_width_team(spec: NormSpec, target: Target, chunk: int) -> Tiling | None:
    """The one of which most fit in a block. A warp's edges cost as much as a chunk, so three win a tie."""
    fewest = wide_team(spec.width, chunk, target, [(most_threads(spec, 3), 3)])
    if fewest.rounds > 1:
        return None
    teams = [fewest, team(spec.width, chunk, 2, fewest.cluster)]
    return max(teams, key=lambda each: most_threads(spec, each.chunks) // each.threads_per_row)


def backward_team(spec: NormSpec, target: Target) -> Tiling:
    width, chunk = spec.width, chunk_elements(spec.row_dtype)
    if width % chunk and width > 64 * chunk and (odd := odd_width_team(spec, target, chunk)):
        return odd
    if spec.has("gate"):  # it spills with four chunks
        wide = wide_team(width, chunk, target, [(512, 2), (512, 4)])
        return wide if width > 1024 * chunk else best_team(spec, range(1, 4), idle_cost=1.0)
    if width <= 768 * chunk:
        return best_team(spec, range(1, 4), idle_cost=1.0)
    wide = wide_team(width, chunk, target, [(256, 4), (512, 4)])
    paired = replace(team(width, chunk, 3, wide.cluster), rows_per_thread=2)
    # Two rows share each exchange within a large cluster: LayerNorm at width 18432, 1.20 -> 1.06.
    return paired if wide.cluster > 2 and paired.threads_per_row <= 256 else wide


def backward_tilings(spec: NormSpec, target: Target) -> Iterator[Tiling]:
    tiling = backward_team(spec, target)
    if tiling.rounds == 1:
        team_bytes = row_bytes(spec) * tiling.rows_per_thread // tiling.cluster
        # Larger tiles only lengthen the first and last steps: 32 KB took 1.015 at width 3840, and 16 KB 0.997.
        most_bytes = 32 * KIB if tiling.threads_per_row < WARP and not is_heavy(spec) else 26 * KIB
        most_bytes = 56 * KIB if spec.width % tiling.chunk else most_bytes
        most_groups = min(most_bytes // team_bytes, most_threads(spec, tiling.chunks) // tiling.threads_per_row)
        groups = whole_warps(tiling, most_groups if tiling.cluster == 1 else 1)
        early = tiling.chunks < 4 or tiling.threads_per_row <= 256
        tiling = replace(tiling, groups=groups, blocks_per_sm=1, early_parameters=early, prefetched_tiles=1)
        # At width 5120, two stages (40 KB) took 1.14, three 1.03 and four 1.02.
        for stages in range(max(3, min(6, ceil_div(64 * KIB, groups * team_bytes))), 1, -1):
            yield replace(tiling, stages=stages)
    yield tiling

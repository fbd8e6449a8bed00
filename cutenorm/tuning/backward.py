"""Backward tilings, best first: one block on each SM, with 48 to 64 KB in its ring.

More in flight is slower. At width 4096, a ring of 32 KB took 1.17, 48 KB 1.03, 64 KB 1.06, and 128 KB 1.17.
"""

from collections.abc import Iterator
from dataclasses import replace

from ..spec import NormSpec, Target
from ..tiling import WARP, Tiling, chunk_elements
from .teams import best_team, row_bytes, team, whole_warps, wide_team

KIB = 1024


def is_heavy(spec: NormSpec) -> bool:
    """In registers, and in instructions for each byte."""
    return spec.formula.center or spec.has("gate")


def backward_team(spec: NormSpec, target: Target) -> Tiling:
    width, chunk = spec.width, chunk_elements(spec.row_dtype)
    if width > 1024 * chunk:
        return wide_team(width, chunk, target, [(512, 2), (512, 4)])
    if width > 768 * chunk and width % chunk == 0 and not is_heavy(spec):
        return team(width, chunk, 4)  # 1.04 at width 8192, where twice the threads took 1.06
    return best_team(spec, range(1, 4), idle_cost=1.0)


def backward_tilings(spec: NormSpec, target: Target) -> Iterator[Tiling]:
    tiling, heavy = backward_team(spec, target), is_heavy(spec)
    if tiling.rounds == 1:
        block_row_bytes = row_bytes(spec) // tiling.cluster
        most_threads = 256 if tiling.chunks > 2 else 384 if heavy else 512  # kernels that spilled took 1.2 to 2.0
        most_bytes = 32 * KIB if tiling.threads_per_row < WARP and not heavy else 26 * KIB
        most_groups = min(most_bytes // block_row_bytes, most_threads // tiling.threads_per_row)
        groups = whole_warps(tiling, most_groups if tiling.cluster == 1 else 1)
        early = tiling.chunks < 4 or tiling.threads_per_row <= 256
        tiling = replace(tiling, groups=groups, blocks_per_sm=1, early_parameters=early, prefetched_tiles=2)

        # A slower step wants more ahead of it: in a cluster at width 10240, 40 KB took 1.18 and 60 KB 1.04.
        tile_bytes, ring_bytes = groups * block_row_bytes, (63 if heavy or tiling.cluster > 1 else 58) * KIB
        # Where even two stages are too many, half of a tile waits: 1.08 -> 1.05 at width 8192.
        staggered = tile_bytes > 30 * KIB and tiling.cluster == 1 and not (spec.formula.center and tiling.chunk == 8)
        yield replace(tiling, stages=2 if staggered else max(2, min(6, ring_bytes // tile_bytes)), staggered=staggered)
    yield tiling

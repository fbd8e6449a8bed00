"""Forward tilings, best first."""

from collections.abc import Iterator
from dataclasses import replace

from ..spec import Access, NormSpec, Target
from ..tiling import Tiling, chunk_elements
from .teams import best_team, row_bytes, team, whole_warps, wide_team

FEW_ELEMENTS = 2**19  # up to here a launch is one wave of blocks, and only its latency counts
# Asking for rows this far ahead keeps DRAM's reads in order: 1.04 -> 0.99 at width 4096. 10 MB ahead is slower again.
LOOKAHEAD_BYTES = 4 * 2**20
REGISTERS = 2**16  # of an SM


def forward_team(spec: NormSpec, target: Target) -> Tiling:
    width, chunk = spec.width, chunk_elements(spec.row_dtype)
    if width % chunk and 256 * chunk < width <= 2048 * chunk:  # a warp's edges cost more than its vectors
        return best_team(spec, range(3, 7), idle_cost=1.0)
    if width <= 1024 * chunk:  # two chunks a thread took 0.99 at width 4096, and four 1.00; with an add, 1.01 and 1.02
        return best_team(spec, range(1, 5), idle_cost=1.0 if spec.formula.center else 0.3)
    # Width 32768 took 0.99 as four blocks of 256 threads, and 1.03 as one of 1024.
    wide = wide_team(width, chunk, target, [(256, 4), (512, 8)] if target.clusters else [(1024, 4)])
    tighter = team(width, chunk, 3, wide.cluster)  # LayerNorm at width 18432: 1.21 with idle lanes, 1.05 without
    better = wide.rounds == 1 and tighter.threads_per_row <= 352 and tighter.columns_per_round < wide.columns_per_round
    return tighter if better else wide


def parameter_registers(spec: NormSpec, tiling: Tiling) -> int:
    vectors = [each for each in spec.operands if each.is_parameter and each.access is Access.VECTOR]
    return tiling.chunks * tiling.chunk * sum(each.itemsize for each in vectors) // 4


def for_few_rows(spec: NormSpec, tiling: Tiling) -> Tiling:
    """At 16 x 7168: 1.90 with late parameters, 1.12 with early ones, and 0.81 with everything prefetched."""
    early = parameter_registers(spec, tiling) + 12 * tiling.chunks + 24 <= REGISTERS // max(tiling.threads_per_row, 256)
    groups = whole_warps(tiling, 1)
    return replace(tiling, groups=groups, early_parameters=early, blocks_per_sm=1, prefetched_tiles=FEW_ELEMENTS)


def for_many_rows(spec: NormSpec, tiling: Tiling) -> Tiling:
    early = parameter_registers(spec, tiling) <= 32 and tiling.threads_per_row <= 512
    if spec.width % tiling.chunk:
        # Shifted rows already wait in shared memory. Left to itself, the compiler spills to reach 40 registers.
        return replace(tiling, blocks_per_sm=max(1, (1152 if tiling.chunks < 4 else 768) // tiling.threads))
    if tiling.chunks > 6:  # staging frees the registers for a second block on each SM: 1.39 -> 1.06 at width 262144
        return replace(tiling, stages=1, early_parameters=early, blocks_per_sm=2)
    if not spec.formula.center:  # FP8 output: 1.01 from registers, 0.98 staged
        return replace(tiling, stages=int(spec.has("q")), early_parameters=early)
    if tiling.chunks == 1 or any(map(spec.has, ("residual", "gate", "q"))):
        return tiling
    # Two rows share each load of the weight and bias: 1.04 -> 1.00 at 16384 x 4096, and 1.24 -> 1.01 at 1024 rows.
    exact = tiling.columns_per_round == spec.width
    if (early and exact) or tiling.cluster > 1:
        return replace(tiling, rows_per_thread=2, stages=1, early_parameters=early)
    if tiling.chunks < 4:  # at 4096 x 768, 1.28 with late parameters and 1.03 with early ones
        return replace(tiling, rows_per_thread=2, early_parameters=exact and tiling.threads <= 256)
    return tiling


def with_prefetch(spec: NormSpec, tiling: Tiling) -> Tiling:
    """Looking ahead costs 3% where reads outnumber writes (a gate, FP8 output), and 3% on the widest rows."""
    tiles = max(1, LOOKAHEAD_BYTES // (row_bytes(spec) * tiling.tile_rows))
    ahead = row_bytes(spec) <= row_bytes(spec, written=True) and tiling.chunks <= 6
    return replace(tiling, prefetched_tiles=tiles * (2 if spec.has("residual") else 1), lookahead=tiles * ahead)


def forward_tilings(spec: NormSpec, target: Target, few_rows: bool) -> Iterator[Tiling]:
    tiling = forward_team(spec, target)
    if tiling.rounds > 1:
        yield tiling
    elif few_rows and tiling.chunks <= 6:
        yield for_few_rows(spec, tiling)
    else:
        tiling = replace(tiling, groups=whole_warps(tiling, 128 // tiling.threads_per_row))
        yield with_prefetch(spec, for_many_rows(spec, replace(tiling, rows_per_thread=1 + (tiling.chunks == 1))))
        yield with_prefetch(spec, tiling)

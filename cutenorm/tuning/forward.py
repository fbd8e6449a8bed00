"""Tilings of the forward kernel, whose blocks take one tile each; best first."""

from collections.abc import Iterator
from dataclasses import replace

from ..formula.analysis import pairings, widest_block
from ..formula.dtypes import ITEMSIZE, QUANT_BLOCK
from ..formula.graph import Broadcast
from ..specs.rows import Access, NormSpec, Role
from ..specs.target import Target
from ..specs.tiling import ForwardTiling, RowSplit, vector_size_of
from .counts import full_size_count, is_packed, row_bytes, takes_moments, updates_a_residual, writes_bytes
from .row_split import best_split, cluster_split, rotated_split, row_split, whole_warps

FEW_ELEMENTS = 2**19  # Up to here a launch is one wave of blocks, and only its latency counts.
# Asking for rows this far ahead keeps DRAM's reads in order: 1.03 -> 1.00 with an add at width 4096. On an H100, lines
# that are asked for further ahead are evicted before their use: 4 MiB took 1.02, and 8 MiB 1.15.
LOOKAHEAD_BYTES = 5 * 2**19
# While the previous kernel runs. At 1024 x 4096, 4 MiB took 0.84 and 6 MiB 0.86; with an add on an H100, 0.92 and 0.90.
PREFETCHED_BYTES, PREFETCHED_BYTES_WITH_ADD = 4 * 2**20, 6 * 2**20
REGISTERS = 2**16  # An SM has this many.


def takes_long_runs(spec: NormSpec, target: Target) -> bool:
    """Tests whether each thread should hold many vectors.

    FP4 in software is near the issue limit. Swizzled, four vectors took 1.16 to 1.20, and eight 1.07 to 1.12.

    That needs registers for all the parameters: with a late weight, eight took 1.33.
    """
    parameter_bytes = sum(
        ITEMSIZE[str(each.dtype)] for each in spec.formula.operands if each.broadcast is Broadcast.COLUMN
    )
    fits = (
        full_size_count(spec) == 1
        and parameter_bytes <= 2
        and 512 <= spec.width // vector_size_of(spec.row_dtype) <= 2048
    )
    return is_packed(spec) and fits and not target.fp4_convert


def forward_split(spec: NormSpec, target: Target) -> RowSplit:
    width, size = spec.width, vector_size_of(spec.row_dtype)
    if pairings(spec.formula) and (rotated := rotated_split(spec)):
        return rotated
    if width % size and 256 * size < width <= 2048 * size:  # A warp's edges cost more than its vectors.
        return best_split(spec, range(3, 7), idle_cost=1.0)
    if takes_long_runs(spec, target):
        return best_split(spec, range(7, 9), idle_cost=1.0)
    if (is_packed(spec) or 1 < widest_block(spec.formula) < QUANT_BLOCK) and 128 * size <= width <= 2048 * size:
        # MXFP8 at width 7168: two vectors took 1.13, and four 0.97.
        return best_split(spec, range(3, 5), idle_cost=1.0)
    if width <= 1024 * size:  # Two vectors a thread took 0.99 at width 4096, and four 1.00; with an add, 1.01 and 1.02.
        return best_split(spec, range(1, 5), idle_cost=1.0 if takes_moments(spec) else 0.3)
    # Width 32768 took 0.99 as four blocks of 256 threads, and 1.03 as one of 1024.
    wide = cluster_split(width, size, target, [(256, 4), (512, 8)] if target.clusters else [(1024, 4)])
    tighter = row_split(width, size, 3, wide.cluster)  # LayerNorm at width 18432: 1.21 with idle lanes, 1.05 without.
    better = wide.column_tiles == 1 and tighter.threads_per_row <= 352 and tighter.tile_columns < wide.tile_columns
    return tighter if better else wide


def parameter_registers(spec: NormSpec, tiling: ForwardTiling) -> int:
    vectors = [each for each in spec.having(Role.PARAMETER) if each.access is Access.VECTOR]
    return tiling.vectors * tiling.vector_size * sum(each.itemsize for each in vectors) // 4


def for_few_rows(spec: NormSpec, tiling: ForwardTiling) -> ForwardTiling:
    """Adapts a tiling to a launch of one wave.

    At 16 x 7168: 1.90 with late parameters, 1.12 with early ones, and 0.81 with everything prefetched.
    """
    early = parameter_registers(spec, tiling) + 12 * tiling.vectors + 24 <= REGISTERS // max(
        tiling.threads_per_row, 256
    )
    block_rows = whole_warps(tiling, 128 // tiling.threads_per_row if pairings(spec.formula) else 1)  # 0.80 -> 0.66
    return replace(
        tiling, block_rows=block_rows, early_parameters=early, blocks_per_sm=1, prefetched_tiles=FEW_ELEMENTS
    )


def with_few_blocks(spec: NormSpec, tiling: ForwardTiling) -> ForwardTiling | None:
    """Limits the blocks on an SM, for a fused add.

    With 64 KB of rows on an SM at a time, 1024 x 4096 took 0.94; with as many as fit, 1.06.
    """
    blocks = min(64 * 1024 * tiling.cluster // (row_bytes(spec) * tiling.tile_rows), 1536 // tiling.threads)
    if blocks < 2 or tiling.vectors > 4:
        return None
    row_registers = 12 * tiling.vectors * tiling.rows_per_thread
    early = parameter_registers(spec, tiling) + row_registers + 16 <= REGISTERS // (blocks * tiling.threads)
    return replace(tiling, early_parameters=early, blocks_per_sm=blocks, few_blocks=tiling.cluster == 1)


def for_many_rows(spec: NormSpec, target: Target, tiling: ForwardTiling) -> ForwardTiling:
    early = parameter_registers(spec, tiling) <= 32 and tiling.threads_per_row <= 512
    if not spec.formula.operands:  # It fills a border. On an H100, a padded norm took 1.08 with one row, and 1.02 so.
        return replace(tiling, rows_per_thread=2)
    if spec.having(Role.TABLE) and spec.width % tiling.vector_size == 0:
        held = max(1, min(spec.table_run, 4 // (tiling.vectors * max(1, full_size_count(spec)))))
        return replace(tiling, rows_per_thread=held, stages=1, early_parameters=early)
    if spec.width % tiling.vector_size:
        if takes_moments(spec) and full_size_count(spec) == 1 and not spec.costly_steps and tiling.vectors <= 4:
            # Two rows share each parameter's load: 1.34 -> 1.20 at width 3001, and 1.35 -> 1.21 at 5001.
            blocks = max(2, 512 // tiling.threads) if tiling.vectors == 4 and tiling.threads <= 384 else 0
            if tiling.vectors < 4 or blocks:
                return replace(tiling, rows_per_thread=2, blocks_per_sm=blocks)
        # Shifted rows already wait in shared memory. Left to itself, the compiler spills to reach 40 registers.
        return replace(tiling, blocks_per_sm=max(1, (1152 if tiling.vectors < 4 else 768) // tiling.threads))
    if takes_long_runs(spec, target):
        return replace(tiling, block_rows=whole_warps(tiling, 1), stages=1, early_parameters=early)
    if tiling.vectors > 6:  # Staging frees the registers for a second block on each SM: 1.39 -> 1.06 at width 262144.
        return replace(tiling, stages=1, early_parameters=early, blocks_per_sm=2)
    if target.throttled and updates_a_residual(spec) and not writes_bytes(spec):  # noqa: SIM102
        if few := with_few_blocks(spec, tiling):
            return few
    if not takes_moments(spec):  # From registers, the weight is loaded late: 1.09 at 512 x 4096, against 0.82 staged.
        return replace(tiling, stages=int(not spec.costly_steps), early_parameters=early)
    if tiling.vectors == 1 or full_size_count(spec) > 1 or spec.costly_steps or writes_bytes(spec):
        return tiling
    # Two rows share each load of the weight and bias: 1.04 -> 1.00 at 16384 x 4096, and 1.24 -> 1.01 at 1024 rows.
    exact = tiling.tile_columns == spec.width
    if (early and exact) or tiling.cluster > 1:
        staged = tiling.cluster > 1 or spec.row_dtype != "float32"  # fp32 took 1.00 staged, and 0.99 from registers.
        return replace(tiling, rows_per_thread=2, stages=int(staged), early_parameters=early)
    if tiling.vectors < 4:  # At 4096 x 768, 1.28 with late parameters and 1.03 with early ones.
        early = exact and tiling.threads <= 256
        # With no bound, the compiler loads them late after all, to save registers for a fifth block. That cost 7%.
        blocks = 512 // tiling.threads if early and parameter_registers(spec, tiling) <= 48 else tiling.blocks_per_sm
        return replace(tiling, rows_per_thread=2, early_parameters=early, blocks_per_sm=blocks)
    return tiling


def with_prefetch(spec: NormSpec, tiling: ForwardTiling) -> ForwardTiling:
    """Adds the prefetches into the L2 cache.

    Looking ahead costs 3% where reads outnumber writes (a gate, FP8 output), and 3% on the widest rows.
    """
    tile = row_bytes(spec) * tiling.tile_rows
    ahead = row_bytes(spec) <= row_bytes(spec, written=True) and tiling.vectors <= 6
    prefetched = PREFETCHED_BYTES_WITH_ADD if updates_a_residual(spec) else PREFETCHED_BYTES
    return replace(tiling, prefetched_tiles=max(1, prefetched // tile), lookahead=LOOKAHEAD_BYTES // tile * ahead)


def forward_tilings(spec: NormSpec, target: Target, few_rows: bool) -> Iterator[ForwardTiling]:
    tiling = ForwardTiling(**vars(forward_split(spec, target)))
    if tiling.column_tiles > 1:
        yield tiling
    elif few_rows and tiling.vectors <= 6:
        yield for_few_rows(spec, tiling)
    else:
        tiling = replace(tiling, block_rows=whole_warps(tiling, 128 // tiling.threads_per_row))
        if tiling.threads > 256 and not target.is_tuned:  # With no bound, the compiler may spill to fit another block.
            tiling = replace(tiling, blocks_per_sm=1)
        paired = replace(tiling, rows_per_thread=1 + (tiling.vectors == 1))
        yield with_prefetch(spec, for_many_rows(spec, target, paired))
        yield with_prefetch(spec, tiling)

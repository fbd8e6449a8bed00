"""The backward kernel: the forward's steps in a persistent loop, which can also sum outputs over rows.

blockIdx.x picks a segment (the rows that share their parameters), and blockIdx.y one of the splits that take turns at
its tiles. The next tiles are on their way through a cp.async ring while one is worked on.
"""

import cutlass
from cutlass import Constexpr, Int32, Int64, Numeric, const_expr, cute, range_constexpr

from ...formula.analysis import depth
from ...formula.definition import Output
from ...formula.graph import Node
from ...specs.tiling import Variant
from ..common.addresses import SharedMemory
from ..common.coordinates import BlockIndex, Row
from ..common.entry import follow_previous_kernel, named_arguments
from ..common.values import select
from .fragments import Fragments
from .row_sums import PartialSums
from .thread_block import ThreadBlock
from .timetable import Timetable


@cute.kernel
def cutenorm_backward(
    variant: Constexpr[Variant], shared: Constexpr[SharedMemory], values: tuple[Numeric, ...]
) -> None:
    loop_over_tiles(ThreadBlock(variant, named_arguments(variant, values), shared, BlockIndex.in_launch()))


@cute.jit
def loop_over_tiles(block: ThreadBlock) -> None:
    # Tile: this block takes tiles `split`, `split + splits`, ... of its segment.
    tiling, exchanges, outputs = block.tiling, block.spec.exchanges, block.spec.formula.outputs
    split, splits = block.index_type(block.index.y), block.index_type(block.index.height)
    tiles = (block.row_count + (tiling.tile_rows - 1)) // tiling.tile_rows
    ahead = tiling.stages - 1  # This many tiles are in flight while one is worked on.

    if const_expr(tiling.prefetched_tiles > 0):
        block.prefetch_rows(split)
        block.prefetch_parameters(split)
    follow_previous_kernel(block.target)
    timetable = Timetable(block)

    # Copy: fill the ring. The parameters are the same for all of the block's rows, so they may stay in registers.
    for first_stage in range_constexpr(max(ahead, 0)):
        block.start_copies(block.rows(split + first_stage * splits), block.columns(), first_stage)
        Fragments(block, block.rows(split + first_stage * splits)).prefetch_tables()
    block.start_tile(split)
    parameters = Fragments(block, [Row(block.segment)])
    if const_expr(tiling.early_parameters):
        parameters.request(block.parameters)
    sums = PartialSums(block, split)

    stage = Int32(0)
    first, end, step = split, tiles, splits
    if const_expr(block.spec.long_indices):  # The DSL takes a run-time step only in 32 bits.
        first, end, step = 0, Int32((tiles - split + splits - 1) // splits), 1
    for turn in cutlass.range(first, end, step, unroll=1):
        tile = split + Int64(turn) * splits if const_expr(block.spec.long_indices) else turn
        if const_expr(tiling.stages > 0):
            later = tile + ahead * splits
            timetable.wait_for(select(later < tiles, later, 0))
            block.start_copies(block.rows(later), block.columns(), select(stage == 0, Int32(ahead), stage - 1))
            Fragments(block, block.rows(later)).prefetch_tables()
            block.wait_for_copies(ahead)
        block.begin_tile(tile)
        # There is one pass, unless an operand is column-major.
        for pass_index in cutlass.range(tiling.passes, unroll=1):
            block.begin_pass()
            fragments = Fragments(block, block.rows(tile, pass_index), stage, parameters)
            if const_expr(tiling.column_tiles == 1):
                fragments.load()
            fragments.compute_row_scalars()

            # Reduce, evaluate, store. An output leaves as soon as it is known, which frees the registers of its terms.
            if const_expr(tiling.column_tiles == 1):
                emit(fragments, sums, [each for each in outputs if depth(each.node) == 0])
            for index in range_constexpr(len(exchanges)):
                fragments.reduce(exchanges[index])
                if const_expr(tiling.column_tiles == 1):
                    emit(fragments, sums, known_after(outputs, exchanges, index))
            if const_expr(tiling.column_tiles > 1):
                for column_tile in cutlass.range(tiling.column_tiles, unroll=1):
                    emit(fragments.in_column_tile(column_tile), sums, [o for o in outputs if o.extent == "element"])
                emit(fragments, sums, [each for each in outputs if each.extent != "element"])
        block.end_tile(tile)
        if const_expr(tiling.stages > 0):
            stage = select(stage == ahead, Int32(0), stage + 1)

    sums.write_out()


def known_after(outputs: tuple[Output, ...], exchanges: list[list[Node]], index: int) -> list[Output]:
    reached = depth(exchanges[index][0])
    is_last = index + 1 == len(exchanges) or depth(exchanges[index + 1][0]) > reached
    return [output for output in outputs if is_last and depth(output.node) == reached]


def emit(fragments: Fragments, sums: PartialSums, outputs: list[Output]) -> None:
    """Adds the outputs that are sums over rows to this block's share, and stores the others."""
    for k in fragments.vectors:
        for row in fragments.rows:
            for output in (each for each in outputs if each.extent == "element"):
                (sums.add if output.name in sums.totals else Fragments.store)(fragments, output, row, k)
    for output in (each for each in outputs if each.extent != "element"):
        if output.name in sums.totals:
            sums.add_scalars(fragments, output)
        else:
            fragments.store_scalars([output])

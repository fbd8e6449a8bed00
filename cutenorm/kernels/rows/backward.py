"""The backward kernel: the forward's steps in a persistent loop, which can also sum outputs over rows.

blockIdx.x picks a segment (the rows that share their parameters), and blockIdx.y one of the splits that take turns at
its tiles. The next tiles are on their way through a cp.async ring while one is worked on.
"""

from itertools import product

import cutlass
from cutlass import Constexpr, Int32, Int64, Numeric, const_expr, cute, range_constexpr

from ...formula.analysis import depth
from ...formula.definition import Output
from ...formula.graph import Node
from ...specs.tiling import Variant
from ..common.addresses import SharedMemory
from ..common.coordinates import BlockIndex, Row
from ..common.entry import named_arguments
from ..common.reduce import butterfly, merge_of
from ..common.values import Index, both, in_registers, select
from .fragments import Fragments
from .hooks import passes_over, start_column_major_tile, start_early
from .row_sums import PartialSums
from .thread_block import ThreadBlock
from .timetable import Timetable


@cute.kernel
def cutenorm_backward(
    variant: Constexpr[Variant], shared: Constexpr[SharedMemory], values: tuple[Numeric, ...]
) -> None:
    backward_body(ThreadBlock(variant, named_arguments(variant, values), shared, BlockIndex.in_launch()))


@cute.jit
def backward_body(block: ThreadBlock) -> None:
    # This block takes tiles `split`, `split + splits`, ... of its segment.
    tiling, rounds, outputs = block.tiling, block.spec.rounds, block.spec.formula.outputs
    split, splits = block.index_type(block.index.y), block.index_type(block.index.height)
    tiles = (block.row_count + (tiling.tile_rows - 1)) // tiling.tile_rows
    ahead = tiling.stages - 1  # This many tiles are in flight while one is worked on.
    start_early(block, split)
    timetable = Timetable(block)

    # Fill the ring. The parameters are the same for all of the block's rows, so they may stay in registers.
    for first_stage in range_constexpr(max(ahead, 0)):
        start_copies(block, block.rows(split + first_stage * splits), first_stage)
    start_column_major_tile(block, split)
    parameters = Fragments(block, [Row(block.segment)])
    if const_expr(tiling.early_parameters):
        parameters.request(block.parameters)
    sums = PartialSums(block, split)

    stage = Int32(0)
    first, end, step = split, tiles, splits
    if const_expr(block.spec.long_indices):  # The DSL takes a run-time step only in 32 bits.
        first, end, step = 0, Int32((tiles - split + splits - 1) // splits), 1
    for iteration in cutlass.range(first, end, step, unroll=1):
        tile = split + Int64(iteration) * splits if const_expr(block.spec.long_indices) else iteration

        # Copy: start a later tile into the stage that has just come free, and wait for this tile's.
        if const_expr(tiling.stages > 0):
            later = tile + ahead * splits
            timetable.wait_for(select(later < tiles, later, 0))
            start_copies(block, block.rows(later), select(stage == 0, Int32(ahead), stage - 1))
            cute.arch.cp_async_wait_group(ahead)
            cute.arch.sync_warp()

        for rows in passes_over(block, tile):  # There is one pass, unless an operand is column-major.
            fragments = Fragments(block, rows, stage, parameters)
            fragments.load_the_rest()

            # Reduce, as in the forward. An output leaves as soon as it is known, which frees its terms' registers.
            if const_expr(tiling.column_tiles == 1):
                store(fragments, sums, [each for each in outputs if depth(each.node) == 0])
            for index, reductions in enumerate(rounds):
                merge = merge_of(reductions)
                in_warps = [butterfly(share, merge, tiling.lanes) for share in fragments.shares(reductions)]
                fragments.learn(reductions, block.reducer.across_warps(in_warps, merge))
                if const_expr(tiling.column_tiles == 1):
                    store(fragments, sums, known_after(outputs, rounds, index))
            if const_expr(tiling.column_tiles > 1):
                store(fragments, sums, list(outputs))
        if const_expr(tiling.stages > 0):
            stage = select(stage == ahead, Int32(0), stage + 1)

    sums.write_out()


@cute.jit
def start_copies(block: ThreadBlock, rows: list[Row], stage: Index) -> None:
    """Starts the copies of a tile's rows into one stage of the ring, as one cp.async group."""
    columns, threads = block.columns(), cute.make_layout(block.tiling.threads_per_row)
    cute.arch.sync_warp()  # The other lanes have read what was there.
    for row, name in product(rows, block.staged):
        if const_expr(name in block.rings):
            # Tile and partition, as in the forward.
            copy = block.rings[name]
            tile = cute.local_tile(copy.whole_row(row), copy.tile_shape, (0, columns.block))
            tiled_copy = cute.make_tiled_copy_tv(copy.load_atom, threads, cute.make_layout(copy.vector_words))
            thread_copy = tiled_copy.get_slice(block.thread.in_row)
            source, target = thread_copy.partition_S(tile), thread_copy.partition_D(copy.ring_slot(row, stage))
            for k in range_constexpr(block.tiling.vectors):
                if both(row.valid, columns.holds(k)):
                    cute.copy(copy.load_atom, source[None, 0, k], target[None, 0, k])
        else:
            block.staged[name].start(row, columns, stage)
    cute.arch.cp_async_commit_group()
    Fragments(block, rows).prefetch_tables()


@cute.jit
def store(fragments: Fragments, sums: PartialSums, outputs: list[Output]) -> None:
    """Adds the outputs that are sums over rows to this block's share, and stores the others."""
    wide = [output for output in outputs if output.extent == "element"]
    for part in fragments.column_tiles():
        for k, row, output in product(part.vectors, part.rows, wide):
            if const_expr(output.name in sums.totals):
                sums.add(part, output, row, k)
            else:
                result = part.words(output.node, output.dtype, row, k)
                if const_expr(output.name in part.block.aligned):
                    copy = part.block.aligned[output.name]
                    source, target = in_registers(result), copy.partition(copy.tile(row, part.columns))
                    if both(row.valid, part.columns.holds_all(k)):
                        cute.copy(copy.atom, source, target[None, 0, k])
                part.block.copies[output.name].store_the_rest(row, part.columns, k, result)
    for output in [each for each in outputs if each not in wide]:
        if const_expr(output.name in sums.totals):
            sums.add_scalars(fragments, output)
        else:
            fragments.store_scalars([output])


def known_after(outputs: tuple[Output, ...], rounds: list[list[Node]], index: int) -> list[Output]:
    reached = depth(rounds[index][0])
    is_last = index + 1 == len(rounds) or depth(rounds[index + 1][0]) > reached
    return [output for output in outputs if is_last and depth(output.node) == reached]

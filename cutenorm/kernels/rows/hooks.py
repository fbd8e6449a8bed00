"""What a row kernel does round its main path: prefetches, and the tiles of column-major operands."""

from collections.abc import Iterator
from functools import partial

from cutlass import const_expr, cute

from ...specs.tiling import ForwardTiling
from ..common.coordinates import Row
from ..common.entry import follow_previous_kernel
from ..common.low_level import loop
from ..common.values import Index, Predicate, both
from .column_major import ColumnMajorCopy
from .fragments import Fragments
from .thread_block import ThreadBlock


def prefetch_rows(block: ThreadBlock, tile: Index) -> None:
    for copy in (block.copies[operand.name] for operand in block.full_size_inputs):
        if isinstance(copy, ColumnMajorCopy):
            copy.prefetch_tile(tile)
        else:
            for row in block.rows(tile):
                copy.prefetch(row, block.columns())


def prefetches(block: ThreadBlock) -> Predicate:
    """Tests whether this launch asks for rows ahead. Only those of a residual update can be told not to."""
    is_optional = isinstance(block.tiling, ForwardTiling) and block.tiling.few_blocks
    return not is_optional or block.arguments["prefetches"] != 0


@cute.jit
def start_early(block: ThreadBlock, tile: Index) -> None:
    """Asks for a block's first inputs in the L2 cache, and then waits for the previous kernel.

    That cache is coherent, so a prefetch is safe while the previous kernel still writes.
    """
    is_forward = block.spec.kernel == "forward"
    if const_expr(block.tiling.prefetched_tiles > 0):  # noqa: SIM102  (The compiler makes the first test.)
        if both(prefetches(block), tile < block.tiling.prefetched_tiles) if const_expr(is_forward) else True:
            prefetch_rows(block, tile)
            if tile == 0:  # A prefetch skips the L1 cache, so those of many blocks would queue for the same lines.
                prefetch_parameters(block, tile)
            if const_expr(is_forward):
                Fragments(block, block.rows(tile)).prefetch_tables()
    follow_previous_kernel(block.target, block.arguments["signals_early"] != 0 if const_expr(is_forward) else True)


def prefetch_parameters(block: ThreadBlock, tile: Index) -> None:
    for operand in block.parameters:
        block.copies[operand.name].prefetch(block.row(tile, 0), block.columns())


@cute.jit
def look_ahead(block: ThreadBlock, tile: Index) -> None:
    """Asks for a later tile in the L2 cache.

    The blocks of the first wave start together, so each of them has asked for its own tile already.
    """
    later = tile >= block.index_type(block.arguments.get("first_wave", 0))
    if both(prefetches(block), later) & (tile * block.tiling.tile_rows < block.row_count):
        prefetch_rows(block, tile)


def start_column_major_tile(block: ThreadBlock, tile: Index) -> None:
    """In a backward, starts the copies of a later tile's column-major inputs."""
    if block.tile_inputs:
        for copy in block.tile_inputs:
            copy.start_tile(partial(block.row, tile))
        cute.arch.cp_async_commit_group()


def passes_over(block: ThreadBlock, tile: Index) -> Iterator[list[Row]]:
    """Yields this thread's rows for each pass over a tile.

    Column-major inputs are first transposed into shared memory, and column-major outputs out of it afterwards.
    """
    tiling, is_backward, row_at = block.tiling, block.spec.kernel == "backward", partial(block.row, tile)
    if block.tile_inputs and is_backward:
        cute.arch.cp_async_wait_group(0)
    for copy in block.tile_inputs:
        copy.fill(row_at)
    if is_backward:
        start_column_major_tile(block, block.index_type(tile) + block.index_type(block.index.height))
    if block.column_major:
        cute.arch.barrier()
    if tiling.lookahead:
        look_ahead(block, block.index_type(tile) + tiling.lookahead)

    with loop(0, tiling.passes) as pass_index:
        # The other lanes have read the ring. This also stops the compiler from holding late parameters across passes.
        if (block.staged and not is_backward) or (tiling.passes > 1 and not tiling.early_parameters):
            cute.arch.sync_warp()
        yield block.rows(tile, pass_index)

    if block.column_major:
        cute.arch.barrier()
    for written in (each for each in block.column_major if each.operand.written):
        written.drain(row_at)
    if block.column_major and is_backward:
        cute.arch.barrier()

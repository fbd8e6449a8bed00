"""The forward kernel: one block for each tile of rows. docs/kernels.md walks through it."""

import cutlass
from cutlass import Constexpr, Numeric, const_expr, cute, range_constexpr

from ...formula.analysis import depth
from ...specs.tiling import Variant
from ..common.addresses import SharedMemory
from ..common.coordinates import BlockIndex
from ..common.entry import follow_previous_kernel, named_arguments
from .fragments import Fragments
from .thread_block import ThreadBlock


@cute.kernel
def cutenorm_forward(variant: Constexpr[Variant], shared: Constexpr[SharedMemory], values: tuple[Numeric, ...]) -> None:
    evaluate_tile(ThreadBlock(variant, named_arguments(variant, values), shared, BlockIndex.in_launch()))


@cute.jit
def evaluate_tile(block: ThreadBlock) -> None:
    # Tile: the block index picks the rows, and the thread-value layout this thread's columns of them.
    tiling, tile, exchanges = block.tiling, block.thread.cluster, block.spec.exchanges
    outputs = sorted(block.spec.formula.outputs, key=lambda output: depth(output.node))
    wide = [output for output in outputs if output.extent in ("element", "block")]
    narrow = [output for output in outputs if output not in wide]

    if const_expr(tiling.prefetched_tiles > 0):  # noqa: SIM102  (the first test is made by the compiler)
        if tile < tiling.prefetched_tiles:
            block.prefetch_rows(tile)
            block.prefetch_parameters(tile)
            Fragments(block, block.rows(tile)).prefetch_tables()
    follow_previous_kernel(block.target, block.arguments["signals_early"] != 0)

    block.begin_tile(tile)
    for pass_index in cutlass.range(tiling.passes, unroll=1):  # There is one pass, unless an operand is column-major.
        block.begin_pass()

        # Copy: every load of the rows is in flight before the first is used.
        fragments = Fragments(block, block.rows(tile, pass_index))
        if const_expr(tiling.column_tiles == 1):
            fragments.load()
        fragments.compute_row_scalars()

        # Reduce: each thread evaluates the formula up to a reduction, and the row's threads merge their shares.
        for index in range_constexpr(len(exchanges)):
            fragments.reduce(exchanges[index])
            if const_expr(index == 0):
                fragments.free_registers()

        # Evaluate the rest, and store. A row that does not fit on the chip is read again, a column tile at a time.
        if const_expr(tiling.column_tiles == 1):
            fragments.store_vectors(wide)
        else:
            for column_tile in cutlass.range(tiling.column_tiles, unroll=1):
                fragments.in_column_tile(column_tile).store_vectors(wide)
        fragments.store_scalars(narrow)
    block.end_tile(tile)

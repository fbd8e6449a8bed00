"""The forward kernel: one block for each tile of rows. docs/kernels.md walks through it."""

from itertools import product

from cutlass import Constexpr, Numeric, const_expr, cute, range_constexpr

from ...formula.analysis import depth
from ...specs.tiling import Variant
from ..common.addresses import SharedMemory
from ..common.coordinates import BlockIndex
from ..common.entry import named_arguments
from ..common.reduce import butterfly, merge_of
from ..common.values import both, in_registers
from .fragments import Fragments
from .hooks import passes_over, start_early
from .thread_block import ThreadBlock


@cute.kernel
def cutenorm_forward(variant: Constexpr[Variant], shared: Constexpr[SharedMemory], values: tuple[Numeric, ...]) -> None:
    forward_body(ThreadBlock(variant, named_arguments(variant, values), shared, BlockIndex.in_launch()))


@cute.jit
def forward_body(block: ThreadBlock) -> None:
    tiling, thread, columns = block.tiling, block.thread, block.columns()
    outputs = sorted(block.spec.formula.outputs, key=lambda output: depth(output.node))
    wide = [output for output in outputs if output.extent in ("element", "block")]
    start_early(block, thread.cluster)

    for rows in passes_over(block, thread.cluster):  # There is one pass, unless an operand is column-major.
        fragments = Fragments(block, rows)
        for row, name in product(rows, block.aligned_inputs):
            # Tile: the block's part of a row is (the words that its threads move at once, the vectors of a thread).
            copy = block.aligned[name]
            tile = cute.local_tile(copy.whole_row(row), copy.tile_shape, (0, columns.block))

            # Partition: neighbouring threads take neighbouring vectors.
            threads, words = cute.make_layout(tiling.threads_per_row), cute.make_layout(copy.vector_words)
            thread_copy = cute.make_tiled_copy_tv(copy.load_atom, threads, words).get_slice(thread.in_row)
            source = thread_copy.partition_S(tile)
            if const_expr(name in block.rings):  # Bytes in flight to shared memory cost no registers.
                target = thread_copy.partition_D(block.rings[name].ring_slot(row, 0))
            else:
                target = cute.make_fragment_like(source)
                target.fill(0)
                fragments.hold(name, row, target)

            # Copy: every load is in flight before the first is used. A vector past the row's end reads as zero.
            for k in range_constexpr(tiling.vectors):
                if both(row.valid, columns.holds(k)):
                    cute.copy(copy.load_atom, source[None, 0, k], target[None, 0, k])
        fragments.load_the_rest()

        # Reduce: first in a thread, then in a warp by shuffles, and then across warps through shared memory.
        for reductions in block.spec.rounds:
            merge = merge_of(reductions)
            in_warps = [butterfly(share, merge, tiling.lanes) for share in fragments.shares(reductions)]
            fragments.learn(reductions, block.reducer.across_warps(in_warps, merge))
            if const_expr(reductions is block.spec.rounds[0]):
                fragments.free_registers()

        # Store: asking for an output's words evaluates the rest of the formula. They leave the way that x came in.
        for part in fragments.column_tiles():  # There is one, unless the row does not fit on the chip.
            for k, row, output in product(range(tiling.vectors), rows, wide):
                result = part.words(output.node, output.dtype, row, k)
                if const_expr(output.name in block.aligned):
                    copy = block.aligned[output.name]
                    source, target = in_registers(result), copy.partition(copy.tile(row, part.columns))
                    if both(row.valid, part.columns.holds_all(k)):
                        cute.copy(copy.atom, source, target[None, 0, k])
                block.copies[output.name].store_the_rest(row, part.columns, k, result)
        fragments.store_scalars([output for output in outputs if output not in wide])

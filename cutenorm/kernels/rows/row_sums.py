"""A block's share of the outputs that are sums over rows, such as a weight's gradient.

They are added up in fp32 registers, and left in the workspace for the finishing kernel. Only rows that are too wide for
the chip add into the workspace as they go.
"""

import operator

import cutlass
from cutlass import Float32, Int64, const_expr, cute, range_constexpr

from ...formula.analysis import is_zero_outside
from ...formula.definition import Output
from ...specs.rows import Role
from ...specs.tiling import SCALAR_PITCH, padded_width
from ..common import arithmetic
from ..common.addresses import memory
from ..common.coordinates import Columns, Row, row_layout
from ..common.values import Index, NoLoopState, Predicate, Vector, both, pairwise, registers, select, vector_of
from .fragments import Fragments
from .thread_block import ThreadBlock


@cute.jit
def store_if(inside: Predicate, target: cute.Tensor, values: Vector) -> None:
    if inside:
        target.store(values)


@cute.jit
def add_if(inside: Predicate, total: cute.Tensor, term: Vector, factor: Vector | None) -> None:
    if inside:
        if const_expr(factor is None):
            total.store(total.load() + term)
        else:
            total.store(arithmetic.fma(term, factor, total.load()))


class PartialSums(NoLoopState):
    def __init__(self, block: ThreadBlock, split: Index) -> None:
        self.block, self.tiling, self.split = block, block.tiling, split
        self.pitch = padded_width(block.spec.width, self.tiling)
        self.operands = {operand.name: operand for operand in block.spec.having(Role.SUM, written=True)}
        self.totals = {
            name: [registers(self.tiling.vector_size) for _ in range(self.tiling.vectors)]
            if name in block.copies
            else [registers(1)]
            for name in self.operands
        }
        for name in self.totals:
            if name in block.copies and self.tiling.column_tiles > 1:
                self.clear_workspace(name)

    def workspace(self, name: str, floats: int) -> Int64:
        """Returns the address of this block's share, of that many floats."""
        segment = Row(self.block.segment).address(self.operands[name], self.block.arguments)
        return segment + Int64(self.split) * (4 * floats)

    def in_workspace(self, name: str, columns: Columns, k: int) -> cute.Tensor:
        return memory(self.workspace(name, self.pitch) + Int64(columns.start(k)) * 4, Float32, self.tiling.vector_size)

    def store(self, name: str, columns: Columns) -> None:
        for k, total in enumerate(self.totals[name]):
            store_if(columns.holds(k), self.in_workspace(name, columns, k), total.load())

    @cute.jit
    def clear_workspace(self, name: str) -> None:
        for column_tile in cutlass.range(self.tiling.column_tiles, unroll=1):
            self.store(name, self.block.columns(column_tile))

    def add(self, fragments: Fragments, output: Output, row: Row, k: int) -> None:
        node, is_reread = output.node, self.tiling.column_tiles > 1
        total = self.in_workspace(output.name, fragments.columns, k) if is_reread else self.totals[output.name][k]
        counts = both(is_zero_outside(node, missing_row=True) or row.valid, not is_reread or fragments.columns.holds(k))
        term, *factor = (fragments.vector(each, row, k) for each in (node.inputs if node.op == "multiply" else [node]))
        add_if(counts, total, term, factor[0] if factor else None)

    def add_scalars(self, fragments: Fragments, output: Output) -> None:
        (total,) = self.totals[output.name]
        for row in fragments.rows:
            total[0] = total[0] + select(row.valid, fragments.value(output.node, row), 0.0)

    def write_out(self) -> None:
        for name, totals in self.totals.items():
            if name not in self.block.copies:  # Each row of threads leaves its own.
                start = self.workspace(name, SCALAR_PITCH * self.tiling.block_rows)
                cell = memory(start + Int64(self.block.thread.row * 4 * SCALAR_PITCH), Float32, SCALAR_PITCH)
                store_if(self.block.thread.leads, cell, vector_of([totals[0][0]] * SCALAR_PITCH))
            elif self.tiling.block_rows > 1:
                layout = cute.make_layout((self.tiling.tile_columns, self.tiling.block_rows))
                self.store_sum_over_block(name, self.block.shared.recycled(Float32, layout))
            elif self.tiling.column_tiles == 1:
                self.store(name, self.block.columns())

    @cute.jit
    def store_sum_over_block(self, name: str, table: cute.Tensor) -> None:
        """Adds up the totals of the block's rows of threads, through a (column, row) table in shared memory."""
        size, rows, thread = self.tiling.vector_size, self.tiling.block_rows, self.block.thread
        cells = cute.make_tensor(table[None, thread.row].iterator, row_layout(self.tiling, size))
        for k in range_constexpr(self.tiling.vectors):
            cute.autovec_copy(self.totals[name][k], cute.local_tile(cells[None, k], (size,), (thread.in_row,)))
        cute.arch.barrier()
        batch, start = min(rows, 16), self.workspace(name, self.pitch)
        for column in cutlass.range(thread.in_block, self.pitch, self.tiling.threads, unroll=1):
            total = Float32(0)
            for first in cutlass.range(0, rows, batch, unroll=1):
                total += pairwise([table[column, first + row] for row in range(batch)], operator.add)
            memory(start + Int64(column) * 4, Float32).fill(total)

"""Evaluates a formula on the registers of one thread.

All of this runs while the kernel is traced. Asking for a node emits the instructions that it still lacks.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product

from cutlass import Float32, Int32, cute

from ...formula.analysis import is_zero_outside
from ...formula.definition import Output
from ...formula.dtypes import HALVES
from ...formula.graph import Broadcast, Node
from ...formula.pairing import Pairing
from ...formula.steps import STEPS, rounded
from ...specs.groups import state_size
from ...specs.rows import SHARING_ROWS, Operand, Role
from ..common import arithmetic
from ..common.arithmetic import Value
from ..common.convert import is_exact_in, pack, packed_constant, packed_fma, unpack
from ..common.coordinates import Columns, Row
from ..common.low_level import loop
from ..common.reduce import MOMENTS, State, merge_of
from ..common.strided import Pending, pending_in
from ..common.values import Index, NoLoopState, Scalar, Vector, Words, elements, registers, select, vector_of
from .angles import TableRow
from .copies import StagedCopy
from .rotation import if_rotated
from .thread_block import ThreadBlock

Key = tuple[Node, int, int]  # A key is a node, one of the thread's rows, and one of its vectors.


class Fragments(NoLoopState):
    """A thread's vectors of some rows in one column tile. Each operand is fetched once, and each node computed once."""

    def __init__(self, block: ThreadBlock, rows: list[Row], stage: Index = 0, kept: "Fragments | None" = None) -> None:
        """The new fragments take over the loads that `kept` has started."""
        self.block, self.rows, self.stage, self.columns = block, rows, stage, block.columns()
        self.vectors = range(block.tiling.vectors)
        self.scalars: dict[tuple[Node, int], Scalar] = {}  # These values hold for a whole row.
        self.pending: dict[tuple[str | Node, int, int], Pending] = dict(kept.pending) if kept else {}
        self.values: dict[Key, Value] = {}
        self.packed: dict[Key, Words] = {}

    def column_tiles(self) -> Iterator["Fragments"]:
        """Yields these fragments. A row that does not fit on the chip is read again, a column tile at a time."""
        if self.block.tiling.column_tiles == 1:
            yield self
            return
        with loop(0, self.block.tiling.column_tiles) as column_tile:
            part = Fragments(self.block, self.rows, self.stage)
            part.columns, part.scalars = self.block.columns(column_tile), self.scalars
            if self.block.staged:
                cute.arch.sync_warp()  # The other lanes have read the column tile before this one.
            part.load()
            yield part

    def hold(self, name: str, row: Row, own: cute.Tensor) -> None:
        """Notes the registers into which the kernel's body loads this thread's part of a row."""
        self.pending |= {(name, row.index, k): pending_in(own[None, 0, k]) for k in self.vectors}

    def fetch(self, name: str, row: Row, k: int) -> Pending:
        copy, spec = self.block.copies[name], self.block.spec
        if copy.operand.axes <= spec.segment_axes:
            row = Row(self.block.segment)
        elif copy.operand.role is Role.TABLE:
            row = self.table_reader(row)
        elif copy.operand.axes < spec.axes and SHARING_ROWS % (len(self.rows) * self.block.tiling.block_rows) == 0:
            row = self.rows[0]
        if (name, row.index, k) not in self.pending:
            if isinstance(copy, StagedCopy):
                fetched = copy.fetch_staged(row, self.columns, k, self.stage)
                self.pending |= {(name, row.index, vector): pending for vector, pending in fetched.items()}
            else:
                self.pending[name, row.index, k] = copy.fetch(row, self.columns, k)
        return self.pending[name, row.index, k]

    def table_reader(self, row: Row) -> Row:
        return self.rows[0] if self.block.shares_tables else row

    def table_row(self, step: Node, row: Row) -> TableRow:
        table, *index = step.inputs[0].inputs or step.inputs[:1]
        return TableRow(step, self.block.copies[table.name], row, self.value(index[0], row) if index else None)

    def fetch_from_table(self, step: Node, row: Row, k: int) -> Pending:
        row = self.table_reader(row)
        if (step, row.index, k) not in self.pending:
            fetch = self.table_row(step, row).fetch if step.op == "angles" else partial(self.fetch_picked, step, row)
            self.pending[step, row.index, k] = fetch(self.columns, k)
        return self.pending[step, row.index, k]

    def fetch_picked(self, step: Node, row: Row, columns: Columns, k: int) -> Pending:
        copy, index = self.block.copies[step.inputs[0].name], self.value(step.inputs[1], row)
        index = select(index < 0, index + self.block.arguments[f"{copy.operand.name}_count"], index)
        return copy.fetch(row.picked(copy.operand, index, self.block.arguments), columns, k)

    def prefetch_tables(self) -> None:
        """Asks for the rows' tables in the L2 cache.

        It skips those that an index picks from, since the previous kernel may still be writing the index.
        """
        for row in dict.fromkeys(map(self.table_reader, self.rows)):
            for table in self.block.column_tables:
                self.block.copies[table.name].prefetch(row, self.columns)
            for step in (
                each
                for each in self.block.table_steps
                if each.op == "angles" and each.inputs[0].broadcast is Broadcast.TABLE
            ):
                self.table_row(step, row).prefetch(self.columns)

    def request(self, operands: Iterable[Operand]) -> None:
        """Puts the operands' loads in flight, unless they come through the ring."""
        for operand in operands:
            for row in self.rows if operand.name not in self.block.staged else []:
                for k in self.vectors:
                    self.fetch(operand.name, row, k)

    def load_the_rest(self) -> None:
        """Loads all that the kernel's own body has not, and computes the per-row values that need no reduction."""
        if self.block.tiling.column_tiles == 1:
            if self.block.staged and self.block.spec.kernel == "backward" and not self.block.tiling.stages:
                cute.arch.sync_warp()  # The other lanes have read the tile before this one.
            self.load()
        self.compute_row_scalars()

    def load(self) -> None:
        """Starts the copies that are still missing, and then waits for those that go through shared memory."""
        block = self.block
        is_ring_filled = block.spec.kernel == "backward" and block.tiling.stages > 0  # Its loop does that.
        through_shared = block.staged and not is_ring_filled
        if through_shared:
            for row, copy in product(self.rows, block.staged.values()):
                copy.start(row, self.columns, 0)
            cute.arch.cp_async_commit_group()
        self.request(block.full_size_inputs)
        self.request(block.column_tables)
        for step, row, k in product(block.table_steps, self.rows, self.vectors):
            self.fetch_from_table(step, row, k)
        if block.tiling.early_parameters:
            self.request(block.parameters)
        if through_shared:
            cute.arch.cp_async_wait_group(0)
            cute.arch.sync_warp()

    def free_registers(self) -> None:
        """Forgets values, to free their registers.

        What waits in shared memory is read again when it is next needed, and rounded values stay packed.
        """
        if self.block.tiling.stages:
            self.pending = {key: value for key, value in self.pending.items() if key[0] not in self.block.staged}
            self.values, self.packed = {}, {}
        self.values = {key: value for key, value in self.values.items() if not key[0].inputs}

    def value(self, node: Node, row: Row, k: int = 0) -> Value:
        if not node.is_wide:
            if (node, row.index) not in self.scalars:
                self.scalars[node, row.index] = self.compute(node, row, k)
            return self.scalars[node, row.index]
        if (node, row.index, k) not in self.values:
            self.values[node, row.index, k] = self.compute(node, row, k)
        return self.values[node, row.index, k]

    def compute(self, node: Node, row: Row, k: int) -> Value:
        if node.op == "per_column":
            return Float32(1 / self.block.spec.width)
        if node.op == "number":
            return self.block.arguments[node.name]
        if node.broadcast is Broadcast.ROW:
            return self.block.scalar_copies[node.name].load(row, self.stage)
        if node.broadcast is Broadcast.INDEX:
            reader = self.table_reader(row)
            return self.block.scalar_copies[node.name].load_index(row) if reader is row else self.value(node, reader)
        if node in self.block.table_steps:
            return unpack(self.fetch_from_table(node, row, k)(), table_dtype(node))
        if node.op in ("rotate", "if_rotated"):
            return vector_of(self.moved(node, "float32", row, k), Int32).bitcast(Float32)
        if node.is_wide and (not node.inputs or node.dtype in HALVES):
            return unpack(self.words(node, str(node.dtype), row, k), str(node.dtype))
        if node.inputs and STEPS[node.op].positional and (form := STEPS[node.op].dsl):
            others = (self.value(each, row, k) for each in node.inputs[1:])
            return form(arithmetic, self.vector(node.inputs[0], row, k), *others, self.columns.start(k))
        return arithmetic.evaluate(node, lambda each: self.value(each, row, k))

    def moved(self, node: Node, dtype: str, row: Row, k: int) -> Words:
        """Emits a rotation's step, on inputs that are rounded to `dtype`."""
        pairing = Pairing.of(node)
        if node.op == "if_rotated":
            return if_rotated(pairing, self.columns, k, *(self.words(each, dtype, row, k) for each in node.inputs[:2]))
        key = node if dtype == "float32" else rounded(node, dtype)
        if (key, row.index, k) not in self.packed:
            vectors = self.block.rotator.rotated(
                pairing, self.columns, dtype, partial(self.words, node.inputs[0], dtype, row), k
            )
            self.packed |= {(key, row.index, vector): words for vector, words in vectors.items()}
        return self.packed[key, row.index, k]

    def vector(self, node: Node, row: Row, k: int, masked: bool = False) -> Vector:
        value = self.value(node, row, k)
        if not isinstance(value, cute.TensorSSA):
            value = vector_of([value] * self.block.tiling.vector_size)
        return self.columns.masked(k, value) if masked and not is_zero_outside(node) else value

    def words(self, node: Node, dtype: str, row: Row, k: int) -> Words:
        """Returns a node's value rounded to `dtype`, packed as it would lie in memory."""
        if node.dtype != dtype or not node.is_wide or (node.inputs and dtype not in HALVES):
            return pack(self.vector(node, row, k), dtype, self.block.target)
        if (node, row.index, k) not in self.packed:
            words = (
                self.rounded_words(node.inputs[0], dtype, row, k) if node.inputs else self.fetch(node.name, row, k)()
            )
            self.packed[node, row.index, k] = words
        return self.packed[node, row.index, k]

    def rounded_words(self, node: Node, dtype: str, row: Row, k: int) -> Words:
        """Returns a step's result rounded to 16 bits, as packed words.

        An add, a multiply or a row's choice of halves takes one instruction for two of them, and gives the same bits.
        """
        if node in self.block.table_steps and table_dtype(node) == dtype:
            return self.fetch_from_table(node, row, k)()
        if node.op in ("rotate", "if_rotated") and Pairing.of(node).keeps_whole(self.block.tiling.vector_size):
            return self.moved(node, dtype, row, k)
        if node.op == "where" and not node.inputs[0].is_wide and all(each.dtype == dtype for each in node.inputs[1:]):
            test, pairs = self.value(node.inputs[0], row), (self.words(each, dtype, row, k) for each in node.inputs[1:])
            return [select(test > 0.0, *words) for words in zip(*pairs, strict=True)]
        terms = arithmetic.fma_form(node)
        if not terms or not all(is_exact_in(dtype, term) for term in terms):
            return self.words(node, dtype, row, k)
        numbers = [float(term.name) if isinstance(term, Node) and term.op == "literal" else term for term in terms]
        inputs = [
            self.words(term, dtype, row, k)
            if isinstance(term, Node)
            else [packed_constant(term, dtype)] * (self.block.tiling.vector_size // 2)
            for term in numbers
        ]
        return [packed_fma(a, b, c, dtype) for a, b, c in zip(*inputs, strict=True)]

    def compute_row_scalars(self) -> None:
        """Computes each per-row value whose reductions have run, so that none is first made inside a loop."""
        for row in self.rows:
            for node in self.block.spec.formula.nodes:
                if (
                    not node.is_wide
                    and not node.reduces
                    and all((each, row.index) in self.scalars for each in node.inputs)
                ):
                    self.value(node, row)

    def shares(self, reductions: list[Node]) -> list[State]:
        """Returns, for each row, what this thread's columns contribute to these reductions."""
        if self.block.tiling.column_tiles == 1:
            return self.shares_of_column_tile(reductions)
        totals = [registers(state_size(reductions)) for _ in self.rows]
        for part in self.column_tiles():
            for total, share in zip(totals, part.shares_of_column_tile(reductions), strict=True):
                total.store(vector_of(merge_of(reductions)(elements(total.load()), share)))
        return [elements(total.load()) for total in totals]

    def shares_of_column_tile(self, reductions: list[Node]) -> list[State]:
        states = []
        for row in self.rows:
            if STEPS[reductions[0].op].merge == "moments":
                vectors = [self.vector(reductions[0].inputs[0], row, k) for k in self.vectors]
                states.append(arithmetic.thread_moments(vectors, self.columns))
                continue
            states.append([])
            for node in reductions:
                form = STEPS[node.op].dsl
                assert form is not None
                states[-1].append(form(arithmetic, [self.vector(node.inputs[0], row, k, True) for k in self.vectors]))
        return states

    def learn(self, reductions: list[Node], totals: list[State]) -> None:
        """Takes each row's state at the end of a reduction round."""
        for row, state in zip(self.rows, totals, strict=True):
            for index, node in enumerate(reductions):
                self.scalars[node, row.index] = state[MOMENTS.get(node.op, index)]
        self.compute_row_scalars()

    def store_scalars(self, outputs: list[Output]) -> None:
        for output in outputs:
            for row in self.rows if output.extent == "row" else [Row([], self.block.thread.cluster == 0)]:
                self.block.scalar_copies[output.name].store(row, self.value(output.node, row))


def table_dtype(step: Node) -> str:
    table, *_ = step.inputs[0].inputs or step.inputs
    return str(table.dtype)

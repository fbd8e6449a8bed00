"""The backward kernel of both norms. docs/training.md derives it, in these names.

Blocks are persistent: blockIdx.x picks a segment (the rows that share a weight), and blockIdx.y one of the splits
that take turns at its tiles. The next tiles are on their way through a cp.async ring while one is worked on.
"""

from dataclasses import dataclass
from functools import cache, partial

from cutlass import Int32, cute

from .block import Block, follow_previous_kernel
from .convert import rounded
from .dsl import Value, Vector, elements, loop, registers, select, splat
from .geometry import Piece, Row
from .options import affine, effective_weight, gate_factor, gate_slope
from .pacing import Timetable
from .partials import PartialSums
from .parts import Part, Sweep
from .reduce import State, add, pairwise


@dataclass(frozen=True)
class Terms:
    """What one chunk contributes, before the row's sums are known."""

    n: Vector  # the normalised row
    rounded_n: Vector
    da: Vector  # the gradient of a = rounded_n * weight + bias
    dn: Vector


def backward(block: Block) -> None:
    tiling = block.tiling
    split, splits = block.index_type(cute.arch.block_idx()[1]), block.index_type(cute.arch.grid_dim()[1])
    tiles = (block.row_count + (tiling.tile_rows - 1)) // tiling.tile_rows
    for turn in range(tiling.prefetched_tiles):
        block.prefetch_rows(split + turn * splits)
    if tiling.prefetched_tiles:
        block.prefetch_parameters(split)
    follow_previous_kernel(block.target)
    timetable = Timetable(block.arguments["tile_nanoseconds"]) if block.target.throttled and tiling.stages else None

    for stage in range(tiling.stages - 1):
        block.start_copies(block.rows(split + stage * splits), block.piece(), stage)
    parameters = Part(block, [Row(block.segment)], block.piece())
    if tiling.early_parameters:
        parameters.request("weight", "bias")
    partials = [PartialSums(block, name, split) for name in ("dweight", "dbias") if block.spec.has(name)]

    next_stage = registers(1, Int32)
    with loop(split, tiles, splits, block.index_type) as tile:
        stage = next_stage[0] if tiling.stages else 0
        if tiling.stages:
            last = tiling.stages - 1
            ahead, freed = tile + last * splits, select(stage == 0, Int32(last), stage - 1)
            if timetable:
                timetable.wait_for(select(ahead < tiles, ahead, 0))
            block.start_copies(block.rows(ahead), block.piece(), freed)
            next_stage[0] = select(stage == last, Int32(0), stage + 1)
            block.wait_for_copies(last)
        with block.passes(tile) as rows:
            tile_gradients(Sweep(block, rows, partial(load, parameters, rows, stage)), stage, partials)

    for sums in partials:
        sums.write_out()


def load(parameters: Part, rows: list[Row], stage: Value, piece: Piece) -> Part:
    block, part = parameters.block, Part(parameters.block, rows, piece, stage)
    part.share(parameters)
    part.request("x", "dy", "dsum", "gate")
    if block.staged and not block.tiling.stages:  # shifted rows pass through shared memory even with no ring
        block.start_copies(rows, piece, 0)
        block.wait_for_copies()
    return part


def tile_gradients(sweep: Sweep, stage: Value, partials: list[PartialSums]) -> None:
    block, spec = sweep.block, sweep.block.spec
    formula = spec.formula
    gate_after = formula.gate_activation and not formula.gate_first
    rstds = [block.scalars["rstd"].load(row, stage) for row in sweep.rows]
    means = [block.scalars["mean"].load(row, stage) for row in sweep.rows] if formula.center else []

    @cache
    def terms(part: Part, row: Row, k: int) -> Terms:
        u = part.read("x", row, k)
        if formula.gate_first:
            u = u * gate_factor(part, row, k)
        n = (u - means[row.index] if formula.center else u) * rstds[row.index]
        da = part.read("dy", row, k) * gate_factor(part, row, k) if gate_after else part.read("dy", row, k)
        dn = da * effective_weight(part, row, k) if spec.has("weight") else da
        return Terms(n, rounded(n, formula.round_to), da, dn)

    def thread_sums(part: Part, row: Row) -> State:
        chunks = [terms(part, row, k) for k in part.chunks]
        products = [chunk.dn * chunk.n for chunk in chunks]
        summands = [products, [chunk.dn for chunk in chunks]] if formula.center else [products]
        return [pairwise([x for chunk in each for x in elements(chunk)], lambda a, b: a + b) for each in summands]

    def write_own_gradients(part: Part) -> None:
        """The gradients that need no row sums."""
        for k in part.chunks:
            for row in sweep.rows:
                chunk = terms(part, row, k)
                for sums in partials:
                    sums.add(part.piece, k, chunk.da, chunk.rounded_n if sums.name == "dweight" else None)
                if gate_after and spec.has("dgate"):
                    a = affine(part, row, k, chunk.rounded_n)
                    part.write("dgate", row, k, part.read("dy", row, k) * a * gate_slope(part, row, k))

    def write_input_gradients(part: Part, row: Row, k: int, sums: State) -> None:
        chunk, rstd = terms(part, row, k), rstds[row.index]
        mean_dn_n, *mean_dn = (total * (1 / spec.width) for total in sums)
        du = cute.math.fma(chunk.n, splat(-mean_dn_n, chunk.n), chunk.dn - mean_dn[0] if mean_dn else chunk.dn) * rstd
        if formula.gate_first and spec.has("dgate"):
            part.write("dgate", row, k, du * part.read("x", row, k) * gate_slope(part, row, k))
        dx = du * gate_factor(part, row, k) if formula.gate_first else du
        if spec.has("dsum"):
            dx = dx + part.read("dsum", row, k)
        part.write("dx", row, k, dx)
        part.write("dresidual", row, k, dx)

    if sweep.resident:
        write_own_gradients(sweep.resident)
    needs_sums = spec.has("dx") or spec.has("dresidual") or (formula.gate_first and spec.has("dgate"))
    row_sums = sweep.reduce(thread_sums, add, 1 + formula.center) if needs_sums else []
    with sweep.parts() as part:
        if not sweep.resident:
            write_own_gradients(part)
        for k in part.chunks:
            for row, sums in zip(sweep.rows, row_sums, strict=False):
                write_input_gradients(part, row, k, sums)

"""The forward kernel of both norms: load a tile of rows, reduce each row, scale, store."""

from functools import cache, partial

from cutlass import Float32, cute

from .block import Block, follow_previous_kernel
from .convert import rounded
from .dsl import Value, Vector, elements, when
from .geometry import Piece, Row
from .options import affine, gate_factor
from .parts import Part, Sweep
from .quantise import Quantiser
from .reduce import State, add, merge_moments, pairwise


def forward(block: Block) -> None:
    spec, tile = block.spec, block.place.unit
    if block.tiling.prefetched_tiles:
        with when(tile < block.tiling.prefetched_tiles):
            block.prefetch_rows(tile)
            block.prefetch_parameters(tile)
    follow_previous_kernel(block.target)

    with block.passes(tile) as rows:
        sweep = Sweep(block, rows, partial(load, block, rows))
        statistics = row_statistics(sweep)
        if sweep.resident and block.tiling.stages:
            sweep.resident.forget_staged()

        @cache
        def output(part: Part, row: Row, k: int) -> Vector:
            y = normalised_output(part, row, k, *statistics[row.index])
            # Where both are stored, q stands for the y that the caller sees.
            return rounded(y, block.movers["y"].operand.dtype) if spec.has("y") and spec.has("q") else y

        quantiser = Quantiser(sweep, output) if spec.has("q") else None
        with sweep.parts() as part:
            for k in part.chunks:
                for row in rows:
                    y = output(part, row, k)
                    if spec.has("sum"):
                        part.write("sum", row, k, summed(part, row, k))
                    part.write("y", row, k, y)
                    if quantiser:
                        quantiser.write(part, row, k)

        for row in rows:
            for name, value in zip(("mean", "rstd"), statistics[row.index], strict=True):
                if spec.has(name):
                    block.scalars[name].store(row, value)


def load(block: Block, rows: list[Row], piece: Piece) -> Part:
    part = Part(block, rows, piece)
    if block.staged:
        block.start_copies(rows, piece, 0)
    part.request("x", "residual", "gate")
    if block.tiling.early_parameters:
        part.request("weight", "bias")
    if block.staged:
        block.wait_for_copies()
    return part


def summed(part: Part, row: Row, k: int) -> Vector:
    x = part.read("x", row, k)
    return x + part.read("residual", row, k) if part.block.spec.has("residual") else x


def norm_input(part: Part, row: Row, k: int) -> Vector:
    spec, values = part.block.spec, summed(part, row, k)
    if spec.has("residual") and spec.formula.round_sum:
        values = rounded(values, spec.row_dtype)
    return values * gate_factor(part, row, k) if spec.formula.gate_first else values


def normalised_output(part: Part, row: Row, k: int, mean: Value, rstd: Value) -> Vector:
    formula, values = part.block.spec.formula, norm_input(part, row, k)
    normalised = (values - mean if formula.center else values) * rstd
    y = affine(part, row, k, rounded(normalised, formula.round_to))
    return y * gate_factor(part, row, k) if formula.gate_activation and not formula.gate_first else y


def row_statistics(sweep: Sweep) -> list[tuple[Value, Value]]:
    """Each row's (mean, rstd). RMSNorm's mean is None."""
    block = sweep.block
    if block.spec.formula.center:
        moments = [(mean, m2) for _, mean, m2 in sweep.reduce(thread_moments, merge_moments, 3)]
    else:
        moments = [(None, squares) for (squares,) in sweep.reduce(thread_squares, add, 1)]
    per_element, eps = Float32(1 / block.spec.width), block.arguments["eps"]
    return [(mean, cute.math.rsqrt(cute.math.fma(m2, per_element, eps), approx=True)) for mean, m2 in moments]


def sum_of_squares(chunks: list[Vector]) -> Value:
    """Two chains of fused multiply-adds a chunk: no spare additions, and short enough to hide their latency."""
    chains = []
    for values in map(elements, chunks):
        for first in range(2):
            chain = values[first] * values[first]
            for value in values[first + 2 :: 2]:
                chain = cute.math.fma(value, value, chain)
            chains.append(chain)
    return pairwise(chains, lambda a, b: a + b)


def thread_squares(part: Part, row: Row) -> State:
    return [sum_of_squares([norm_input(part, row, k) for k in part.chunks])]


def thread_moments(part: Part, row: Row) -> State:
    """(count, mean, M2) of a thread's elements. Summing distances from the first keeps a large mean exact."""
    piece, chunks = part.piece, [norm_input(part, row, k) for k in part.chunks]
    count, pivot = piece.count(), chunks[0][0]
    distances = pairwise([piece.masked(k, chunk - pivot) for k, chunk in enumerate(chunks)], lambda a, b: a + b)
    share = Float32(1 / count) if isinstance(count, float) else cute.arch.rcp_approx(cute.arch.fmax(count, Float32(1)))
    mean = cute.math.fma(pairwise(elements(distances), lambda a, b: a + b), share, pivot)
    return [count, mean, sum_of_squares([piece.masked(k, chunk - mean) for k, chunk in enumerate(chunks)])]

"""How many threads share a row, and how many of its vectors each one holds."""

from dataclasses import replace

from ..formula.analysis import widest_block
from ..formula.dtypes import QUANT_BLOCK
from ..specs.rows import NormSpec
from ..specs.target import Target
from ..specs.tiling import WARP, RowSplit, ceil_div, power_of_two, vector_size_of
from .counts import is_crowded

LARGEST_CLUSTER = 8


def row_split(width: int, size: int, vectors: int, cluster: int = 1, lanes: int = WARP) -> RowSplit:
    """Returns the fewest threads, in multiples of `lanes`, that hold the row with at most `vectors`
    vectors a thread.
    """
    needed = ceil_div(width, size * cluster)
    threads = ceil_div(needed, vectors)
    threads = power_of_two(threads) if threads <= lanes else ceil_div(threads, lanes) * lanes
    return RowSplit(size, threads, ceil_div(needed, threads), cluster)


def cluster_split(width: int, size: int, target: Target, shapes: list[tuple[int, int]]) -> RowSplit:
    """Returns the first of these (threads, vectors) that holds the row in a cluster.

    If none does, the row is read again for each reduction.
    """
    most = LARGEST_CLUSTER if target.clusters else 1
    for threads, vectors in shapes:
        cluster = power_of_two(ceil_div(width, threads * vectors * size))
        if cluster <= most:
            return row_split(width, size, vectors, cluster)
    reread = RowSplit(size, 512, 2, most)
    return replace(reread, column_tiles=ceil_div(width, reread.tile_columns))


def rotated_split(spec: NormSpec) -> RowSplit | None:
    """Returns the split of a wide row that rotates, which stays in one block however wide it is."""
    size = vector_size_of(spec.row_dtype)
    if spec.width > 768 * size:
        return row_split(spec.width, size, max(3, ceil_div(spec.width, 512 * size)))
    return None


def best_split(spec: NormSpec, vector_counts: range, idle_cost: float) -> RowSplit:
    """Weighs idle lanes against short runs of memory and against registers.

    Idle lanes cost LayerNorm, which is near the issue limit: 1.10 with 64 threads at width 1152, and 1.01 with 48.
    Runs of 64 bytes cost either norm: 1.12 with 4 lanes at width 64, and 0.99 with 8.
    """
    width, size = spec.width, vector_size_of(spec.row_dtype)

    def cost(split: RowSplit) -> float:
        short_runs = 0 if split.lanes == WARP else 0.03 if split.lanes >= 8 else 0.12
        registers = 0.05 if split.vectors == 1 else 0.01 * split.vectors  # One vector needs two rows at a time.
        return idle_cost * split.tile_columns / width + short_runs + registers

    def possible(split: RowSplit) -> bool:
        threads = split.threads_per_row * whole_warps(split, 1)
        if split.vectors == 1 and width > 128:
            return False  # The reduction outweighs so little work: 1.47 against 1.13 for LayerNorm at width 3200.
        if split.lanes * size < widest_block(spec.formula):
            return False
        if spec.kernel == "backward":  # At width 5120, 320 threads took 1.01 (1.48 at 819 rows), and 224 1.00 (1.27).
            return threads <= (512 if split.vectors < 3 and is_crowded(spec) else 256)
        # Where blocks of 128 are possible, all formulas leave room for them, and so sum a row in one order.
        return threads <= 512 and (width % QUANT_BLOCK > 0 or split.lanes * size >= QUANT_BLOCK)

    lane_counts = [WARP] if width % size else [WARP, WARP // 2]
    splits = [row_split(width, size, vectors, lanes=lanes) for vectors in vector_counts for lanes in lane_counts]
    return min(filter(possible, splits), key=cost)


def whole_warps(split: RowSplit, block_rows: int) -> int:
    """Rounds a block's rows down, but keeps enough to fill a warp.

    Past 16 they are a multiple of 16, as the backward adds them up.
    """
    multiple = max(WARP // split.lanes, 16 if block_rows > 16 else 1)
    return max(multiple, block_rows // multiple * multiple)

"""How many threads share a row, and how many of its chunks each one holds."""

from dataclasses import replace

from ..spec import QUANT_BLOCK, Access, NormSpec, Target
from ..tiling import WARP, Tiling, ceil_div, chunk_elements, power_of_two

LARGEST_CLUSTER = 8


def team(width: int, chunk: int, chunks: int, cluster: int = 1, lanes: int = WARP) -> Tiling:
    """The smallest team, in multiples of `lanes`, that holds the row with at most `chunks` chunks a thread."""
    needed = ceil_div(width, chunk * cluster)
    threads = ceil_div(needed, chunks)
    threads = power_of_two(threads) if threads <= lanes else ceil_div(threads, lanes) * lanes
    return Tiling(chunk, threads, ceil_div(needed, threads), cluster)


def wide_team(width: int, chunk: int, target: Target, shapes: list[tuple[int, int]]) -> Tiling:
    """The first of these (threads, chunks) that holds the row in a cluster. If none does, the row is streamed."""
    most = LARGEST_CLUSTER if target.clusters else 1
    for threads, chunks in shapes:
        cluster = power_of_two(ceil_div(width, threads * chunks * chunk))
        if cluster <= most:
            return team(width, chunk, chunks, cluster)
    streamed = Tiling(chunk, 512, 2, most)
    return replace(streamed, rounds=ceil_div(width, streamed.columns_per_round))


def best_team(spec: NormSpec, chunk_counts: range, idle_cost: float) -> Tiling:
    """Weighs idle lanes against short runs of memory and against registers.

    Idle lanes cost LayerNorm, which is near the issue limit: 1.10 with 64 threads at width 1152, and 1.01 with 48.
    Runs of 64 bytes cost either norm: 1.12 with 4 lanes at width 64, and 0.99 with 8.
    """
    width, chunk = spec.width, chunk_elements(spec.row_dtype)

    def cost(tiling: Tiling) -> float:
        short_runs = 0 if tiling.lanes == WARP else 0.03 if tiling.lanes >= 8 else 0.12
        registers = 0.05 if tiling.chunks == 1 else 0.01 * tiling.chunks  # one chunk needs two rows at a time
        return idle_cost * tiling.columns_per_round / width + short_runs + registers

    def possible(tiling: Tiling) -> bool:
        threads = tiling.threads_per_row * whole_warps(tiling, 1)
        if tiling.chunks == 1 and width > 128:
            return False  # the reduction outweighs so little work: 1.47 against 1.13 for LayerNorm at width 3200
        if spec.kernel == "backward":  # at width 5120, 320 threads took 1.01 (1.48 at 819 rows), and 224 1.00 (1.27)
            return threads <= (512 if tiling.chunks < 3 and spec.has("gate") else 256)
        # A quantised block of 128 elements must lie within one warp.
        return threads <= 512 and (width % QUANT_BLOCK > 0 or tiling.lanes * chunk >= QUANT_BLOCK)

    lane_counts = [WARP] if width % chunk else [WARP, WARP // 2]
    teams = [team(width, chunk, chunks, lanes=lanes) for chunks in chunk_counts for lanes in lane_counts]
    return min(filter(possible, teams), key=cost)


def whole_warps(tiling: Tiling, groups: int) -> int:
    """At most that many groups, but enough to fill a warp; past 16, a multiple of 16, as the backward adds them up."""
    multiple = max(WARP // tiling.lanes, 16 if groups > 16 else 1)
    return max(multiple, groups // multiple * multiple)


def row_bytes(spec: NormSpec, written: bool = False) -> int:
    """What one row reads, or writes, beside its parameters and statistics."""
    streams = [each for each in spec.operands if each.written == written and each.access is not Access.SCALAR]
    return spec.width * sum(each.itemsize for each in streams if not each.is_parameter and each.name != "scale")

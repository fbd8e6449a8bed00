"""The rules that pick a tiling: a pure function of the spec and the target.

The figures are times over a copy's on an H200, in bf16, from scripts/sweep.py.
"""

from collections.abc import Iterator
from dataclasses import replace

from .spec import QUANT_BLOCK, Access, NormSpec, Target
from .tiling import WARP, Tiling, ceil_div, chunk_elements, power_of_two, shared_memory_bound

FEW_ELEMENTS = 2**19  # up to here a launch is one wave of blocks, and only its latency counts
LARGEST_CLUSTER = 8
# Asking for rows this far ahead keeps DRAM's reads in order: 1.04 -> 0.99 at width 4096. 10 MB ahead is slower again.
LOOKAHEAD_BYTES = 4 * 2**20
KIB = 1024


def has_few_rows(rows: int, width: int) -> bool:
    return rows * width <= FEW_ELEMENTS


def row_count_samples(width: int) -> list[int]:
    """A row count for each tiling that rows of this width can get."""
    return [max(1, min(2, FEW_ELEMENTS // width)), FEW_ELEMENTS // width + 2]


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
        return (
            idle_cost * tiling.columns_per_round / width
            + short_runs
            + 0.01 * tiling.chunks
            + 0.04 * (tiling.chunks == 1)
        )

    def possible(tiling: Tiling) -> bool:
        threads = tiling.threads_per_row * whole_warps(tiling, 1)
        if spec.kernel == "backward":
            return threads <= (512 if tiling.chunks < 3 else 256)
        # A quantised block of 128 elements must lie within one warp.
        return threads <= 512 and (width % QUANT_BLOCK > 0 or tiling.lanes * chunk >= QUANT_BLOCK)

    lane_counts = [WARP] if width % chunk else [WARP, WARP // 2]
    teams = [team(width, chunk, chunks, lanes=lanes) for chunks in chunk_counts for lanes in lane_counts]
    return min(filter(possible, teams), key=cost)


def whole_warps(tiling: Tiling, groups: int) -> int:
    """At most that many groups, but enough to fill a warp; past 16, a multiple of 16, as the backward adds them up."""
    multiple = max(WARP // tiling.lanes, 16 if groups > 16 else 1)
    return max(multiple, groups // multiple * multiple)


def input_bytes(spec: NormSpec, written: bool = False) -> int:
    """What one row reads, or writes, beside its parameters and statistics."""
    streams = [each for each in spec.operands if each.written == written and each.access is not Access.SCALAR]
    return spec.width * sum(each.itemsize for each in streams if not each.is_parameter and each.name != "scale")


def forward_team(spec: NormSpec, target: Target) -> Tiling:
    width, chunk = spec.width, chunk_elements(spec.row_dtype)
    if width % chunk and 256 * chunk < width <= 2048 * chunk:  # a warp's edges cost more than its vectors
        return best_team(spec, range(3, 7), idle_cost=1.0)
    if width <= 1024 * chunk:  # two chunks a thread took 0.99 at width 4096, and four 1.00; with an add, 1.01 and 1.02
        return best_team(spec, range(1, 5), idle_cost=1.0 if spec.formula.center else 0.3)
    # Width 32768 took 0.99 as four blocks of 256 threads, and 1.03 as one of 1024.
    return wide_team(width, chunk, target, [(256, 4), (512, 8)] if target.clusters else [(1024, 4)])


def forward_tilings(spec: NormSpec, target: Target, few_rows: bool) -> Iterator[Tiling]:
    tiling = forward_team(spec, target)
    if tiling.rounds > 1:
        yield tiling
        return
    vectors = [each for each in spec.operands if each.is_parameter and each.access is Access.VECTOR]
    parameter_registers = tiling.chunks * tiling.chunk * sum(each.itemsize for each in vectors) // 4
    early = parameter_registers <= 32 and tiling.threads_per_row <= 512
    if few_rows and tiling.chunks <= 6:
        # Late parameters would add a trip to memory: 1.90 against 1.12 at 16 x 7168. Prefetching takes that to 0.81.
        early = parameter_registers + 12 * tiling.chunks <= 2**16 // max(tiling.threads_per_row, 256) - 24
        yield replace(
            tiling,
            groups=whole_warps(tiling, 1),
            early_parameters=early,
            blocks_per_sm=1,
            prefetched_tiles=FEW_ELEMENTS,
        )
        return

    tiling = replace(
        tiling,
        groups=whole_warps(tiling, 128 // tiling.threads_per_row),
        rows_per_thread=2 if tiling.chunks == 1 else 1,
    )
    plain = not (spec.has("residual") or spec.has("gate") or spec.has("q"))
    if spec.width % tiling.chunk:
        # Shifted rows already wait in shared memory. Left to itself, the compiler spills to reach 40 registers.
        tiling = replace(tiling, blocks_per_sm=max(1, (1152 if tiling.chunks < 4 else 768) // tiling.threads))
    elif tiling.chunks > 6:  # staging frees the registers for a second block on each SM: 1.39 -> 1.06 at width 262144
        tiling = replace(tiling, stages=1, early_parameters=early, blocks_per_sm=2)
    elif not spec.formula.center:
        tiling = replace(tiling, early_parameters=early)
    elif plain and tiling.chunks > 1:
        # Two rows share each load of the weight and bias: 1.04 -> 1.00 at 16384 x 4096, and 1.24 -> 1.01 at 1024 rows.
        exact = tiling.columns_per_round == spec.width
        if (early and exact) or tiling.cluster > 1:
            tiling = replace(tiling, rows_per_thread=2, stages=1, early_parameters=early)
        elif tiling.chunks < 4:
            tiling = replace(tiling, rows_per_thread=2)
    yield tiling
    yield replace(tiling, rows_per_thread=1, stages=0, early_parameters=False)


def with_prefetch(spec: NormSpec, tiling: Tiling) -> Tiling:
    """Looking ahead costs 3% where reads outnumber writes (a gate, FP8 output), and 2% on the widest rows."""
    if tiling.prefetched_tiles or tiling.rounds > 1:
        return tiling
    tiles = max(1, LOOKAHEAD_BYTES // (input_bytes(spec) * tiling.tile_rows))
    ahead = input_bytes(spec) <= input_bytes(spec, written=True) and tiling.chunks <= 6
    return replace(tiling, prefetched_tiles=tiles * (2 if spec.has("residual") else 1), lookahead=tiles * ahead)


def backward_tilings(spec: NormSpec, target: Target) -> Iterator[Tiling]:
    """One block on each SM, with 48 to 64 KB in its ring.

    More in flight is slower: at width 4096, 32 KB took 1.17, 48 KB 1.03, 64 KB 1.06 and 128 KB 1.17.
    """
    width, chunk, center = spec.width, chunk_elements(spec.row_dtype), spec.formula.center
    if width <= 1024 * chunk:
        tiling = best_team(spec, range(1, 4), idle_cost=1.0)
    else:
        tiling = wide_team(width, chunk, target, [(512, 2), (512, 4)])
    if tiling.rounds > 1:
        yield tiling
        return
    row_bytes, heavy = input_bytes(spec) // tiling.cluster, center or spec.has("gate")
    most_threads = 256 if tiling.chunks > 2 else 384 if heavy else 512  # spills took 1.2 to 2.0
    budget = 32 * KIB if tiling.threads_per_row < WARP and not heavy else 26 * KIB
    groups = (
        1
        if tiling.cluster > 1
        else whole_warps(tiling, min(budget // row_bytes, most_threads // tiling.threads_per_row))
    )
    tile_bytes = groups * row_bytes
    tiling = replace(tiling, groups=groups, blocks_per_sm=1, early_parameters=tiling.chunks < 4, prefetched_tiles=2)
    stages = max(2, min(6, (58 * KIB) // tile_bytes))
    # Where even two stages are too many, half of a tile waits: 1.08 -> 1.05 at width 8192.
    yield replace(tiling, stages=stages, staggered=tile_bytes > 30 * KIB and tiling.cluster == 1 and not center)
    yield tiling


def transposed_tilings(spec: NormSpec, plain: Tiling) -> Iterator[Tiling]:
    """A tile of 64 rows makes whole cache lines; wide rows get as many as fit."""
    if plain.cluster == 1 and plain.rounds == 1:
        threads = 128 if spec.width < 512 else 256
        groups = max(WARP // plain.lanes, power_of_two(threads // plain.threads_per_row + 1) // 2)
        tiling = Tiling(
            plain.chunk, plain.threads_per_row, plain.chunks, groups=groups, early_parameters=spec.kernel == "backward"
        )
        for rows in (64, 32, 16, 8)[spec.width > 768 :]:
            yield replace(tiling, passes=max(1, rows // groups))


def tiling_for(spec: NormSpec, target: Target, few_rows: bool) -> Tiling | None:
    """None if the operands' accesses need more shared memory than the target has."""
    forward = spec.kernel == "forward"
    tilings = forward_tilings(spec, target, few_rows) if forward else backward_tilings(spec, target)
    if any(operand.access is Access.TRANSPOSED for operand in spec.operands):
        tilings = transposed_tilings(spec, next(tilings))
    tiling = next((each for each in tilings if shared_memory_bound(spec, each) <= target.shared_memory), None)
    return with_prefetch(spec, tiling) if tiling and forward else tiling

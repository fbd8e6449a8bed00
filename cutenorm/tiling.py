"""Pure functions from a spec and a target to a kernel's shape. kernels/geometry.py explains the words."""

import math
from dataclasses import dataclass, replace

from .spec import ITEMSIZE, QUANT_BLOCK, VECTOR_BYTES, Access, FinishSpec, NormSpec, Operand, Spec, Target, TransposeSpec

WARP = 32
FINISH_THREADS = 256
FINISH_COLUMNS = 32
TRANSPOSE_THREADS = 256
PADDING_BYTES = 1536  # the most that aligning the shared buffers adds


@dataclass(frozen=True)
class Tiling:
    # These five fix the order of summation, so they depend on nothing but the width, the row's dtype and the target.
    chunk: int  # elements in 16 bytes of the normalised row
    threads_per_row: int  # in one block
    chunks: int  # of one row, in one thread
    cluster: int = 1  # blocks that share a row
    rounds: int = 1  # more than one: the row does not fit on the chip, and is streamed

    groups: int = 1  # rows that a block works on side by side
    rows_per_thread: int = 1
    passes: int = 1  # over a transposed tile
    stages: int = 0  # of the cp.async ring; 0 loads straight into registers
    blocks_per_sm: int = 0  # caps the registers, and the persistent grid
    early_parameters: bool = False  # load weight and bias with the row, not just before their use
    prefetching_blocks: int = 0  # the first blocks, which may start while the previous kernel still runs
    prefetched_tiles: int = 0
    lookahead: int = 0

    @property
    def lanes(self) -> int:
        return math.gcd(self.threads_per_row, WARP)

    @property
    def warps(self) -> int:
        return self.threads_per_row // self.lanes

    @property
    def threads(self) -> int:
        return self.threads_per_row * self.groups

    @property
    def tile_rows(self) -> int:
        return self.groups * self.rows_per_thread * self.passes

    @property
    def columns_per_round(self) -> int:
        return self.cluster * self.threads_per_row * self.chunks * self.chunk


@dataclass(frozen=True)
class Variant:
    """All that the compiler needs."""

    spec: Spec
    target: Target
    tiling: Tiling | None = None

    @property
    def threads(self) -> int:
        if self.tiling:
            return self.tiling.threads
        return FINISH_THREADS if isinstance(self.spec, FinishSpec) else TRANSPOSE_THREADS

    @property
    def cluster(self) -> int:
        return self.tiling.cluster if self.tiling else 1


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def chunk_elements(row_dtype: str) -> int:
    return VECTOR_BYTES // ITEMSIZE[row_dtype]


def partials_pitch(width: int, tiling: Tiling) -> int:
    return ceil_div(width, tiling.chunk) * tiling.chunk


def transpose_tile(spec: TransposeSpec) -> int:
    return 128 if spec.vectors and spec.itemsize < 4 else 64


def is_staged(spec: NormSpec, operand: Operand, tiling: Tiling) -> bool:
    """Whether an input comes through the cp.async ring."""
    if operand.written or operand.is_parameter or operand.name == "scale":
        return False
    whole_vectors = operand.access is Access.VECTOR and spec.width % tiling.chunk == 0
    return operand.access is Access.SHIFTED or (tiling.stages > 0 and (whole_vectors or operand.access is Access.SCALAR))


def ring_stages(operand: Operand, tiling: Tiling) -> int:
    return 1 if operand.written else max(1, tiling.stages)


def slot_bytes(operand: Operand, tiling: Tiling) -> int:
    """The shared memory for one warp's piece of one row."""
    if operand.access is Access.SCALAR:
        return 4
    size = tiling.lanes * tiling.chunks * tiling.chunk * operand.itemsize
    return (ceil_div(size, VECTOR_BYTES) + 1) * VECTOR_BYTES if operand.access is Access.SHIFTED else size


def reduction_bytes(tiling: Tiling) -> int:
    """One team's buffer: up to three fp32 numbers for each row and warp."""
    return 12 * tiling.rows_per_thread * power_of_two(tiling.warps * tiling.cluster)


def shared_memory_bound(spec: NormSpec, tiling: Tiling) -> int:
    slots = tiling.threads // tiling.lanes * tiling.rows_per_thread
    total, spare_tiles = 0, []
    for operand in spec.operands:
        if is_staged(spec, operand, tiling) or operand.access is Access.SHIFTED:
            total += ring_stages(operand, tiling) * slots * slot_bytes(operand, tiling)
        elif operand.access.transposed and operand.written and operand.itemsize in spare_tiles:
            spare_tiles.remove(operand.itemsize)
        elif operand.access.transposed:
            spare_tiles += [] if operand.written else [operand.itemsize]
            skew = max(4, WARP // tiling.lanes * operand.itemsize)
            total += ceil_div(spec.width, tiling.chunk) * (tiling.chunk * tiling.tile_rows * operand.itemsize + skew)
    summing_groups = 4 * tiling.groups * tiling.columns_per_round if spec.kernel == "backward" and tiling.groups > 1 else 0
    reduction = 2 * tiling.groups * reduction_bytes(tiling) if tiling.warps * tiling.cluster > 1 else 0
    return max(total + reduction + PADDING_BYTES, summing_groups)


def team(width: int, chunk: int, chunks: int, cluster: int = 1, lanes: int = WARP) -> Tiling:
    """The smallest team that holds the row with at most `chunks` chunks a thread."""
    needed = ceil_div(width, chunk * cluster)
    threads = ceil_div(needed, chunks)
    threads = power_of_two(threads) if threads <= lanes else ceil_div(threads, lanes) * lanes
    return Tiling(chunk, threads, ceil_div(needed, threads), cluster)


def streaming_team(width: int, chunk: int, chunks: int, cluster: int) -> Tiling:
    tiling = Tiling(chunk, 512, chunks, cluster)
    return replace(tiling, rounds=ceil_div(width, tiling.columns_per_round))


def forward_team(spec: NormSpec, target: Target) -> Tiling:
    width, chunk = spec.width, chunk_elements(spec.row_dtype)
    cluster = power_of_two(ceil_div(width, 4096 * chunk))
    if cluster > (8 if target.clusters else 1):
        return streaming_team(width, chunk, 4, 8 if target.clusters else 1)
    tiling = team(width, chunk, 4, cluster)
    if width % QUANT_BLOCK == 0 and tiling.lanes * chunk < QUANT_BLOCK:
        return team(width, chunk, width // QUANT_BLOCK)
    return tiling


def forward_tiling(spec: NormSpec, target: Target, few_rows: bool) -> Tiling:
    tiling = forward_team(spec, target)
    if few_rows:
        groups = max(1, WARP // tiling.threads_per_row)
        return replace(tiling, groups=groups, early_parameters=tiling.threads_per_row <= 512, prefetching_blocks=2048, blocks_per_sm=1)
    return replace(tiling, groups=max(1, 128 // tiling.threads_per_row), rows_per_thread=max(1, 4 // tiling.chunks))


def backward_tiling(spec: NormSpec, target: Target) -> Tiling:
    width, chunk = spec.width, chunk_elements(spec.row_dtype)
    cluster = power_of_two(ceil_div(width, 2048 * chunk))
    if cluster > (8 if target.clusters else 1):
        return streaming_team(width, chunk, 2, 8 if target.clusters else 1)
    tiling = team(width, chunk, 1 if width <= 1024 * chunk else 2, cluster)
    tiling = replace(tiling, groups=max(1, 512 // tiling.threads_per_row), early_parameters=True)
    tiling = replace(tiling, blocks_per_sm=1024 // tiling.threads)
    for stages in (4, 3, 2):
        staged = replace(tiling, stages=stages)
        if shared_memory_bound(spec, staged) * tiling.blocks_per_sm <= target.shared_memory:
            return staged
    return tiling


def transposed_tiling(spec: NormSpec, target: Target, plain: Tiling) -> Tiling | None:
    """A tile of 32 rows or more makes 64-byte runs in global memory; wide rows get as many as fit."""
    if plain.cluster > 1 or plain.rounds > 1:
        return None
    groups = max(1, power_of_two(256 // plain.threads_per_row + 1) // 2)
    tiling = replace(plain, groups=groups, rows_per_thread=1, stages=0, prefetching_blocks=0)
    for rows in (32, 16, 8):
        candidate = replace(tiling, passes=max(1, rows // groups))
        if shared_memory_bound(spec, candidate) <= target.shared_memory:
            return candidate
    return None


def tiling_for(spec: NormSpec, target: Target, few_rows: bool) -> Tiling | None:
    """None if the operands' accesses need more shared memory than the target has."""
    tiling = forward_tiling(spec, target, few_rows) if spec.kernel == "forward" else backward_tiling(spec, target)
    if any(operand.access.transposed for operand in spec.operands):
        return transposed_tiling(spec, target, tiling)
    return tiling if shared_memory_bound(spec, tiling) <= target.shared_memory else None


def has_few_rows(rows: int, width: int) -> bool:
    return rows * width <= 2**21

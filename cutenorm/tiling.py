"""The shape of a kernel, and the shared memory that follows from it. kernels/geometry.py explains the words."""

import math
from dataclasses import dataclass

from .spec import ITEMSIZE, VECTOR_BYTES, Access, FinishSpec, NormSpec, Operand, Spec, Target, TransposeSpec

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
    patches: int = 1  # of a transposed tile, that a thread has in flight
    stages: int = 0  # of the cp.async ring; 0 loads straight into registers
    staggered: bool = False  # of the next tile, only x is requested before this one has arrived
    blocks_per_sm: int = 0  # caps the registers, and the persistent grid
    early_parameters: bool = False  # load weight and bias with the row, not just before their use
    prefetched_tiles: int = 0  # go to the L2 cache while the previous kernel still runs; backward: in each block
    lookahead: int = 0  # each block asks for the tile this far ahead in the L2 cache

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


def padded_width(width: int, tiling: Tiling) -> int:
    return ceil_div(width, tiling.chunk) * tiling.chunk


def transpose_tile(spec: TransposeSpec) -> tuple[int, int]:
    """The rows and columns of the source that a block takes."""
    side = 128 if spec.itemsize < 4 else 64
    return side, side if spec.vectors else 64


def transpose_lead(spec: TransposeSpec) -> int:
    """Tiles of an unaligned matrix start this many rows early, since their stores start at the next aligned vector."""
    return 0 if spec.vectors else VECTOR_BYTES // spec.itemsize


def is_staged(spec: NormSpec, operand: Operand, tiling: Tiling) -> bool:
    """Whether an input comes through the cp.async ring."""
    if operand.written or operand.is_parameter or operand.name == "scale":
        return False
    whole_vectors = operand.access is Access.VECTOR and spec.width % tiling.chunk == 0
    return operand.access is Access.SHIFTED or (
        tiling.stages > 0 and (whole_vectors or operand.access is Access.SCALAR)
    )


def ring_stages(operand: Operand, tiling: Tiling) -> int:
    return 1 if operand.written else max(1, tiling.stages)


def slot_bytes(operand: Operand, tiling: Tiling) -> int:
    """The shared memory for one warp's piece of one row."""
    if operand.access is Access.SCALAR:
        return 4
    size = tiling.lanes * tiling.chunks * tiling.chunk * operand.itemsize
    return (ceil_div(size, VECTOR_BYTES) + 1) * VECTOR_BYTES if operand.access is Access.SHIFTED else size


def tile_pitch(operand: Operand, width: int, tiling: Tiling) -> int:
    """Bytes from one row of a transposed tile to the next: eight lanes that store side by side hit all 32 banks."""
    skew = max(VECTOR_BYTES, 128 * operand.run // tiling.tile_rows)
    return ceil_div(padded_width(width, tiling) * operand.itemsize - skew, 2 * skew) * 2 * skew + skew


def reduction_bytes(tiling: Tiling) -> int:
    """One team's buffer: up to three fp32 numbers for each row and warp."""
    return 12 * tiling.rows_per_thread * power_of_two(tiling.warps * tiling.cluster)


def shared_memory_bound(spec: NormSpec, tiling: Tiling) -> int:
    slots = tiling.threads // tiling.lanes * tiling.rows_per_thread
    total = PADDING_BYTES + (2 * tiling.groups * reduction_bytes(tiling) if tiling.warps * tiling.cluster > 1 else 0)
    spare_tiles: list[tuple[int, int]] = []
    for operand in spec.operands:
        kind = (operand.itemsize, operand.run)
        if is_staged(spec, operand, tiling) or operand.access is Access.SHIFTED:
            total += ring_stages(operand, tiling) * slots * slot_bytes(operand, tiling)
        elif operand.access is Access.TRANSPOSED and operand.written and kind in spare_tiles:
            spare_tiles.remove(kind)
        elif operand.access is Access.TRANSPOSED:
            spare_tiles += [] if operand.written else [kind]
            total += tiling.tile_rows * tile_pitch(operand, spec.width, tiling)
    sums_groups = spec.kernel == "backward" and tiling.groups > 1
    return max(total, 4 * tiling.groups * tiling.columns_per_round if sums_groups else 0)

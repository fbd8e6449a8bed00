"""The shape of a kernel, and the shared memory that follows from it. kernels/geometry.py explains the words."""

import math
from collections import defaultdict
from dataclasses import dataclass

from .spec import ITEMSIZE, VECTOR_BYTES, Access, FinishSpec, NormSpec, Operand, Spec, Target, TransposeSpec

WARP = 32
SECTOR = 32  # bytes that the L2 cache moves at a time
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
    blocks_per_sm: int = 0  # caps the registers, and the persistent grid
    few_blocks: bool = False  # forward: a long launch has no more than `blocks_per_sm` on an SM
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

    @property
    def blocks_per_sm(self) -> int:
        """0 leaves the registers to the compiler. It then delays an aligned transpose's loads: 1.12, against 1.05."""
        if self.tiling:
            return self.tiling.blocks_per_sm
        return 4 if isinstance(self.spec, TransposeSpec) and self.spec.vectors else 0


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def chunk_elements(row_dtype: str) -> int:
    return VECTOR_BYTES // ITEMSIZE[row_dtype]


def padded_width(width: int, tiling: Tiling) -> int:
    return ceil_div(width, tiling.chunk) * tiling.chunk


def transpose_side(spec: TransposeSpec) -> int:
    """Of the square that a block takes."""
    return 128 if spec.itemsize < 4 else 64


def transpose_lead(spec: TransposeSpec) -> int:
    """Tiles of an unaligned matrix start this many rows early, since their stores start at the next sector."""
    return 0 if spec.vectors else SECTOR // spec.itemsize


def is_staged(spec: NormSpec, operand: Operand, tiling: Tiling) -> bool:
    """Whether an input comes through the cp.async ring."""
    if operand.written or operand.is_parameter or operand.name == "scale":
        return False
    whole_vectors = operand.access is Access.VECTOR and spec.width % tiling.chunk == 0
    fits_ring = whole_vectors or operand.access is Access.SCALAR
    return operand.access is Access.SHIFTED or (tiling.stages > 0 and fits_ring)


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


def tile_bytes(operand: Operand, width: int, tiling: Tiling) -> int:
    return tiling.tile_rows * tile_pitch(operand, width, tiling)


def tile_owners(spec: NormSpec) -> dict[str, str]:
    """Whose tile each transposed operand uses. An output can take an input's: one thread reads and writes a chunk."""
    owners: dict[str, str] = {}
    spare: dict[tuple[int, int], list[str]] = defaultdict(list)
    for operand in spec.operands:
        if operand.access is Access.TRANSPOSED:
            alike = spare[operand.itemsize, operand.run]
            owners[operand.name] = alike.pop(0) if operand.written and alike else operand.name
            if not operand.written:
                alike.append(operand.name)
    return owners


def reduction_bytes(tiling: Tiling) -> int:
    """One team's buffer: up to three fp32 numbers for each row and warp."""
    return 12 * tiling.rows_per_thread * power_of_two(tiling.warps * tiling.cluster)


def shared_memory_bound(spec: NormSpec, tiling: Tiling) -> int:
    slots = tiling.threads // tiling.lanes * tiling.rows_per_thread
    total = PADDING_BYTES + (2 * tiling.groups * reduction_bytes(tiling) if tiling.warps * tiling.cluster > 1 else 0)
    for operand in spec.operands:
        if is_staged(spec, operand, tiling) or operand.access is Access.SHIFTED:
            total += ring_stages(operand, tiling) * slots * slot_bytes(operand, tiling)
        elif operand.name in tile_owners(spec).values():
            total += tile_bytes(operand, spec.width, tiling)
    sums_groups = spec.kernel == "backward" and tiling.groups > 1
    return max(total, 4 * tiling.groups * tiling.columns_per_round if sums_groups else 0)

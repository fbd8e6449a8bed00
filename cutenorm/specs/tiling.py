"""The shape of a kernel, and the shared memory that follows from it. docs/kernels.md draws a tile."""

import hashlib
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from ..formula.analysis import pairings
from ..formula.dtypes import ITEMSIZE
from ..formula.pairing import Pairing
from .groups import FewPixelsSpec, GroupSpec, ShortenSpec, SlabTiling, has_ring
from .rows import VECTOR_BYTES, Access, FinishSpec, FormulaSpec, NormSpec, Operand, Parameter, Role, TransposeSpec
from .target import Target

WARP = 32
SECTOR = 32  # The L2 cache moves this many bytes at a time.
LINE = 128  # This many bytes are one cache line, and cover all 32 banks of shared memory.
FINISH_THREADS = 256
FINISH_COLUMNS = 32
FEW_PARTIALS = 8  # Up to here, one thread of the finishing kernel adds up all of its columns' partial sums.
SCALAR_PITCH = 4  # A partial sum of one number takes four floats, since the finishing kernel loads four at a time.
TRANSPOSE_THREADS = 256


@dataclass(frozen=True)
class RowSplit:
    """How a row is shared out among threads, which fixes the order of summation.

    For a forward it depends only on the width, the row's dtype, whether the formula takes a mean, and the target.
    """

    vector_size: int  # This many elements of the normalised row make 16 bytes.
    threads_per_row: int  # They are counted within one block.
    vectors: int  # One thread holds this many vectors of one row.
    cluster: int = 1  # This many blocks share a row.
    column_tiles: int = 1  # With more than one, the row does not fit on the chip, and is read again for each reduction.

    @property
    def lanes(self) -> int:
        return math.gcd(self.threads_per_row, WARP)

    @property
    def warps(self) -> int:
        return self.threads_per_row // self.lanes

    @property
    def block_columns(self) -> int:
        return self.threads_per_row * self.vectors * self.vector_size

    @property
    def tile_columns(self) -> int:
        return self.cluster * self.block_columns


@dataclass(frozen=True)
class Tiling(RowSplit):
    """What the shapes of the forward and the backward kernel have in common."""

    block_rows: int = 1  # A block's threads work on this many rows side by side.
    rows_per_thread: int = 1
    passes: int = 1  # A column-major tile takes this many passes.
    stages: int = 0  # The cp.async ring has this many stages. With 0, loads go straight into registers.
    blocks_per_sm: int = 0  # It caps the registers, and the size of a persistent grid.
    early_parameters: bool = False  # Parameters are loaded with the row, and not just before their use.
    # This many tiles (in a backward, of each block) go to the L2 cache while the previous kernel still runs.
    prefetched_tiles: int = 0
    lookahead: int = 0  # Each block asks for the tile this far ahead in the L2 cache.

    @property
    def threads(self) -> int:
        return self.threads_per_row * self.block_rows

    @property
    def tile_rows(self) -> int:
        return self.block_rows * self.rows_per_thread * self.passes


@dataclass(frozen=True)
class ForwardTiling(Tiling):
    patches: int = 1  # A thread has this many patches of a column-major tile in flight.
    few_blocks: bool = False  # A long launch has no more than `blocks_per_sm` blocks on an SM.


@dataclass(frozen=True)
class BackwardTiling(Tiling):
    next_tile: bool = False  # The next column-major tile is on its way to shared memory, as it lies.


@dataclass(frozen=True)
class PairSpec:
    """The two parts of a formula in one launch. Each block works on one of them."""

    parts: tuple["Variant", ...]
    kernel: Literal["pair"] = "pair"

    def parameters(self) -> list[Parameter]:
        addresses, others = list[Parameter](), list[Parameter]([("second_share", "q")])
        for index, part in enumerate(self.parts):
            assert isinstance(part.spec, NormSpec)
            own = [(f"{index}.{name}", code) for name, code in part.spec.parameters()]
            addresses += own[: len(part.spec.operands)]
            others += [*own[len(part.spec.operands) :], (f"{index}.grid_x", "q"), (f"{index}.grid_y", "q")]
        return addresses + sorted(others, key=lambda parameter: parameter[1] == "f")


Spec = NormSpec | PairSpec | GroupSpec | FewPixelsSpec | ShortenSpec | FinishSpec | TransposeSpec


@dataclass(frozen=True, repr=False)
class Variant:
    """All that the compiler needs."""

    spec: Spec
    target: Target
    tiling: Tiling | None = None

    def __repr__(self) -> str:
        """Returns a short hash, because the DSL puts this text in the kernel's symbol."""
        return hashlib.sha256(repr((self.spec, self.target, self.tiling)).encode()).hexdigest()[:24]

    @property
    def shape(self) -> Tiling | SlabTiling | None:
        return self.spec.tiling if isinstance(self.spec, GroupSpec) else self.tiling

    @property
    def threads(self) -> int:
        if self.shape:
            return self.shape.threads
        if isinstance(self.spec, PairSpec):
            return max(part.threads for part in self.spec.parts)
        return {"finish": FINISH_THREADS, "shorten": WARP}.get(self.spec.kernel, TRANSPOSE_THREADS)

    @property
    def cluster(self) -> int:
        return self.shape.cluster if self.shape else 1

    @property
    def blocks_per_sm(self) -> int:
        """Returns the blocks that must fit on an SM, which caps the registers.

        0 leaves them to the compiler, which then delays an aligned transpose's loads: 1.12 times a copy, against 1.05.
        """
        if self.shape:
            return self.shape.blocks_per_sm
        if isinstance(self.spec, PairSpec):
            return min(part.blocks_per_sm for part in self.spec.parts)
        return 4 if isinstance(self.spec, TransposeSpec) and self.spec.vectors else 0


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def vector_size_of(row_dtype: str) -> int:
    return VECTOR_BYTES // ITEMSIZE[row_dtype]


def padded_width(width: int, tiling: Tiling) -> int:
    return ceil_div(width, tiling.vector_size) * tiling.vector_size


def sum_pitch(channels: int) -> int:
    """Returns the floats in a partial row of a sum over pixels. The finishing kernel loads four at a time."""
    return ceil_div(channels, 4) * 4


def finish_blocks(width: int, partials: int) -> int:
    """Returns the blocks that the finishing kernel needs for one row of a sum."""
    return ceil_div(width, 4 * FINISH_THREADS if partials <= FEW_PARTIALS else FINISH_COLUMNS)


def transpose_side(spec: TransposeSpec) -> int:
    """Returns the side of the square that a block transposes."""
    return 128 if spec.itemsize < 4 else 64


def transpose_lead(spec: TransposeSpec) -> int:
    """Returns how many rows early the tiles of an unaligned matrix start, since their stores start at
    the next sector.
    """
    return 0 if spec.vectors else SECTOR // spec.itemsize


def is_staged(spec: NormSpec, operand: Operand, tiling: Tiling) -> bool:
    """Tests whether an input comes through the cp.async ring."""
    if operand.written or operand.role in (Role.PARAMETER, Role.TABLE):
        return False
    whole_vectors = operand.access is Access.VECTOR and spec.width % tiling.vector_size == 0
    statistic = operand.access is Access.SCALAR and operand.dtype == "float32" and spec.kernel == "backward"
    return operand.access is Access.SHIFTED or (tiling.stages > 0 and (whole_vectors or statistic))


def ring_stages(operand: Operand, tiling: Tiling) -> int:
    return 1 if operand.written else max(1, tiling.stages)


def slot_bytes(operand: Operand, tiling: Tiling) -> int:
    """Returns the shared memory for one warp's columns of one row."""
    if operand.access is Access.SCALAR:
        return 4
    size = tiling.lanes * tiling.vectors * tiling.vector_size * operand.itemsize
    return (ceil_div(size, VECTOR_BYTES) + 1) * VECTOR_BYTES if operand.access is Access.SHIFTED else size


def tile_pitch(operand: Operand, width: int, tiling: Tiling) -> int:
    """Returns the bytes from one row of a column-major tile to the next, such that eight lanes that store side by side
    hit all 32 banks.
    """
    skew = max(VECTOR_BYTES, 128 * operand.run // tiling.tile_rows)
    return ceil_div(padded_width(width, tiling) * operand.itemsize - skew, 2 * skew) * 2 * skew + skew


def tile_bytes(operand: Operand, width: int, tiling: Tiling) -> int:
    return tiling.tile_rows * tile_pitch(operand, width, tiling)


def next_tile_bytes(operand: Operand, width: int, tiling: Tiling) -> int:
    """Returns the shared memory for the column-major tile that is on its way.

    cp.async moves no fewer than four bytes.
    """
    is_input = operand.access is Access.COLUMN_MAJOR and not operand.written
    if isinstance(tiling, BackwardTiling) and tiling.next_tile and is_input and operand.run * operand.itemsize >= 4:
        return tiling.tile_rows * padded_width(width, tiling) * operand.itemsize
    return 0


def comes_with_tile(spec: NormSpec, operand: Operand) -> bool:
    """Tests for a statistic that is read for a whole column-major tile at once, and not for each pass over it."""
    is_statistic = operand.role is Role.SIDE and not operand.written and operand.dtype == "float32"
    return (
        is_statistic and spec.kernel == "backward" and any(each.access is Access.COLUMN_MAJOR for each in spec.operands)
    )


def tile_owners(spec: NormSpec) -> dict[str, str]:
    """Returns whose tile each column-major operand uses.

    An output can take an input's, since a vector belongs to one thread.
    """
    owners: dict[str, str] = {}
    spare: dict[tuple[int, int], list[str]] = defaultdict(list)
    for operand in spec.operands:
        if operand.access is Access.COLUMN_MAJOR:
            alike = spare[operand.itemsize, operand.run]
            owners[operand.name] = alike.pop(0) if operand.written and alike else operand.name
            if not operand.written:
                alike.append(operand.name)
    return owners


def exchanged_values(spec: FormulaSpec, tiling: Tiling) -> int:
    """Returns the most fp32 numbers that a warp hands to the others of its row at once. A Welford step takes three."""
    return tiling.rows_per_thread * max([3, *map(len, spec.rounds)])


def ring_bytes(operand: Operand, tiling: Tiling) -> int:
    slots = tiling.threads // tiling.lanes * tiling.rows_per_thread
    return ring_stages(operand, tiling) * slots * slot_bytes(operand, tiling)


def rotates_in_registers(pairing: Pairing, tiling: Tiling) -> bool:
    """Tests whether a pair lies in one vector, or in two whose numbers within their warp differ in one bit."""
    if not pairing.keeps_whole(tiling.vector_size):
        return False
    edges = (pairing.head, pairing.start, tiling.lanes * tiling.vectors * tiling.vector_size)
    return bool(pairing.adjacent) or (pairing.size.bit_count() == 1 and all(edge % pairing.size == 0 for edge in edges))


def rotation_bytes(spec: NormSpec, tiling: Tiling) -> int:
    """Returns the shared memory in which a rotation's pairs meet, as fp32, where they cannot meet in registers."""
    in_registers = all(rotates_in_registers(each, tiling) for each in pairings(spec.formula))
    return 0 if in_registers else 4 * tiling.block_rows * tiling.tile_columns


def exchange_bytes(spec: FormulaSpec, tiling: Tiling) -> int:
    warps = tiling.warps * tiling.cluster
    return 2 * 4 * tiling.block_rows * exchanged_values(spec, tiling) * power_of_two(warps) if warps > 1 else 0


def few_pixels_bytes(spec: FewPixelsSpec, tiling: Tiling) -> int:
    """Returns the most shared memory that the GroupNorm kernel for small images needs."""
    rings = [ring_stages(each, tiling) * each.itemsize for each in filter(has_ring, spec.operands)]
    sums = 4 * len(spec.having(Role.SUM, written=True)) * tiling.vector_size // spec.pixels
    buffers = [tiling.threads * each for each in (sums, *(tiling.vector_size * size for size in rings))]
    return sum(ceil_div(size, LINE) * LINE for size in (*buffers, exchange_bytes(spec, tiling)))


def shared_memory_bound(spec: NormSpec, tiling: Tiling) -> int:
    # The cluster's barriers take 16 bytes.
    buffers = [16, rotation_bytes(spec, tiling), exchange_bytes(spec, tiling)]
    for operand in spec.operands:
        if is_staged(spec, operand, tiling) or operand.access is Access.SHIFTED:
            buffers.append(ring_bytes(operand, tiling))
        elif operand.name in tile_owners(spec).values():
            buffers += [tile_bytes(operand, spec.width, tiling), next_tile_bytes(operand, spec.width, tiling)]
        elif comes_with_tile(spec, operand):
            buffers.append(8 * tiling.tile_rows)
    if spec.having(Role.SUM, written=True) and tiling.block_rows > 1:
        table = 4 * tiling.block_rows * tiling.tile_columns  # It takes over a buffer, if one is large enough.
        buffers.append(table if table > max(buffers) else 0)
    return sum(ceil_div(size, LINE) * LINE for size in buffers)

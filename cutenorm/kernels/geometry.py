"""Which rows and columns a thread owns.

A *team* of threads shares a row; a block holds `groups` teams, or is one part of a team that spans a cluster.
A *chunk* is 16 bytes of the normalised row. Each warp of a team owns one run of columns, its *piece*, and lane `l`
owns chunks `l`, `l + lanes`, `l + 2 * lanes` ... of it. This is the same for every operand and every way of reaching
it, which is why alignment and strides cannot change a row's bits.
"""

from dataclasses import dataclass

from cutlass import Float32, Int32, Int64, Uint32, Uint64, cute

from ..spec import Operand
from ..tiling import Tiling
from .dsl import Value, Vector, elements, select, vector_of

Arguments = dict[str, Value]


def split_index(index: Value, divisor: int) -> tuple[Value, Value]:
    unsigned = Uint32(index)
    return Int32(unsigned // divisor), Int32(unsigned % divisor)


def widened(index: Value) -> Value:
    """Indices are never negative, and multiplying by an unsigned one takes fewer instructions."""
    return index if isinstance(index, Int64) else Int64(Uint64(Uint32(index)))


def coordinates(index: Value, axes: range, arguments: Arguments) -> list[Value]:
    """Unravels `index` over `axes`. The host turned each division into a multiplication and a shift."""
    found: list[Value] = []
    signed, unsigned = (Int64, Uint64) if isinstance(index, Int64) else (Int32, Uint32)
    for axis in reversed(axes[1:]):
        magic = arguments[f"magic{axis}"] if signed is Int64 else (arguments[f"magic{axis}"] >> 32) + 1
        quotient = signed(cute.arch.mul_hi(unsigned(magic), unsigned(index * 2)) >> unsigned(arguments[f"shift{axis}"]))
        found.insert(0, index - quotient * signed(arguments[f"size{axis}"]))
        index = quotient
    return [index, *found] if axes else []


@dataclass(frozen=True, eq=False)
class Row:
    coordinates: list[Value]
    valid: Value = True
    index: int = 0  # among the rows that this thread holds at once
    slot: Value = 0  # among the rows of the block's tile

    def address(self, operand: Operand, arguments: Arguments) -> Value:
        address = arguments[operand.name]
        for axis in range(operand.axes):
            address = address + widened(self.coordinates[axis]) * arguments[f"{operand.name}_stride{axis}"]
        return address


class Place:
    """A thread's position in its block and its team."""

    def __init__(self, tiling: Tiling) -> None:
        self.thread = cute.arch.thread_idx()[0]
        self.group: Value
        self.group, member = (
            (0, self.thread) if tiling.groups == 1 else split_index(self.thread, tiling.threads_per_row)
        )
        warp, self.lane = split_index(member, tiling.lanes)
        self.unit, self.rank = split_index(cute.arch.block_idx()[0], tiling.cluster)
        self.warp = (0 if tiling.warps == 1 else warp) + (0 if tiling.cluster == 1 else self.rank * tiling.warps)
        self.leads = (member == 0) & (self.rank == 0)


class Piece:
    """The columns that a thread's warp owns in one round."""

    def __init__(self, width: int, tiling: Tiling, place: Place, round_index: Value = 0) -> None:
        self.width, self.tiling, self.lane = width, tiling, place.lane
        self.size = tiling.lanes * tiling.chunks * tiling.chunk
        self.first = Int32(place.warp * self.size)
        if tiling.rounds > 1:  # the padded width may pass 2^31
            self.first = Int64(self.first) + Int64(round_index) * tiling.columns_per_round
        self.last_first = tiling.columns_per_round * tiling.rounds - self.size
        self.tail = width % tiling.chunk

    def column(self, k: int) -> Value:
        return self.first + (self.lane + k * self.tiling.lanes) * self.tiling.chunk

    def holds(self, k: int, element: int = 0) -> Value:
        """Whether that element of chunk `k` is inside the row. Plain True where it is for every thread."""
        if self.last_first + ((k + 1) * self.tiling.lanes - 1) * self.tiling.chunk + element < self.width:
            return True
        return self.column(k) < (self.width if element < self.tail else self.width - self.tail)

    def holds_all(self, k: int) -> Value:
        return self.holds(k, self.tiling.chunk - 1)

    def may_hold_tail(self, k: int) -> bool:
        """Whether chunk `k` is, for some thread, the one in which the row ends early."""
        return self.tail > 0 and self.width // self.tiling.chunk // self.tiling.lanes % self.tiling.chunks == k

    def holds_tail(self, k: int) -> Value:
        return self.column(k) == self.width - self.tail

    def masked(self, k: int, values: Vector) -> Vector:
        """`values`, with zeros past the end of the row."""
        if self.holds_all(k) is True:
            return values
        return vector_of([select(self.holds(k, index), value, 0.0) for index, value in enumerate(elements(values))])

    def count(self) -> Value:
        """How many elements of the row this thread holds."""
        chunk, total = self.tiling.chunk, 0.0
        for k in range(self.tiling.chunks):
            if self.holds_all(k) is True:
                total = total + chunk
                continue
            partial = select(self.holds(k), Float32(self.tail), 0.0) if self.may_hold_tail(k) else 0.0
            total = total + select(self.holds_all(k), Float32(chunk), partial)
        return total

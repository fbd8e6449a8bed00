"""Which columns a rotation pairs, written once for the host, the kernels and the CPU. A column may be a tensor."""

from typing import Any, NamedTuple

from .graph import Node

WIDEST_ROTATED = 16384  # A pair's columns meet inside one thread block.


class Pairing(NamedTuple):
    head: int  # The pattern repeats after this many columns.
    start: int  # This is the first of a head's columns that rotates.
    size: int  # This many of a head's columns rotate.
    adjacent: int  # 1 pairs neighbours, and 0 the two halves.

    @staticmethod
    def of(step: Node) -> "Pairing":
        """Reads a pairing from a step's last inputs, which are literals."""
        return Pairing(*(int(float(each.name)) for each in step.inputs[-len(Pairing._fields) :]))

    @property
    def is_valid(self) -> bool:
        inside = self.start >= 0 and 0 < self.size <= self.head - self.start
        return inside and self.size % 2 == 0 and self.adjacent in (0, 1)

    @property
    def distance(self) -> int:
        return 1 if self.adjacent else self.size // 2

    def keeps_whole(self, columns: int) -> bool:
        """Tests whether each aligned run of that many columns rotates as one, and has its partners in one such run."""
        return all(
            edge % columns == 0 for edge in (self.head, self.start, self.size if self.adjacent else self.distance)
        )

    def place(self, column: Any) -> Any:
        """Returns a column's position among those that rotate. It is `size` or more for the others."""
        return (column + (self.head - self.start if self.start else 0)) % self.head

    def rotates(self, column: Any) -> Any:
        return self.size == self.head or self.place(column) < self.size

    def leads(self, column: Any) -> Any:
        """Tests whether a column is the first of its pair."""
        return self.place(column) % 2 == 0 if self.adjacent else self.place(column) < self.distance

    def pair(self, column: Any) -> Any:
        return self.place(column) // 2 if self.adjacent else self.place(column) % self.distance


def column_numbers(rows: Any, width: int) -> Any:
    return rows.new_ones(width).long().cumsum(0) - 1


def rotate_in_torch(a: Any, *layout: Any) -> Any:
    pairing, columns = Pairing(*map(int, layout)), column_numbers(a, a.shape[-1])
    turned = (-a.roll(-pairing.distance, -1)).where(pairing.leads(columns), a.roll(pairing.distance, -1))
    return turned.where(pairing.place(columns) < pairing.size, 0.0)


def if_rotated_in_torch(a: Any, otherwise: Any, *layout: Any) -> Any:
    pairing = Pairing(*map(int, layout))
    return a.where(pairing.place(column_numbers(a, a.shape[-1])) < pairing.size, otherwise)


def angles_in_torch(table: Any, width: Any, _: Any, *layout: Any) -> Any:
    pairing, columns = Pairing(*map(int, layout)), column_numbers(table, int(width))
    entries = pairing.place(columns) if table.shape[-1] == pairing.size else pairing.pair(columns)
    return table[..., entries % table.shape[-1]].where(pairing.place(columns) < pairing.size, 0.0)


def look_up_in_torch(table: Any, positions: Any) -> Any:
    rank, inside = max(table.dim(), positions.dim()), (positions >= 0) & (positions < table.shape[-2])
    table, rows = (each[(None,) * (rank - each.dim())] for each in (table, positions.where(inside, 0).long()))
    return table.take_along_dim(rows, -2).where(inside, 0.0)

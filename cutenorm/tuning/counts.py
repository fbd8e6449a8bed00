"""What the tiling rules count in a formula. They know none of its options by name."""

from ..formula.steps import STEPS
from ..specs.rows import NormSpec, Role


def row_bytes(spec: NormSpec, written: bool = False) -> int:
    """Returns the bytes that one row reads, or writes, beside its parameters and statistics."""
    return spec.width * max(1, sum(each.itemsize for each in spec.having(Role.FULL_SIZE, written)))


def full_size_count(spec: NormSpec, written: bool = False) -> int:
    return len(spec.having(Role.FULL_SIZE, written))


def takes_moments(spec: NormSpec) -> bool:
    """Tests whether the formula takes a mean and a variance.

    A Welford step takes about twice the instructions of a sum of squares.
    """
    return any(STEPS[first.op].merge == "moments" for first, *_ in spec.rounds)


def column_sums(spec: NormSpec) -> int:
    """Counts the sums along a row. The terms of each stay in registers until its result is known."""
    return sum(map(len, spec.rounds))


def accumulators(spec: NormSpec) -> int:
    """Counts the sums over rows. Each takes a register for every column that a thread holds."""
    return sum(output.spans is not None and output.extent == "element" for output in spec.formula.outputs)


def is_16_bit(spec: NormSpec) -> bool:
    """Tests whether all rows, parameters and tables are in 16 bits, and so take the fewest registers."""
    return all(each.itemsize == 2 for each in spec.operands if each.role not in (Role.SIDE, Role.SUM))


def writes_bytes(spec: NormSpec) -> bool:
    return any(each.written and each.itemsize == 1 and each.role is not Role.SIDE for each in spec.operands)


def is_packed(spec: NormSpec) -> bool:
    """Tests whether the kernel writes two codes in a byte."""
    return bool(spec.having(Role.PACKED, written=True))


def updates_a_residual(spec: NormSpec) -> bool:
    """Tests whether the kernel reads two full-size tensors and writes two, as a residual add does."""
    return full_size_count(spec) > 1 and full_size_count(spec, written=True) > 1


def is_long(spec: NormSpec) -> bool:
    """Tests whether the formula has slow steps beside its arithmetic: random bits, a rotation or a pick."""
    return any(each.op in ("dropout", "rotate", "pick") for each in spec.formula.nodes)


def is_crowded(spec: NormSpec) -> bool:
    """Tests whether a backward keeps more than LayerNorm's four values for each column: two terms and two sums over
    rows.
    """
    return spec.costly_steps > 0 or accumulators(spec) > 2 or len(spec.rounds) > 1

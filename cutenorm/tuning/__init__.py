"""The rules that pick a tiling: a pure function of the spec and the target.

The figures in this package are times over a copy's, in bf16, on an H200 unless another card is named.
scripts/sweep.py times the alternatives.
"""

from collections.abc import Iterator

from ..specs.rows import SHARING_ROWS, Access, NormSpec
from ..specs.target import Target
from ..specs.tiling import Tiling, shared_memory_bound
from .backward import backward_tilings
from .backward import has_short_segments as has_short_segments
from .column_major import column_major_tilings
from .forward import FEW_ELEMENTS, forward_tilings
from .groups import MOST_PREFETCHED


def has_few_rows(rows: int, width: int) -> bool:
    return bool(rows <= FEW_ELEMENTS // width)


def row_count_samples(width: int) -> list[int]:
    """Returns a row count for each tiling that rows of this width can get."""
    return [max(1, min(2, FEW_ELEMENTS // width)), FEW_ELEMENTS // width + 2]


def axis_size_samples(elements: int) -> list[int]:
    """Returns sizes to try for a leading axis whose entries have that many elements: few and many, with whole runs of
    rows and without.
    """
    many = SHARING_ROWS * max(64, MOST_PREFETCHED // SHARING_ROWS // elements + 1)
    return [1, 3, SHARING_ROWS, many, many + 1]


def tiling_for(spec: NormSpec, target: Target, few_rows: bool) -> Tiling | None:
    """Returns the best tiling that fits in shared memory, or None if the operands' accesses need more than the target
    has.
    """
    tilings: Iterator[Tiling] = (
        forward_tilings(spec, target, few_rows)
        if spec.kernel == "forward"
        else backward_tilings(spec, target, few_rows)
    )
    if any(operand.access is Access.COLUMN_MAJOR for operand in spec.operands):
        tilings = column_major_tilings(spec, target, next(tilings))
    return next((each for each in tilings if shared_memory_bound(spec, each) <= target.shared_memory), None)

"""Low-level: a batched 2-D transpose through a tile of shared memory, with no bank conflicts on either side of it."""

from cutlass import Constexpr, Numeric, cute

from ...specs.tiling import Variant
from ..common.addresses import SharedMemory
from ..common.entry import follow_previous_kernel, named_arguments
from .ragged import transpose_ragged
from .square import Square
from .whole_vectors import transpose_aligned


@cute.kernel(preprocess=False)
def cutenorm_transpose(
    variant: Constexpr[Variant], shared: Constexpr[SharedMemory], values: tuple[Numeric, ...]
) -> None:
    tile = Square(variant.spec, named_arguments(variant, values))
    follow_previous_kernel(variant.target)
    (transpose_aligned if variant.spec.vectors else transpose_ragged)(tile, shared)

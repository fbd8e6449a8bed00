"""A batched 2-D transpose through a tile of shared memory, with no bank conflicts on either side of it."""

from ...spec import Target, TransposeSpec
from ..block import follow_previous_kernel
from ..dsl import SharedMemory
from ..geometry import Arguments
from .aligned import transpose_aligned
from .square import Square
from .unaligned import transpose_unaligned


def transpose(spec: TransposeSpec, target: Target, arguments: Arguments, shared: SharedMemory) -> None:
    tile = Square(spec, arguments)
    follow_previous_kernel(target)
    (transpose_aligned if spec.vectors else transpose_unaligned)(tile, shared)

"""Which part of which matrix a block transposes."""

from cutlass import Int32, Int64, Uint32, cute

from ...specs.rows import TransposeSpec
from ...specs.tiling import transpose_lead, transpose_side
from ..common.coordinates import Arguments, unravel, widened


class Square:
    """The part of a matrix that one block transposes.

    `source` and `target` are the addresses of its corner. `height` and `width` are what is left from there on.
    """

    def __init__(self, spec: TransposeSpec, arguments: Arguments) -> None:
        self.itemsize, self.side, self.lead = spec.itemsize, transpose_side(spec), transpose_lead(spec)
        height, width, block = arguments["height"], arguments["width"], Uint32(cute.arch.block_idx()[0])
        down = Uint32((height + (self.lead + self.side - 1)) // self.side)
        across = Uint32((width + (self.side - 1)) // self.side)
        self.top = Int64(block % down) * self.side - self.lead
        left, matrix = Int64(block // down % across) * self.side, Int32(block // down // across)
        self.height, self.width = height - self.top, width - left

        self.source_stride, self.source_column_stride = arguments["row_stride"], arguments["x_column_stride"]
        self.source = arguments["x"] + self.top * self.source_stride + left * self.source_column_stride
        for axis, coordinate in enumerate(unravel(matrix, range(spec.axes), arguments)):
            self.source = self.source + widened(coordinate) * arguments[f"x_stride{axis}"]
        self.tensor_start, self.tensor_end = arguments["x"], arguments["x"] + arguments["x_span"]
        self.target_stride = height * self.itemsize
        self.target = arguments["y"] + (Int64(matrix) * width + left) * self.target_stride + self.top * self.itemsize

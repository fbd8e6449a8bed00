"""What a row kernel, a finishing kernel or a transpose computes. Each description fixes its kernel's parameter list."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Literal

from ..formula.analysis import reduction_rounds
from ..formula.definition import Formula
from ..formula.dtypes import ITEMSIZE
from ..formula.graph import Node
from ..formula.steps import STEPS
from ..formula.text import from_text

VECTOR_BYTES = 16
MAX_WIDTH = 2**31 - 1
# A forward parameter with no stride along the last leading axis is the same for each aligned run of this many rows.
SHARING_ROWS = 16
LONGEST_TABLE_RUN = 4

# A kernel parameter: its name, and its `struct` code ("q" is a 64-bit integer, "f" a float).
Parameter = tuple[str, Literal["q", "f"]]


class Access(str, Enum):
    """How a kernel reaches an operand's rows. The plan picks it from the real pointer and strides."""

    VECTOR = "vector"  # The rows are dense, and all start on a vector boundary.
    SHIFTED = "shifted"  # The rows are dense, and start anywhere.
    STRIDED = "strided"  # Any strides will do, since it moves an element at a time.
    COLUMN_MAJOR = "column major"  # Neighbouring rows, not columns, are neighbours in memory.
    SCALAR = "scalar"  # Each row has one number.
    SWIZZLED = "swizzled"  # These are block scales, in tiles of 128 rows.


class Role(str, Enum):
    FULL_SIZE = "full-size"  # Each row has its own elements.
    PARAMETER = "parameter"  # Many rows read the same ones.
    TABLE = "table"  # A few neighbouring rows read the same ones, as a token's heads do its cosines.
    SUM = "sum"  # This output adds up many rows. The kernel writes partial sums in fp32.
    SIDE = "side"  # Each row has a few bytes of it, such as a statistic or a scale.
    PACKED = "packed"  # This output has two elements in each byte.


@dataclass(frozen=True)
class Operand:
    """One of a formula's inputs or outputs, as it lies in memory."""

    name: str
    dtype: str
    role: Role
    access: Access
    axes: int = 0  # It has strides along this many of the leading axes; 0 is one row shared by all.
    written: bool = False
    run: int = 1  # This many neighbouring rows fit in one aligned column-major access, or share a table's row.
    looked_up: bool = False  # An index picks its row.

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]


@dataclass(frozen=True)
class FormulaSpec:
    text: str  # This is the formula's text, expanded and anonymous.
    operands: tuple[Operand, ...]  # The formula's inputs come first, and then its outputs.

    @property
    def formula(self) -> Formula:
        return from_text(self.text)

    @property
    def groups(self) -> int:
        return self.formula.groups or 1

    @property
    def rounds(self) -> list[list[Node]]:
        return reduction_rounds(self.formula)

    def having(self, role: Role, written: bool = False) -> list[Operand]:
        return [operand for operand in self.operands if operand.role is role and operand.written == written]


@dataclass(frozen=True)
class NormSpec(FormulaSpec):
    kernel: Literal["forward", "backward"]
    width: int
    row_dtype: str  # This is the dtype of the row that is normalised.
    axes: int = 1  # This many leading axes are left once neighbours are merged.
    segment_axes: int = 0  # In a backward, a parameter or a sum over rows changes along this many of the first axes.
    long_indices: bool = False  # There are too many rows to count in 32 bits.

    @cached_property
    def table_run(self) -> int:
        """Returns the length of the aligned runs of rows that share all tables."""
        return min((operand.run for operand in self.having(Role.TABLE)), default=1)

    @cached_property
    def costly_steps(self) -> int:
        return sum(each.is_wide and each.op in STEPS and STEPS[each.op].costly for each in self.formula.nodes)

    def parameters(self) -> list[Parameter]:
        """Returns the kernel's parameters.

        Addresses come first: they are all that changes between two launches on tensors of the same shapes.
        """
        integers = [operand.name for operand in self.operands] + ["rows"]
        # The first 48 bytes share a line of the constant cache. With a stride past it, one row of 4096 took 3% longer.
        if self.kernel == "forward":
            integers.append("signals_early")
        for axis in range(1, self.axes):
            if axis != self.segment_axes:
                integers += [f"size{axis}", f"magic{axis}", f"shift{axis}"]
        for operand in self.operands:
            integers += [f"{operand.name}_stride{axis}" for axis in range(operand.axes)]
            if operand.access in (Access.STRIDED, Access.COLUMN_MAJOR):
                integers.append(f"{operand.name}_column_stride")
            if operand.access is Access.SHIFTED and not operand.written:
                integers.append(f"{operand.name}_span")
            if operand.looked_up or operand.access is Access.SWIZZLED:
                integers += [f"{operand.name}_pitch", f"{operand.name}_count"]
        floats = [each.name for each in self.formula.numbers]
        if self.kernel == "forward":
            integers += ["first_wave", "prefetches"]
        else:
            floats.insert(0, "tile_nanoseconds")
        return [*((name, "q") for name in integers), *((name, "f") for name in floats)]


@dataclass(frozen=True)
class FinishSpec:
    """The kernel that adds up the backward kernel's partial sums, for one or more outputs."""

    dtypes: tuple[str, ...]
    kernel: Literal["finish"] = "finish"

    def parameters(self) -> list[Parameter]:
        each = range(len(self.dtypes))
        names = [f"{name}{index}" for index in each for name in ("partials", "gradient")]
        names += [f"{name}{index}" for index in each for name in ("rows", "count", "width", "pitch", "blocks")]
        return [(name, "q") for name in names]


@dataclass(frozen=True)
class TransposeSpec:
    itemsize: int
    vectors: bool  # Every row of the source and of the target is made of whole, aligned vectors.
    axes: int = 1  # It has this many batch axes.
    kernel: Literal["transpose"] = "transpose"

    def parameters(self) -> list[Parameter]:
        names = ["x", "y", "height", "width", "row_stride", "x_column_stride", "x_span"]
        names += [f"x_stride{axis}" for axis in range(self.axes)]
        names += [f"{name}{axis}" for axis in range(1, self.axes) for name in ("size", "magic", "shift")]
        return [(name, "q") for name in names]

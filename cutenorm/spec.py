"""Frozen descriptions of kernel variants. They are the cache keys, and they fix each kernel's parameter list."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

ITEMSIZE = {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1, "int8": 1}
QUANT_MAX = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0}
QUANT_BLOCK = 128
VECTOR_BYTES = 16
MAX_WIDTH = 2**31 - 1
PARAMETERS = ("weight", "bias")
# A forward parameter with no stride along the last leading axis is the same for each aligned run of this many rows.
SHARING_ROWS = 16

# A kernel parameter: its name, and its `struct` code ("q" is a 64-bit integer, "f" a float).
Parameter = tuple[str, Literal["q", "f"]]


class Access(str, Enum):
    """How a kernel reaches an operand's rows. The plan picks it from the real pointer and strides."""

    VECTOR = "vector"  # dense rows that all start on a vector boundary
    SHIFTED = "shifted"  # dense rows that start anywhere
    STRIDED = "strided"  # anything, an element at a time
    TRANSPOSED = "transposed"  # neighbouring rows, not columns, are neighbours in memory
    SCALAR = "scalar"  # one fp32 number a row


@dataclass(frozen=True)
class Operand:
    name: str
    dtype: str
    access: Access
    axes: int  # it has strides along this many of the leading axes; 0 is one row shared by all
    written: bool = False
    run: int = 1  # transposed: how many neighbouring rows one aligned access can move

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def is_parameter(self) -> bool:
        return self.name in PARAMETERS


@dataclass(frozen=True)
class Formula:
    """The options that change a norm's maths, beyond which operands it has."""

    center: bool = False
    offset_weight: bool = False
    round_to: str | None = None
    round_sum: bool = True
    gate_activation: str | None = None
    gate_first: bool = False
    scaling: str | None = None  # "number", "tensor", "token" or "block"


@dataclass(frozen=True)
class NormSpec:
    kernel: Literal["forward", "backward"]
    width: int
    row_dtype: str  # of the row that is normalised: x, or the sum
    formula: Formula
    operands: tuple[Operand, ...]
    axes: int = 1  # leading axes that are left once neighbours are merged
    segment_axes: int = 0  # backward: the first axes, along which the weight or bias changes
    long_indices: bool = False  # there are too many rows to count in 32 bits

    def operand(self, name: str) -> Operand | None:
        return next((operand for operand in self.operands if operand.name == name), None)

    def has(self, name: str) -> bool:
        return self.operand(name) is not None

    def parameters(self) -> list[Parameter]:
        """Addresses come first: they are all that changes between two launches of a plan."""
        integers = [operand.name for operand in self.operands] + ["rows"]
        if self.kernel == "forward":
            integers.append("first_wave")
        for axis in range(1, self.axes):
            if axis != self.segment_axes:
                integers += [f"size{axis}", f"magic{axis}", f"shift{axis}"]
        for operand in self.operands:
            integers += [f"{operand.name}_stride{axis}" for axis in range(operand.axes)]
            if operand.access in (Access.STRIDED, Access.TRANSPOSED):
                integers.append(f"{operand.name}_step")
            if operand.access is Access.SHIFTED and not operand.written:
                integers.append(f"{operand.name}_span")
        floats = ["weight_offset", *(["eps", "scale_number"] if self.kernel == "forward" else ["tile_nanoseconds"])]
        return [*((name, "q") for name in integers), *((name, "f") for name in floats)]


@dataclass(frozen=True)
class FinishSpec:
    """The kernel that adds up the backward kernel's partial sums, for one or two parameters."""

    dtypes: tuple[str, ...]
    kernel: Literal["finish"] = "finish"

    def parameters(self) -> list[Parameter]:
        each = range(len(self.dtypes))
        names = [f"{name}{index}" for index in each for name in ("partials", "gradient")]
        names += [f"{name}{index}" for index in each for name in ("rows", "count")]
        return [(name, "q") for name in [*names, "width", "pitch"]]


@dataclass(frozen=True)
class TransposeSpec:
    itemsize: int
    vectors: bool  # every row of the source and of the target is made of whole, aligned vectors
    axes: int = 1  # batch axes
    kernel: Literal["transpose"] = "transpose"

    def parameters(self) -> list[Parameter]:
        names = ["x", "y", "height", "width", "row_stride", "x_step", "x_span"]
        names += [f"x_stride{axis}" for axis in range(self.axes)]
        names += [f"{name}{axis}" for axis in range(1, self.axes) for name in ("size", "magic", "shift")]
        return [(name, "q") for name in names]


Spec = NormSpec | FinishSpec | TransposeSpec

SHARED_MEMORY_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}


@dataclass(frozen=True)
class Target:
    """The architecture to compile for, and the features that kernels may use on it."""

    arch: str
    shared_memory: int  # the most bytes that a block may have
    dependent_launch: bool
    clusters: bool
    fp8_convert: bool
    # Whether kernels hold reads back. It is measured on Hopper alone, and older cards' timers are too coarse for it.
    throttled: bool

    @staticmethod
    def named(name: str) -> "Target":
        known = {f"sm_{capability}": capability for capability in SHARED_MEMORY_KIB}
        capability = known.get(name.removesuffix("a"))
        if capability is None:
            raise ValueError(f"cutenorm has no kernels for {name}; it needs one of {', '.join(known)}")
        return Target(
            arch=f"sm_{capability}",
            shared_memory=SHARED_MEMORY_KIB[capability] * 1024,
            dependent_launch=capability >= 90,
            clusters=90 <= capability < 120,
            fp8_convert=capability >= 89,
            throttled=capability == 90,
        )

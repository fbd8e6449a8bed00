"""Values in registers. A plain Python number or bool stands for one that is known at compile time."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Numeric, cute

Index: TypeAlias = Int32 | Int64 | int
Predicate: TypeAlias = Boolean | bool
Scalar: TypeAlias = Float32 | float
Vector: TypeAlias = cute.TensorSSA  # A vector holds 16 bytes of the normalised row, as fp32 values.
Words = Sequence[Int32]  # Words hold a vector in its own dtype, as it is loaded and stored.
Item = TypeVar("Item")

ptx = cute.arch.inline_ptx


class NoLoopState:
    """A base class for objects that a run-time `if` or `for` need not carry.

    The DSL assumes that calling a method in a run-time `if` or `for` changes the object, and wants to carry its values
    through. These objects hold none that change, so they hand it nothing.
    """

    def __extract_mlir_values__(self) -> list[object]:
        return []

    def __new_from_mlir_values__(self: Item, values: list[object]) -> Item:
        return self


def both(first: Predicate, second: Predicate) -> Predicate:
    if first is False or second is False:
        return False
    return second if first is True else first if second is True else first & second


def select(condition: Predicate, chosen: Numeric | float, otherwise: Numeric | float) -> Numeric:
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    dtype = type(chosen if isinstance(chosen, Numeric) else otherwise)
    return dtype(cutlass.select_(condition, dtype(chosen), dtype(otherwise)))


def registers(count: int, dtype: type[Numeric] = Float32) -> cute.Tensor:
    """Returns zeroed registers, which keep what a run-time `if` or `for` writes to them."""
    tensor = cute.make_rmem_tensor(count, dtype)
    tensor.fill(0)
    return tensor


def in_registers(words: Words) -> cute.Tensor:
    """Returns a vector's words as a tensor, shaped as a copy atom of up to four words takes them."""
    per_copy = min(len(words), 4)
    tensor = cute.make_rmem_tensor(len(words), Int32)
    tensor.store(vector_of(words, Int32))
    return cute.make_tensor(tensor.iterator, cute.make_layout(((per_copy, len(words) // per_copy),)))


def elements(vector: Vector) -> list[Numeric]:
    return list(vector.to_elements())


def vector_of(values: Sequence[Numeric | float], dtype: type[Numeric] = Float32) -> Vector:
    vector = cutlass.Vector.from_elements(tuple(dtype(value) for value in values), dtype)
    return cute.TensorSSA(vector.ir_value(), (len(values),), dtype)


def pairwise(items: Sequence[Item], merge: Callable[[Item, Item], Item]) -> Item:
    """Merges them as a balanced tree, which is more accurate than a chain and has less latency."""
    middle = (len(items) + 1) // 2
    return items[0] if len(items) == 1 else merge(pairwise(items[:middle], merge), pairwise(items[middle:], merge))

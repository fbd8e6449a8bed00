"""Takes factors that are the same for all of a channel's pixels out of the work on each pixel.

`(x - mean) * rstd * weight + bias` becomes one subtraction and one multiply-add. And GroupNorm's backward, whose four
sums differ in pairs only by such factors, keeps two. No factor moves across a rounding.
"""

from functools import cache

from .graph import Node
from .steps import fma


@cache
def varies(value: Node) -> bool:
    """Tests whether a value differs from pixel to pixel."""
    return value.is_full_size or (not value.reduces and any(map(varies, value.inputs)))


def factored(value: Node) -> tuple[Node, Node | None]:
    """Splits a hoisted value into its part that varies and its constant factor."""
    if value.op == "multiply" and varies(value) and not varies(value.inputs[1]):
        return value.inputs[0], value.inputs[1]
    return value, None


def times(value: Node | None, factor: Node | None) -> Node | None:
    return value * factor if value and factor else value or factor


@cache
def hoisted(value: Node) -> Node:
    if not value.inputs or not varies(value):
        return value
    inputs = list(map(hoisted, value.inputs))
    if value.op in ("multiply", "fma"):
        (first, first_factor), (second, second_factor) = (
            factored(each) if varies(each) else (None, each) for each in inputs[:2]
        )
        term, factor = times(first, second), times(first_factor, second_factor)
        if term and factor:
            return term * factor if value.op == "multiply" else fma(term, factor, inputs[2])
    if value.op == "negate":
        term, factor = factored(inputs[0])
        if factor:
            return term * -factor
    if value.op in ("add", "subtract") and not varies(inputs[1]):
        term, factor = factored(inputs[0])
        if factor:
            return fma(term, factor, inputs[1] if value.op == "add" else -inputs[1])
    return value.with_inputs(inputs)


def multiplied_out(value: Node) -> Node:
    """Moves a hoisted value's factor inside the multiply-adds that it scales, if they all have a constant one."""
    term, factor = factored(value)
    chain = []
    while factor and term.op == "fma" and varies(term) and not varies(term.inputs[1]):
        chain.append(term)
        term = term.inputs[2]
    if not factor or not chain or varies(term):
        return value
    total = term * factor
    for each in reversed(chain):
        total = fma(each.inputs[0], each.inputs[1] * factor, total)
    return total


def term_of(reduction: Node) -> Node:
    """Returns what a sum, or a sum of squares, adds up."""
    (value,) = reduction.inputs
    return value * value if reduction.op == "squares" else value

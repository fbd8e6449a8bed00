"""The DSL forms of the table's steps. Each takes fp32 scalars, vectors, or a mix of the two."""

import math
import operator
import sys
from collections.abc import Callable
from functools import wraps
from typing import TypeAlias

from cutlass import Float32, Int32, Uint32, Uint64, cute

from ...formula.dtypes import E4M3, HALVES, QUANT_MAX
from ...formula.graph import Node
from ...formula.philox import COLUMNS, LEVELS, philox
from ...formula.steps import STEPS
from .convert import pack, unpack
from .coordinates import Columns
from .reduce import State, butterfly, larger
from .values import Index, Scalar, Vector, elements, pairwise, ptx, select, vector_of

Value: TypeAlias = Scalar | Vector
# The coefficients of a polynomial for log2 of the normal distribution's tail, from the constant up. They are a minimax
# fit whose tail is within 1.3e-8 of the true one. It falls for ever, so a large argument needs no cap.
TAIL_EXPONENT = (
    -1.0, -1.15110517, -0.45920819, -0.0524961837, 0.00706342934, -0.000136945324, -0.000186175748, 3.93765622e-05,
    -2.83480131e-06,
)  # fmt: skip


def elementwise(function: Callable[..., Float32]) -> Callable[..., Value]:
    @wraps(function)
    def over_vectors(*inputs: Value) -> Value:
        size = max((cute.size(each.shape) for each in inputs if isinstance(each, cute.TensorSSA)), default=0)
        columns = [
            elements(each) if isinstance(each, cute.TensorSSA) else [Float32(each)] * max(size, 1) for each in inputs
        ]
        results = [function(*scalars) for scalars in zip(*columns, strict=True)]
        return vector_of(results) if size else results[0]

    return over_vectors


def instruction(text: str) -> Callable[..., Value]:
    return elementwise(lambda *inputs: ptx(text, write_only_types=[Float32], read_only_args=list(inputs)))


def fma(*inputs: Value) -> Value:
    like = next((each for each in inputs if isinstance(each, cute.TensorSSA)), None)
    if like is None:
        return cute.math.fma(*map(Float32, inputs))
    return cute.math.fma(
        *(each if isinstance(each, cute.TensorSSA) else cute.full_like(like, Float32(each)) for each in inputs)
    )


# The compiler contracts a plain multiply and add into one instruction, which skips a rounding. It leaves this alone.
rounded_fma = instruction("fma.rn.f32 {$w0}, {$r0}, {$r1}, {$r2};")
# Within two steps of fp32, which never moves the quotient of two 16-bit numbers across a tie.
quotient = instruction("div.full.f32 {$w0}, {$r0}, {$r1};")
# Packed above a zero, the result is already an fp32 number.
in_bfloat16 = instruction("{ .reg .f32 z; mov.f32 z, 0f00000000; cvt.rn.bf16x2.f32 {$w0}, {$r0}, z; }")
reciprocal = elementwise(lambda a: cute.math.rcp(a, approx=True))
rsqrt = elementwise(lambda a: cute.math.rsqrt(a, approx=True))
sqrt = instruction("sqrt.approx.f32 {$w0}, {$r0};")
exp = elementwise(cute.math.exp)
erf = elementwise(cute.math.erf)
tanh = elementwise(cute.math.tanh)
maximum = elementwise(lambda a, b: cute.arch.fmax(a, b, nan=True))
minimum = instruction("min.NaN.f32 {$w0}, {$r0}, {$r1};")
truncated_product = instruction("mul.rz.f32 {$w0}, {$r0}, {$r1};")
unless_zero = elementwise(lambda test, a: select(test == 0.0, 0.0, a))
if_positive = elementwise(lambda test, a: select(test > 0.0, a, 0.0))
where = elementwise(lambda test, a, b: select(test > 0.0, a, b))
greater = elementwise(lambda a, b: select(a > b, Float32(1), 0.0))
equal = elementwise(lambda a, b: select(a == b, Float32(1), 0.0))
unless_positive = elementwise(lambda test, a: select(test > 0.0, 0.0, a))


def divide(a: Value, b: Value) -> Value:
    """Divides, with one reciprocal for a whole vector where the divisor is a scalar."""
    return (
        a * quotient(1.0, b) if isinstance(a, cute.TensorSSA) and not isinstance(b, cute.TensorSSA) else quotient(a, b)
    )


@elementwise
def sigmoid(a: Float32) -> Float32:
    return cute.arch.rcp_approx(cute.math.exp2(a * -math.log2(math.e), approx=True, ftz=True) + 1.0)


@elementwise
def normal_cdf(a: Float32) -> Float32:
    """Takes half of the instructions of an erf, since GELU needs only a small absolute error."""
    size, exponent = cute.math.abs(a), Float32(TAIL_EXPONENT[-1])
    for coefficient in TAIL_EXPONENT[-2::-1]:
        exponent = cute.math.fma(exponent, size, Float32(coefficient))
    tail = cute.math.exp2(exponent, approx=True, ftz=True)
    return select(a > 0.0, 1.0 - tail, tail)


@elementwise
def normal_density(a: Float32) -> Float32:
    exponent = cute.math.fma(a * a, Float32(-math.log2(math.e) / 2), Float32(-math.log2(2 * math.pi) / 2))
    return cute.math.exp2(exponent, approx=True, ftz=True)


def rounded(a: Value, dtype: str) -> Value:
    if dtype not in HALVES:
        return a
    if dtype == "bfloat16":
        return in_bfloat16(a)
    return (
        unpack(pack(a, dtype), dtype)
        if isinstance(a, cute.TensorSSA)
        else unpack(pack(vector_of([a, a]), dtype), dtype)[0]
    )


def fma_form(node: Node) -> tuple[Node | float, ...] | None:
    form = STEPS[node.op].as_fma if node.inputs else None
    return form(*node.inputs) if form else None


def evaluate(node: Node, value_of: Callable[[Node], Value]) -> Value:
    """Emits the instructions of a literal or a pointwise step."""
    if node.op == "literal":
        return Float32(float(node.name))
    if node.op == "round" and (terms := fma_form(node.inputs[0])):
        return rounded(
            rounded_fma(*(value_of(each) if isinstance(each, Node) else each for each in terms)), str(node.dtype)
        )
    form = STEPS[node.op].dsl
    assert form is not None
    return form(sys.modules[__name__], *map(value_of, node.inputs), *filter(None, [node.dtype]))


def dropout(vector: Vector, first_key: Float32, second_key: Float32, threshold: Float32, column: Index) -> Vector:
    key, values = (first_key.bitcast(Uint32), second_key.bitcast(Uint32)), elements(vector)
    words = philox(Uint32(column) // COLUMNS, key, Uint32, Uint64)
    if len(values) < COLUMNS:  # A vector of fp32 takes one half of a counter's bits.
        words = [select((column & len(values)) == 0, words[index], words[index + 2]) for index in range(2)]
    # A word's upper half is compared where it lies, which saves a shift. A threshold of 2^16 keeps nothing.
    least, any_kept = Uint32(threshold) << 16, threshold < LEVELS
    kept = [((word << 16 * (1 - half)) >= least) & any_kept for word in words for half in range(2)]
    return vector_of([select(flag, value, 0.0) for flag, value in zip(kept, values, strict=True)])


def thread_sum(vectors: list[Vector]) -> Float32:
    return pairwise([value for vector in vectors for value in elements(vector)], operator.add)


def thread_squares(vectors: list[Vector]) -> Float32:
    """Sums the squares of a thread's elements.

    Two chains of fused multiply-adds for each vector need no spare additions, and are short enough to hide their
    latency.
    """
    chains = []
    for values in map(elements, vectors):
        for first in range(min(2, len(values))):
            chain = values[first] * values[first]
            for value in values[first + 2 :: 2]:
                chain = cute.math.fma(value, value, chain)
            chains.append(chain)
    return pairwise(chains, operator.add)


def masked_moments(
    vectors: list[Vector], masked: Callable[[int, Vector], Vector], count: Scalar, pivot: Float32
) -> State:
    """Returns (count, mean, M2) of the elements that `masked` keeps, of which `pivot` is one.

    Summing distances from the pivot keeps a large mean exact.
    """
    distances = pairwise([masked(k, vector - pivot) for k, vector in enumerate(vectors)], operator.add)
    share = Float32(1 / count) if isinstance(count, float) else cute.arch.rcp_approx(cute.arch.fmax(count, Float32(1)))
    mean = cute.math.fma(thread_sum([distances]), share, pivot)
    return [count, mean, thread_squares([masked(k, vector - mean) for k, vector in enumerate(vectors)])]


def thread_moments(vectors: list[Vector], columns: Columns) -> State:
    return masked_moments(vectors, columns.masked, columns.count(), vectors[0][0])


def thread_peak(vectors: list[Vector]) -> Float32:
    return pairwise([[size] for vector in vectors for size in elements(cute.math.abs(vector))], larger)[0]


def block_peak(vector: Vector, size: int) -> Float32:
    """Returns the largest magnitude in a block of columns, which is the same vector of neighbouring lanes."""
    return butterfly([thread_peak([vector])], larger, size // cute.size(vector.shape))[0]


@elementwise
def power_of_two_scale(peak: Float32, largest: Float32) -> Float32:
    """Returns the least power of two by which `peak` must be divided to be at most `largest`.

    Subtracting the bits subtracts the exponents, and whatever is left of the mantissas carries into the result's.
    """
    bits = (peak.bitcast(Int32) - largest.bitcast(Int32) + 0x3FFFFFFF) & -0x00800000
    return select(peak == peak, cute.math.max(bits, Int32(0x00400000)).bitcast(Float32), peak)


@elementwise
def e4m3_scale(a: Float32) -> Float32:
    """Rounds a magnitude to e4m3.

    Beside a number 2^20 times as large, only four of its bits are left. Below 2^-6, the step stays the same.
    """
    size = minimum(cute.math.abs(a), QUANT_MAX[E4M3])
    anchor = maximum(size, 1.5 * 2.0**-6)
    return rounded_fma(anchor, 2.0**20, -rounded_fma(anchor, 2.0**20, -size))


@elementwise
def inverse_power_of_two(scale: Float32) -> Float32:
    """Negates the exponent, of the subnormal 2^-127 too. The last step only passes a NaN on."""
    return cute.math.fma(scale, Float32(0), (0x7F000000 - (scale.bitcast(Int32) & 0x7F800000)).bitcast(Float32))


def exact_quotient(a: Value, scale: Value) -> Value:
    """Divides by a scale of four bits, with ties where exact division has them.

    The nearest reciprocal of a four-bit number is never too small, so a truncated product lands on every tie.
    """
    # Subnormal scales are not handled, since they would take a global scale of 2^117.
    estimate = elementwise(cute.arch.rcp_approx)(scale)
    nearest = rounded_fma(rounded_fma(-scale, estimate, 1.0), estimate, estimate)
    return truncated_product(a, unless_zero(scale, nearest))

"""The table of steps. docs/kernels.md shows how to add one.

Exported programs name these steps, so an entry keeps its name and its meaning for ever.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from .dtypes import BLOCK_SIZES, QUANT_BLOCK, holds_exactly
from .graph import Node, Term, literal, node, rewritten
from .pairing import angles_in_torch, if_rotated_in_torch, look_up_in_torch, rotate_in_torch
from .philox import dropout_in_torch

STEPS: dict[str, "Step"] = {}
ACTIVATIONS: list[str] = []


@dataclass(frozen=True)
class Step:
    """One kind of operation in a formula.

    Either `dsl` and `torch` compute it, or `definition` writes it in other steps.
    """

    name: str
    arity: int
    # (kernels/common/arithmetic.py, *inputs). The inputs are fp32 values, all of a row's or all of a vector's.
    dsl: Callable[..., Any] | None = None
    torch: Callable[..., Any] | None = None  # It takes tensors whose rows lie along the last axis.
    definition: Callable[..., Node] | None = None  # It takes nodes.
    # (the result's gradient, the result, *inputs) -> each input's gradient, or None. Left out, that of the definition.
    derivative: Callable[..., Sequence[Node | None]] | None = None
    # Over a row: how the threads' shares are merged. `dsl` then makes one thread's share from its vectors.
    merge: Literal["sum", "moments", "max"] | None = None
    over_row: bool = False  # Its definition ends in such a step, and so gives one value for the row.
    # Both forms get whole rows or vectors as the first input, and `dsl` also gets the vector's first column, last.
    positional: bool = False
    moves: bool = False  # It moves values between columns, by the Pairing in its last inputs.
    zero_if: Callable[[Iterable[bool]], bool] | None = None  # `any` or `all` of its inputs are zero.
    singular: bool = False  # Finite inputs may give an infinity.
    costly: bool = False  # It takes the special function unit.
    # (*inputs) -> (a, b, c) with the value a * b + c, which one instruction computes and rounds for two halves.
    as_fma: Callable[..., tuple[Any, Any, Any]] | None = None
    # torch has an op of this name, with one tensor and then numbers. `fuse`, `patch` and the compile pass take that op.
    is_torch_op: bool = False
    is_activation: bool = False  # `activation=` takes its name, and `patch` shows it in its report.
    defaults: tuple[float, ...] = ()  # The values of its last inputs, where a caller leaves them out.

    def __post_init__(self) -> None:
        STEPS[self.name] = self
        if self.is_activation:
            ACTIVATIONS.append(self.name)

    def __call__(self, *inputs: Term) -> Node:
        omitted = self.defaults[len(self.defaults) - (self.arity - len(inputs)) :]
        return node(self.name, *inputs, *omitted, reduces=self.over_row or self.merge is not None)


def constant(gradient: Node, result: Node, *inputs: Node) -> list[None]:
    return [None] * len(inputs)


def first(zeros: Iterable[bool]) -> bool:
    return next(iter(zeros))


def mean_in_float64(rows: Any) -> Any:
    """Takes each row's mean in float64, so that the mean of a constant row is exact and cannot overflow."""
    return rows.double().mean(-1, keepdim=True).to(rows.dtype)


def block_peak_step(size: int) -> Step:
    return Step(
        "block_peak" if size == QUANT_BLOCK else f"block_peak_{size}",
        1,
        dsl=lambda dsl, a, column: dsl.block_peak(a, size),
        torch=lambda a: a.unflatten(-1, (-1, size)).abs().amax(-1).repeat_interleave(size, -1),
        derivative=constant,
        positional=True,
    )


def power_of_two_scale_in_torch(peak: Any, largest: Any) -> Any:
    """Computes the step `power_of_two_scale` with torch's ops.

    In float64, the quotient of two fp32 numbers is a power of two only if it is one exactly.
    """
    fraction, exponent = (peak.double().clamp(max=2.0**128) / largest).clamp(min=2.0**-127).frexp()
    return (exponent - (fraction == 0.5).int()).double().exp2().to(peak.dtype).where(peak == peak, peak)


def e4m3_scale_in_torch(a: Any) -> Any:
    size = a.abs().clamp(max=448.0)
    step = (size.clamp(min=2.0**-6).frexp()[1] - 4).to(a.dtype).exp2()
    return (size / step).round() * step


def mish_terms(a: Node) -> tuple[Node, Node]:
    """Returns tanh(softplus(a)), and a times its derivative. Above the cap, they are 1 and 0 in any dtype."""
    capped = -at_least(-a, -40.0)
    e = exp(capped)
    inverse = literal(1) / fma(e, e + 2.0, 2.0)
    return e * (e + 2.0) * inverse, (e * inverse) * ((e + 1.0) * inverse) * capped * 4.0


def rounded(value: Node, dtype: str) -> Node:
    return value if holds_exactly(dtype, value.dtype) else node("round", value, dtype=dtype)


def affine(value: Node, weight: Node | None, bias: Node | None) -> Node:
    if weight and bias:
        return fma(value, weight, bias)
    return value * weight if weight else value + bias if bias else value


def expanded(roots: Iterable[Node], keep_derivatives: bool = False) -> list[Node]:
    """Returns the roots with each step that has a definition replaced by that definition."""

    def rule(each: Node) -> Node:
        step = STEPS.get(each.op)
        if step is None or step.definition is None or (keep_derivatives and step.derivative):
            return each
        return expanded([step.definition(*each.inputs)], keep_derivatives)[0]

    return rewritten(roots, rule)


# fmt: off
# Arithmetic. Node's operators make the first five.
Step(
    "add", 2, dsl=lambda dsl, a, b: a + b, torch=lambda a, b: a + b,
    derivative=lambda g, y, a, b: (g, g), zero_if=all, as_fma=lambda a, b: (a, 1.0, b),
)
Step(
    "subtract", 2, dsl=lambda dsl, a, b: a - b, torch=lambda a, b: a - b,
    derivative=lambda g, y, a, b: (g, -g), zero_if=all, as_fma=lambda a, b: (b, -1.0, a),
)
Step(
    "multiply", 2, dsl=lambda dsl, a, b: a * b, torch=lambda a, b: a * b,
    derivative=lambda g, y, a, b: (g * b, g * a), zero_if=any, as_fma=lambda a, b: (a, b, -0.0),
)
Step(
    "divide", 2, dsl=lambda dsl, a, b: dsl.divide(a, b), torch=lambda a, b: a / b,
    derivative=lambda g, y, a, b: (g / b, -(g * y) / b), singular=True,
)
Step(
    "negate", 1, dsl=lambda dsl, a: -a, torch=lambda a: -a,
    derivative=lambda g, y, a: (-g,), zero_if=all, as_fma=lambda a: (a, -1.0, -0.0),
)
fma = Step(
    "fma", 3, dsl=lambda dsl, a, b, c: dsl.fma(a, b, c), torch=lambda a, b, c: a * b + c,
    derivative=lambda g, y, a, b, c: (g * b, g * a, g), zero_if=all,
)
Step(  # Its forms also get the dtype.
    "round", 1, dsl=lambda dsl, a, dtype: dsl.rounded(a, dtype), torch=lambda a, dtype: a.to(dtype).to(a.dtype),
    derivative=lambda g, y, a: (g,), zero_if=all,
)
detach = Step("detach", 1, dsl=lambda dsl, a: a, torch=lambda a: a, derivative=constant, zero_if=all)
if_positive: Step = Step(
    "if_positive", 2, dsl=lambda dsl, test, a: dsl.if_positive(test, a), torch=lambda test, a: a.where(test > 0, 0.0),
    derivative=lambda g, y, test, a: (None, if_positive(test, g)), zero_if=any,
)
unless_positive: Step = Step(
    "unless_positive", 2, dsl=lambda dsl, test, a: dsl.unless_positive(test, a),
    torch=lambda test, a: a.where(~(test > 0), 0.0), derivative=lambda g, y, test, a: (None, unless_positive(test, g)),
)
where = Step(
    "where", 3, dsl=lambda dsl, test, a, b: dsl.where(test, a, b), torch=lambda test, a, b: a.where(test > 0, b),
    derivative=lambda g, y, test, a, b: (None, if_positive(test, g), unless_positive(test, g)),
)
greater = Step(  # It gives 1 or 0, as does the next.
    "greater", 2, dsl=lambda dsl, a, b: dsl.greater(a, b), torch=lambda a, b: (a > b).to(a.dtype), derivative=constant,
)
equal = Step(
    "equal", 2, dsl=lambda dsl, a, b: dsl.equal(a, b), torch=lambda a, b: (a == b).to(a.dtype), derivative=constant,
)
at_least = Step(
    "at_least", 2, dsl=lambda dsl, a, floor: dsl.maximum(a, floor), torch=lambda a, floor: a.maximum(floor),
    derivative=lambda g, y, a, floor: (unless_positive(floor - a, g), if_positive(floor - a, g)), zero_if=all,
)
sqrt = Step(
    "sqrt", 1, dsl=lambda dsl, a: dsl.sqrt(a), torch=lambda a: a.sqrt(),
    derivative=lambda g, y, a: (g * 0.5 / y,), singular=True, is_torch_op=True,
)
rsqrt = Step(
    "rsqrt", 1, dsl=lambda dsl, a: dsl.rsqrt(a), torch=lambda a: a.rsqrt(),
    derivative=lambda g, y, a: (g * y * y * y * -0.5,), singular=True, is_torch_op=True,
)

# The root in torch's `std`, which gives a constant row no gradient.
deviation = Step(
    "deviation", 1, definition=lambda a: sqrt(a), derivative=lambda g, y, a: (if_positive(y, g * 0.5 / y),)
)

# Activations.
exp = Step(
    "exp", 1, dsl=lambda dsl, a: dsl.exp(a), torch=lambda a: a.exp(),
    derivative=lambda g, y, a: (g * y,), singular=True, costly=True, is_torch_op=True,
)
Step(
    "erf", 1, dsl=lambda dsl, a: dsl.erf(a), torch=lambda a: a.erf(),
    derivative=lambda g, y, a: (g * exp(-(a * a)) * (2 / math.sqrt(math.pi)),), zero_if=all, costly=True,
    is_torch_op=True,
)
# torch's own sigmoid takes another exponential for a tensor's last elements, so a row's bits would depend on its place.
sigmoid = Step(
    "sigmoid", 1, dsl=lambda dsl, a: dsl.sigmoid(a), torch=lambda a: ((-a).exp() + 1).reciprocal(),
    derivative=lambda g, y, a: (g * (y * (1.0 - y)),), costly=True, is_torch_op=True, is_activation=True,
)
Step(
    "tanh", 1, dsl=lambda dsl, a: dsl.tanh(a), torch=lambda a: a.tanh(),
    derivative=lambda g, y, a: (g * (1.0 - y * y),), zero_if=all, costly=True, is_torch_op=True,
    is_activation=True,
)
Step(
    "silu", 1, definition=lambda a: a * sigmoid(a),
    derivative=lambda g, y, a: (g * (sigmoid(a) * (a * (1.0 - sigmoid(a)) + 1.0)),), is_torch_op=True,
    is_activation=True,
)
Step(
    "relu", 1, definition=lambda a: at_least(a, 0.0),
    derivative=lambda g, y, a: (if_positive(a, g),), is_torch_op=True, is_activation=True,
)
Step(
    "leaky_relu", 2, definition=lambda a, slope: if_positive(a, a) + unless_positive(a, a * slope), defaults=(0.01,),
    is_torch_op=True, is_activation=True,
)
Step(
    "mish", 1, definition=lambda a: a * mish_terms(a)[0],
    derivative=lambda g, y, a: (g * (mish_terms(a)[0] + mish_terms(a)[1]),), is_torch_op=True, is_activation=True,
)
normal_density = Step(
    "normal_density", 1, dsl=lambda dsl, a: dsl.normal_density(a),
    torch=lambda a: (a * a * -0.5).exp() / math.sqrt(2 * math.pi), derivative=lambda g, y, a: (-(g * y * a),),
    costly=True,
)
normal_cdf = Step(
    "normal_cdf", 1, dsl=lambda dsl, a: dsl.normal_cdf(a), torch=lambda a: (a * -math.sqrt(0.5)).erfc() * 0.5,
    derivative=lambda g, y, a: (g * normal_density(a),), costly=True,
)
Step(
    "gelu", 1, definition=lambda a: a * normal_cdf(a),
    derivative=lambda g, y, a: (g * fma(a, normal_density(a), normal_cdf(a)),), is_torch_op=True, is_activation=True,
)
# (1 + tanh(z)) / 2 is sigmoid(2 z), which takes a third of the instructions.
Step(
    "gelu_tanh", 1, definition=lambda a: a * sigmoid(a * fma(a * a, 0.044715, 1.0) * math.sqrt(8 / math.pi)),
    is_activation=True,
)
# Zero where the element's 16 random bits are below `threshold`. The keys are per-row operands.
dropout: Step = Step(
    "dropout", 4, dsl=lambda dsl, *inputs: dsl.dropout(*inputs), torch=dropout_in_torch, positional=True,
    derivative=lambda g, y, a, *mask: (dropout(g, *mask), None, None, None), zero_if=first,
)

# Within a row. A pair (a, b) becomes (-b, a), and a column that does not rotate 0.
rotate: Step = Step(
    "rotate", 5, torch=rotate_in_torch, positional=True, moves=True,
    derivative=lambda g, y, a, *pairing: (-rotate(g, *pairing), *[None] * 4), zero_if=first,
)
if_rotated: Step = Step(
    "if_rotated", 6, torch=if_rotated_in_torch, positional=True, moves=True,
    derivative=lambda g, y, a, b, *pairing: (if_rotated(g, 0.0, *pairing), if_rotated(0.0, g, *pairing), *[None] * 4),
)
# (a table, the row's width, the table's, the pairing): each column's entry, or 0. A table of half the size has one for
# each pair.
angles = Step("angles", 7, torch=angles_in_torch, moves=True, derivative=constant, zero_if=first)
# The row of a table that an index names, or zeros if there is none.
look_up = Step("look_up", 2, torch=look_up_in_torch, derivative=constant, zero_if=first)
# The same as a value for each column. A negative index counts from the table's end, as in torch.
pick = Step(
    "pick", 2, torch=lambda table, index: look_up_in_torch(table, index.where(index >= 0, index + table.shape[-2])),
    derivative=constant,
)

# Over a row.
per_column = Step("per_column", 0, derivative=constant)  # This is 1 / width, which the evaluators know.
row_sum = Step(
    "sum", 1, dsl=lambda dsl, vectors: dsl.thread_sum(vectors), torch=lambda a: a.sum(-1, keepdim=True),
    derivative=lambda g, y, a: (g,), merge="sum", zero_if=all,
)
squares = Step(
    "squares", 1, dsl=lambda dsl, vectors: dsl.thread_squares(vectors), torch=lambda a: (a * a).sum(-1, keepdim=True),
    derivative=lambda g, y, a: (a * (g * 2.0),), merge="sum", zero_if=all,
)
# One Welford step gives both of these.
centre = Step(
    "centre", 1, torch=mean_in_float64,
    derivative=lambda g, y, a: (g * per_column(),), merge="moments",
)
deviations = Step(
    "deviations", 1, torch=lambda a: (a - mean_in_float64(a)).square().sum(-1, keepdim=True),
    derivative=lambda g, y, a: ((a - centre(a)) * (g * 2.0),), merge="moments",
)
mean = Step("mean", 1, definition=lambda a: row_sum(a) * per_column(), over_row=True)
length = Step(  # As in torch, a row of zeros gets no gradient.
    "length", 1, definition=lambda a: sqrt(squares(a)), derivative=lambda g, y, a: (a * if_positive(y, g / y),),
    over_row=True,
)

# The norms. docs/training.md derives their gradients.
rms_rstd = Step("rms_rstd", 2, definition=lambda u, eps: rsqrt(fma(squares(u), per_column(), eps)), over_row=True)
layer_rstd = Step(
    "layer_rstd", 2, definition=lambda u, eps: rsqrt(fma(deviations(u), per_column(), eps)), over_row=True,
)
rms = Step(
    "rms", 2, definition=lambda u, eps: u * rms_rstd(u, eps),
    derivative=lambda dn, n, u, eps: (fma(n, -mean(dn * n), dn) * rms_rstd(u, eps), None),
)
layer = Step(
    "layer", 2, definition=lambda u, eps: (u - centre(u)) * layer_rstd(u, eps),
    derivative=lambda dn, n, u, eps: (fma(n, -mean(dn * n), dn - mean(dn)) * layer_rstd(u, eps), None),
)

# On the way out. The store rounds and saturates.
peak = Step(
    "peak", 1, dsl=lambda dsl, vectors: dsl.thread_peak(vectors), torch=lambda a: a.abs().amax(-1, keepdim=True),
    derivative=constant, merge="max",
)
BLOCK_PEAKS = {size: block_peak_step(size) for size in BLOCK_SIZES}
# The least power of two, from 2^-127 up, by which `peak` must be divided to be at most `largest`.
power_of_two_scale = Step(
    "power_of_two_scale", 2, dsl=lambda dsl, peak, largest: dsl.power_of_two_scale(peak, largest),
    torch=power_of_two_scale_in_torch, derivative=constant,
)
e4m3_scale = Step(  # the nearest magnitude that e4m3 has
    "e4m3_scale", 1, dsl=lambda dsl, a: dsl.e4m3_scale(a), torch=e4m3_scale_in_torch, derivative=constant,
)
quantise = Step(
    "quantise", 2, dsl=lambda dsl, a, scale: a * dsl.reciprocal(scale), torch=lambda a, scale: a / scale,
    derivative=constant, singular=True,
)
quantise_by_power_of_two = Step(
    "quantise_by_power_of_two", 2, dsl=lambda dsl, a, scale: a * dsl.inverse_power_of_two(scale),
    torch=lambda a, scale: a / scale, derivative=constant, singular=True,
)
# For scales of a few bits, whose quotients are often ties. A scale of zero gives zeros.
quantise_exactly = Step(
    "quantise_exactly", 2, dsl=lambda dsl, a, scale: dsl.exact_quotient(a, scale),
    torch=lambda a, scale: (a / scale).where(scale != 0, a * 0.0), derivative=constant, singular=True,
)
# fmt: on

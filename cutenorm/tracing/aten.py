"""torch's ops as steps. Each computes what eager torch computes in fp32; the recogniser then rounds the result."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..formula import steps
from ..formula.dtypes import HALVES
from ..formula.graph import Node, literal
from ..formula.philox import threshold_and_scale
from ..formula.steps import STEPS, Step, rounded
from ..torch_private import has_out_argument, without_modes
from .errors import Unsupported

Axes = int | Sequence[int] | None


class Scope(Protocol):
    """What a rule may ask of the recogniser."""

    dtype: str  # This is the dtype of the op's result.

    def exact(self, value: Tensor | float) -> Node:
        """Returns the node of a tensor or a Python number, as it is."""

    def promoted(self, value: Tensor | float) -> Node:
        """Returns the node of a value as a pointwise op sees it: a tensor is first cast to the result's dtype."""

    def along(self, tensor: Tensor, axes: Axes) -> Node:
        """Returns the node of a tensor that is about to be reduced."""

    def in_groups(self, tensor: Tensor, groups: int) -> Node:
        """Returns the node of a tensor whose groups of channels are about to be normalised."""

    def per_channel(self, vector: Tensor | None) -> Node | None: ...

    def picked(self, table: Tensor, index: Tensor) -> Node:
        """Returns the node of the rows of a matrix that an index names."""

    def width(self) -> int: ...

    def mask_keys(self, tensor: Tensor) -> tuple[Node, Node]:
        """Returns the keys of a new dropout mask of this tensor's shape."""


def scaled(scope: Scope, first: Any, second: Any, alpha: float, sign: int) -> Node:
    a, b = scope.promoted(first), scope.promoted(second)
    if scope.dtype in HALVES and any(isinstance(each, Tensor) and each.is_cpu for each in (first, second)):
        # On the CPU torch rounds the number, which it does not on a GPU.
        a, b = (rounded(each, scope.dtype) if each.op == "number" else each for each in (a, b))
    if alpha != 1:
        return steps.fma(b, scope.exact(sign * alpha), a)
    return a + b if sign > 0 else a - b


def divide(scope: Scope, a: Any, b: Any, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise Unsupported(f"with rounding_mode={rounding_mode!r}")
    if isinstance(a, Tensor) and a.is_cuda and not isinstance(b, Tensor) and b:
        return scope.promoted(a) * scope.exact(1 / b)  # torch multiplies by the reciprocal on a GPU.
    return scope.promoted(a) / factor(scope, b)


def power(scope: Scope, base: Any, exponent: Any) -> Node:
    if not isinstance(base, Tensor) or isinstance(exponent, Tensor):
        raise Unsupported("with a tensor as the exponent")
    a = scope.promoted(base)
    square, one = rounded(a * a, scope.dtype), literal(1)
    forms = {1: a, 2: a * a, 3: square * a, 0.5: steps.sqrt(a), -0.5: steps.rsqrt(a), -1: one / a, -2: one / square}
    if exponent not in forms:
        raise Unsupported(f"with exponent {exponent}; it takes {', '.join(map(str, forms))}")
    return forms[exponent]


def clamp(scope: Scope, a: Tensor, min: Any = None, max: Any = None) -> Node:
    value = scope.promoted(a)
    value = value if min is None else steps.at_least(value, scope.promoted(min))
    return value if max is None else -steps.at_least(-value, -scope.promoted(max))


def addcmul(scope: Scope, a: Tensor, b: Tensor, c: Tensor, value: float = 1) -> Node:
    factor = scope.promoted(b) if value == 1 else scope.promoted(b) * scope.exact(value)
    return steps.fma(factor, scope.promoted(c), scope.promoted(a))


def cast(scope: Scope, a: Tensor, **how: Any) -> Node:
    if how.get("device", a.device) != a.device or how.get("layout", a.layout) != a.layout:
        raise Unsupported("to another device or layout")
    return scope.exact(a)


def dropout(scope: Scope, a: Tensor, p: float, train: bool) -> Node:
    threshold, scale = map(scope.exact, threshold_and_scale(p))
    return steps.dropout(scope.exact(a), *scope.mask_keys(a), threshold) * scale


def unrounded(value: Node) -> Node:
    """Strips a rounding to fp32, which inside a sum matters no more than the order of its terms."""
    return value.inputs[0] if value.op == "round" and value.dtype == "float32" else value


def total(scope: Scope, a: Tensor, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Node:
    """Translates a sum over a row.

    A sum of squares needs no product of its own, and one of squared deviations shares the mean's Welford step.
    """
    value = rounded(scope.along(a, dim), scope.dtype)
    product = unrounded(value)
    if product.op != "multiply" or product.inputs[0] is not product.inputs[1]:
        return steps.row_sum(value)
    difference = unrounded(product.inputs[0])
    if difference.op == "subtract" and unrounded(difference.inputs[1]) is mean_of(difference.inputs[0]):
        return steps.deviations(difference.inputs[0])
    return steps.squares(product.inputs[0])


def mean_of(row: Node) -> Node:
    return steps.row_sum(row) * steps.per_column()


def variance(scope: Scope, a: Tensor, dim: Axes = None, correction: float | None = None, keepdim: bool = False) -> Node:
    deviations, lost = steps.deviations(scope.along(a, dim)), 1 if correction is None else correction
    return deviations / scope.exact(max(0, scope.width() - lost)) if lost else deviations * steps.per_column()


def variance_and_mean(scope: Scope, a: Tensor, *rest: Any, **named: Any) -> tuple[Node, Node]:
    return variance(scope, a, *rest, **named), steps.centre(scope.exact(a))


def vector_norm(scope: Scope, a: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False, **_: Any) -> Node:
    if ord != 2:
        raise Unsupported(f"of order {ord}")
    return steps.length(scope.along(a, dim))


def affine(scope: Scope, n: Node, weight: Tensor | None, bias: Tensor | None) -> Node:
    return steps.affine(n, *(None if each is None else scope.exact(each) for each in (weight, bias)))


def layer_norm(
    scope: Scope, a: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Node:
    return affine(scope, steps.layer(scope.along(a, range(-len(shape), 0)), scope.exact(eps)), weight, bias)


def rms_norm(scope: Scope, a: Tensor, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Node:
    eps = torch.finfo(torch.promote_types(a.dtype, torch.float32)).eps if eps is None else eps
    return affine(scope, steps.rms(scope.along(a, range(-len(shape), 0)), scope.exact(eps)), weight, None)


def with_rounded_statistics(u: Node, eps: Node, dtype: str) -> Node:
    """Normalises with a mean and an rstd that are rounded to `dtype`.

    Some of torch's kernels store the mean and rstd in x's dtype, and then use what they stored.
    """
    return (u - rounded(steps.centre(u), dtype)) * rounded(steps.layer_rstd(u, eps), dtype)


def group_norm(
    scope: Scope, a: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Node:
    u, epsilon = scope.in_groups(a, groups), scope.exact(eps)
    rounds = a.is_cuda and scope.dtype in HALVES
    n = with_rounded_statistics(u, rounded(epsilon, scope.dtype), scope.dtype) if rounds else steps.layer(u, epsilon)
    return steps.affine(n, scope.per_channel(weight), scope.per_channel(bias))


def instance_norm(
    scope: Scope,
    a: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    own_statistics: bool,
    _: float,
    eps: float,
    *__: Any,
) -> Node:
    if mean is not None or variance is not None or not own_statistics:
        raise Unsupported("with running statistics")
    u, epsilon = scope.in_groups(a, a.shape[1]), scope.exact(eps)
    rounds = (
        a.is_cpu and scope.dtype in HALVES and all(each is None or each.dtype == a.dtype for each in (weight, bias))
    )
    n = with_rounded_statistics(u, epsilon, scope.dtype) if rounds else steps.layer(u, epsilon)
    if rounds and scope.dtype == "bfloat16":  # It stores the sum of squares and the variance so too.
        variance = rounded(rounded(steps.deviations(u), scope.dtype) * steps.per_column(), scope.dtype)
        n = (u - rounded(steps.centre(u), scope.dtype)) * rounded(steps.rsqrt(variance + epsilon), scope.dtype)
    return steps.affine(n, scope.per_channel(weight), scope.per_channel(bias))


def factor(scope: Scope, value: Any) -> Node:
    """Returns the second operand of a product or a quotient, which is not rounded if it is one number on the CPU."""
    is_number = isinstance(value, Tensor) and value.is_cpu and not value.dim()
    return scope.exact(value) if is_number else scope.promoted(value)


def compared(test: Callable[[Node, Node], Node], scope: Scope, a: Tensor, b: Any) -> Node:
    if not isinstance(b, Tensor) and scope.dtype in HALVES:
        with without_modes():
            if torch.tensor(b).to(getattr(torch, scope.dtype)).item() != b:  # torch's kernels differ in rounding it.
                raise Unsupported(f"with {b}, which {scope.dtype} does not hold")
    return test(scope.promoted(a), scope.promoted(b))


def where(scope: Scope, test: Tensor, a: Any, b: Any) -> Node:
    return steps.where(scope.exact(test), scope.promoted(a), scope.promoted(b))


def is_pick(name: str, arguments: Sequence[Any]) -> bool:
    """Tests for an op that takes whole rows of a matrix, by one tensor of whole numbers."""
    if name not in ("index", "index_select") or arguments[0].dim() != 2:
        return False
    indices = arguments[1] if name == "index" else arguments[2:] if arguments[1] in (0, -2) else ()
    return len(indices) == 1 and indices[0].dtype in (torch.int32, torch.int64) and indices[0].dim() > 0


class Rule(NamedTuple):
    """How an ATen op becomes steps, and what the compile pass needs to know of it."""

    translate: Callable[..., Node | tuple[Node, ...]]  # It takes the Scope, and then the op's arguments.
    reduces: bool = False
    is_root: bool = False  # It takes a square root, which every norm has one of.
    in_groups: bool = False
    compares: bool = False  # Its result is a mask.
    picks: bool = False


POINTWISE: dict[str, Callable[..., Node]] = {
    "add": lambda scope, a, b, alpha=1: scaled(scope, a, b, alpha, 1),
    "sub": lambda scope, a, b, alpha=1: scaled(scope, a, b, alpha, -1),
    "rsub": lambda scope, a, b, alpha=1: scaled(scope, b, a, alpha, -1),
    "mul": lambda scope, a, b: scope.promoted(a) * factor(scope, b),
    "div": divide,
    "neg": lambda scope, a: -scope.promoted(a),
    "reciprocal": lambda scope, a: literal(1) / scope.promoted(a),
    "pow": power,
    "addcmul": addcmul,
    "clamp": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda scope, a, max: clamp(scope, a, None, max),
    "gelu": lambda scope, a, approximate="none": STEPS["gelu_tanh" if approximate == "tanh" else "gelu"](
        scope.promoted(a)
    ),
    "where": where,
    "masked_fill": lambda scope, a, mask, value: where(scope, mask, value, a),
    "dropout": dropout,
    "_to_copy": cast,
    "clone": cast,
    "detach": lambda scope, a: steps.detach(scope.exact(a)),
}
RULES = {name: Rule(function) for name, function in POINTWISE.items()} | {
    "sum": Rule(total, reduces=True),
    "mean": Rule(lambda *given, **named: total(*given, **named) * steps.per_column(), reduces=True),
    "var.correction": Rule(variance, reduces=True),
    "var_mean.correction": Rule(variance_and_mean, reduces=True),
    "std.correction": Rule(
        lambda *given, **named: steps.deviation(variance(*given, **named)), reduces=True, is_root=True
    ),
    "linalg_vector_norm": Rule(vector_norm, reduces=True, is_root=True),
    "layer_norm": Rule(layer_norm, reduces=True, is_root=True),
    "rms_norm": Rule(rms_norm, reduces=True, is_root=True),
    "group_norm": Rule(group_norm, reduces=True, is_root=True, in_groups=True),
    "instance_norm": Rule(instance_norm, reduces=True, is_root=True, in_groups=True),
}
COMPARISONS: dict[str, Callable[[Node, Node], Node]] = {
    "gt": steps.greater,
    "lt": lambda a, b: steps.greater(b, a),
    "ge": lambda a, b: steps.greater(a, b) + steps.equal(a, b),
    "le": lambda a, b: steps.greater(b, a) + steps.equal(a, b),
    "eq": steps.equal,
    "ne": lambda a, b: 1.0 - steps.equal(a, b),
}
RULES |= {name: Rule(partial(compared, test), compares=True) for name, test in COMPARISONS.items()}
RULES |= dict.fromkeys(
    ("logical_not", "bitwise_not"), Rule(lambda scope, a: steps.equal(scope.exact(a), 0.0), compares=True)
)
PICK = Rule(lambda scope, table, *rest: scope.picked(table, rest[-1] if rest[1:] else rest[0][0]), picks=True)


def table_step(step: Step, scope: Scope, a: Tensor, *numbers: float) -> Node:
    return step(scope.promoted(a), *map(scope.exact, numbers))


def rule_for(op: Any, arguments: Sequence[Any]) -> Rule | None:
    """Returns the rule of an ATen op, which its in-place form shares. One that writes to `out` has none."""
    name, overload = name_and_overload(op)
    name = name.removesuffix("_")
    if has_out_argument(op):
        return None
    if is_pick(name_and_overload(op)[0], arguments):
        return PICK
    if name == "pow" and isinstance(arguments[1], float):
        return RULES[name]._replace(is_root=abs(arguments[1]) == 0.5)
    rule = RULES.get(f"{name}.{overload}") or RULES.get(name)
    if rule is None and name in STEPS and STEPS[name].is_torch_op:
        return Rule(partial(table_step, STEPS[name]), is_root=STEPS[name] in (steps.sqrt, steps.rsqrt))
    return rule


def name_and_overload(op: Any) -> tuple[str, str]:
    """Splits an op's name from its overload.

    Another library's op keeps its namespace in its name, so that no table takes it for torch's.
    """
    name, _, overload = op.name().removeprefix("aten::").partition(".")
    return name, overload

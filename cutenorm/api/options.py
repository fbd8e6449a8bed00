"""From the options of the named functions, drop-ins and released ops to their formula. See docs/numerics.md."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ..formula import steps
from ..formula.definition import Formula, Output
from ..formula.dtypes import BLOCK_SIZES, dtype_name
from ..formula.graph import Node, number, operand
from ..formula.philox import threshold_and_scale
from ..formula.scales import FORMATS, Scheme, codes_and_scales
from ..formula.steps import ACTIVATIONS, STEPS, rounded
from ..formula.text import to_text
from ..ops.checks import check_choice, check_number, check_tensors, float_dtypes, whole_number
from ..ops.evaluation import WHERE_IT_PAYS, Request
from ..torch_private import constant_under_dynamo
from .recipes import normalised, weighted

# A call's tensors, in this order. Those at the end may be left off.
OPERANDS = ("x", "residual", "weight", "bias", "gate", "scale", "x_scale", "first key", "second key")
DESTINATIONS = ("out", "sum", "scales", "normed")
TENSORS = (*OPERANDS, "out", "residual", "block_scale", "normed_out")  # These are the names that errors use.
BROADCASTS = {"x": "element", "residual": "element", "gate": "element", "weight": "column", "bias": "column"}
DYNAMIC_SCALINGS = tuple(name for name in FORMATS if name not in ("number", "tensor"))
SMALLEST_NORMAL = torch.finfo(torch.float32).tiny


class Options(NamedTuple):
    center: bool
    eps: float
    weight_offset: float = 0.0
    round_to: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    residual_dtype: torch.dtype | None = None
    gate_activation: str = "silu"
    gate_first: bool = False
    activation: str | None = None
    returns_sum: bool = False  # The sum is an output even with no residual.
    dropout_p: float = 0.0
    order: tuple[int, ...] | None = None  # These are y's axes as they lie in memory, outermost first. None follows x.
    statistics: bool = False  # The mean, where there is one, and rstd are outputs.
    scaling: str | None = None  # Where y is quantised, this is one of FORMATS.
    # This is the static scale, the global one, or the least peak from which an fp32 scale is made.
    scale_number: float = 1.0
    round_sum: bool = True
    dependent_launch: bool | None = None  # None leaves it to the plan.
    least_eps: float = 0.0  # torch's own functions take any eps, so their drop-ins lower this.
    names: tuple[str, ...] = TENSORS  # These are the caller's names for its tensors.
    block_size: int | None = None
    swizzled: bool = False
    scale_ub: float | None = None  # A bound that is a tensor is the operand "scale", as a global scale is.
    normalises: bool = True


def with_destinations(operands: tuple[Any, ...], *destinations: Any) -> tuple[Any, ...]:
    return *operands, *[None] * (len(OPERANDS) - len(operands)), *destinations


def renamed(**names: str) -> tuple[str, ...]:
    """Returns a value for `Options.names`, so that errors use the caller's names for the arguments."""
    return tuple(names.get(name, name) for name in TENSORS)


def norm_formula(options: Options, dtypes: Sequence[str | None], x_scale: str = "column") -> Formula:
    """Builds the formula of a named norm.

    Its outputs are y or its codes, and then whichever of these the options ask for: the sum, mean, rstd, the scales,
    and y beside the codes.
    """
    names = dict(zip((*OPERANDS, *DESTINATIONS), options.names, strict=True))
    given = {key: dtype for key, dtype in zip(names, dtypes, strict=False) if dtype}
    broadcasts = BROADCASTS | {"x_scale": x_scale}
    tensors = {key: operand(names[key], broadcasts.get(key, "row"), given[key]) for key in OPERANDS if key in given}
    numbers = tuple(map(number, ("eps", "weight_offset", "scale number", "threshold", "kept scale")))
    eps, offset, scale_number, threshold, kept_scale = numbers
    working = "float64" if "float64" in dtypes else "float32"

    def round_to(value: Node, dtype: object) -> Node:
        return value if dtype is None or dtype_name(dtype) == working else rounded(value, dtype_name(dtype))

    u, others = tensors["x"], []
    if options.returns_sum or "residual" in tensors:
        factor = tensors.get("x_scale")
        if "first key" in tensors:
            u = steps.dropout(u * factor if factor else u, tensors["first key"], tensors["second key"], threshold)
            factor = kept_scale
        if "residual" in tensors:
            u = steps.fma(u, factor, tensors["residual"]) if factor else u + tensors["residual"]
        elif factor:
            u = u * factor
        promoted = torch.promote_types(*(getattr(torch, given.get(key, given["x"])) for key in ("x", "residual")))
        sum_dtype = given.get("sum") or dtype_name(options.residual_dtype or promoted)
        u = round_to(u, sum_dtype if options.round_sum else None)
        others.append(Output(names["sum"], u, sum_dtype, like=0))
    factor = STEPS[options.gate_activation](tensors["gate"]) if "gate" in tensors else None
    u = u * factor if factor and options.gate_first else u

    y = round_to(normalised(u, eps, options.center), options.round_to) if options.normalises else u
    y = weighted(
        y, tensors.get("weight"), offset if options.weight_offset else None, tensors.get("bias"), options.activation
    )
    y = y * factor if factor and not options.gate_first else y

    if options.statistics:
        rstd = (steps.layer_rstd if options.center else steps.rms_rstd)(u, eps)
        named = {"mean": steps.centre(u), "rstd": rstd} if options.center else {"rstd": rstd}
        others += [Output(name, steps.detach(value), working, "row") for name, value in named.items()]
    usual_dtype = FORMATS[options.scaling].codes[0] if options.scaling else given["x"]
    out_dtype = given.get("out") or dtype_name(options.out_dtype or usual_dtype)
    numbers = numbers[: 5 if "first key" in tensors else 3] + (number("scale_ub"),) * (options.scale_ub is not None)
    if options.scaling:
        normed = round_to(y, given.get("normed"))  # Where both are stored, the codes stand for the y that is seen.
        scale, bound = tensors.get("scale", scale_number), None
        if options.scaling in ("token", "block"):
            scale, bound = scale_number, tensors.get("scale") if options.scale_ub is None else numbers[-1]
        scheme = Scheme(options.scaling, out_dtype, options.block_size, 0 if options.swizzled else None)
        y, scales = codes_and_scales(names["scales"], normed, scheme, scale, bound)
        if options.scaling != "tensor" and (given.get("scales") or not given.get("out")):
            others.append(scales)
        if normed_dtype := given.get("normed"):
            others.append(Output(names["normed"], normed, normed_dtype))
    first = Output(names["out"], y, out_dtype, like=0, order=options.order)
    return Formula(tuple(tensors.values()), numbers, (first, *others))


def check_format(options: Options, scaling: str, out: torch.dtype | None) -> None:
    usual = FORMATS[scaling]
    if (dtype := out or options.out_dtype) is not None:
        name = f"{options.names[len(OPERANDS)]}'s dtype" if out else "dtype"
        check_choice(name, dtype, [getattr(torch, each) for each in usual.codes])
    if options.block_size is not None:
        if not usual.block:
            raise ValueError("block_size needs a scale that has blocks: 'block', 'mxfp8', 'mxfp4' or 'nvfp4'")
        check_choice("block_size", options.block_size, BLOCK_SIZES)
    check_choice("swizzled", options.swizzled, (False, True))
    if options.swizzled and usual.scales == "float32":
        raise ValueError("swizzled needs scale='mxfp8', 'mxfp4' or 'nvfp4'")


@lru_cache(maxsize=4096)
def checked_text(fields: tuple[Any, ...], dtypes: tuple[Any, ...], floats: tuple[Any, ...], x_scale: str) -> str:
    options, given = Options(*fields), dict(zip((*OPERANDS, *DESTINATIONS), dtypes, strict=False))
    for key, name in zip(OPERANDS, options.names, strict=False):
        if given.get(key):
            check_choice(f"{name}'s dtype", given[key], floats)
    if options.weight_offset and not given["weight"]:
        raise ValueError("weight_offset is added to the weight, but weight is None")
    if options.scaling:
        check_format(options, options.scaling, given.get("out"))
    elif given.get("out"):
        check_choice(f"{options.names[len(OPERANDS)]}'s dtype", given["out"], floats)
    else:
        check_choice("out_dtype", options.out_dtype, (None, *floats))
    check_choice("round_to", options.round_to, (None, *floats))
    check_choice("residual_dtype", options.residual_dtype, (None, *floats))
    check_choice("activation", options.activation, (None, *ACTIVATIONS))
    check_choice("gate_activation", options.gate_activation, ("silu", "sigmoid"))
    check_choice("block_scale's dtype", given.get("scales") or torch.float32, [torch.float32])
    check_choice("normed_out's dtype", given.get("normed") or torch.float32, floats)
    return to_text(norm_formula(options, [dtype_name(dtype) if dtype else None for dtype in dtypes], x_scale))


@constant_under_dynamo
def formula_text(*arguments: Any) -> str:
    try:
        return checked_text(*arguments)
    except TypeError:  # An option may be unhashable, which the checks then name.
        return checked_text.__wrapped__(*arguments)


def describe_norm(leading_fields: tuple[Any, ...], given: Sequence[Any]) -> Request:
    """Checks a call's arguments, and returns its request.

    `leading_fields` is an `Options`, or a plain tuple of its first fields, which is quicker to make and to hash.
    """
    options = Options(*leading_fields)
    check_tensors(options.names, given)
    check_number("eps", options.eps, options.least_eps)
    check_number("weight_offset", options.weight_offset)
    if options.scaling:
        check_number("scale", options.scale_number, SMALLEST_NORMAL)
    # The numbers are passed at launch, so the text does not depend on them.
    offset = 1.0 if options.weight_offset != 0 else 0.0
    blanked = options._replace(
        center=bool(options.center), eps=0.0, weight_offset=offset, scale_number=0.0, least_eps=0.0, dropout_p=0.0
    )
    if options.scale_ub is not None:
        check_number("scale_ub", options.scale_ub, SMALLEST_NORMAL)
        blanked = blanked._replace(scale_ub=1.0)
    if options.block_size is not None:
        blanked = blanked._replace(block_size=whole_number("block_size", options.block_size))
    x, x_scale, key, _ = given[0], *(*given, None, None, None)[OPERANDS.index("x_scale") : len(OPERANDS)]
    per_row = x_scale is not None and (x_scale.dim() == 0 or (x_scale.shape[-1] == 1 and x.shape[-1:] != (1,)))
    dtypes = tuple([None if each is None else each.dtype for each in given])
    text = formula_text(tuple(blanked), dtypes, float_dtypes(x), "row" if per_row else "column")
    numbers: tuple[float, ...] = (options.eps, options.weight_offset, options.scale_number)
    if key is not None:
        numbers += threshold_and_scale(options.dropout_p)
    if options.scale_ub is not None:
        numbers += (options.scale_ub,)
    return Request(WHERE_IT_PAYS if options.dependent_launch is None else int(options.dependent_launch), text, numbers)

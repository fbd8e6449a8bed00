"""`group_norm`: its arguments, and its formula."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula import steps
from ..formula.definition import Formula, Output
from ..formula.dtypes import dtype_name
from ..formula.graph import number, operand
from ..formula.steps import ACTIVATIONS, STEPS
from ..formula.text import to_text
from ..ops.calls import call
from ..ops.checks import ShapeError, check_choice, check_number, check_tensors, float_dtypes, whole_number
from ..ops.evaluation import WHERE_IT_PAYS, Request
from ..torch_private import constant_under_dynamo

PARAMETERS = ("weight", "bias", "pre_bias")


class GroupOptions(NamedTuple):
    num_groups: int
    eps: float
    activation: str | None = None
    weight_offset: float = 0.0
    out_dtype: torch.dtype | None = None
    least_eps: float = 0.0  # torch's own functions take any eps, so their drop-ins lower this.
    name: str = "x"


@lru_cache(maxsize=1024)
def group_formula(options: GroupOptions, dtypes: tuple[str | None, ...]) -> str:
    x = operand(options.name, "element", str(dtypes[0]))
    given = {name: operand(name, "column", dtype) for name, dtype in zip(PARAMETERS, dtypes[1:], strict=True) if dtype}
    (weight, bias, pre_bias), eps, offset = map(given.get, PARAMETERS), number("eps"), number("weight_offset")
    y = steps.layer(x + pre_bias if pre_bias else x, eps)
    y = steps.affine(y, weight + offset if weight and options.weight_offset else weight, bias)
    y = STEPS[options.activation](y) if options.activation else y
    output = Output("y", y, dtype_name(options.out_dtype or x.dtype), like=0)
    return to_text(Formula((x, *given.values()), (eps, offset), (output,), groups=options.num_groups))


@constant_under_dynamo
def group_text(fields: tuple[Any, ...], dtypes: tuple[str | None, ...]) -> str:
    return group_formula(GroupOptions(*fields), dtypes)


def describe_groups(options: GroupOptions, given: Sequence[Any]) -> Request:
    names = (options.name, *PARAMETERS)
    check_tensors(names, given)
    check_number("eps", options.eps, options.least_eps)
    check_number("weight_offset", options.weight_offset)
    if options.num_groups < 1:
        raise ShapeError(f"num_groups must be at least 1, not {options.num_groups}")
    for name, tensor in zip(names, given, strict=True):
        if tensor is not None:
            check_choice(f"{name}'s dtype", tensor.dtype, float_dtypes(given[0]))
    check_choice("out_dtype", options.out_dtype, (None, *float_dtypes(given[0])))
    check_choice("activation", options.activation, (None, *ACTIVATIONS))
    if options.weight_offset and given[1] is None:
        raise ValueError("weight_offset is added to the weight, but weight is None")
    offset = 1.0 if options.weight_offset != 0 else 0.0
    blanked = options._replace(eps=0.0, weight_offset=offset, least_eps=0.0)
    text = group_text(tuple(blanked), tuple([None if each is None else dtype_name(each.dtype) for each in given]))
    return Request(WHERE_IT_PAYS, text, (options.eps, options.weight_offset))


def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *,
    activation: str | None = None, pre_bias: Tensor | None = None, weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """y = activation(n * (weight + weight_offset) + bias), where n is LayerNorm of x + pre_bias over each group.

    x is (N, C, ...) in any memory format, which y keeps. `weight`, `bias` and `pre_bias` are (C,) or (N, C).
    """
    options = GroupOptions(whole_number("num_groups", num_groups), eps, activation, weight_offset, out_dtype)
    return call(describe_groups, options, (x, weight, bias, pre_bias))[0]

"""`group_norm`: its arguments, and its formula."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula.definition import Output
from ..formula.dtypes import dtype_name
from ..formula.steps import ACTIVATIONS
from ..ops.across_ranks import Group, call_across
from ..ops.calls import call
from ..ops.checks import ShapeError, check_choice, check_tensors, float_dtypes, whole_number
from ..ops.evaluation import Request
from .recipes import Inputs, Order, checked_offset, describe_order, normalised, recipe, weighted

PARAMETERS = {"weight?": "column", "bias?": "column", "pre_bias?": "column"}


class GroupOptions(NamedTuple):
    num_groups: int
    eps: float
    activation: str | None = None
    weight_offset: float = 0.0
    out_dtype: torch.dtype | None = None
    least_eps: float = 0.0  # torch's own functions take any eps, so their drop-ins lower this.
    name: str = "x"


def write_group_norm(given: Inputs, has_offset: bool, activation: str | None, dtype: str | None) -> list[Output]:
    x = next(iter(given.values()))
    n = normalised(x + given["pre_bias"] if "pre_bias" in given else x, given["eps"], center=True)
    y = weighted(n, given.get("weight"), given["weight_offset"] if has_offset else None, given.get("bias"), activation)
    return [Output("y", y, dtype or str(x.dtype), like=0)]


# torch's function calls its input by another name, which errors then use.
BY_INPUT_NAME = {
    name: recipe({name: "element"} | PARAMETERS, ("eps", "weight_offset"))(write_group_norm) for name in ("x", "input")
}


def describe_groups(options: GroupOptions, given: Sequence[Any]) -> Request:
    check_tensors([options.name], given[:1])
    if options.num_groups < 1:
        raise ShapeError(f"num_groups must be at least 1, not {options.num_groups}")
    check_choice("out_dtype", options.out_dtype, (None, *float_dtypes(given[0])))
    check_choice("activation", options.activation, (None, *ACTIVATIONS))
    has_offset = checked_offset(options.weight_offset, weight=given[1])
    settings = (has_offset, options.activation, options.out_dtype and dtype_name(options.out_dtype))
    order = Order(BY_INPUT_NAME[options.name], settings, (options.eps, options.weight_offset))
    return describe_order(order._replace(groups=options.num_groups, least_eps=options.least_eps), given)


def group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *,
    activation: str | None = None, pre_bias: Tensor | None = None, weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None, group: Group = None,
) -> Tensor:  # fmt: skip
    """y = activation(n * (weight + weight_offset) + bias), where n is LayerNorm of x + pre_bias over each group.

    x is (N, C, ...) in any memory format, which y keeps. `weight`, `bias` and `pre_bias` are (C,) or (N, C). With
    `group`, a process group, x holds this rank's share of the pixels.
    """
    options = GroupOptions(whole_number("num_groups", num_groups), eps, activation, weight_offset, out_dtype)
    if group is None:
        return call(describe_groups, options, (x, weight, bias, pre_bias))[0]
    return call_across([group], describe_groups, options, (x, weight, bias, pre_bias))[0]

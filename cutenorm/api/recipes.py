"""Turns a function's options into a formula. A *recipe* writes the formula's outputs from its operands and numbers."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula import steps
from ..formula.definition import Formula, Output
from ..formula.dtypes import dtype_name
from ..formula.graph import Broadcast, Node, number, operand
from ..formula.text import to_text
from ..ops.calls import call
from ..ops.checks import check_choice, check_number, check_tensors, float_dtypes
from ..ops.evaluation import WHERE_IT_PAYS, Request
from ..torch_private import constant_under_dynamo

Inputs = Mapping[str, Node]  # These are the operands that were given, and the numbers.
Writer = Callable[..., list[Output]]  # It takes the inputs, and then the settings.


class Recipe(NamedTuple):
    operands: Mapping[str, str]  # Each has the value of a Broadcast. A name that ends in "?" may be left out.
    numbers: tuple[str, ...]
    write: Writer


class Order(NamedTuple):
    """A recipe's name, with all that a call gives it beside the tensors."""

    recipe: str
    settings: tuple[Any, ...]  # Each value of these has a kernel of its own.
    numbers: tuple[float, ...]
    enable_pdl: bool | None = None
    groups: int | None = None
    least_eps: float = 0.0


RECIPES: dict[str, Recipe] = {}


def recipe(operands: Mapping[str, str], numbers: tuple[str, ...]) -> Callable[[Writer], str]:
    """Registers a recipe. Its key takes the function's place, because Dynamo can take a string as a constant."""

    def register(write: Writer) -> str:
        RECIPES[key := f"{write.__name__} of {next(iter(operands))}"] = Recipe(operands, numbers, write)
        return key

    return register


def normalised(u: Node, eps: Node, center: bool, round_to: str | None = None) -> Node:
    n = (steps.layer if center else steps.rms)(u, eps)
    return steps.rounded(n, round_to) if round_to else n


def weighted(n: Node, weight: Node | None, offset: Node | None, bias: Node | None, activation: str | None) -> Node:
    y = steps.affine(n, weight + offset if weight and offset else weight, bias)
    return steps.STEPS[activation](y) if activation else y


def checked_offset(weight_offset: float, **weights: Tensor | None) -> bool:
    """Returns whether there is an offset. It branches, so that Dynamo guards on that and not on the offset's value."""
    check_number("weight_offset", weight_offset)
    if weight_offset == 0:
        return False
    if all(each is None for each in weights.values()):
        verb = "is" if len(weights) == 1 else "are"
        raise ValueError(f"weight_offset is added to the weight, but {' and '.join(weights)} {verb} None")
    return True


@lru_cache(maxsize=1024)
def written(name: str, settings: tuple[Any, ...], groups: int | None, dtypes: tuple[str | None, ...]) -> str:
    broadcasts, names, write = RECIPES[name]
    pairs = zip(broadcasts.items(), dtypes, strict=True)
    operands = tuple(operand(key.removesuffix("?"), broadcast, dtype) for (key, broadcast), dtype in pairs if dtype)
    numbers = tuple(map(number, names))
    outputs = write({each.name: each for each in (*operands, *numbers)}, *settings)
    return to_text(Formula(operands, numbers, tuple(outputs), groups=groups))


@constant_under_dynamo
def recipe_text(*arguments: Any) -> str:
    return written(*arguments)


def describe_order(order: Order, given: Sequence[Any]) -> Request:
    broadcasts, names, _ = RECIPES[order.recipe]
    for (key, broadcast), tensor in zip(broadcasts.items(), given, strict=False):
        if tensor is not None or not key.endswith("?"):
            check_tensors([key.removesuffix("?")], [tensor])
            allowed = (torch.int32, torch.int64) if broadcast == Broadcast.INDEX.value else float_dtypes(given[0])
            check_choice(f"{key.removesuffix('?')}'s dtype", tensor.dtype, allowed)
    for name, value in zip(names, order.numbers, strict=True):
        check_number(name, value, order.least_eps if "eps" in name else -math.inf)
    dtypes = tuple([None if each is None else dtype_name(each.dtype) for each in given[: len(broadcasts)]])
    text = recipe_text(order.recipe, order.settings, order.groups, dtypes)
    return Request(WHERE_IT_PAYS if order.enable_pdl is None else int(order.enable_pdl), text, order.numbers)


def run(
    order: Order, operands: Sequence[Tensor | None], destinations: Sequence[Tensor | None] = ()
) -> Sequence[Tensor]:
    """Runs a recipe, with a destination for every output or for none."""
    return call(describe_order, order, (*operands, *destinations))

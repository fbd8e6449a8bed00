"""Runs a formula that is written as a function of its operands and numbers, on FlashInfer's kinds of destination."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula.definition import Formula, Output
from ..formula.dtypes import dtype_name
from ..formula.graph import Node, number, operand
from ..formula.text import to_text
from ..ops.calls import call
from ..ops.checks import ShapeError, check_choice, check_number, check_tensors, float_dtypes, same_shape
from ..ops.evaluation import WHERE_IT_PAYS, Request
from ..torch_private import constant_under_dynamo

Inputs = Mapping[str, Node]  # the operands that were given, and the numbers
Writer = Callable[..., list[Output]]  # (inputs, *settings)


class Recipe(NamedTuple):
    operands: Mapping[str, str]  # how each broadcasts. A name that ends in "?" may be left out.
    numbers: tuple[str, ...]
    write: Writer


class Order(NamedTuple):
    recipe: str
    settings: tuple[Any, ...]  # Each value of these has a kernel of its own.
    numbers: tuple[float, ...]
    enable_pdl: bool | None = None


RECIPES: dict[str, Recipe] = {}


def recipe(operands: Mapping[str, str], numbers: tuple[str, ...]) -> Callable[[Writer], str]:
    """Leaves the recipe's name in the function's place, which Dynamo can take as a constant."""

    def register(write: Writer) -> str:
        RECIPES[write.__name__] = Recipe(operands, numbers, write)
        return write.__name__

    return register


@lru_cache(maxsize=1024)
def written(name: str, settings: tuple[Any, ...], dtypes: tuple[str | None, ...]) -> str:
    broadcasts, names, write = RECIPES[name]
    pairs = zip(broadcasts.items(), dtypes, strict=True)
    operands = tuple(operand(key.removesuffix("?"), broadcast, dtype) for (key, broadcast), dtype in pairs if dtype)
    numbers = tuple(map(number, names))
    outputs = write({each.name: each for each in (*operands, *numbers)}, *settings)
    return to_text(Formula(operands, numbers, tuple(outputs)))


@constant_under_dynamo
def recipe_text(name: str, settings: tuple[Any, ...], dtypes: tuple[str | None, ...]) -> str:
    return written(name, settings, dtypes)


def describe_order(order: Order, given: Sequence[Any]) -> Request:
    broadcasts, names, _ = RECIPES[order.recipe]
    for key, tensor in zip(broadcasts, given, strict=False):
        if tensor is not None or not key.endswith("?"):
            check_tensors([key.removesuffix("?")], [tensor])
            check_choice(f"{key.removesuffix('?')}'s dtype", tensor.dtype, float_dtypes(given[0]))
    for name, value in zip(names, order.numbers, strict=True):
        check_number(name, value, 0.0 if "eps" in name else -math.inf)
    dtypes = tuple([None if each is None else dtype_name(each.dtype) for each in given[: len(broadcasts)]])
    text = recipe_text(order.recipe, order.settings, dtypes)
    return Request(WHERE_IT_PAYS if order.enable_pdl is None else int(order.enable_pdl), text, order.numbers)


def run(order: Order, *tensors: Tensor | None) -> Sequence[Tensor]:
    """Runs a recipe. `tensors` are the operands, and then a destination for every output or for none."""
    return call(describe_order, order, tensors)


def destination(name: str, given: Tensor | None, shape: Sequence[int], dtype: torch.dtype, beside: Tensor) -> Tensor:
    """Returns a new tensor, or the given one as the kernel writes it.

    Codes and scales may come as plain bytes or words.
    """
    if given is None:
        return beside.new_empty(shape, dtype=dtype)
    check_tensors([name], [given])
    check_choice(f"{name}'s dtype", given.dtype, (dtype, torch.uint8, torch.int32) if dtype.itemsize == 1 else [dtype])
    if given.device != beside.device:
        raise ValueError(f"{name} is on {given.device}, but the input is on {beside.device}")
    if given.dtype.itemsize == dtype.itemsize and same_shape(given.shape, shape):
        return given if given.dtype == dtype else given.view(dtype)
    if given.numel() * given.dtype.itemsize != math.prod(shape) * dtype.itemsize or not given.is_contiguous():
        raise ShapeError(
            f"{name} has shape {tuple(given.shape)}, but must be contiguous and hold {tuple(shape)} of {dtype}"
        )
    return given.view(-1).view(dtype).view(shape)

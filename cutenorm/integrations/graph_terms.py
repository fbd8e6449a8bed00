"""Reads the nodes of a Dynamo graph as arithmetic, whichever way each op was spelled."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..ops.checks import FLOATS

ALIASES = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
IN_PLACE_OPERATORS = {"iadd", "isub", "imul", "itruediv", "ifloordiv", "ipow", "imod", "imatmul", "setitem"}


def name_of(node: Any) -> str:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return ALIASES.get(name, name)


def value_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(value_of(node), Tensor) and value_of(node).dtype in FLOATS and value_of(node).dim() > 0


def is_number(node: Any) -> bool:
    return isinstance(value_of(node), int | float | torch.SymFloat)


def operands(node: Any, name: str, count: int) -> tuple[Any, ...] | None:
    """The arguments, if the node is that op with no `alpha`, `out` or the like."""
    return node.args if name_of(node) == name and len(node.args) == count and not node.kwargs else None


def either_order(node: Any, name: str) -> list[tuple[Any, Any]]:
    pair = operands(node, name, 2)
    return [(pair[0], pair[1]), (pair[1], pair[0])] if pair else []


def base_of_power(node: Any, exponent: float) -> Any:
    pair = operands(node, "pow", 2)
    return pair[0] if pair and isinstance(pair[1], int | float) and pair[1] == exponent else None


def is_cast(node: Any) -> bool:
    if name_of(node) not in CASTS or not is_tensor(node) or not is_tensor(node.args[0]):
        return False
    return value_of(node).device == value_of(node.args[0]).device and node.kwargs.keys() <= {"dtype", "device"}


def is_exact_cast(node: Any) -> bool:
    return is_cast(node) and value_of(node).dtype in (torch.float32, value_of(node.args[0]).dtype)


def uncast(node: Any) -> Any:
    """The node before any casts that change no value."""
    return uncast(node.args[0]) if is_exact_cast(node) else node


def reduced_axis(node: Node, positional: tuple[str, ...]) -> tuple[int, dict[str, Any]] | None:
    """The one axis that a reduction keeps with size 1, counted from the end, and its other arguments."""
    arguments = dict(zip(positional, node.args[1:], strict=False)) | dict(node.kwargs)
    axis = arguments.pop("dim", arguments.pop("axis", None))
    axis = axis[0] if isinstance(axis, list | tuple) and len(axis) == 1 else axis
    if (
        not isinstance(axis, int)
        or not arguments.pop("keepdim", arguments.pop("keepdims", False))
        or not is_tensor(node.args[0])
    ):
        return None
    return axis - value_of(node.args[0]).dim() if axis >= 0 else axis, arguments


def changes_state(node: Node) -> bool:
    """Whether it writes to a tensor or switches grad mode, so that no computation may move across it."""
    name = name_of(node)
    schema = getattr(node.target, "_schema", None)
    in_place = name.endswith("_") or name in IN_PLACE_OPERATORS or (schema is not None and schema.is_mutable)
    returns_nothing = bool(name) and value_of(node) is None and "autocast" not in name
    return in_place or returns_nothing or bool(node.kwargs.get("inplace")) or "out" in node.kwargs

"""Argument checks. They run on real and fake tensors alike, before anything is written."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..formula.dtypes import KERNEL_FLOATS

FLOATS = tuple(getattr(torch, name) for name in KERNEL_FLOATS)
LARGEST_FLOAT = torch.finfo(torch.float32).max


class ShapeError(ValueError, RuntimeError):
    """A tensor has a wrong shape.

    torch raises RuntimeError for a wrong shape, so code that catches that keeps working with the drop-ins.
    """


def concrete(value: Any) -> Any:
    """Returns a plain number, and ties one that a tracer has made symbolic to its value."""
    if is_dynamo_compiling() or isinstance(value, torch.SymInt | torch.SymFloat):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(value)
    return value


def holds(condition: Any, if_unknown: bool) -> bool:
    """Decides a condition on sizes. While a graph is traced, one that depends on a tensor's values has no answer."""
    if is_dynamo_compiling() or isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

        return guard_or_true(condition) if if_unknown else guard_or_false(condition)
    return bool(condition)


def is_one(size: int) -> bool:
    """Tests whether an axis broadcasts. As in torch, one whose size depends on data does not."""
    return holds(size == 1, if_unknown=False)


def may_match(first: int, second: int) -> bool:
    """Tests whether two sizes can be equal. Sizes that depend on data pass, and are compared again when the op runs."""
    return holds(first == second, if_unknown=True)


def float_dtypes(x: Tensor) -> tuple[torch.dtype, ...]:
    """Returns the float dtypes that x's device takes. The CPU implementation also takes float64, for gradcheck."""
    return FLOATS if x.is_cuda else (*FLOATS, torch.float64)


def check_choice(name: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        error = TypeError if isinstance(value, torch.dtype) else ValueError
        raise error(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def check_number(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> None:
    if isinstance(value, torch.SymFloat | torch.SymInt):
        return
    if not isinstance(value, float | Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (least <= value <= most and -LARGEST_FLOAT <= value <= LARGEST_FLOAT):  # type: ignore[operator]
        bound = f" and at least {least:g}" if least > -math.inf else ""
        bound += f" and at most {most:g}" if most < math.inf else ""
        raise ValueError(f"{name} must be finite in fp32{bound}, not {value}")


def whole_number(name: str, value: Any) -> int:
    if not isinstance(value, int | Integral | torch.SymInt) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return int(concrete(value))


def check_tensors(names: Sequence[str], values: Sequence[object]) -> None:
    """Checks that the values are tensors. The first is required, and the others may be None."""
    for index, value in enumerate(values):
        if value is None and index:
            continue
        if not isinstance(value, Tensor):
            raise TypeError(f"{names[index]} must be a tensor, not {'None' if value is None else type(value).__name__}")
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError(f"{names[index]} must be a dense tensor with its own memory, not a sparse or nested one")


def check_required(**tensors: object) -> None:
    for name, tensor in tensors.items():
        check_tensors([name], [tensor])


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(may_match(a, b) for a, b in zip(first, second, strict=True))


def check_shape(name: str, shape: Sequence[int], x_name: str, x_shape: Sequence[int]) -> None:
    if not same_shape(shape, x_shape):
        raise ShapeError(f"{name} has shape {tuple(shape)}, but {x_name} has shape {tuple(x_shape)}")


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) <= len(to) and all(
        is_one(own) or may_match(own, size) for own, size in zip(shape[::-1], to[::-1], strict=False)
    )


def check_broadcasts(name: str, shape: Sequence[int], x_name: str, x_shape: Sequence[int], dim: int = -1) -> None:
    """Checks that a parameter broadcasts against x.

    A parameter of one axis lies along `dim`, and one with more lines up with x.
    """
    if len(shape) == 1:
        fits = shape[0] == x_shape[dim]
    else:
        padded = (1,) * (len(x_shape) - len(shape)) + tuple(shape)
        fits = len(shape) > 1 and broadcasts(shape, x_shape) and padded[dim] == x_shape[dim]
    if not fits:
        raise ShapeError(
            f"{name} has shape {tuple(shape)}, which does not fit {x_name}'s shape {tuple(x_shape)}: "
            f"the normalised axis must match, and the others must broadcast to {x_name}'s"
        )

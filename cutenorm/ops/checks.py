"""Argument checks. They run on real and fake tensors alike, before anything is written."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Real

import torch
from torch import Tensor

from ..spec import MAX_WIDTH

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
QUANTISED = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)


def float_dtypes(x: Tensor) -> tuple[torch.dtype, ...]:
    """The CPU implementation also takes float64, for gradcheck."""
    return FLOATS if x.is_cuda else (*FLOATS, torch.float64)


def check_choice(name: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        error = TypeError if isinstance(value, torch.dtype) else ValueError
        raise error(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def check_number(name: str, value: object, least: float = -math.inf) -> None:
    if isinstance(value, torch.SymFloat | torch.SymInt):
        return
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not least <= float(value) or abs(float(value)) > torch.finfo(torch.float32).max:
        raise ValueError(
            f"{name} must be finite in fp32{f' and at least {least:g}' if least > -math.inf else ''}, not {value}"
        )


def check_tensors(names: Sequence[str], values: Sequence[object]) -> None:
    """The first is required, and the others may be None."""
    for name, value in zip(names, values, strict=False):
        if not isinstance(value, Tensor) and (value is not None or name == names[0]):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def check_same_device(tensors: Mapping[str, Tensor]) -> None:
    device = tensors["x"].device
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but x is on {device}")


def check_shape(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.shape != x.shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but x has shape {tuple(x.shape)}")


def check_broadcasts(name: str, parameter: Tensor, x: Tensor, dim: int = -1) -> None:
    """A parameter of one axis lies along `dim`, and one with more lines up with x."""
    if parameter.dim() == 1:
        fits = parameter.shape[0] == x.shape[dim]
    else:
        padded = (1,) * (x.dim() - parameter.dim()) + tuple(parameter.shape)
        broadcasts = all(own == 1 or own == size for own, size in zip(padded, x.shape, strict=False))
        fits = 1 < parameter.dim() <= x.dim() and padded[dim] == x.shape[dim] and broadcasts
    if not fits:
        raise ValueError(
            f"{name} has shape {tuple(parameter.shape)}, which does not fit x's shape {tuple(x.shape)}: "
            "the normalised axis must match, and the others must broadcast to x's"
        )


def check_rows(tensors: Mapping[str, Tensor], like_x: Collection[str]) -> None:
    """What the forward and backward passes have in common."""
    x = tensors["x"]
    check_same_device(tensors)
    if x.dim() == 0:
        raise ValueError("x must have at least one axis")
    if isinstance(x.shape[-1], int) and x.shape[-1] > MAX_WIDTH:
        raise ValueError(f"x has rows of {x.shape[-1]} elements, and the limit is {MAX_WIDTH}")
    for name in ("x", "weight", "bias", *like_x):
        if name in tensors:
            check_choice(f"{name}'s dtype", tensors[name].dtype, float_dtypes(x))
            (check_shape if name == "x" or name in like_x else check_broadcasts)(name, tensors[name], x)

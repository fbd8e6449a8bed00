"""The backward operation: its checks and outputs, and how they are computed on each device."""

import torch
from torch import Tensor

from ..runtime.backward_launches import backward_schedule
from ..runtime.device import Device
from ..runtime.launches import Schedule
from ..runtime.plan import Operation, Tensors
from . import formulas
from .checks import check_choice, check_rows, float_dtypes
from .options import GradientOptions, formula_of

GRADIENTS = ("dx", "dresidual", "dweight", "dbias", "dgate")


def spanned_axes(parameter: Tensor) -> int:
    """The leading axes that a parameter spans, as GradientOptions.bias_axes holds them."""
    return sum(1 << place for place, size in enumerate(reversed(parameter.shape[:-1])) if size != 1)


def gradient_shape(name: str, options: GradientOptions, given: Tensors) -> list[int]:
    """The bias is not saved, so its gradient has x's rank, with 1 along the axes that the bias does not span."""
    if name != "dbias":
        return list(given["weight" if name == "dweight" else "x"].shape)
    *leading, width = given["x"].shape
    spanned = [size if options.bias_axes >> place & 1 else 1 for place, size in enumerate(reversed(leading))]
    return [*reversed(spanned), width]


def allocate(options: GradientOptions, given: Tensors) -> Tensors:
    check_rows(given, ("dy", "dsum", "gate"))
    x, made = given["x"], {}
    for name in given.keys() & {"mean", "rstd"}:
        if given[name].shape != (*x.shape[:-1], 1) or (x.is_cuda and given[name].dtype != torch.float32):
            raise ValueError(f"{name} must hold one float32 for each row of x")
    for name in GRADIENTS:
        if dtype := getattr(options, name):
            check_choice(f"{name}'s dtype", dtype, float_dtypes(x))
            if name in ("dweight", "dbias"):
                made[name] = x.new_empty(gradient_shape(name, options, given), dtype=dtype)
            else:
                made[name] = torch.empty_like(given["gate"] if name == "dgate" else x, dtype=dtype)
    return made


def compute_on_cpu(options: GradientOptions, given: Tensors, made: Tensors) -> None:
    gradients = formulas.backward(options, given)
    for name, tensor in made.items():
        tensor.copy_(gradients[name].sum_to_size(tensor.shape))


def schedule(options: GradientOptions, given: Tensors, made: Tensors, device: Device) -> Schedule:
    formula = formula_of(options, "mean" in given, "gate" in given)
    return backward_schedule(given, made, formula, {"weight_offset": options.weight_offset}, device)


BACKWARD = Operation(
    inputs=("x", "dy", "dsum", "weight", "bias", "gate", "mean", "rstd"),
    outputs=GRADIENTS,
    allocate=allocate,
    compute_on_cpu=compute_on_cpu,
    schedule=schedule,
)

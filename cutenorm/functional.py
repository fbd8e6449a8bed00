"""The public functions. docs/api.md describes their arguments, and docs/numerics.md what they promise."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .ops import calls
from .ops.checks import check_broadcasts, check_choice, check_number, check_shape, check_tensors
from .ops.forward import FORWARD
from .ops.options import Options

DType = torch.dtype | None
Scale = str | float | Tensor
# A dynamic scale is made from a peak of at least this, so that it and its reciprocal are finite for a row of zeros.
SMALLEST_PEAK = 1e-30


def norm_along(dim: int, tensors: tuple[Any, ...], options: Options) -> Sequence[Any]:
    """Any other axis is moved to the end, and back. These are views: the kernels follow the strides."""
    if dim == -1:
        return calls.norm(tensors, options)
    check_tensors(FORWARD.inputs, tensors)
    x, residual, weight, bias, gate, scale = tensors
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise IndexError(f"dim must be one of x's {x.dim()} axes, not {dim!r}")
    moved = [x.movedim(dim, -1)]
    for name, tensor in (("residual", residual), ("weight", weight), ("bias", bias), ("gate", gate)):
        if tensor is not None:
            (check_shape if name in ("residual", "gate") else partial(check_broadcasts, dim=dim))(name, tensor, x)
        if tensor is not None and tensor.dim() > 1:
            tensor = tensor[(None,) * (x.dim() - tensor.dim())].movedim(dim, -1)
        moved.append(tensor)
    return [output if output is None else output.movedim(-1, dim) for output in calls.norm((*moved, scale), options)]


def rmsnorm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, bias: Tensor | None = None,
    weight_offset: float = 0.0, round_to: DType = None, out_dtype: DType = None, dim: int = -1,
    gate: Tensor | None = None, gate_activation: str = "silu", gate_first: bool = False,
) -> Tensor:  # fmt: skip
    """y = n * (weight + weight_offset) + bias, where n = x / sqrt(mean(x^2) + eps) along `dim`.

    `round_to` rounds n before the weight meets it. `gate` multiplies y (x, with `gate_first`) by its SiLU or sigmoid.
    """
    options = Options(False, eps, weight_offset, round_to, out_dtype, None, gate_activation, gate_first)
    return norm_along(dim, (x, None, weight, bias, gate, None), options)[0]


def layernorm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *,
    weight_offset: float = 0.0, round_to: DType = None, out_dtype: DType = None, dim: int = -1,
    gate: Tensor | None = None, gate_activation: str = "silu", gate_first: bool = False,
) -> Tensor:  # fmt: skip
    """y = n * (weight + weight_offset) + bias, where n = (x - mean(x)) / sqrt(var(x) + eps) along `dim`."""
    options = Options(True, eps, weight_offset, round_to, out_dtype, None, gate_activation, gate_first)
    return norm_along(dim, (x, None, weight, bias, gate, None), options)[0]


def add_rmsnorm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, residual_dtype: DType = None,
    bias: Tensor | None = None, weight_offset: float = 0.0, round_to: DType = None, out_dtype: DType = None,
    dim: int = -1, gate: Tensor | None = None, gate_activation: str = "silu", gate_first: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """(rmsnorm(h), h), where h = x + residual, as it is stored in `residual_dtype`."""
    options = Options(False, eps, weight_offset, round_to, out_dtype, residual_dtype, gate_activation, gate_first)
    outputs = norm_along(dim, (x, required(residual), weight, bias, gate, None), options)
    return outputs[0], outputs[1]


def add_layernorm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *,
    residual_dtype: DType = None, weight_offset: float = 0.0, round_to: DType = None, out_dtype: DType = None,
    dim: int = -1, gate: Tensor | None = None, gate_activation: str = "silu", gate_first: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """(layernorm(h), h), where h = x + residual, as it is stored in `residual_dtype`."""
    options = Options(True, eps, weight_offset, round_to, out_dtype, residual_dtype, gate_activation, gate_first)
    outputs = norm_along(dim, (x, required(residual), weight, bias, gate, None), options)
    return outputs[0], outputs[1]


def required(residual: Tensor | None) -> Tensor:
    if residual is None:
        raise TypeError("residual must be a tensor, not None")
    return residual


def norm_over(
    normalized_shape: int | Sequence[int],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    keep_strides: bool = False,
) -> Sequence[Any]:
    """A norm over x's last axes, as torch's functions describe it. Like theirs, its output is contiguous."""
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    check_tensors(("x", "weight", "bias"), (x, weight, bias))
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape is {shape}, but x's shape {tuple(x.shape)} does not end with it")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.shape != shape:
            raise ValueError(f"{name} has shape {tuple(parameter.shape)}, but normalized_shape is {shape}")
    if not keep_strides and not x.is_contiguous():
        options = options._replace(order=tuple(range(x.dim() + 1 - len(shape))))
    if len(shape) == 1:
        return calls.norm((x, None, weight, bias, None, None), options)
    rows, weight, bias = (tensor if tensor is None else tensor.flatten(-len(shape)) for tensor in (x, weight, bias))
    y, _, *statistics, _ = calls.norm((rows, None, weight, bias, None, None), options)
    ones = (1,) * len(shape)
    return y.unflatten(-1, shape), None, *(row if row is None else row.unflatten(-1, ones) for row in statistics)


def native_layer_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """(y, mean, rstd), as torch.native_layer_norm gives them on a GPU: y is contiguous and the statistics are fp32."""
    outputs = norm_over(normalized_shape, x, weight, bias, Options(True, eps, statistics=True))
    return outputs[0], outputs[2], outputs[3]


def quantised(tensors: tuple[Any, ...], scale: Scale, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    if isinstance(scale, Tensor):
        q, total, *_ = calls.norm((*tensors, scale), options._replace(scaling="tensor"))
        return q, scale, total
    if isinstance(scale, str):
        check_choice("scale", scale, ("token", "block"))
        q, total, _, _, scales = calls.norm(
            (*tensors, None), options._replace(scaling=scale, scale_number=SMALLEST_PEAK)
        )
        return q, scales.flatten(0, -2) if scales.dim() > 1 else scales[None], total
    check_number("scale", scale)
    q, total, _, _, scales = calls.norm((*tensors, None), options._replace(scaling="number", scale_number=scale))
    return q, scales, total


def rmsnorm_quant(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, dtype: torch.dtype = torch.float8_e4m3fn,
    scale: Scale = "token", bias: Tensor | None = None, weight_offset: float = 0.0, round_to: DType = None,
    gate: Tensor | None = None, gate_activation: str = "silu", gate_first: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """(q, scale), where q * scale stands for rmsnorm(x). `scale` is a number, a tensor, "token" or "block"."""
    options = Options(False, eps, weight_offset, round_to, dtype, None, gate_activation, gate_first)
    return quantised((x, None, weight, bias, gate), scale, options)[:2]


def layernorm_quant(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *,
    dtype: torch.dtype = torch.float8_e4m3fn, scale: Scale = "token", weight_offset: float = 0.0,
    round_to: DType = None, gate: Tensor | None = None, gate_activation: str = "silu", gate_first: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """(q, scale), where q * scale stands for layernorm(x)."""
    options = Options(True, eps, weight_offset, round_to, dtype, None, gate_activation, gate_first)
    return quantised((x, None, weight, bias, gate), scale, options)[:2]


def add_rmsnorm_quant(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *,
    dtype: torch.dtype = torch.float8_e4m3fn, scale: Scale = "token", residual_dtype: DType = None,
    bias: Tensor | None = None, weight_offset: float = 0.0, round_to: DType = None, gate: Tensor | None = None,
    gate_activation: str = "silu", gate_first: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """(q, scale, h), where h = x + residual and q * scale stands for rmsnorm(h)."""
    options = Options(False, eps, weight_offset, round_to, dtype, residual_dtype, gate_activation, gate_first)
    return quantised((x, required(residual), weight, bias, gate), scale, options)


def add_layernorm_quant(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *,
    dtype: torch.dtype = torch.float8_e4m3fn, scale: Scale = "token", residual_dtype: DType = None,
    weight_offset: float = 0.0, round_to: DType = None, gate: Tensor | None = None, gate_activation: str = "silu",
    gate_first: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """(q, scale, h), where h = x + residual and q * scale stands for layernorm(h)."""
    options = Options(True, eps, weight_offset, round_to, dtype, residual_dtype, gate_activation, gate_first)
    return quantised((x, required(residual), weight, bias, gate), scale, options)


def transpose(x: Tensor) -> Tensor:
    """x.mT.contiguous(), always in new memory, for dtypes of 1, 2 and 4 bytes."""
    return calls.transpose(x)

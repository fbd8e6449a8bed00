"""The public functions that give codes and scales. docs/quantisation.md describes them."""

from typing import Any

import torch
from torch import Tensor

from ..ops.calls import call
from ..ops.checks import check_choice, check_number
from .norms import DType, branch
from .options import DYNAMIC_SCALINGS, Options, describe_norm, renamed

Scale = str | float | Tensor
Number = float | Tensor | None
# A dynamic scale is made from a peak of at least this, so that it and its reciprocal are finite for a row of zeros.
SMALLEST_PEAK = 1e-30
LARGEST_GLOBAL_SCALE = 1e35  # The least E4M3 scale over it must be a normal fp32 number.
BOUND_NAMES, GLOBAL_NAMES = renamed(scale="scale_ub"), renamed(scale="global_scale")


def single(name: str, tensor: Tensor) -> Tensor:
    if tensor.numel() != 1 or tensor.dtype != torch.float32:
        raise ValueError(f"{name} must hold one float32, not {tuple(tensor.shape)} of {tensor.dtype}")
    return tensor.view(()) if tensor.dim() > 1 else tensor


def scaled(options: Options, scale: Scale, scale_ub: Number, global_scale: Number) -> tuple[Options, Tensor | None]:
    """Puts a call's kind of scale into its options.

    At most one of the three is a tensor, which becomes the formula's operand.
    """
    scaling = scale if isinstance(scale, str) else None
    if scale_ub is not None and scaling not in ("token", "block"):
        raise ValueError("scale_ub needs scale='token' or scale='block'")
    if global_scale is not None and scaling != "nvfp4":
        raise ValueError("global_scale needs scale='nvfp4'")
    if isinstance(scale, Tensor):
        return options._replace(scaling="tensor"), single("scale", scale)
    if not isinstance(scale, str):
        check_number("scale", scale)
        return options._replace(scaling="number", scale_number=scale), None
    check_choice("scale", scale, DYNAMIC_SCALINGS)
    if isinstance(global_scale, Tensor):
        return options._replace(scaling=scale, names=GLOBAL_NAMES), single("global_scale", global_scale)
    if global_scale is not None:
        check_number("global_scale", global_scale, SMALLEST_PEAK, LARGEST_GLOBAL_SCALE)
        return options._replace(scaling=scale, scale_number=global_scale), None
    least = 1.0 if scale == "nvfp4" else SMALLEST_PEAK
    if isinstance(scale_ub, Tensor):
        return options._replace(scaling=scale, scale_number=least, names=BOUND_NAMES), single("scale_ub", scale_ub)
    return options._replace(scaling=scale, scale_number=least, scale_ub=scale_ub), None


def quantised(
    tensors: tuple[Any, ...], options: Options, scales: tuple[Scale, Number, Number], later: tuple[Any, ...] = ()
) -> tuple[Any, ...]:
    """Runs a quantising norm, and returns (q, scale) and then the sum of an add variant.

    Among the operands, `tensors` come before the scale and `later` after it.
    """
    options, operand = scaled(options, *scales)
    q, *rest = call(describe_norm, options, (*tensors, operand, *later))
    if options.scaling == "tensor":
        return q, scales[0], *rest
    *total, made = rest
    if options.scaling == "number" or options.swizzled:
        return q, made, *total
    return q, made.flatten(0, -2) if made.dim() > 1 else made[None], *total


def quantise(
    x: Tensor, *, dtype: DType = None, scale: Scale = "token", block_size: int | None = None, swizzled: bool = False,
    scale_ub: Number = None, global_scale: Number = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns (q, scale), where q * scale stands for x. Inside `fuse`, it makes the function's kernel store the codes.

    `scale` is a number, a tensor, "token", "block", "mxfp8", "mxfp4" or "nvfp4".
    """
    options = Options(False, 0.0, out_dtype=dtype, block_size=block_size, swizzled=swizzled, normalises=False)
    return quantised((x, None, None, None, None), options, (scale, scale_ub, global_scale))


def rmsnorm_quant(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, dtype: DType = None, scale: Scale = "token",
    block_size: int | None = None, swizzled: bool = False, scale_ub: Number = None, global_scale: Number = None,
    bias: Tensor | None = None, weight_offset: float = 0.0, round_to: DType = None, gate: Tensor | None = None,
    gate_activation: str = "silu", gate_first: bool = False, activation: str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns (q, scale), where q * scale stands for rmsnorm(x)."""
    options = Options(
        center=False, eps=eps, weight_offset=weight_offset, round_to=round_to, out_dtype=dtype, activation=activation,
        gate_activation=gate_activation, gate_first=gate_first, block_size=block_size, swizzled=swizzled,
    )  # fmt: skip
    return quantised((x, None, weight, bias, gate), options, (scale, scale_ub, global_scale))


def layernorm_quant(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *, dtype: DType = None,
    scale: Scale = "token", block_size: int | None = None, swizzled: bool = False, scale_ub: Number = None,
    global_scale: Number = None, weight_offset: float = 0.0, round_to: DType = None, gate: Tensor | None = None,
    gate_activation: str = "silu", gate_first: bool = False, activation: str | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns (q, scale), where q * scale stands for layernorm(x)."""
    options = Options(
        center=True, eps=eps, weight_offset=weight_offset, round_to=round_to, out_dtype=dtype, activation=activation,
        gate_activation=gate_activation, gate_first=gate_first, block_size=block_size, swizzled=swizzled,
    )  # fmt: skip
    return quantised((x, None, weight, bias, gate), options, (scale, scale_ub, global_scale))


def add_rmsnorm_quant(
    x: Tensor, residual: Tensor | None, weight: Tensor | None = None, eps: float = 1e-6, *, dtype: DType = None,
    scale: Scale = "token", block_size: int | None = None, swizzled: bool = False, scale_ub: Number = None,
    global_scale: Number = None, residual_dtype: DType = None, bias: Tensor | None = None, weight_offset: float = 0.0,
    round_to: DType = None, gate: Tensor | None = None, gate_activation: str = "silu", gate_first: bool = False,
    activation: str | None = None, x_scale: Tensor | None = None, dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns (q, scale, h), where h = residual + dropout(x * x_scale) and q * scale stands for rmsnorm(h)."""
    options = Options(
        center=False, eps=eps, weight_offset=weight_offset, round_to=round_to, out_dtype=dtype, activation=activation,
        gate_activation=gate_activation, gate_first=gate_first, block_size=block_size, swizzled=swizzled,
        returns_sum=True, residual_dtype=residual_dtype, dropout_p=dropout_p,
    )  # fmt: skip
    later = branch(x, x_scale, dropout_p)
    return quantised((x, residual, weight, bias, gate), options, (scale, scale_ub, global_scale), later)


def add_layernorm_quant(
    x: Tensor, residual: Tensor | None, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *,
    dtype: DType = None, scale: Scale = "token", block_size: int | None = None, swizzled: bool = False,
    scale_ub: Number = None, global_scale: Number = None, residual_dtype: DType = None, weight_offset: float = 0.0,
    round_to: DType = None, gate: Tensor | None = None, gate_activation: str = "silu", gate_first: bool = False,
    activation: str | None = None, x_scale: Tensor | None = None, dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns (q, scale, h), where h = residual + dropout(x * x_scale) and q * scale stands for layernorm(h)."""
    options = Options(
        center=True, eps=eps, weight_offset=weight_offset, round_to=round_to, out_dtype=dtype, activation=activation,
        gate_activation=gate_activation, gate_first=gate_first, block_size=block_size, swizzled=swizzled,
        returns_sum=True, residual_dtype=residual_dtype, dropout_p=dropout_p,
    )  # fmt: skip
    later = branch(x, x_scale, dropout_p)
    return quantised((x, residual, weight, bias, gate), options, (scale, scale_ub, global_scale), later)

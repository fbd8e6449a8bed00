"""Drop-ins for flashinfer.norm 0.7.8: the plain norms, and the names of the others.

As there, the fused adds normalise the sum before it is rounded, and a static `scale` divides the output.
"""

from typing import Any

import torch
from torch import Tensor

from ..api.options import Options, describe_norm, renamed, with_destinations
from ..formula.dtypes import QUANT_BLOCK
from ..ops.calls import call
from ..ops.checks import ShapeError, check_tensors
from .dit_norms import (
    fused_dit_gate_residual_layernorm_gamma_beta,
    fused_dit_gate_residual_layernorm_scale_shift,
    fused_dit_residual_layernorm_scale_shift,
)
from .fp4_norms import add_rmsnorm_fp4quant, fused_rmsnorm_silu, rmsnorm_fp4quant
from .gated_norms import (
    gated_residual_next_rmsnorm,
    gated_residual_rmsnorm,
    rmsnorm_sigmoid_gate,
    supports_gated_residual_next_rmsnorm,
    supports_gated_residual_rmsnorm,
    supports_rmsnorm_sigmoid_gate,
)
from .grid_rope import fused_qk_rmsnorm_rope

__all__ = [
    "add_rmsnorm_fp4quant",
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_fp8_block_quant",
    "fused_add_rmsnorm_quant",
    "fused_dit_gate_residual_layernorm_gamma_beta",
    "fused_dit_gate_residual_layernorm_scale_shift",
    "fused_dit_residual_layernorm_scale_shift",
    "fused_qk_rmsnorm_rope",
    "fused_rmsnorm_silu",
    "gated_residual_next_rmsnorm",
    "gated_residual_rmsnorm",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "layernorm_quant",
    "rmsnorm",
    "rmsnorm_fp4quant",
    "rmsnorm_quant",
    "rmsnorm_sigmoid_gate",
    "supports_gated_residual_next_rmsnorm",
    "supports_gated_residual_rmsnorm",
    "supports_rmsnorm_sigmoid_gate",
]

SMALLEST_BLOCK_PEAK = 1e-4
RMS_NAMES, IN_PLACE_NAMES = renamed(x="input"), renamed(x="input", out="input")
LAYER_NAMES = renamed(x="input", weight="gamma", bias="beta")


def _options(eps: float, pdl: bool | None, offset: float = 0.0, names: tuple[str, ...] = RMS_NAMES) -> Options:
    return Options(names == LAYER_NAMES, eps, offset, round_sum=False, dependent_launch=pdl, names=names)


def _rmsnorm(input: Tensor, weight: Tensor, out: Tensor | None, options: Options) -> Tensor:
    return call(describe_norm, options, with_destinations((input, None, weight), out))[0]


def _add_in_place(input: Tensor, residual: Tensor, weight: Tensor, options: Options) -> None:
    call(describe_norm, options, with_destinations((input, _required(residual=residual), weight), input, residual))


def _quantise(out: Tensor, operands: tuple[Any, ...], scale: Any, options: Options) -> None:
    """Runs a norm whose result is stored as codes in `out`.

    `operands` are the input, the residual, the weight and the bias.
    """
    if isinstance(scale, Tensor) and scale.numel() != 1:
        raise ValueError(f"scale must hold one number, but its shape is {tuple(scale.shape)}")
    if isinstance(scale, Tensor) and scale.is_cpu and not getattr(operands[0], "is_cpu", True):
        scale = scale.item()
    if isinstance(scale, Tensor):
        scale = scale if scale.dtype == torch.float32 else scale.float()
        options, scale = options._replace(scaling="tensor"), scale.view(()) if scale.dim() > 1 else scale
    else:
        options, scale = options._replace(scaling="number", scale_number=scale), None
    call(describe_norm, options, with_destinations((*operands, None, scale), _required(out=out), operands[1]))


def _required(**tensors: Tensor | None) -> Tensor:
    """Returns the one tensor that was given, under any of these names."""
    given = [tensor for tensor in tensors.values() if tensor is not None]
    if len(given) != 1:
        raise TypeError(f"{' or '.join(tensors)} must be given, as one tensor")
    return given[0]


def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """out = input / rms(input) * weight. `backend` has no effect."""
    return _rmsnorm(input, weight, out, _options(eps, enable_pdl))


def gemma_rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """out = input / rms(input) * (weight + 1)."""
    return _rmsnorm(input, weight, out, _options(eps, enable_pdl, 1.0))


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """residual += input; input = residual / rms(residual) * weight."""
    _add_in_place(input, residual, weight, _options(eps, enable_pdl, 0.0, IN_PLACE_NAMES))


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """residual += input; input = residual / rms(residual) * (weight + 1)."""
    _add_in_place(input, residual, weight, _options(eps, enable_pdl, 1.0, IN_PLACE_NAMES))


def layernorm(
    input: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    eps: float = 1e-6,
    *,
    gemma: Tensor | None = None,
) -> Tensor:
    """Returns (input - mean) / sqrt(var + eps) * gamma + beta. `gemma` is FlashInfer's spelling of `gamma`."""
    tensors = (input, None, _required(gamma=gamma, gemma=gemma), _required(beta=beta), None, None)
    return call(describe_norm, _options(eps, None, names=LAYER_NAMES), tensors)[0]


def rmsnorm_quant(
    out: Tensor, input: Tensor, weight: Tensor, scale: float | Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """out = input / rms(input) * weight / scale, saturated to out's dtype."""
    _quantise(out, (input, None, weight, None), scale, _options(eps, enable_pdl))


def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """residual += input; out = residual / rms(residual) * weight / scale."""
    _quantise(out, (input, _required(residual=residual), weight, None), scale, _options(eps, enable_pdl))


def layernorm_quant(
    out: Tensor,
    input: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | Tensor | None = None,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
    *,
    gemma: Tensor | None = None,
) -> None:
    """out = layernorm(input, gamma, beta) / scale."""
    if scale is None:
        raise TypeError("scale must be given, as a number or a tensor")
    operands = (input, None, _required(gamma=gamma, gemma=gemma), _required(beta=beta))
    _quantise(out, operands, scale, _options(eps, enable_pdl, names=LAYER_NAMES))


def fused_add_rmsnorm_fp8_block_quant(
    out: Tensor,
    block_scale: Tensor,
    normed_out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    """residual += input; normed_out = rmsnorm(residual); out * block_scale stands for normed_out.

    `block_scale` is (width / 128, rows rounded up to 4). Its columns past the last row are left alone.
    """
    check_tensors(("input", "block_scale"), (input, _required(block_scale=block_scale)))
    if input.dim() != 2:
        raise ShapeError(f"input must have two axes, but its shape is {tuple(input.shape)}")
    expected = (input.shape[1] // QUANT_BLOCK, (input.shape[0] + 3) // 4 * 4)
    if block_scale.shape != expected:
        raise ShapeError(f"block_scale must have shape {expected}, not {tuple(block_scale.shape)}")
    operands = (input, _required(residual=residual), weight)
    destinations = (_required(out=out), residual, block_scale.t()[: input.shape[0]], _required(normed_out=normed_out))
    options = _options(eps, enable_pdl)._replace(scaling="block", scale_number=SMALLEST_BLOCK_PEAK)
    call(describe_norm, options, with_destinations(operands, *destinations))

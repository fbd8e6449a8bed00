"""Drop-ins for flashinfer.norm 0.7.8: `from cutenorm import flashinfer`.

As there, the fused adds normalise the sum before it is rounded, and a static `scale` divides the output.
"""

from torch import Tensor

from .ops import calls
from .ops.options import Options
from .spec import QUANT_BLOCK

__all__ = [
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_fp8_block_quant",
    "fused_add_rmsnorm_quant",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "layernorm_quant",
    "rmsnorm",
    "rmsnorm_quant",
]

SMALLEST_BLOCK_PEAK = 1e-4


def _rmsnorm(input: Tensor, weight: Tensor, eps: float, offset: float, out: Tensor | None, pdl: bool | None) -> Tensor:
    if out is None:
        options = Options(False, eps, offset, dependent_launch=pdl)
        return calls.norm((input, None, weight, None, None, None), options)[0]
    x = None if out is input else input
    calls.norm_into(x, out, None, weight, None, None, None, None, False, eps, offset, None, 1.0, pdl)
    return out


def _quantise(
    out: Tensor,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    center: bool,
    scale: float | Tensor,
    eps: float,
    pdl: bool | None,
) -> None:
    tensor, scaling, number = (scale, "tensor", 1.0) if isinstance(scale, Tensor) else (None, "number", scale)
    calls.norm_into(input, out, residual, weight, bias, tensor, None, None, center, eps, 0.0, scaling, number, pdl)


def _required(**tensors: Tensor | None) -> Tensor:
    """The one tensor that was given, under any of these names."""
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
    return _rmsnorm(input, weight, eps, 0.0, out, enable_pdl)


def gemma_rmsnorm(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, enable_pdl: bool | None = None
) -> Tensor:
    """out = input / rms(input) * (weight + 1)."""
    return _rmsnorm(input, weight, eps, 1.0, out, enable_pdl)


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """residual += input; input = residual / rms(residual) * weight."""
    residual = _required(residual=residual)
    calls.norm_into(None, input, residual, weight, None, None, None, None, False, eps, 0.0, None, 1.0, enable_pdl)


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """residual += input; input = residual / rms(residual) * (weight + 1)."""
    residual = _required(residual=residual)
    calls.norm_into(None, input, residual, weight, None, None, None, None, False, eps, 1.0, None, 1.0, enable_pdl)


def layernorm(
    input: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    eps: float = 1e-6,
    *,
    gemma: Tensor | None = None,
) -> Tensor:
    """(input - mean) / sqrt(var + eps) * gamma + beta. `gemma` is FlashInfer's spelling of `gamma`."""
    return calls.norm(
        (input, None, _required(gamma=gamma, gemma=gemma), _required(beta=beta), None, None), Options(True, eps)
    )[0]


def rmsnorm_quant(
    out: Tensor, input: Tensor, weight: Tensor, scale: float | Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """out = input / rms(input) * weight / scale, saturated to out's dtype."""
    _quantise(out, input, None, weight, None, False, scale, eps, enable_pdl)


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
    _quantise(out, input, _required(residual=residual), weight, None, False, scale, eps, enable_pdl)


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
    _quantise(out, input, None, _required(gamma=gamma, gemma=gemma), _required(beta=beta), True, scale, eps, enable_pdl)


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
    if input.dim() != 2:
        raise ValueError(f"input must have two axes, but its shape is {tuple(input.shape)}")
    expected = (input.shape[1] // QUANT_BLOCK, (input.shape[0] + 3) // 4 * 4)
    if block_scale.shape != expected:
        raise ValueError(f"block_scale must have shape {expected}, not {tuple(block_scale.shape)}")
    residual, normed_out = _required(residual=residual), _required(normed_out=normed_out)
    calls.norm_into(
        input,
        out,
        residual,
        weight,
        None,
        None,
        normed_out,
        block_scale,
        False,
        eps,
        0.0,
        "block",
        SMALLEST_BLOCK_PEAK,
        enable_pdl,
    )

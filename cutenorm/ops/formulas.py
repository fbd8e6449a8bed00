"""The norms' maths in torch: the CPU implementation, and the source of second derivatives on any device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..runtime.layout import dtype_name
from ..spec import QUANT_BLOCK, QUANT_MAX
from .options import GradientOptions, Options


def widened(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous, so that torch sums a row in the same order whatever its strides."""
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors.values()) else torch.float32
    return {name: tensor.to(dtype).contiguous() for name, tensor in tensors.items()}


def rounded(values: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Its derivative is the identity."""
    if dtype is None or dtype == values.dtype:
        return values
    return values.detach().to(dtype).to(values.dtype) + (values - values.detach()).nan_to_num(0.0)


def gate_factor(gate: Tensor, activation: str) -> Tensor:
    return gate * gate.sigmoid() if activation == "silu" else gate.sigmoid()


def gate_slope(gate: Tensor, activation: str) -> Tensor:
    opened = gate.sigmoid()
    return opened * (1 + gate * (1 - opened)) if activation == "silu" else opened * (1 - opened)


def statistics(u: Tensor, center: bool, eps: float) -> dict[str, Tensor]:
    if not center:
        return {"rstd": (u.square().mean(-1, keepdim=True) + eps).rsqrt()}
    pivot = u[..., :1].detach()
    mean = pivot + (u - pivot).mean(-1, keepdim=True)
    return {"mean": mean, "rstd": ((u - mean).square().mean(-1, keepdim=True) + eps).rsqrt()}


def affine(n: Tensor, tensors: Mapping[str, Tensor], weight_offset: float) -> Tensor:
    scaled = n * (tensors["weight"] + weight_offset) if "weight" in tensors else n
    return scaled + tensors["bias"] if "bias" in tensors else scaled


def forward(options: Options, given: Mapping[str, Tensor], sum_dtype: torch.dtype | None) -> dict[str, Tensor]:
    tensors = widened(given)
    u = total = tensors["x"]
    if "residual" in tensors:
        total = total + tensors["residual"]
        u = rounded(total, sum_dtype) if options.round_sum else total
    factor = gate_factor(tensors["gate"], options.gate_activation) if "gate" in tensors else None
    if factor is not None and options.gate_first:
        u = u * factor
    row = statistics(u, options.center, options.eps)
    n = (u - row["mean"] if options.center else u) * row["rstd"]
    y = affine(rounded(n, options.round_to), tensors, options.weight_offset)
    return {"y": y * factor if factor is not None and not options.gate_first else y, "sum": total, **row}


def quantised(y: Tensor, dtype: torch.dtype, options: Options, scale: Tensor | None) -> dict[str, Tensor]:
    largest = QUANT_MAX[dtype_name(dtype)]
    groups = y.reshape(-1, QUANT_BLOCK if options.scaling == "block" else y.shape[-1])
    if options.scaling in ("token", "block"):
        scale = groups.abs().amax(-1, keepdim=True).clamp(min=options.scale_number) / largest
    elif scale is None:
        scale = y.new_tensor(options.scale_number)
    q = groups / scale.view(-1, 1)
    q = q.round().nan_to_num(0.0).clamp(-128, 127) if dtype == torch.int8 else q.clamp(-largest, largest)
    return {"q": q, "scale": scale}


def backward(options: GradientOptions, given: Mapping[str, Tensor], eps: float | None = None) -> dict[str, Tensor]:
    """Gradients of x's shape, not yet summed. With `eps`, the statistics are recomputed, and so differentiable."""
    tensors, gradients = widened(given), {}
    x, dy, gate = tensors["x"], tensors["dy"], tensors.get("gate")
    factor = gate_factor(gate, options.gate_activation) if gate is not None else 1.0
    u, da = (x * factor, dy) if options.gate_first else (x, dy * factor)
    center = "mean" in tensors
    row = tensors if eps is None else statistics(u, center, eps)
    n = (u - row["mean"] if center else u) * row["rstd"]
    rounded_n = rounded(n, options.round_to)
    dn = da * (tensors["weight"] + options.weight_offset) if "weight" in tensors else da
    centred = dn - dn.mean(-1, keepdim=True) if center else dn
    du = (centred - n * (dn * n).mean(-1, keepdim=True)) * row["rstd"]
    if gate is not None:
        upstream = du * x if options.gate_first else dy * affine(rounded_n, tensors, options.weight_offset)
        gradients["dgate"] = upstream * gate_slope(gate, options.gate_activation)
    dx = du * factor if options.gate_first else du
    dx = dx + tensors["dsum"] if "dsum" in tensors else dx
    return {"dx": dx, "dresidual": dx, "dweight": da * rounded_n, "dbias": da, **gradients}

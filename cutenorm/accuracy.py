"""The numerical contract, as code: the formula in float64, and how far a result may be from it.

It shares nothing with the kernels or the CPU implementation. Gradients come from autograd.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

FEW_EPSILONS = 8 * torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Expected:
    value: Tensor  # in float64
    margin: Tensor  # the error that fp32 arithmetic may add before the last rounding


def step(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance between the numbers of `dtype` around each value."""
    if not dtype.is_floating_point:
        return torch.ones_like(values)
    info = torch.finfo(dtype)
    _, exponents = values.abs().clamp(min=info.smallest_normal).frexp()
    return (exponents - 1).to(values.dtype).exp2() * info.eps


def error_over_bound(actual: Tensor, expected: Expected) -> float:
    """The largest error, in units of what the contract allows: half a step of its dtype, plus the margin."""
    if actual.shape != expected.value.shape:
        raise ValueError(f"expected shape {tuple(expected.value.shape)}, got {tuple(actual.shape)}")
    bound = step(expected.value, actual.dtype) / 2 + expected.margin
    ratios = (actual.detach().double() - expected.value).abs() / bound
    return ratios.nan_to_num(torch.inf).max().item() if ratios.numel() else 0.0


@dataclass(frozen=True)
class Reference:
    """A norm over the last axis. Its tensors are x, and any of residual, weight, bias, gate, dy and dsum."""

    center: bool
    eps: float
    weight_offset: float = 0.0
    round_to: torch.dtype | None = None
    residual_dtype: torch.dtype | None = None
    gate_activation: str = "silu"
    gate_first: bool = False
    round_sum: bool = True

    def evaluate(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        leaves = {name: tensor.detach().to(dtype).requires_grad_("dy" in tensors) for name, tensor in tensors.items()}
        total = leaves["x"] + leaves.get("residual", 0)
        if "residual" in tensors and self.round_sum:
            stored_as = self.residual_dtype or torch.promote_types(tensors["x"].dtype, tensors["residual"].dtype)
            stored = (tensors["x"].float() + tensors["residual"].float()).to(stored_as)
            total = stored.detach().to(dtype) + (total - total.detach())
        activation = torch.nn.functional.silu if self.gate_activation == "silu" else torch.sigmoid
        factor = activation(leaves["gate"]) if "gate" in leaves else 1.0
        u = total * factor if self.gate_first else total
        mean = u.mean(-1, keepdim=True) * self.center
        rstd = ((u - mean).square().mean(-1, keepdim=True) + self.eps).rsqrt()
        n = (u - mean) * rstd
        rounded_n = n.detach().to(self.round_to or dtype).to(dtype) + (n - n.detach())
        y = rounded_n * (leaves.get("weight", 1.0) + self.weight_offset) + leaves.get("bias", 0.0)
        y = y if self.gate_first else y * factor
        results = {"y": y, "sum": total, "mean": mean, "rstd": rstd, "n": n}
        if "dy" in leaves:
            loss = (y * leaves.pop("dy")).sum() + (total * leaves.pop("dsum", 0.0)).sum()
            results |= zip(
                (f"d{name}" for name in leaves), torch.autograd.grad(loss, list(leaves.values())), strict=True
            )
        return {name: tensor.detach() for name, tensor in results.items()}

    def term_margins(self, tensors: Mapping[str, Tensor], exact: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A few fp32 epsilons of the size of each result's terms, plus what rounding n the other way would change."""
        size = {name: tensor.detach().double().abs() for name, tensor in tensors.items()}
        gate, total, n, rstd = size.get("gate"), exact["sum"].abs(), exact["n"], exact["rstd"]
        factor = gate if gate is not None and self.gate_activation == "silu" else 1.0
        before, after = (factor, 1.0) if self.gate_first else (1.0, factor)
        weight = size.get("weight", 1.0) + abs(self.weight_offset)

        def row_mean(values: Tensor) -> Tensor:
            return values.mean(-1, keepdim=True)

        u = total * before
        n_error = FEW_EPSILONS * (u + row_mean(u) * self.center) * rstd
        rounded_error = n_error
        if self.round_to:
            rounded_error = (
                n_error + (n + n_error).to(self.round_to).double() - (n - n_error).to(self.round_to).double()
            )
        a_error = rounded_error * weight + FEW_EPSILONS * size.get("bias", 0.0)
        margins = {
            "y": a_error * after,
            "sum": FEW_EPSILONS * total,
            "mean": FEW_EPSILONS * row_mean(u),
            "rstd": FEW_EPSILONS * rstd,
        }
        if "dy" in size:
            da = size["dy"] * after
            dn = da * weight
            du_error = FEW_EPSILONS * (dn + row_mean(dn) * self.center) + n_error * row_mean(dn * n.abs())
            du_error = (du_error + n.abs() * row_mean(dn * n_error)) * rstd
            margins["dx"] = margins["dresidual"] = du_error * before + FEW_EPSILONS * size.get("dsum", 0.0)
            margins["dweight"], margins["dbias"] = da * rounded_error, da * FEW_EPSILONS
            if gate is not None:
                margins["dgate"] = (du_error * total if self.gate_first else size["dy"] * a_error) * (1 + gate)
        return {name: margin.sum_to_size(exact[name].shape) for name, margin in margins.items() if name in exact}

    def expected(self, tensors: Mapping[str, Tensor]) -> dict[str, Expected]:
        """y, sum, mean and rstd; with a dy, also dx, dweight and so on."""
        with torch.enable_grad():
            exact, in_fp32 = self.evaluate(tensors, torch.float64), self.evaluate(tensors, torch.float32)
        return {
            name: Expected(exact[name], torch.fmax(margin, 2 * (in_fp32[name] - exact[name]).abs()))
            for name, margin in self.term_margins(tensors, exact).items()
        }

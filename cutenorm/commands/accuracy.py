"""The numerical contract, as code: the formula in float64, and how far a result may be from it.

It shares nothing with the kernels or the CPU implementation. Gradients come from autograd.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

STEEPEST = 1.13  # No activation's first or second derivative is larger, apart from the steps of the ReLUs.
FEW_EPSILONS = 8 * torch.finfo(torch.float32).eps


def activated(name: str | None, a: Tensor) -> Tensor:
    if name == "gelu_tanh":
        return F.gelu(a, approximate="tanh")
    return getattr(F, name)(a) if name else a


@dataclass(frozen=True)
class Expected:
    value: Tensor  # It is in float64.
    margin: Tensor  # fp32 arithmetic may add this much error before the last rounding.


def step(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the distance between the numbers of `dtype` around each value."""
    if not dtype.is_floating_point:
        return torch.ones_like(values)
    info = torch.finfo(dtype)
    _, exponents = values.abs().clamp(min=info.smallest_normal).frexp()
    return (exponents - 1).to(values.dtype).exp2() * info.eps


def error_over_bound(actual: Tensor, expected: Expected) -> float:
    """Returns the largest error, in units of what the contract allows: half a step of its dtype, plus the margin."""
    if actual.shape != expected.value.shape:
        raise ValueError(f"expected shape {tuple(expected.value.shape)}, got {tuple(actual.shape)}")
    bound = step(expected.value, actual.dtype) / 2 + expected.margin
    ratios = (actual.detach().double() - expected.value).abs() / bound
    return ratios.nan_to_num(torch.inf).max().item() if ratios.numel() else 0.0


@dataclass(frozen=True)
class Reference:
    """A norm over the last axis. Its tensors are x, and any of residual, x_scale, weight, bias, gate, dy and dsum.

    Two more have no gradient: "kept" is a dropout mask times 1 / (1 - p), and "stored" is the sum as the call returned
    it. With a scale or dropout, either neighbour of a tie is a right sum, and the norm must be that of the one stored.
    """

    center: bool
    eps: float
    weight_offset: float = 0.0
    round_to: torch.dtype | None = None
    residual_dtype: torch.dtype | None = None
    gate_activation: str = "silu"
    gate_first: bool = False
    round_sum: bool = True
    activation: str | None = None

    def evaluate(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        leaves = {name: tensor.detach().to(dtype).requires_grad_("dy" in tensors) for name, tensor in tensors.items()}
        kept, stored = (leaves.pop(name).detach() if name in leaves else None for name in ("kept", "stored"))
        total = exact_total = leaves["x"] * leaves.get("x_scale", 1) * (1 if kept is None else kept) + leaves.get(
            "residual", 0
        )
        if stored is not None:
            total = stored + (total - total.detach())
        elif "residual" in tensors and self.round_sum:
            stored_as = self.residual_dtype or torch.promote_types(tensors["x"].dtype, tensors["residual"].dtype)
            stored = (tensors["x"].float() + tensors["residual"].float()).to(stored_as)
            total = exact_total = stored.detach().to(dtype) + (total - total.detach())
        activation = F.silu if self.gate_activation == "silu" else torch.sigmoid
        factor = activation(leaves["gate"]) if "gate" in leaves else 1.0
        u = total * factor if self.gate_first else total
        mean = u.mean(-1, keepdim=True) * self.center
        rstd = ((u - mean).square().mean(-1, keepdim=True) + self.eps).rsqrt()
        n = (u - mean) * rstd
        rounded_n = n.detach().to(self.round_to or dtype).to(dtype) + (n - n.detach())
        a = rounded_n * (leaves.get("weight", 1.0) + self.weight_offset) + leaves.get("bias", 0.0)
        y = activated(self.activation, a) * (1.0 if self.gate_first else factor)
        results = {"y": y, "sum": exact_total, "mean": mean, "rstd": rstd, "n": n, "a": a}
        if "dy" in leaves:
            loss = (y * leaves.pop("dy")).sum() + (total * leaves.pop("dsum", 0.0)).sum()
            results |= zip(
                (f"d{name}" for name in leaves), torch.autograd.grad(loss, list(leaves.values())), strict=True
            )
        return {name: tensor.detach() for name, tensor in results.items()}

    def term_margins(self, tensors: Mapping[str, Tensor], exact: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns a few fp32 epsilons of the size of each result's terms, plus what rounding n the other way would
        change.
        """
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
        slope, slope_error = 1.0, torch.zeros_like(a_error)
        if self.activation:
            a, slope = exact["a"].abs(), STEEPEST
            slope_error = (
                (a <= a_error).double() if "relu" in self.activation else slope * a_error + FEW_EPSILONS * (1 + a)
            )
            a_error = slope * a_error + FEW_EPSILONS * a
        scale = size.get("x_scale", 1.0) * size.get("kept", 1.0)
        margins = {
            "y": a_error * after,
            "sum": FEW_EPSILONS * (size["x"] * scale + size.get("residual", 0.0) if "stored" in size else total),
            "mean": FEW_EPSILONS * row_mean(u),
            "rstd": FEW_EPSILONS * rstd,
        }
        if "dy" in size:
            da, da_error = size["dy"] * after * slope, size["dy"] * after * slope_error
            dn, dn_error = da * weight, (FEW_EPSILONS * da + da_error) * weight
            du_error = dn_error + row_mean(dn_error) * self.center + n_error * row_mean(dn * n.abs())
            du_error = (du_error + n.abs() * row_mean(dn * n_error + da_error * weight * n.abs())) * rstd
            margins["dresidual"] = du_error * before + FEW_EPSILONS * size.get("dsum", 0.0)
            margins["dx"] = margins["dresidual"] * scale
            margins["dx_scale"] = margins["dresidual"] * size["x"] * size.get("kept", 1.0)
            margins["dweight"] = da * rounded_error + da_error * n.abs()
            margins["dbias"] = da * FEW_EPSILONS + da_error
            if gate is not None:
                margins["dgate"] = (du_error * total if self.gate_first else size["dy"] * a_error) * (1 + gate)
        return {name: margin.sum_to_size(exact[name].shape) for name, margin in margins.items() if name in exact}

    def expected(self, tensors: Mapping[str, Tensor]) -> dict[str, Expected]:
        """Returns the exact values of y, sum, mean and rstd with their margins; given a dy, those of the
        gradients too.
        """
        with torch.enable_grad():
            exact, in_fp32 = self.evaluate(tensors, torch.float64), self.evaluate(tensors, torch.float32)
        return {
            name: Expected(exact[name], torch.fmax(margin, 2 * (in_fp32[name] - exact[name]).abs()))
            for name, margin in self.term_margins(tensors, exact).items()
        }


def expected_in_groups(tensors: Mapping[str, Tensor], groups: int, reference: Reference) -> dict[str, Expected]:
    """Returns the exact results of a GroupNorm, as LayerNorm of each group.

    x is (N, C, ...), and weight, bias and pre_bias are (C,) or (N, C).
    """
    full, names = tensors["x"].shape, {"pre_bias": "residual"}
    lined_up = {
        name: each.view(-1, full[1], *[1] * (len(full) - 2)) if name not in ("x", "dy") else each
        for name, each in tensors.items()
    }
    rows = {names.get(name, name): each.expand(full).reshape(full[0], groups, -1) for name, each in lined_up.items()}
    found = replace(reference, round_sum=False).expected(rows)

    def shaped(values: Tensor, name: str) -> Tensor:
        return values.reshape(full).sum_to_size(lined_up[name].shape).view(tensors[name].shape)

    wanted = {"y": ("y", "x")} | {f"d{name}": (f"d{names.get(name, name)}", name) for name in tensors}
    return {
        key: Expected(shaped(found[own].value, name), shaped(found[own].margin, name))
        for key, (own, name) in wanted.items()
        if own in found
    }

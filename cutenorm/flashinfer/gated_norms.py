"""FlashInfer's norms beside a gate. `backend` has no effect."""

import torch
from torch import Tensor

from ..api.options import Options, describe_norm, renamed, with_destinations
from ..api.recipes import Inputs, Order, describe_order, recipe, run
from ..formula import steps
from ..formula.definition import Output
from ..formula.graph import Node
from ..ops.calls import call
from ..ops.checks import FLOATS, check_required, check_tensors
from ..ops.operations import evaluation
from ..planning.device import card
from .destinations import destination

IN_PLACE_NAMES = renamed(x="input", out="input")
FULL_SIZE = {"branch": "element", "residual": "element"}


def gated_sum(given: Inputs, weight: Node | None, center: Node, alpha: Node, eps: Node) -> Node:
    """Builds the steps of a gated residual sum, in which the weight is applied before the statistic is taken."""
    branch = given["branch"] * (weight + center) if weight else given["branch"]
    return steps.fma(steps.rms(branch, eps), given["beta"], alpha * given["residual"])


@recipe(FULL_SIZE | {"weight?": "column", "alpha": "column", "beta": "column"}, ("eps", "gain_center"))
def one_norm(given: Inputs) -> list[Output]:
    total = gated_sum(given, given.get("weight"), given["gain_center"], given["alpha"], given["eps"])
    return [Output("out", total, str(given["residual"].dtype), like=1)]


@recipe(
    FULL_SIZE | {"next_weight": "column", "alpha?": "column", "beta": "column", "post_weight?": "column"},
    ("post_eps", "next_eps", "next_gain_center", "post_gain_center", "a constant alpha"),
)
def two_norms(given: Inputs) -> list[Output]:
    alpha, dtype = given.get("alpha", given["a constant alpha"]), str(given["residual"].dtype)
    total = gated_sum(given, given.get("post_weight"), given["post_gain_center"], alpha, given["post_eps"])
    y = steps.rms(total, given["next_eps"]) * (given["next_weight"] + given["next_gain_center"])
    return [Output("residual_out", total, dtype, like=1), Output("ffn_input", y, str(given["branch"].dtype), like=0)]


def rmsnorm_sigmoid_gate(
    input: Tensor, gate: Tensor, eps: float = 1e-5, *, enable_pdl: bool = True, backend: str = "auto"
) -> None:
    """input = input / rms(input) * sigmoid(gate)."""
    check_required(gate=gate)
    options = Options(False, eps, gate_activation="sigmoid", dependent_launch=enable_pdl, names=IN_PLACE_NAMES)
    call(describe_norm, options, with_destinations((input, None, None, None, gate), input))


def gated_residual_rmsnorm(
    branch: Tensor, residual: Tensor, weight: Tensor | None, alpha: Tensor, beta: Tensor, eps: float = 1e-6,
    gain_center: float = 0.0, out: Tensor | None = None, *, enable_pdl: bool = True, backend: str = "auto",
) -> Tensor:  # fmt: skip
    """out = alpha * residual + beta * rmsnorm(branch * (weight + gain_center))."""
    check_tensors(("branch", "out"), (branch, out))
    return run(Order(one_norm, (), (eps, gain_center), enable_pdl), (branch, residual, weight, alpha, beta), [out])[0]


def gated_residual_next_rmsnorm(
    branch: Tensor, residual: Tensor, next_weight: Tensor, alpha: Tensor | float, beta: Tensor, post_eps: float = 1e-6,
    next_eps: float = 1e-6, next_gain_center: float = 0.0, residual_out: Tensor | None = None,
    ffn_input: Tensor | None = None, *, post_weight: Tensor | None = None, post_gain_center: float = 0.0,
    enable_pdl: bool = True, backend: str = "auto",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns (h, rmsnorm(h) * (next_weight + next_gain_center)), where h is `gated_residual_rmsnorm` with
    `post_weight`.
    """
    if residual_out is not None or ffn_input is not None:
        check_required(branch=branch, residual=residual)
        residual_out = destination("residual_out", residual_out, branch.shape, residual.dtype, branch)
        ffn_input = destination("ffn_input", ffn_input, branch.shape, branch.dtype, branch)
    column, constant = (alpha, 0.0) if isinstance(alpha, Tensor) else (None, alpha)
    order = Order(two_norms, (), (post_eps, next_eps, next_gain_center, post_gain_center, constant), enable_pdl)
    total, y = run(order, (branch, residual, next_weight, column, beta, post_weight), (residual_out, ffn_input))
    return total, y


def runs_on(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.cuda.is_available():
        return device.type == "cpu"
    try:
        card(torch.cuda.current_device() if device.index is None else device.index)
    except (ValueError, RuntimeError):
        return False
    return True


def would_run(order: Order, *operands: Tensor | None) -> bool:
    given = [each for each in operands if each is not None]
    try:
        evaluation(*describe_order(order, operands)).part_shapes([each.shape for each in given])
    except (TypeError, ValueError):
        return False
    return all(each.device == given[0].device for each in given) and runs_on(given[0].device)


def supports_rmsnorm_sigmoid_gate(
    dtype: torch.dtype, head_dim: int, device: torch.device | str | None = None, *, backend: str = "auto",
    enable_pdl: bool = True,
) -> bool:  # fmt: skip
    return dtype in FLOATS and head_dim > 0 and runs_on(torch.device(device or "cuda"))


def supports_gated_residual_rmsnorm(
    branch: Tensor, residual: Tensor, weight: Tensor | None, alpha: Tensor, beta: Tensor, *, enable_pdl: bool = True,
    backend: str = "auto",
) -> bool:  # fmt: skip
    return would_run(Order(one_norm, (), (0.0, 0.0)), branch, residual, weight, alpha, beta)


def supports_gated_residual_next_rmsnorm(
    branch: Tensor, residual: Tensor, next_weight: Tensor, alpha: Tensor | float, beta: Tensor, *,
    post_weight: Tensor | None = None, backend: str = "auto",
) -> bool:  # fmt: skip
    column, constant = (alpha, 0.0) if isinstance(alpha, Tensor) else (None, alpha)
    order = Order(two_norms, (), (0.0, 0.0, 0.0, 0.0, constant))
    return would_run(order, branch, residual, next_weight, column, beta, post_weight)

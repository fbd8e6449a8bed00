"""FlashInfer's LayerNorms for diffusion transformers. Each gives (residual_out, norm_out).

The norm takes the sum before it is rounded. Codes stand for y in the input's dtype, and come as int32 words. Their
scales go to `sf_out`, with a swizzled matrix for each sample.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..api.quantising import single
from ..api.recipes import Inputs, Order, recipe, run
from ..formula import steps
from ..formula.definition import Output
from ..formula.dtypes import FP4
from ..formula.graph import Node, literal
from ..formula.scales import FORMATS, Scheme, codes_and_scales, scales_shape
from ..ops.checks import ShapeError, check_required
from .destinations import destination
from .fp4_norms import check_blocks

PER_TOKEN = ("gate", "scale", "shift")
OPERANDS = {"input": "element", "residual?": "element", "gamma?": "column", "beta?": "column"}
OPERANDS |= {f"{name}{suffix}?": "column" for name in PER_TOKEN for suffix in ("", "_bias")}
OPERANDS |= {"global_scaling_factor?": "row", "input_global_scaling_factor?": "row"}


class Common(NamedTuple):
    """The arguments that the three functions share."""

    epsilon: float
    use_nvfp4: bool
    use_mxfp8: bool
    global_scaling_factor: Tensor | None
    input_global_scaling_factor: Tensor | None
    residual_out: Tensor | None
    norm_out: Tensor | None
    sf_out: Tensor | None


@recipe(OPERANDS, ("epsilon",))
def modulated(given: Inputs, scaling: str | None, keeps_scales: bool) -> list[Output]:
    def biased(name: str) -> Node:
        return given[name] + given[f"{name}_bias"] if f"{name}_bias" in given else given[name]

    dtype, factor = str(given["input"].dtype), given.get("input_global_scaling_factor")
    factor = steps.affine(biased("gate"), factor, None) if "gate" in given else factor
    total = steps.affine(given["input"], factor, given.get("residual"))
    weight, bias = (given["gamma"], given["beta"]) if "gamma" in given else (biased("scale") + 1.0, biased("shift"))
    y, stored = steps.fma(steps.layer(total, given["epsilon"]), weight, bias), Output("residual_out", total, dtype)
    if scaling is None:
        return [stored, Output("norm_out", y, dtype)]
    global_scale = given.get("global_scaling_factor", literal(1))
    codes, scales = codes_and_scales("sf_out", steps.rounded(y, dtype), Scheme(scaling, swizzled=1), global_scale)
    outputs = [stored, Output("norm_out", codes, FORMATS[scaling].codes[0])]
    return [*outputs, scales] if keeps_scales else outputs


def dit_norm(required: dict[str, Tensor], optional: dict[str, Tensor | None], common: Common) -> tuple[Tensor, Tensor]:
    check_required(**required)
    input, given = required["input"], {**required, **optional}
    if input.dim() != 3:
        raise ShapeError(f"input must be (batch, tokens, width), but its shape is {tuple(input.shape)}")
    if common.use_nvfp4 and common.use_mxfp8:
        raise ValueError("use_nvfp4 and use_mxfp8 cannot both be set")
    for name, tensor in required.items():
        if name in PER_TOKEN and tensor.dim() == 2 and tensor.shape[0] == input.shape[0] * input.shape[1]:
            given[name] = tensor.unflatten(0, input.shape[:2])
    factors = {"global_scaling_factor": common.global_scaling_factor} if common.use_nvfp4 else {}
    if common.input_global_scaling_factor is not None:
        factors["input_global_scaling_factor"] = common.input_global_scaling_factor
    for name, factor in factors.items():
        if not isinstance(factor, Tensor):
            raise ValueError(f"{name} must be a tensor of one float32, not {factor!r}")
        given[name] = single(name, factor)

    scaling = "nvfp4" if common.use_nvfp4 else "mxfp8" if common.use_mxfp8 else None
    shape, dtype, written, scales = tuple(input.shape), input.dtype, [], []
    if scaling:
        (codes, *_), scale_dtype, block = FORMATS[scaling]
        assert block is not None
        check_blocks(input, block)
        shape, dtype = (*shape[:2], shape[2] // 2 if codes == FP4 else shape[2]), getattr(torch, codes)
        if common.sf_out is not None:
            tiled = scales_shape(input.shape, block, 1)
            scales = [destination("sf_out", common.sf_out, tiled, getattr(torch, scale_dtype), input)]
    if scales or common.residual_out is not None or common.norm_out is not None:
        written = [
            destination("residual_out", common.residual_out, input.shape, input.dtype, input),
            destination("norm_out", common.norm_out, shape, dtype, input),
        ]
    operands = [given.get(name.removesuffix("?")) for name in OPERANDS]
    total, y, *_ = run(Order(modulated, (scaling, len(scales) > 0), (common.epsilon,)), operands, written + scales)
    return total, common.norm_out if common.norm_out is not None else y.view(torch.int32) if scaling else y


def fused_dit_gate_residual_layernorm_gamma_beta(
    input: Tensor, residual: Tensor, gate: Tensor, gamma: Tensor, beta: Tensor, *, gate_bias: Tensor | None = None,
    epsilon: float = 1e-6, use_nvfp4: bool = False, use_mxfp8: bool = False,
    global_scaling_factor: Tensor | None = None, input_global_scaling_factor: Tensor | None = None,
    residual_out: Tensor | None = None, norm_out: Tensor | None = None, sf_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns (h, layernorm(h) * gamma + beta), where h = residual + input * (gate + gate_bias)."""
    common = Common(
        epsilon=epsilon, use_nvfp4=use_nvfp4, use_mxfp8=use_mxfp8, global_scaling_factor=global_scaling_factor,
        input_global_scaling_factor=input_global_scaling_factor, residual_out=residual_out, norm_out=norm_out,
        sf_out=sf_out,
    )  # fmt: skip
    required = {"input": input, "residual": residual, "gate": gate, "gamma": gamma, "beta": beta}
    return dit_norm(required, {"gate_bias": gate_bias}, common)


def fused_dit_gate_residual_layernorm_scale_shift(
    input: Tensor, residual: Tensor, gate: Tensor, scale: Tensor, shift: Tensor, *, gate_bias: Tensor | None = None,
    scale_bias: Tensor | None = None, shift_bias: Tensor | None = None, epsilon: float = 1e-6,
    use_nvfp4: bool = False, use_mxfp8: bool = False, global_scaling_factor: Tensor | None = None,
    input_global_scaling_factor: Tensor | None = None, residual_out: Tensor | None = None,
    norm_out: Tensor | None = None, sf_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns (h, layernorm(h) * (1 + scale + scale_bias) + shift + shift_bias), h = residual + input * (gate +
    gate_bias).
    """
    common = Common(
        epsilon=epsilon, use_nvfp4=use_nvfp4, use_mxfp8=use_mxfp8, global_scaling_factor=global_scaling_factor,
        input_global_scaling_factor=input_global_scaling_factor, residual_out=residual_out, norm_out=norm_out,
        sf_out=sf_out,
    )  # fmt: skip
    required = {"input": input, "residual": residual, "gate": gate, "scale": scale, "shift": shift}
    return dit_norm(required, {"gate_bias": gate_bias, "scale_bias": scale_bias, "shift_bias": shift_bias}, common)


def fused_dit_residual_layernorm_scale_shift(
    input: Tensor, scale: Tensor, shift: Tensor, *, residual: Tensor | None = None, scale_bias: Tensor | None = None,
    shift_bias: Tensor | None = None, epsilon: float = 1e-6, use_nvfp4: bool = False, use_mxfp8: bool = False,
    global_scaling_factor: Tensor | None = None, input_global_scaling_factor: Tensor | None = None,
    residual_out: Tensor | None = None, norm_out: Tensor | None = None, sf_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns (h, layernorm(h) * (1 + scale + scale_bias) + shift + shift_bias), where h = residual + input."""
    common = Common(
        epsilon=epsilon, use_nvfp4=use_nvfp4, use_mxfp8=use_mxfp8, global_scaling_factor=global_scaling_factor,
        input_global_scaling_factor=input_global_scaling_factor, residual_out=residual_out, norm_out=norm_out,
        sf_out=sf_out,
    )  # fmt: skip
    optional = {"residual": residual, "scale_bias": scale_bias, "shift_bias": shift_bias}
    return dit_norm({"input": input, "scale": scale, "shift": shift}, optional, common)

"""FlashInfer's RMSNorms that can give FP4 codes."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..api.quantising import single
from ..api.recipes import Inputs, Order, recipe, run
from ..formula import steps
from ..formula.definition import Output
from ..formula.dtypes import E4M3, FP4, dtype_name
from ..formula.graph import literal
from ..formula.scales import FORMATS, Scheme, codes_and_scales, scales_shape
from ..ops.checks import ShapeError, check_choice, check_required, check_tensors, float_dtypes, whole_number
from .destinations import destination

PACKED = torch.float4_e2m1fn_x2
SCALE_NAMES = ("block_scale", "block_scale_unswizzled")


@recipe({"input": "element", "weight": "column"}, ("eps",))
def with_silu(given: Inputs, dtype: str) -> list[Output]:
    y = steps.STEPS["silu"](steps.rms(given["input"], given["eps"]) * given["weight"])
    if dtype != FP4:
        return [Output("out", y, dtype, like=0)]
    codes, scales = codes_and_scales("block_scale", y, Scheme("nvfp4"), literal(1))
    return [Output("out", codes, FP4), scales]


@recipe({"input": "element", "residual?": "element", "weight": "column", "global_scale?": "row"}, ("eps",))
def to_fp4(given: Inputs, scaling: str, block: int, layouts: Sequence[int | None], keeps_y: bool) -> list[Output]:
    x, residual = given["input"], given.get("residual")
    total = x + residual if residual else x
    y = steps.rms(total, given["eps"]) * given["weight"]
    codes, scales = codes_and_scales("", y, Scheme(scaling, block=block), given.get("global_scale", literal(1)))
    outputs = [Output("y_fp4", codes, FP4)]
    outputs += [replace(scales, name=name, swizzled=each) for name, each in zip(SCALE_NAMES, layouts, strict=False)]
    outputs += [Output("residual", total, str(residual.dtype))] if residual else []
    return [*outputs, Output("y_out", y, str(x.dtype))] if keeps_y else outputs


def check_blocks(input: Tensor, block: int) -> None:
    if not input.dim() or input.shape[-1] % block:
        raise ShapeError(f"input has shape {tuple(input.shape)}, and block scales need a multiple of {block}")


def codes_in(name: str, given: Tensor | None, input: Tensor) -> Tensor:
    return destination(name, given, (*input.shape[:-1], input.shape[-1] // 2), PACKED, input)


def fused_rmsnorm_silu(
    input: Tensor, weight: Tensor, eps: float = 1e-6, out: Tensor | None = None, block_scale: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """out = silu(rmsnorm(input) * weight). An FP8 `out` has a scale of 1. An FP4 one makes it (out, block_scale)."""
    check_tensors(("input", "out"), (input, out))
    dtype = input.dtype if out is None else out.dtype
    if out is not None:
        check_choice("out's dtype", dtype, (*float_dtypes(input), torch.float8_e4m3fn, PACKED))
    order = Order(with_silu, (dtype_name(dtype),), (eps,))
    if out is None or dtype != PACKED:
        return run(order, (input, weight), [out])[0]
    check_blocks(input, 16)
    scales = destination("block_scale", block_scale, scales_shape(input.shape, 16, None), torch.float8_e4m3fn, input)
    run(order, (input, weight), (out, scales))
    return out, scales if block_scale is None else block_scale


def quantised_to_fp4(
    operands: tuple[Tensor, Tensor | None, Tensor, Tensor | None], given: Sequence[Tensor | None],
    layouts: tuple[int | None, ...], *, eps: float, enable_pdl: bool | None, block_size: int, scale_format: str | None,
    y_out: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Runs a norm whose result is stored as FP4 codes.

    `given` are the destinations of the codes, and of the scales in each of `layouts`.
    """
    input, residual, weight, global_scale = operands
    check_tensors(("input", "global_scale", "y_out"), (input, global_scale, y_out))
    check_choice("block_size", block := whole_number("block_size", block_size), (16, 32))
    check_choice("scale_format", scale_format, (None, "e4m3", "ue8m0"))
    check_blocks(input, block)
    scaling = "mxfp4" if scale_format == "ue8m0" or (scale_format is None and block == 32) else "nvfp4"
    global_scale = single("global_scale", global_scale) if global_scale is not None and scaling == "nvfp4" else None
    order, written = Order(to_fp4, (scaling, block, layouts, y_out is not None), (eps,), enable_pdl), []
    if residual is not None or any(each is not None for each in given):
        dtype = getattr(torch, FORMATS[scaling].scales)
        written = [codes_in("y_fp4", given[0], input)] + [
            destination(name, tensor, scales_shape(input.shape, block, layout), dtype, input)
            for name, tensor, layout in zip(SCALE_NAMES, given[1:], layouts, strict=False)
        ]
    codes, *scales = run(order, (input, residual, weight, global_scale), (*written, residual, y_out))[
        : 1 + len(layouts)
    ]
    scales = [each if FORMATS[scaling].scales == E4M3 else each.view(torch.uint8) for each in scales]
    return tuple([made if own is None else own for made, own in zip((codes, *scales), given, strict=False)])


def rmsnorm_fp4quant(
    input: Tensor, weight: Tensor, y_fp4: Tensor | None = None, block_scale: Tensor | None = None,
    global_scale: Tensor | None = None, eps: float = 1e-6, block_size: int = 16, scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False, enable_pdl: bool | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Returns (y_fp4, block_scale), where y_fp4 * block_scale / global_scale stands for rmsnorm(input) * weight.

    Blocks of 16 have e4m3 scales unless `scale_format` says otherwise, and blocks of 32 "ue8m0": powers of two, as
    bytes. Those ignore `global_scale`.
    """
    operands, layouts = (input, None, weight, global_scale), (0 if is_sf_swizzled_layout else None,)
    return quantised_to_fp4(
        operands,
        (y_fp4, block_scale),
        layouts,
        eps=eps,
        enable_pdl=enable_pdl,
        block_size=block_size,
        scale_format=scale_format,
    )


def add_rmsnorm_fp4quant(
    input: Tensor, residual: Tensor, weight: Tensor, y_fp4: Tensor | None = None, block_scale: Tensor | None = None,
    global_scale: Tensor | None = None, eps: float = 1e-6, block_size: int = 16, scale_format: str | None = None,
    is_sf_swizzled_layout: bool = False, output_both_sf_layouts: bool = False,
    block_scale_unswizzled: Tensor | None = None, enable_pdl: bool | None = None, y_out: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """residual += input, and then `rmsnorm_fp4quant` of that. With both layouts, the swizzled scales come first."""
    check_required(residual=residual)
    layouts = (0, None) if output_both_sf_layouts else (0 if is_sf_swizzled_layout else None,)
    operands, given = (input, residual, weight, global_scale), (y_fp4, block_scale, block_scale_unswizzled)
    return quantised_to_fp4(
        operands,
        given,
        layouts,
        eps=eps,
        enable_pdl=enable_pdl,
        block_size=block_size,
        scale_format=scale_format,
        y_out=y_out,
    )

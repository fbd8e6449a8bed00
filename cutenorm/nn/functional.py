"""torch.nn.functional's norms, with their signatures, defaults, output dtypes and strides."""

import math
import sys
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from ..api.groups import GroupOptions, describe_groups
from ..api.norms import norm_over
from ..api.options import Options, renamed
from ..ops.calls import call
from ..ops.checks import ShapeError, holds, whole_number
from ..ops.evaluation import Request
from ..torch_private import autocast_knows, constant_under_dynamo

__all__ = ["group_norm", "layer_norm", "rms_norm"]

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
NAMES = renamed(x="input")


@constant_under_dynamo
def autocast_widens(name: str, device: str) -> bool:
    return autocast_knows(f"aten::{name}", device)


@constant_under_dynamo
def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_for_torch(input: Tensor) -> bool:
    """Tests whether a tracer or an exporter that cannot hold our ops is at work, or the input is nested."""
    if not isinstance(input, Tensor):
        return isinstance(input, torch.fx.Proxy)
    return input.is_nested or (is_exporting_to_onnx() if is_compiling() else torch.jit.is_tracing())


def autocast_dtype(name: str, input: Tensor) -> torch.dtype | None:
    device = "cuda" if isinstance(input, Tensor) and input.is_cuda else "cpu"
    widened = torch.is_autocast_enabled(device) and autocast_widens(name, device)
    return torch.float32 if widened and getattr(input, "dtype", None) != torch.float64 else None


def options_for(name: str, input: Tensor, eps: float) -> Options:
    return Options(name == "layer_norm", eps, out_dtype=autocast_dtype(name, input), least_eps=-math.inf, names=NAMES)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """y = x / sqrt(mean(x^2) + eps) * weight. `eps` defaults to the epsilon of the dtype that is computed in."""
    if is_for_torch(input):
        return F.rms_norm(input, normalized_shape, weight, eps)  # type: ignore[arg-type]
    is_tensor = isinstance(input, Tensor)
    if eps is None:
        eps = 2.0**-52 if is_tensor and input.dtype == torch.float64 else 2.0**-23
    channels_last = (
        is_tensor and input.dim() in CHANNELS_LAST and input.is_contiguous(memory_format=CHANNELS_LAST[input.dim()])
    )
    return norm_over(normalized_shape, input, weight, None, options_for("rms_norm", input, eps), channels_last)[0]


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """y = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias."""
    if is_for_torch(input):
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    return norm_over(normalized_shape, input, weight, bias, options_for("layer_norm", input, eps))[0]


def describe_as_torch(options: GroupOptions, given: Sequence[Tensor]) -> Request:
    """Refuses what torch's group_norm refuses and `cutenorm.group_norm` takes."""
    request, (input, *parameters) = describe_groups(options, given), given
    for name, parameter in zip(("weight", "bias"), parameters, strict=False):
        if parameter is not None and parameter.dim() != 1:
            raise ShapeError(f"{name} must have one axis, but its shape is {tuple(parameter.shape)}")
    if input.dim() > 1 and holds(input.numel() == options.num_groups, if_unknown=False):
        raise ShapeError(f"Expected more than 1 value per channel, but input has shape {tuple(input.shape)}")
    return request


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """LayerNorm over each group of channels. y keeps a channels-last layout, which torch's on a GPU does not."""
    if is_for_torch(input):
        return F.group_norm(input, num_groups, weight, bias, eps)
    groups, out_dtype = whole_number("num_groups", num_groups), autocast_dtype("group_norm", input)
    options = GroupOptions(groups, eps, out_dtype=out_dtype, least_eps=-math.inf, name="input")
    return call(describe_as_torch, options, (input, weight, bias, None))[0]


for ours in (rms_norm, layer_norm, group_norm):  # torch.jit.script compiles torch's function in place of ours.
    vars(ours)["__prepare_scriptable__"] = partial(getattr, F, ours.__name__)

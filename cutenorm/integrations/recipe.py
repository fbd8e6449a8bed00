"""How one module's call, with given dtypes and strides, is done with cutenorm."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dtypes import dtype_name
from ..ops.calls import call
from ..options import Options, describe_norm

PROFILE = "_cutenorm_profile"  # the attribute of a patched module; where it is None, the original forward runs


class Signature(NamedTuple):
    """All that a module's rounding, output dtype and output strides may depend on."""

    dtype: torch.dtype
    order: tuple[int, ...]  # x's axes as they lie in memory, outermost first
    gate_dtype: torch.dtype | None
    gate_order: tuple[int, ...] | None
    parameter_dtypes: tuple[torch.dtype, ...]
    autocast: str | None  # the device, where it is on


@dataclass(frozen=True)
class Geometry:
    """Which elements of x form a row: an axis, the last `span` axes together, or a group within the last axis."""

    axis: int = -1
    span: int = 1
    groups: int = 1

    def rows(self, tensor: Any) -> Any:
        if tensor is None:
            return None
        if self.axis != -1:
            return tensor.movedim(self.axis, -1)
        if self.span > 1:
            return tensor.flatten(-self.span)
        return tensor.unflatten(-1, (self.groups, -1)) if self.groups > 1 else tensor

    def parameter(self, tensor: Any) -> Any:
        return tensor.reshape(-1) if tensor is not None and self.axis != -1 else self.rows(tensor)

    def restored(self, y: Tensor, x: Tensor) -> Tensor:
        if self.axis != -1:
            return y.movedim(-1, self.axis)
        return y.unflatten(-1, x.shape[-self.span :]) if self.span > 1 else y.flatten(-2) if self.groups > 1 else y


@dataclass(frozen=True)
class Recipe:
    geometry: Geometry
    options: Options
    weight: str | None  # the module's names for them
    bias: str | None
    gated: bool
    fixed_shape: tuple[int, ...] | None = None  # of the normalised axes, where no parameter enforces it
    drops_rounding: bool = False

    def apply(self, tensors: Mapping[Any, Tensor], x: Tensor, gate: Tensor | None) -> Tensor:
        """`tensors` are the module's parameters and buffers, by name."""
        geometry, weight, bias = self.geometry, tensors.get(self.weight), tensors.get(self.bias)
        if self.fixed_shape and x.movedim(geometry.axis, -1).shape[-geometry.span :] != self.fixed_shape:
            raise ValueError(f"x has shape {tuple(x.shape)}, but this module normalises over {self.fixed_shape}")
        if gate is None and geometry.axis == -1 and geometry.span == geometry.groups == 1:
            return call(describe_norm, self.options, (x, None, weight, bias, None, None))[0]
        weight, bias = geometry.parameter(weight), geometry.parameter(bias)
        gate = gate if gate is None or gate.shape == x.shape else gate.expand_as(x)
        y = call(describe_norm, self.options, (geometry.rows(x), None, weight, bias, geometry.rows(gate), None))[0]
        return geometry.restored(y, x)

    def __str__(self) -> str:
        options, geometry = self.options, self.geometry
        parts = {
            f"eps={options.eps:g}": True,
            "no weight": not self.weight,
            "bias": self.bias,
            f"weight_offset={options.weight_offset:g}": options.weight_offset,
            f"round_to={dtype_name(options.round_to)}": options.round_to,
            f"dim={geometry.axis}": geometry.axis != -1,
            f"last {geometry.span} axes": geometry.span > 1,
            f"{geometry.groups} groups": geometry.groups > 1,
            f"{options.gate_activation} gate {'first' if options.gate_first else 'after'}": self.gated,
        }
        name = "layernorm" if options.center else "rmsnorm"
        return f"{name}({', '.join(part for part, shown in parts.items() if shown)})"

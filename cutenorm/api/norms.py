"""The public row norms. docs/api.md describes their arguments, and docs/numerics.md what they promise."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..ops.across_ranks import Group, call_across, listed
from ..ops.calls import call
from ..ops.checks import ShapeError, check_broadcasts, check_number, check_shape, check_tensors
from ..ops.dropout import draw_keys
from ..ops.evaluation import Request
from .options import TENSORS, Options, describe_norm
from .shards import LocalCall, has_split_axes

DType = torch.dtype | None


def checked_axis(dim: int, x: Tensor) -> int:
    if not isinstance(dim, Integral) or isinstance(dim, bool) or not -x.dim() <= dim < x.dim():
        raise IndexError(f"dim must be one of x's {x.dim()} axes, not {dim!r}")
    return int(dim)


def branch(x: Tensor, x_scale: Tensor | None, dropout_p: float, dim: int = -1) -> tuple[Tensor | None, ...]:
    """Returns the tensors that act on x before the add: `x_scale`, and the keys of a dropout mask if there is one."""
    if isinstance(dropout_p, float | int) and dropout_p == 0:
        return (x_scale,)
    check_number("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, not {dropout_p}")
    check_tensors(["x"], [x])
    dim = checked_axis(dim, x)
    return (x_scale, *draw_keys(x, dim)) if x.shape[dim] else (x_scale,)


def norm_along(
    dim: int, x: Tensor, *, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None, center: bool, eps: float,
    weight_offset: float, round_to: DType, out_dtype: DType, gate_activation: str, gate_first: bool,
    activation: str | None, group: Group, returns_sum: bool = False, residual: Tensor | None = None,
    residual_dtype: DType = None, x_scale: Tensor | None = None, dropout_p: float = 0.0,
) -> Sequence[Tensor]:  # fmt: skip
    """Runs a norm along `dim`, by moving that axis to the end and back.

    Both moves are views, since the kernels follow the strides.
    """
    # These are the first fields of an Options, and the first of TENSORS. Named tuples would cost a microsecond a call.
    options: tuple[Any, ...] = (
        center,
        eps,
        weight_offset,
        round_to,
        out_dtype,
        residual_dtype,
        gate_activation,
        gate_first,
        activation,
    )
    tensors: tuple[Any, ...] = (x, residual, weight, bias, gate, None)
    if returns_sum:
        options, tensors = (*options, True, dropout_p), tensors + branch(x, x_scale, dropout_p, dim)
    if type(dim) is int and dim == -1:
        if group is None:
            return call(describe_norm, options, tensors)
        return call_across([group], describe_norm, options, tensors)
    check_tensors(TENSORS, tensors)
    dim, moved = checked_axis(dim, x), []
    for name, tensor in zip(TENSORS, tensors, strict=False):
        if tensor is not None and name in ("weight", "bias"):
            check_broadcasts(name, tensor.shape, "x", x.shape, dim)
        elif tensor is not None and name in ("residual", "gate"):
            check_shape(name, tensor.shape, "x", x.shape)
        if tensor is not None and tensor.dim() > 1:
            tensor = tensor[(None,) * (x.dim() - tensor.dim())].movedim(dim, -1)
        moved.append(tensor)
    outputs = call_across(listed(group), describe_norm, options, moved)
    return [output.movedim(-1, dim) for output in outputs]


def rmsnorm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, bias: Tensor | None = None,
    weight_offset: float = 0.0, round_to: DType = None, out_dtype: DType = None, dim: int = -1,
    gate: Tensor | None = None, gate_activation: str = "silu", gate_first: bool = False, activation: str | None = None,
    group: Group = None,
) -> Tensor:  # fmt: skip
    """y = n * (weight + weight_offset) + bias, where n = x / sqrt(mean(x^2) + eps) along `dim`.

    `round_to` rounds n before the weight meets it, and `activation` follows the bias. `gate` multiplies y (x, with
    `gate_first`) by its SiLU or sigmoid. With `group`, a process group, x is this rank's shard of `dim`.
    """
    return norm_along(
        dim, x, weight=weight, bias=bias, gate=gate, center=False, eps=eps, weight_offset=weight_offset,
        round_to=round_to, out_dtype=out_dtype, gate_activation=gate_activation, gate_first=gate_first,
        activation=activation, group=group,
    )[0]  # fmt: skip


def layernorm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *,
    weight_offset: float = 0.0, round_to: DType = None, out_dtype: DType = None, dim: int = -1,
    gate: Tensor | None = None, gate_activation: str = "silu", gate_first: bool = False, activation: str | None = None,
    group: Group = None,
) -> Tensor:  # fmt: skip
    """y = n * (weight + weight_offset) + bias, where n = (x - mean(x)) / sqrt(var(x) + eps) along `dim`."""
    return norm_along(
        dim, x, weight=weight, bias=bias, gate=gate, center=True, eps=eps, weight_offset=weight_offset,
        round_to=round_to, out_dtype=out_dtype, gate_activation=gate_activation, gate_first=gate_first,
        activation=activation, group=group,
    )[0]  # fmt: skip


def add_rmsnorm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None = None, eps: float = 1e-6, *,
    residual_dtype: DType = None, bias: Tensor | None = None, weight_offset: float = 0.0, round_to: DType = None,
    out_dtype: DType = None, dim: int = -1, gate: Tensor | None = None, gate_activation: str = "silu",
    gate_first: bool = False, activation: str | None = None, x_scale: Tensor | None = None, dropout_p: float = 0.0,
    group: Group = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns (rmsnorm(h), h), where h = residual + dropout(x * x_scale), as it is stored in `residual_dtype`."""
    y, total = norm_along(
        dim, x, weight=weight, bias=bias, gate=gate, center=False, eps=eps, weight_offset=weight_offset,
        round_to=round_to, out_dtype=out_dtype, gate_activation=gate_activation, gate_first=gate_first,
        activation=activation, returns_sum=True, residual=residual, residual_dtype=residual_dtype, x_scale=x_scale,
        dropout_p=dropout_p, group=group,
    )  # fmt: skip
    return y, total


def add_layernorm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *,
    residual_dtype: DType = None, weight_offset: float = 0.0, round_to: DType = None, out_dtype: DType = None,
    dim: int = -1, gate: Tensor | None = None, gate_activation: str = "silu", gate_first: bool = False,
    activation: str | None = None, x_scale: Tensor | None = None, dropout_p: float = 0.0,
    group: Group = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns (layernorm(h), h), where h = residual + dropout(x * x_scale), as it is stored in `residual_dtype`."""
    y, total = norm_along(
        dim, x, weight=weight, bias=bias, gate=gate, center=True, eps=eps, weight_offset=weight_offset,
        round_to=round_to, out_dtype=out_dtype, gate_activation=gate_activation, gate_first=gate_first,
        activation=activation, returns_sum=True, residual=residual, residual_dtype=residual_dtype, x_scale=x_scale,
        dropout_p=dropout_p, group=group,
    )  # fmt: skip
    return y, total


def check_normalized_shape(shape: tuple[int, ...], name: str, x: Tensor, weight: Any, bias: Any) -> None:
    check_tensors((name, "weight", "bias"), (x, weight, bias))
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"normalized_shape is {shape}, but {name}'s shape {tuple(x.shape)} does not end with it")
    for own_name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.shape != shape:
            raise ShapeError(f"{own_name} has shape {tuple(parameter.shape)}, but normalized_shape is {shape}")


def describe_over_last_axis(settings: tuple[tuple[int, ...], bool, Options], given: Sequence[Any]) -> Request:
    shape, keep_strides, options = settings
    check_normalized_shape(shape, options.names[0], given[0], given[2], given[3])
    if not keep_strides and not given[0].is_contiguous():
        options = options._replace(order=tuple(range(given[0].dim())))
    return describe_norm(options, given)


def norm_over(
    normalized_shape: int | Sequence[int],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    keep_strides: bool = False,
) -> Sequence[Tensor]:
    """Runs a norm over x's last axes, as torch's functions describe one. Like theirs, its output is contiguous."""
    if isinstance(normalized_shape, (tuple, Iterable)):  # A tuple is known at once.
        shape = tuple(normalized_shape)
    elif isinstance(normalized_shape, (Integral, torch.SymInt)):
        shape = (normalized_shape,)
    else:
        raise TypeError(f"normalized_shape must be a sequence of whole numbers, not {normalized_shape!r}")
    if len(shape) == 1:
        return call(describe_over_last_axis, (shape, keep_strides, options), (x, None, weight, bias, None, None))
    check_normalized_shape(shape, options.names[0], x, weight, bias)
    if has_split_axes(x, len(shape)) and not options.statistics:
        return [norm_over_shards(len(shape), x, weight, bias, options)]
    weight, bias = (tensor if tensor is None else tensor.flatten(-len(shape)) for tensor in (weight, bias))
    rows = x.flatten(-len(shape))
    y, *statistics = norm_over(rows.shape[-1:], rows, weight, bias, options, keep_strides)
    return y.unflatten(-1, shape), *(row.unflatten(-1, (1,) * len(shape)) for row in statistics)


def norm_over_shards(count: int, x: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options) -> Tensor:
    """Runs a norm over the last `count` axes of a DTensor, of which some are sharded."""
    local = LocalCall(x, count)
    shards = [local.shard(*each) for each in ((options.names[0], x), ("weight", weight), ("bias", bias))]
    rows, weight, bias = [None if each is None else each.flatten(-count) for each in shards]
    (y,) = call_across(local.groups, describe_norm, options, (rows, None, weight, bias, None, None))
    return local.like(x, y.reshape(shards[0].shape))


def native_layer_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (y, mean, rstd), as torch.native_layer_norm gives them on a GPU: y is contiguous and the statistics are
    fp32.
    """
    y, mean, rstd = norm_over(
        normalized_shape, x, weight, bias, Options(True, eps, statistics=True, least_eps=-math.inf)
    )
    return y, mean, rstd

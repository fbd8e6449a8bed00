"""vmap rules. The mapped axis becomes one more leading axis, along which weights and biases may broadcast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .backward import BACKWARD
from .forward import FORWARD
from .library import BACKWARD_TENSORS, NORM_TENSORS, library, ops
from .options import OP_OPTIONS, GradientOptions, Options


def in_front(tensor: Tensor, axis: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def batched(
    names: Sequence[str], tensors: Sequence[Any], axes: Sequence[int | None], size: int, per_sample: str = ""
) -> list[Any]:
    rank, result = tensors[0].dim() + (axes[0] is None), []
    for name, tensor, axis in zip(names, tensors, axes, strict=False):
        if name == "scale" and axis is not None:
            raise ValueError("vmap cannot map over a static scale")
        is_parameter = name in ("weight", "bias", "scale")
        if tensor is not None and (not is_parameter or axis is not None or name == per_sample):
            tensor = in_front(tensor, axis, size)
            tensor = tensor[(slice(None), *[None] * (rank - tensor.dim()))]
        result.append(tensor)
    return result


def forward_rule(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
    tensors, options = arguments[:NORM_TENSORS], Options.from_op(arguments[NORM_TENSORS:])
    if options.order:
        options = options._replace(order=(0, *(axis + 1 for axis in options.order)))
    outputs = ops._norm_forward.default(*batched(FORWARD.inputs, tensors, axes, info.batch_size), *options[:OP_OPTIONS])
    return outputs, tuple(0 if output is not None and output.dim() else None for output in outputs)


def backward_rule(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
    tensors, options = arguments[:BACKWARD_TENSORS], GradientOptions(*arguments[BACKWARD_TENSORS:])
    mapped = batched(BACKWARD.inputs, tensors, axes, info.batch_size, "weight" if options.dweight else "")
    if options.dbias:
        options = options._replace(bias_axes=options.bias_axes | 1 << (mapped[0].dim() - 2))
    dx, dresidual, dweight, dbias, dgate = ops._norm_backward.default(*mapped, *options)
    if dweight is not None:
        weight = BACKWARD.inputs.index("weight")
        dweight = dweight.view(in_front(tensors[weight], axes[weight], info.batch_size).shape)
    outputs = (dx, dresidual, dweight, dbias, dgate)
    return outputs, tuple(None if output is None else 0 for output in outputs)


def transpose_rule(info: Any, axes: Sequence[int], x: Tensor) -> tuple[Tensor, int]:
    if x.dim() < 3:
        raise ValueError("x must have at least two axes")
    return ops._transpose_forward.default(x.movedim(axes[0], 0)), 0


torch.library.register_vmap("cutenorm::_norm_forward", forward_rule, lib=library)
torch.library.register_vmap("cutenorm::_norm_backward", backward_rule, lib=library)
torch.library.register_vmap("cutenorm::_transpose_forward", transpose_rule, lib=library)

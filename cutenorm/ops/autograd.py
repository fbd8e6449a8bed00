"""Derivatives. The first runs the backward kernel; the second is written in torch; forward mode raises."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..runtime.plan import execute
from . import formulas
from .backward import BACKWARD, GRADIENTS, spanned_axes
from .forward import FORWARD
from .library import BACKWARD_TENSORS, NORM_TENSORS, library, norm_into_and_count, ops
from .options import OP_OPTIONS, GradientOptions, Options
from .tracing import is_plain_call, needs_autograd, only_device_remains, transforms_active


def forward_op(tensors: Sequence[Any], options: Options) -> Sequence[Any]:
    with torch._C._AutoDispatchBelowAutograd():
        return ops._norm_forward.default(*tensors, *options[:OP_OPTIONS])


def remember(ctx: Any, tensors: Sequence[Any], options: Options, outputs: Sequence[Any]) -> None:
    x, residual, weight, bias, gate, _ = tensors
    y, total, mean, rstd, scales = outputs
    dx, dresidual, dweight, dbias, dgate = (
        tensor.dtype if needed else None for tensor, needed in zip(tensors[:5], ctx.needs_input_grad, strict=False)
    )
    constants = [mean, rstd, scales, y if options.scaling else None, None if dx or dresidual else total]
    ctx.mark_non_differentiable(*(tensor for tensor in constants if tensor is not None))
    ctx.set_materialize_grads(False)
    ctx.eps, ctx.input_dtypes, ctx.bias_shape = options.eps, (dx, dresidual), bias.shape if dbias else None
    # x and the residual have the same gradient, which is written twice only if their dtypes differ.
    ctx.options = GradientOptions(
        spanned_axes(bias) if dbias else 0, options.weight_offset, options.round_to, options.gate_activation,
        options.gate_first, dx or dresidual, dresidual if dx and dx != dresidual else None, dweight, dbias, dgate,
    )  # fmt: skip
    if not options.scaling:
        kept_bias = bias if dgate and not options.gate_first else None
        ctx.save_for_backward(x if residual is None else total, weight, kept_bias, gate, mean, rstd)


def gradients(ctx: Any, dy: Tensor | None, dsum: Tensor | None, *_: Any) -> tuple[Any, ...]:
    x_dtype, residual_dtype = ctx.input_dtypes
    if dy is None or not any(ctx.options[-len(GRADIENTS) :]):
        return *(dsum.to(dtype) if dsum is not None and dtype else None for dtype in ctx.input_dtypes), *[None] * 5
    x, weight, bias, gate, mean, rstd = ctx.saved_tensors
    tensors = (x, dy, dsum, weight, bias, gate, mean, rstd)
    if needs_autograd(tensors) or transforms_active():
        results = NormGradient.apply(*tensors, ctx.eps, *ctx.options)
    elif is_plain_call(tensors):
        results = execute(BACKWARD, ctx.options, tensors)
    else:
        results = ops._norm_backward.default(*tensors, *ctx.options)
    dx, dresidual, dweight, dbias, dgate = results
    dresidual = dx if residual_dtype and dresidual is None else dresidual
    dbias = dbias if dbias is None else dbias.view(ctx.bias_shape)
    return dx if x_dtype else None, dresidual, dweight, dbias, dgate, None, None


class Norm(Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        *tensors, options = arguments
        outputs = execute(FORWARD, options, tensors) if is_plain_call(tensors) else forward_op(tensors, options)
        remember(ctx, tensors, options, outputs)
        return tuple(outputs)

    backward = staticmethod(gradients)


@dataclass(frozen=True)
class Opaque:
    """torch.func takes tuples apart, and expects a gradient for each part."""

    options: Options


class TransformableNorm(Function):
    """The form that torch.func needs. It costs a signature inspection on every call, so eager calls use `Norm`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Any, ...]:
        return tuple(ops._norm_forward.default(*arguments[:NORM_TENSORS], *arguments[-1].options[:OP_OPTIONS]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        remember(ctx, inputs[:NORM_TENSORS], inputs[-1].options, output)

    backward = staticmethod(gradients)


class NormGradient(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Any, ...]:
        return tuple(ops._norm_backward.default(*arguments[:BACKWARD_TENSORS], *arguments[BACKWARD_TENSORS + 1 :]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        ctx.save_for_backward(*inputs[:BACKWARD_TENSORS])
        ctx.eps, ctx.options = inputs[BACKWARD_TENSORS], GradientOptions(*inputs[BACKWARD_TENSORS + 1 :])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        given = BACKWARD.named(ctx.saved_tensors)
        cotangents = {name: tensor for name, tensor in zip(GRADIENTS, incoming, strict=True) if tensor is not None}

        def first_order(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            full = formulas.backward(ctx.options, {**given, **tensors}, ctx.eps)
            return {name: full[name].sum_to_size(like.shape).to(like.dtype) for name, like in cotangents.items()}

        varying = {name: tensor for name, tensor in given.items() if name not in ("mean", "rstd")}
        second_order: dict[str, Tensor] = torch.func.vjp(first_order, varying)[1](cotangents)[0] if cotangents else {}
        return *(second_order.get(name) for name in BACKWARD.inputs), *[None] * (1 + len(ctx.options))


def differentiable_norm(tensors: Sequence[Any], options: Options) -> Sequence[Any]:
    """The statistics are made for the backward pass, but returned only if the caller asked."""
    saving = options if options.scaling else options._replace(statistics=True)
    if transforms_active():
        y, total, mean, rstd, scales = TransformableNorm.apply(*tensors, Opaque(saving))
    else:
        y, total, mean, rstd, scales = Norm.apply(*tensors, saving)
    return (y, total, mean, rstd, scales) if options.statistics else (y, total, None, None, scales)


def norm_autograd_kernel(keys: Any, *arguments: Any) -> Sequence[Any]:
    tensors, options = arguments[:NORM_TENSORS], Options.from_op(arguments[NORM_TENSORS:])
    if needs_autograd(tensors):
        return differentiable_norm(tensors, options)
    return tuple(execute(FORWARD, options, tensors)) if only_device_remains(keys) else forward_op(tensors, options)


class Transpose(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            return ops._transpose_forward.default(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        """The backward pass needs nothing."""

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Tensor:
        return Transpose.apply(*incoming)


def refuse_gradients(*arguments: Any) -> None:
    names = ("input", "out", "residual", "weight", "bias", "scale", "normed_out", "block_scale")
    for name, tensor in zip(names, arguments, strict=False):
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, and the in-place norms have none; call them under torch.no_grad()"
            )
        if tensor is not None and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, and cutenorm has no forward-mode derivatives")


def into_autograd_kernel(keys: Any, *arguments: Any) -> None:
    if needs_autograd(arguments[:8]):
        refuse_gradients(*arguments)
    if only_device_remains(keys):
        norm_into_and_count(*arguments)
        return
    with torch._C._AutoDispatchBelowAutograd():
        ops._norm_into.default(*arguments)


library.impl("_norm_forward", norm_autograd_kernel, "Autograd", with_keyset=True)
library.impl(
    "_transpose_forward", lambda x: Transpose.apply(x) if needs_autograd([x]) else Transpose.forward(x), "Autograd"
)
library.impl("_norm_into", into_autograd_kernel, "Autograd", with_keyset=True)

"""The transpose: its operation, its op and its derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from ..planning.axes import Strided
from ..planning.device import Device
from ..planning.execution import execute
from ..planning.launches import Schedule, transpose_schedule
from ..planning.operation import Allocation, Operation, Shape
from ..torch_private import call_below_autograd, transforms_active
from .checks import ShapeError, check_tensors
from .direct_path import is_plain_call, needs_autograd
from .library import define, library, ops, prepare_for_tracing


class Transposition(Operation):
    input_names, output_names, checks_overlap = ("x",), ("y",), False  # Only Inductor gives it a destination.

    def check_dtypes(self, tensors: Sequence[Tensor]) -> None:
        if tensors[0].element_size() > 4 or tensors[0].is_quantized:
            raise TypeError(f"x must have a plain dtype of 1, 2 or 4 bytes, not {tensors[0].dtype}")

    def allocations(self, shapes: Sequence[Shape], dtype: torch.dtype) -> list[Allocation]:
        if len(shapes[0]) < 2:
            raise ShapeError(f"x must have at least two axes, but its shape is {tuple(shapes[0])}")
        *batch, height, width = shapes[0]
        return [Allocation((*batch, width, height), dtype)]

    def compute_in_torch(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        outputs[0].copy_(inputs[0].mT)

    def schedule(self, tensors: Sequence[Strided], device: Device) -> Schedule:
        return transpose_schedule(tensors[0], device)


OPERATION = Transposition()


class Transpose(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return call_below_autograd(ops._transpose_forward.default, x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        """The backward pass needs nothing."""

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Tensor:
        return transpose(*incoming)


def transpose(x: Tensor) -> Tensor:
    """Returns x.mT.contiguous(), always in new memory, for dtypes of 1, 2 and 4 bytes."""
    check_tensors(["x"], [x])
    if is_dynamo_compiling():
        return ops.transpose.default(x)
    if is_plain_call([x]) and not needs_autograd([x]):
        return execute(OPERATION, [x])[0]
    prepare_for_tracing()
    return Transpose.apply(x) if transforms_active() else ops._transpose_forward.default(x)


def vmap_rule(info: Any, axes: Sequence[int], x: Tensor) -> tuple[Tensor, int]:
    if x.dim() < 3:
        raise ShapeError("x must have at least two axes")
    return ops._transpose_forward.default(x.movedim(axes[0], 0)), 0


def fake(x: Tensor) -> Tensor:
    prepare_for_tracing()
    return OPERATION.outputs_for([x])[0]


define("_transpose_forward", "(Tensor x) -> Tensor", lambda x: execute(OPERATION, [x])[0], fake)
library.impl(
    "_transpose_forward", lambda x: Transpose.apply(x) if needs_autograd([x]) else Transpose.forward(x), "Autograd"
)
torch.library.register_vmap("cutenorm::_transpose_forward", vmap_rule, lib=library)

"""vmap rules. The mapped axis becomes one more leading axis, along which parameters broadcast and nothing is summed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..formula.definition import Formula, Output
from ..formula.graph import Broadcast
from ..formula.text import from_text, to_text
from ..torch_private import add_batch_axis, remove_batch_axis
from .groups import grouped_allocation, grouped_shape
from .library import library, ops

MOST_LEVELS = 64  # The older vmap has no more levels than this.


def batched_output(output: Output, rank: int) -> Output:
    if output.spans is not None:
        return replace(output, spans=(True, *[False] * (rank - len(output.spans)), *output.spans))
    if output.swizzled is not None:
        return replace(output, swizzled=output.swizzled + 1)
    return replace(output, order=output.order and (0, *(axis + 1 for axis in output.order)))


def as_more_samples(
    size: int,
    axes: Sequence[int | None],
    operands: Sequence[Tensor],
    dependent_launch: int,
    formula: Formula,
    numbers: Any,
) -> tuple[list[Tensor], list[int | None]]:
    """Batches a GroupNorm by treating the batch as more samples, since it has one leading axis.

    Each sample gets its own parameters, and their sums.
    """
    moved = [
        each.expand(size, *each.shape) if axis is None else each.movedim(axis, 0)
        for each, axis in zip(operands, axes, strict=True)
    ]
    full = grouped_shape(formula, [each.shape[1:] for each in moved])
    merged = [
        (
            tensor.reshape(size, -1, full[1]).expand(-1, full[0], -1) if each.broadcast is Broadcast.COLUMN else tensor
        ).flatten(0, 1)
        for each, tensor in zip(formula.operands, moved, strict=True)
    ]
    outputs = [
        each if each.spans is None else replace(each, spans=(True, True), dtype=formula.working_dtype)
        for each in formula.outputs
    ]
    text, results = to_text(replace(formula, outputs=tuple(outputs))), []
    for output, result in zip(formula.outputs, ops._evaluate(merged, dependent_launch, text, numbers), strict=True):
        shape, dtype, *_ = grouped_allocation(output, formula, full)
        result = result.view(size, full[0], *result.shape[1:])
        if output.spans is not None:
            result = (result if output.spans[0] and len(shape) > 1 else result.sum(1)).view(size, *shape).to(dtype)
        results.append(result)
    return results, [0] * len(results)


def evaluate_batch(
    size: int, axes: Sequence[int | None], operands: Sequence[Tensor], dependent_launch: int, text: str, numbers: Any
) -> tuple[list[Tensor], list[int | None]]:
    formula, moved = from_text(text), []
    if formula.windows:  # Each entry of the batch is a call of its own.
        entries = [
            [each if axis is None else each.select(axis, entry) for each, axis in zip(operands, axes, strict=True)]
            for entry in range(size)
        ]
        stacks = zip(*(ops._evaluate(each, dependent_launch, text, numbers) for each in entries), strict=True)
        return [torch.stack(each) for each in stacks], [0] * formula.result_count
    if formula.groups:
        return as_more_samples(size, axes, operands, dependent_launch, formula, numbers)
    rank = max(tensor.dim() - (axis is not None) for tensor, axis in zip(operands, axes, strict=True))
    for each, tensor, axis in zip(formula.operands, operands, axes, strict=True):
        if axis is not None or each.is_full_size:
            tensor = tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
            tensor = tensor.view(size, *[1] * (rank + 1 - tensor.dim()), *tensor.shape[1:])
        moved.append(tensor)
    batched = replace(formula, outputs=tuple(batched_output(output, rank) for output in formula.outputs))
    results = [
        result if output.spans is None else result.view((size, *result.shape[rank + 1 - len(output.spans) :]))
        for output, result in zip(
            formula.outputs, ops._evaluate(moved, dependent_launch, to_text(batched), numbers), strict=True
        )
    ]
    return results, [None if output.extent == "one" else 0 for output in formula.outputs]


def older_vmap_kernel(rule: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    """Adapts a batching rule to the vmap that autograd itself uses.

    A tensor that lacks a level grows an axis of the size given for it.
    """

    def kernel(operands: Sequence[Tensor], *rest: Any) -> list[Tensor]:
        for level in reversed(range(MOST_LEVELS)):
            unwrapped = [remove_batch_axis(tensor, level, 0, 0) for tensor in operands]
            if size := max(len(tensor) for tensor in unwrapped):
                axes = [0 if len(tensor) else None for tensor in unwrapped]
                tensors = [new if len(new) else old for old, new in zip(operands, unwrapped, strict=True)]
                results = zip(*rule(size, axes, tensors, *rest), strict=True)
                return [result if axis is None else add_batch_axis(result, 0, level) for result, axis in results]
        raise ValueError("cutenorm cannot take an empty batch of gradients")

    return kernel


torch.library.register_vmap(
    "cutenorm::_evaluate",
    lambda info, axes, *arguments: evaluate_batch(info.batch_size, axes[0], *arguments),
    lib=library,
)
library.impl("_evaluate", older_vmap_kernel(evaluate_batch), "Batched")

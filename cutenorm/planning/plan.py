"""A plan is all that follows from an operation and the kind of its tensors. It serves leading axes of any size.

`sizes_for` works out the grids, the strides and the outputs' shapes of one call. `run` then only allocates, packs
addresses and launches. A plan holds argument buffers, so each thread has its own.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ..launch.driver import Launcher, SelectiveLauncher
from ..launch.unrolled import unrolled_run
from ..specs.rows import VECTOR_BYTES
from .axes import Strided
from .device import card
from .launches import Launch
from .operation import Allocation, Operation
from .overlap import overlap_guards
from .symbolic import Script


def strided(tensor: Tensor) -> Strided:
    return Strided(tuple(tensor.shape), tensor.stride(), tensor.element_size(), tensor.data_ptr() % VECTOR_BYTES)


def guard_memory_order(tensor: Strided) -> None:
    """Makes each comparison that torch orders an output's axes by, so that the plan holds only for this order."""
    for size, stride in zip(tensor.shape, tensor.strides, strict=True):
        bool(size != 1 and stride)
    for (size, stride), (other_size, other_stride) in combinations(zip(tensor.shape, tensor.strides, strict=True), 2):
        if size != 1 and other_size != 1 and stride and other_stride and not stride > other_stride:
            bool(stride == other_stride and size > other_size)


def output_layout(allocation: Allocation, example: Tensor, inputs: Sequence[Strided]) -> Strided:
    """Returns the strides that `example` was allocated with, in terms of the symbols."""
    shape, strides, covered = tuple(allocation.shape), list(example.stride()), 1
    dense = 1
    for axis in sorted(range(len(shape)), key=lambda axis: (example.stride(axis), example.size(axis) != 1)):
        if example.stride(axis) == dense:
            strides[axis], covered, dense = covered, covered * shape[axis], dense * example.size(axis)
        elif allocation.like is not None:  # This is an axis of size 1, whose stride was copied.
            strides[axis] = inputs[allocation.like].strides[axis]
    return Strided(shape, tuple(strides), example.element_size())


def launcher_for(launch: Launch, dependent: bool | None, device: int) -> Launcher | SelectiveLauncher:
    kernel, parameters = card(device).kernels[launch.variant], launch.variant.spec.parameters()

    def launcher(early: bool, shared_memory: int = launch.shared_memory) -> Launcher:
        return Launcher(kernel, kernel.configuration(early, int(shared_memory)), parameters, len(launch.tensors))

    if dependent is False or not launch.variant.target.dependent_launch:
        return launcher(False)
    if launch.is_plain_after_gemms:
        return SelectiveLauncher(launcher(True), launcher(True, shared_memory=0).with_zero("prefetches"))
    return launcher(True) if dependent else SelectiveLauncher(launcher(True), launcher(False))


class Plan:
    def __init__(self, operation: Operation, tensors: Sequence[Tensor], device: int) -> None:
        examples, script, given = operation.outputs_for(tensors), Script(), []
        for tensor in map(strided, tensors):
            shape, strides = (tuple(map(script.variable, numbers)) for numbers in (tensor.shape, tensor.strides))
            given.append(tensor._replace(shape=shape, strides=strides))
        arguments = (*(tensor.shape for tensor in given), *(tensor.strides for tensor in given))
        given = [each._replace(shape=tuple(size if size > 1 else int(size) for size in each.shape)) for each in given]
        for each in given:
            guard_memory_order(each)

        allocations, made = operation.allocations([tensor.shape for tensor in given], tensors[0].dtype), []
        if len(tensors) == len(operation.input_names):
            made = [output_layout(*pair, given) for pair in zip(allocations, examples, strict=True)]
        schedule = operation.schedule([*given, *made], card(device))
        recipes = [(each.shape, each.strides, example.dtype) for each, example in zip(made, examples, strict=False)]
        recipes += [((size,), (1,), torch.float32) for size in schedule.workspaces]
        settings = [
            (
                *launch.grid,
                *(launch.values[name] for name, _ in launch.variant.spec.parameters()[len(launch.tensors) :]),
            )
            for launch in schedule.launches
        ]
        settings += [tuple(launch.offsets) for launch in schedule.launches if launch.offsets]
        launches = [
            (launcher_for(each, schedule.dependent_launch, device), each.tensors, bool(each.offsets))
            for each in schedule.launches
        ]
        self.resize = script.compile(arguments, (tuple(recipes), tuple(settings), ()))

        self.operation, self.checks_overlap = operation, operation.checks_overlap and not made
        outputs = range(len(operation.input_names), len(operation.input_names) + len(examples))
        self.run = unrolled_run(device, [tensor.misalignment for tensor in given], len(recipes), outputs, launches)

    def sizes_for(self, tensors: Sequence[Tensor]) -> Any:
        """Returns what `run` needs for tensors of the plan's dtypes and ranks; None if it does not hold for their
        sizes.
        """
        sizes = self.resize((*map(Tensor.size, tensors), *map(Tensor.stride, tensors)))
        if sizes and self.checks_overlap:
            return *sizes[:2], overlap_guards(self.operation, tensors)
        return sizes

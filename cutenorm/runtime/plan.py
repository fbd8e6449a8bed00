"""A plan is all that follows from an operation and the kind of its tensors. It serves leading axes of any size.

Binding a plan to sizes fills in the grids, the strides and the outputs' shapes. Running a binding only allocates,
packs addresses and launches. Both hold argument buffers, so each thread has its own.
"""

from collections.abc import Callable, Sequence
from itertools import combinations, starmap
from math import gcd
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..spec import VECTOR_BYTES
from ..torch_private import current_device, current_stream, empty_strided_cuda
from .axes import Strided
from .device import card
from .driver import Launcher, SelectiveLauncher
from .launches import Launch
from .operation import Allocation, Operation
from .overlap import OverlapGuard, overlap_guards
from .symbolic import Trace

data_ptr = Tensor.data_ptr


def picker(indices: Sequence[int]) -> Callable[[Any], Sequence[Any]]:
    """itemgetter, but it gives a sequence for one index or none too."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def strided(tensor: Tensor) -> Strided:
    return Strided(tuple(tensor.shape), tensor.stride(), tensor.element_size(), tensor.data_ptr() % VECTOR_BYTES)


def guard_memory_order(tensor: Strided) -> None:
    """Makes each comparison that `torch.empty_like` orders the axes by."""
    for (size, stride), (other_size, other_stride) in combinations(zip(tensor.shape, tensor.strides, strict=True), 2):
        if size != 1 and other_size != 1 and stride and other_stride and not stride > other_stride:
            bool(stride == other_stride and size > other_size)


def output_layout(allocation: Allocation, example: Tensor, inputs: Sequence[Strided]) -> Strided:
    """The strides that `example` was allocated with, in terms of the symbols."""
    shape, strides, covered = tuple(allocation.shape), list(example.stride()), 1
    if allocation.like is not None:
        guard_memory_order(inputs[allocation.like])
    dense = 1
    for axis in sorted(range(len(shape)), key=lambda axis: (example.stride(axis), example.size(axis) != 1)):
        if example.stride(axis) == dense:
            strides[axis], covered, dense = covered, covered * shape[axis], dense * example.size(axis)
        elif allocation.like is not None:  # an axis of size 1, whose stride was copied
            strides[axis] = inputs[allocation.like].strides[axis]
    return Strided(shape, tuple(strides), example.element_size())


def launcher_for(launch: Launch, dependent: bool | None, device: int) -> Launcher | SelectiveLauncher:
    kernel, parameters = card(device).kernels[launch.variant], launch.variant.spec.parameters()

    def launcher(early: bool) -> Launcher:
        return Launcher(kernel, kernel.configuration(early, launch.shared_memory), parameters, len(launch.tensors))

    if dependent is False or not launch.variant.target.dependent_launch:
        return launcher(False)
    return launcher(True) if dependent else SelectiveLauncher(launcher(True), launcher(False))


class Plan:
    def __init__(self, operation: Operation, tensors: Sequence[Tensor], device: int) -> None:
        examples, trace, given = operation.outputs_for(tensors), Trace(), []
        for tensor in map(strided, tensors):
            shape, strides = (tuple(map(trace.variable, numbers)) for numbers in (tensor.shape, tensor.strides))
            given.append(tensor._replace(shape=shape, strides=strides))
        arguments = tuple(numbers for tensor in given for numbers in (tensor.shape, tensor.strides))
        given = [each._replace(shape=tuple(size if size > 1 else int(size) for size in each.shape)) for each in given]

        allocations, made = operation.allocations([tensor.shape for tensor in given], tensors[0].dtype), []
        self.has_destinations = len(tensors) > len(operation.input_names)
        if not self.has_destinations:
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
        self.resize = trace.compile(arguments, (tuple(recipes), tuple(settings)))

        self.operation, self.device, self.outputs = operation, device, len(made)
        self.misalignments = [tensor.misalignment for tensor in given]
        self.alignment = VECTOR_BYTES if not any(self.misalignments) else 0
        self.launches = [
            (launcher_for(launch, schedule.dependent_launch, device).launch, picker(launch.tensors))
            for launch in schedule.launches
        ]


class Binding:
    __slots__ = ("guards", "launches", "plan", "recipes")

    def __init__(self, plan: Plan, resized: tuple[Any, Any], tensors: Sequence[Tensor]) -> None:
        self.plan, (self.recipes, settings) = plan, resized
        self.launches = [*zip(plan.launches, settings, strict=False)]
        self.guards: Sequence[OverlapGuard] = overlap_guards(plan.operation, tensors) if plan.has_destinations else ()

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """The outputs; or None, with nothing done, if an address is null or is not aligned as the plan's were."""
        plan, addresses = self.plan, [*map(data_ptr, tensors)]
        if 0 in addresses or (
            gcd(VECTOR_BYTES, *addresses) != plan.alignment
            and [address % VECTOR_BYTES for address in addresses] != plan.misalignments
        ):
            return None
        if current_device() != plan.device:
            with torch.cuda.device(plan.device):
                return self.run(tensors)
        for guard in self.guards:
            guard.check(tensors)
        made = [*starmap(empty_strided_cuda, self.recipes)]
        addresses += map(data_ptr, made)
        stream = current_stream(plan.device)
        for (launch, pick), setting in self.launches:
            launch(pick(addresses), setting, stream)
        return made[: plan.outputs] or tensors[len(plan.operation.input_names) :]

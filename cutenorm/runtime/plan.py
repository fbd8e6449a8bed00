"""Runs an operation. On a GPU, all that follows from shapes, strides and options is worked out once, into a plan."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..spec import Target
from .device import Device, Recorder, card
from .driver import Launcher, SelectiveLauncher, ensure_context
from .launches import Launch, Schedule
from .overlap import OverlapGuard, check_distinct_elements

Tensors = Mapping[str, Tensor]
MOST_PLANS = 4096

# torch.empty_like and torch.cuda.current_stream() would take more time than the rest of a call together.
# These are what Inductor's generated code uses. The last two exist only in CUDA builds.
empty_strided: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


@dataclass(frozen=True, eq=False)
class Operation:
    """The first input is always there. The others may be None, and the last ones may be left off."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    allocate: Callable[[Any, Tensors], Tensors]  # checks the inputs and makes the outputs, on any device
    compute_on_cpu: Callable[[Any, Tensors, Tensors], None]
    schedule: Callable[[Any, Tensors, Tensors, Device], Schedule]
    empty_value: Callable[[Any], float] = lambda options: 0.0  # of the outputs that an empty x leaves elements in
    # The inputs that are written to, each with those that it may coincide with exactly.
    destinations: Mapping[str, Sequence[str]] | None = None

    def named(self, inputs: Sequence[Tensor | None]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in zip(self.inputs, inputs, strict=False) if tensor is not None}

    def listed(self, outputs: Tensors) -> list[Any]:
        return [outputs.get(name) for name in self.outputs]

    def guards(self, given: Tensors) -> list[tuple[int, int, OverlapGuard]]:
        found = []
        for name, aliases in (self.destinations or {}).items():
            if name in given and given[name].numel():
                check_distinct_elements(name, given[name])
                for other in filter(name.__ne__, given):
                    guard = OverlapGuard(name, given[name], other, given[other], other in aliases)
                    found.append((self.inputs.index(name), self.inputs.index(other), guard))
        return found


def launcher_for(launch: Launch, dependent: bool | None, device: int) -> Launcher | SelectiveLauncher:
    parameters, kernel = launch.variant.spec.parameters(), card(device).kernels[launch.variant]
    values = [launch.values[name] for name, _ in parameters[len(launch.tensors) :]]

    def launcher(early: bool) -> Launcher:
        return Launcher(kernel, kernel.configuration(launch.grid, early, launch.shared_memory), parameters, values)

    if dependent is False or not launch.variant.target.dependent_launch:
        return launcher(False)
    return launcher(True) if dependent else SelectiveLauncher(launcher(True), launcher(False))


class Plan:
    def __init__(self, operation: Operation, given: Tensors, made: Tensors, schedule: Schedule, device: int) -> None:
        self.device, self.guards = device, operation.guards(given)
        self.recipes = [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in made.values()]
        self.recipes += [((size,), (1,), torch.float32) for size in schedule.workspaces.values()]
        # `run` lists the new tensors, then None, then the inputs.
        names = [*made, *schedule.workspaces, None, *operation.inputs]
        results = [names.index(name if name in made else None) for name in operation.outputs]
        self.results = itemgetter(*results) if len(results) > 1 else lambda tensors: (tensors[results[0]],)
        self.launches = [
            (
                launcher_for(launch, schedule.dependent_launch, device).launch,
                itemgetter(*map(names.index, launch.tensors)),
            )
            for launch in schedule.launches
        ]

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if current_device() != self.device:
            with torch.cuda.device(self.device):
                return self.run(inputs)
        for destination, other, guard in self.guards:
            guard.check(inputs[destination], inputs[other])
        tensors = [empty_strided(*recipe) for recipe in self.recipes]
        tensors.append(None)
        tensors += inputs
        stream = current_stream(self.device)
        for launch, operands in self.launches:
            launch([tensor.data_ptr() for tensor in operands(tensors)], stream)
        return self.results(tensors)


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.plans: dict[Hashable, Plan] = {}  # a plan holds argument buffers, so threads cannot share one


state = ThreadState()
recorders: list[Recorder] = []


@contextmanager
def recording(target: Target) -> Iterator[Recorder]:
    """Collects the variants that the calls made on meta tensors inside it would need."""
    recorders.append(Recorder(target))
    try:
        yield recorders[-1]
    finally:
        recorders.pop()


def execute(operation: Operation, options: Hashable, inputs: Sequence[Any]) -> Sequence[Any]:
    """Returns the operation's outputs in order, with None for those that this call does not have."""
    parts: list[Any] = [operation, options]
    try:
        for tensor in inputs:
            if tensor is None:
                parts.append(None)
            else:
                parts += (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), tensor.data_ptr() & 15)
                parts.append(tensor.is_neg())
    except RuntimeError as error:
        name = next(name for name, given in zip(operation.inputs, inputs, strict=False) if given is tensor)
        raise TypeError(f"{name} must be a dense tensor with its own memory, not a sparse or nested one") from error
    key = tuple(parts)
    plan = state.plans.get(key)
    return plan.run(inputs) if plan else execute_unplanned(operation, options, inputs, key)


def execute_unplanned(operation: Operation, options: Hashable, inputs: Sequence[Any], key: Hashable) -> Sequence[Any]:
    given, first = operation.named(inputs), inputs[0]
    if first is None:
        raise TypeError(f"{operation.inputs[0]} must be a tensor, not None")
    if first.device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(f"{operation.inputs[0]} is on {first.device}; cutenorm runs on CUDA and CPU tensors")
    for name, tensor in given.items():
        if tensor.is_neg():  # its memory holds the opposite of its values
            raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")
    made = operation.allocate(options, given)
    if first.numel() == 0:
        for tensor in filter(Tensor.numel, made.values()):
            tensor.fill_(operation.empty_value(options))
    elif first.is_meta:
        if recorders:
            operation.schedule(options, given, made, recorders[-1])
    elif not first.is_cuda:
        for destination, other, guard in operation.guards(given):
            guard.check(inputs[destination], inputs[other])
        with torch.no_grad():
            operation.compute_on_cpu(options, given, made)
    else:
        device = first.get_device()
        with torch.cuda.device(device):
            ensure_context(device)
            plan = Plan(operation, given, made, operation.schedule(options, given, made, card(device)), device)
            del made  # the plan allocates its own, and peak memory should not count both
            if len(state.plans) >= MOST_PLANS:
                state.plans.clear()
            state.plans[key] = plan
            return plan.run(inputs)
    return operation.listed(made)

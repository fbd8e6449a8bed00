"""Runs an operation on tensors whose memory holds their values, on whichever device they are."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..spec import VECTOR_BYTES, Target
from ..torch_private import matcher
from .device import Recorder, card
from .driver import ensure_context
from .operation import Operation
from .overlap import overlap_guards
from .plan import Binding, Plan, strided

Entry = TypeVar("Entry")
recorders: list[Recorder] = []


class Memo(dict[Hashable, list[Entry]], Generic[Entry]):
    """A few entries for each key, the newest first. When it is full, the older half of the keys is dropped."""

    MOST_KEYS, MOST_ENTRIES = 2048, 32

    def add(self, key: Hashable, entry: Entry) -> None:
        if len(self) >= self.MOST_KEYS:
            for old in [*self][: self.MOST_KEYS // 2]:
                del self[old]
        self[key] = [entry, *self.get(key, ())[: self.MOST_ENTRIES - 1]]


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.plans: Memo[Plan] = Memo()
        self.bindings: Memo[Any] = Memo()  # by exact shapes, for `execute` and for the direct path of ops/calls.py

    def clear(self) -> None:
        self.plans.clear()
        self.bindings.clear()


state = ThreadState()


@contextmanager
def recording(target: Target) -> Iterator[Recorder]:
    """Collects the variants that the calls made on meta tensors inside it would need."""
    recorders.append(Recorder(target))
    try:
        yield recorders[-1]
    finally:
        recorders.pop()


class Unplanned:
    """A call that launches nothing: on the CPU, on the meta device, or with no elements."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        operation, inputs = self.operation, tensors[: len(self.operation.input_names)]
        if tensors[0].device.type not in ("cuda", "cpu", "meta"):
            raise ValueError(f"{operation.input_names[0]} is on {tensors[0].device}; cutenorm runs on CUDA and the CPU")
        outputs = operation.outputs_for(tensors)
        if not tensors[0].is_meta:
            check_memory(operation, tensors)
            for guard in overlap_guards(operation, tensors):
                guard.check(tensors)
            with torch.no_grad():
                operation.compute_in_torch(inputs, outputs)
        elif recorders and all(tensor.numel() for tensor in inputs):
            operation.schedule([*map(strided, (*inputs, *outputs))], recorders[-1])
        return outputs


def check_memory(operation: Operation, tensors: Sequence[Tensor]) -> None:
    for name, tensor in zip([*operation.input_names, *operation.output_names], tensors, strict=False):
        if tensor.numel() and not (tensor.untyped_storage().nbytes() and tensor.data_ptr()):
            raise ValueError(f"{name} has no memory: its storage was freed, as sharding and offloading do")


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda


def bind(operation: Operation, tensors: Sequence[Tensor]) -> Binding | Unplanned:
    key: list[Hashable] = [operation]
    sizes: list[object] = []
    for tensor in tensors:
        shape, address = tensor.shape, tensor.data_ptr()
        if not (address and has_kernels(tensor)) or 0 in shape:
            return unplanned(operation, tensors)
        key += (tensor.dtype, tensor.get_device(), len(shape), address % VECTOR_BYTES)
        sizes += (shape, tensor.stride())
    for plan in state.plans.get(tuple(key), ()):
        if resized := plan.resize(sizes):
            return Binding(plan, resized, tensors)
    check_memory(operation, tensors)
    device = tensors[0].get_device()
    card(device)  # refuses a card that cutenorm cannot run on, before the driver is asked anything
    with torch.cuda.device(device):
        ensure_context(device)
        plan = Plan(operation, tensors, device)
    state.plans.add(tuple(key), plan)
    return Binding(plan, plan.resize(sizes), tensors)


def unplanned(operation: Operation, tensors: Sequence[Tensor]) -> Unplanned:
    """On a GPU, a null address must raise now: the next call of this shape may have memory, and must launch."""
    if has_kernels(tensors[0]):
        check_memory(operation, tensors)
    return Unplanned(operation)


def execute(operation: Operation, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    key = operation, tensors[0].shape, len(tensors)
    for matches, run in state.bindings.get(key, ()):
        if matches(*tensors) and (outputs := run(tensors)):
            return outputs
    run = bind(operation, tensors).run
    outputs = run(tensors)
    state.bindings.add(key, (matcher(tensors), run))
    return outputs

"""Runs an operation on tensors whose memory holds their values, on whichever device they are."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..launch.driver import ensure_context
from ..specs.rows import VECTOR_BYTES
from ..specs.target import Target
from ..torch_private import matcher
from .device import Recorder, card
from .operation import Operation
from .overlap import overlap_guards
from .plan import Plan
from .record_keeping import plan_on, record_call, record_path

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
        # For `execute` and for the direct path of ops/calls.py: by exact shapes, and for any number of rows.
        self.shortcuts: Memo[Any] = Memo()
        self.call_plans: Memo[Any] = Memo()

    def clear(self) -> None:
        self.plans.clear()
        self.shortcuts.clear()
        self.call_plans.clear()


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

    def sizes_for(self, tensors: Sequence[Tensor]) -> None:
        """Gives no sizes, because it stands for this call alone."""

    def run(self, sizes: None, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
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
            plan_on(recorders[-1], operation, (*inputs, *outputs))
        return outputs


def check_memory(operation: Operation, tensors: Sequence[Tensor]) -> None:
    for name, tensor in zip([*operation.input_names, *operation.output_names], tensors, strict=False):
        if tensor.numel() and not (tensor.untyped_storage().nbytes() and tensor.data_ptr()):
            raise ValueError(f"{name} has no memory: its storage was freed, as sharding and offloading do")


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda


def plan_for(operation: Operation, tensors: Sequence[Tensor]) -> tuple[Plan | Unplanned, Any]:
    """Returns the plan, and its sizes for these tensors."""
    if (path := record_path()) and operation.has_kernels and all(each.numel() and not each.is_meta for each in tensors):
        record_call(Path(path).expanduser(), operation, tensors)
    if not all(has_kernels(tensor) and tensor.numel() for tensor in tensors):
        return Unplanned(operation), None
    check_memory(operation, tensors)
    key = operation, *[(each.dtype, each.get_device(), each.dim(), each.data_ptr() % VECTOR_BYTES) for each in tensors]
    for plan in state.plans.get(key, ()):
        if sizes := plan.sizes_for(tensors):
            return plan, sizes
    device = tensors[0].get_device()
    card(device)  # This refuses a card that cutenorm cannot run on, before the driver is asked anything.
    with torch.cuda.device(device):
        ensure_context(device)
        plan = Plan(operation, tensors, device)
    state.plans.add(key, plan)
    return plan, plan.sizes_for(tensors)


def execute(operation: Operation, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    key = operation, tensors[0].shape, len(tensors)
    for matches, run, sizes in state.shortcuts.get(key, ()):
        if matches(*tensors) and (outputs := run(sizes, tensors)):
            return outputs
    plan, sizes = plan_for(operation, tensors)
    outputs = plan.run(sizes, tensors)
    assert outputs is not None
    state.shortcuts.add(key, (matcher(tensors), plan.run, sizes))
    return outputs

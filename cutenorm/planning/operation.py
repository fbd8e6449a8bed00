"""What a plan is made for: inputs, outputs whose shapes follow from theirs, and a schedule of launches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .axes import Strided
from .device import Device
from .launches import Schedule

Shape = Sequence[int]  # torch's symbolic integers and a plan's symbols pass for int.


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """Returns a tensor's axes in memory order.

    It is an insertion sort, because torch.compile can follow comparisons of symbolic strides but not `sorted`.
    """
    if tensor.is_contiguous():
        return tuple(range(tensor.dim()))
    order: list[int] = []
    for axis in range(tensor.dim()):
        position = len(order)
        while position and tensor.stride(order[position - 1]) < tensor.stride(axis):
            position -= 1
        order.insert(position, axis)
    return tuple(order)


class Allocation(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    like: int | None = None  # It takes the memory order of this input.
    # Or it takes this order of axes, outermost first. With neither, it is contiguous.
    order: Sequence[int] | None = None

    def new(self, inputs: Sequence[Tensor]) -> Tensor:
        if self.like is not None:
            return torch.empty_like(inputs[self.like], dtype=self.dtype)
        order = range(len(self.shape)) if self.order is None else self.order
        return torch.empty_permuted(self.shape, list(order), dtype=self.dtype, device=inputs[0].device)


class Operation(ABC):
    """Something that a plan can run.

    It is called with its inputs alone, or with a destination for every output after them.
    """

    input_names: Sequence[str]
    output_names: Sequence[str]
    checks_overlap = True
    text: str | None = None  # its formula, if it has one
    has_kernels = True  # float64 runs on the CPU alone.

    @abstractmethod
    def check_dtypes(self, tensors: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def allocations(self, shapes: Sequence[Shape], dtype: torch.dtype) -> list[Allocation]:
        """Checks the shapes of the inputs and of any destinations. `dtype` is the first input's."""

    @abstractmethod
    def compute_in_torch(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Computes the outputs with torch's ops: on the CPU, and wherever the input is empty."""

    @abstractmethod
    def schedule(self, tensors: Sequence[Strided], device: Device) -> Schedule:
        """Returns the launches that compute the outputs. `tensors` are the inputs and then the outputs."""

    def may_overwrite(self, index: int) -> bool:
        """Tests whether a destination may be exactly this input."""
        return False

    def check_devices(self, tensors: Sequence[Tensor]) -> None:
        names, first = [*self.input_names, *self.output_names], tensors[0]
        if len(tensors) not in (len(self.input_names), len(names)):
            raise ValueError(f"the call has {len(tensors)} tensors, but it takes {', '.join(self.input_names)}")
        for name, tensor in zip(names, tensors, strict=False):
            if tensor.device != first.device:
                raise ValueError(f"{name} is on {tensor.device}, but {names[0]} is on {first.device}")

    def checked(self, tensors: Sequence[Tensor]) -> list[Allocation]:
        """Checks the call, on real and fake tensors alike, and describes its outputs."""
        self.check_devices(tensors)
        self.check_dtypes(tensors)
        return self.allocations([tensor.shape for tensor in tensors], tensors[0].dtype)

    def outputs_for(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Checks the call, and gives the destinations or new tensors."""
        allocations = self.checked(tensors)
        return tensors[len(self.input_names) :] or [allocation.new(tensors) for allocation in allocations]

"""How the fuzzer notices a stray write or a wrong value."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor

from cutenorm.commands.accuracy import Expected, error_over_bound
from cutenorm.launch import unrolled

CANARY, CANARY_BYTES = 0xFF, 512  # a NaN in every float dtype


@contextmanager
def guarded_allocations() -> Iterator[None]:
    """The outputs and workspaces of each launch start as NaNs, and lie between bytes that must stay as they are."""
    buffers, allocate = [], unrolled.empty_strided_cuda

    def guarded(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        buffers.append(
            allocate((math.prod(shape) * dtype.itemsize + 2 * CANARY_BYTES,), (1,), torch.uint8).fill_(CANARY)
        )
        tensor = torch.empty(0, dtype=dtype, device=buffers[-1].device)
        return tensor.set_(buffers[-1].untyped_storage(), CANARY_BYTES // dtype.itemsize, shape, strides)

    with mock.patch.object(unrolled, "empty_strided_cuda", guarded):
        yield
    for buffer in buffers:
        require((buffer[:CANARY_BYTES] == CANARY).all() and (buffer[-CANARY_BYTES:] == CANARY).all(), "a stray write")


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def memory_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def require_contract(name: str, result: Tensor, expected: Expected) -> None:
    ratio = error_over_bound(result, expected)
    require(ratio <= 1, f"{name} is off by {ratio:.3g} times the bound")

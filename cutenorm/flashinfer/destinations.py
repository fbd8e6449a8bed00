"""FlashInfer's kinds of destination, as the kernels write them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.checks import ShapeError, check_choice, check_tensors, same_shape


def destination(name: str, given: Tensor | None, shape: Sequence[int], dtype: torch.dtype, beside: Tensor) -> Tensor:
    """Returns a new tensor, or the given one as the kernel writes it.

    Codes and scales may come as plain bytes or words.
    """
    if given is None:
        return beside.new_empty(shape, dtype=dtype)
    check_tensors([name], [given])
    check_choice(f"{name}'s dtype", given.dtype, (dtype, torch.uint8, torch.int32) if dtype.itemsize == 1 else [dtype])
    if given.device != beside.device:
        raise ValueError(f"{name} is on {given.device}, but the input is on {beside.device}")
    if given.dtype.itemsize == dtype.itemsize and same_shape(given.shape, shape):
        return given if given.dtype == dtype else given.view(dtype)
    if given.numel() * given.dtype.itemsize != math.prod(shape) * dtype.itemsize or not given.is_contiguous():
        raise ShapeError(
            f"{name} has shape {tuple(given.shape)}, but must be contiguous and hold {tuple(shape)} of {dtype}"
        )
    return given.view(-1).view(dtype).view(shape)

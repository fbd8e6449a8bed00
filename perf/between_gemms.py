"""A block as it stands in a model: a GEMM has just written its first input, and another reads its first output."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutenorm.commands.timing import device_time

PROJECTION = 128


def as_matrix(tensor: Tensor) -> Tensor:
    """Its memory, whatever the order of its axes."""
    columns = math.gcd(tensor.numel(), 4096)
    return tensor.detach().as_strided((tensor.numel() // columns, columns), (columns, 1))


def layer_time(calls: Sequence[Callable[[], Any]], written: Sequence[Tensor]) -> float:
    """Microseconds for one call and its two GEMMs. Each call reads the tensor of `written` that has its index."""
    rows, columns = as_matrix(written[0]).shape
    narrow, up = (
        torch.randn(*shape).to(written[0]) / PROJECTION**0.25 for shape in ((rows, PROJECTION), (PROJECTION, columns))
    )

    def layer(call: Callable[[], Any], target: Tensor) -> Any:
        torch.mm(narrow, up, out=as_matrix(target.data))
        outputs = call()
        return outputs, as_matrix(outputs if isinstance(outputs, Tensor) else outputs[0]) @ up.t()

    return device_time([partial(layer, *pair) for pair in zip(calls, written, strict=True)], replays=9)

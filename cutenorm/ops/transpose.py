"""The transpose operation."""

from ..runtime.launches import transpose_schedule
from ..runtime.plan import Operation, Tensors


def allocate(options: None, given: Tensors) -> Tensors:
    x = given["x"]
    if x.dim() < 2:
        raise ValueError(f"x must have at least two axes, but its shape is {tuple(x.shape)}")
    if x.element_size() > 4 or x.is_quantized:
        raise TypeError(f"x must have a plain dtype of 1, 2 or 4 bytes, not {x.dtype}")
    return {"y": x.new_empty((*x.shape[:-2], x.shape[-1], x.shape[-2]))}


def compute_on_cpu(options: None, given: Tensors, made: Tensors) -> None:
    made["y"].copy_(given["x"].mT)


TRANSPOSE = Operation(
    inputs=("x",),
    outputs=("y",),
    allocate=allocate,
    compute_on_cpu=compute_on_cpu,
    schedule=lambda options, given, made, device: transpose_schedule(given["x"], device),
)

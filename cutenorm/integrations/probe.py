"""Decides, before a module has had any input, whether it is a norm: by tracing it on shapes that it might be given."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ..fusion.assembly import Program
from ..fusion.errors import FusionError
from ..fusion.fused import TENSOR
from .stand_in import StandIn, unfit_program

Shape = tuple[int, ...]
ANY_WIDTH, OTHER_SIZES = 48, (2, 3, 5, 7)
CPU = torch.device("cpu")


def core_shapes(module: nn.Module, tensors: Sequence[Tensor]) -> list[Shape]:
    """That x's normalised axes may have. Sharding and offloading empty the parameters, so the settings count too."""
    settings = [value for each in module.modules() for name, value in vars(each).items() if not name.startswith("_")]
    shapes = [*(getattr(each, "ds_shape", each.shape) for each in tensors), *settings]
    listed = [[shape] if type(shape) is int else shape for shape in shapes]
    whole = [shape for shape in listed if isinstance(shape, tuple | list) and all(type(each) is int for each in shape)]
    found = [core for shape in whole if 0 not in shape and (core := tuple(size for size in shape if size > 1))]
    return list(dict.fromkeys([*found[:4], (ANY_WIDTH,)]))


def guesses(module: nn.Module, tensors: Sequence[Tensor]) -> Iterator[tuple[Shape, list[Shape]]]:
    """Of x's shape, and of the shapes of the module's tensors."""
    own, cores = [tuple(getattr(each, "ds_shape", each.shape)) for each in tensors], core_shapes(module, tensors)
    for core, shapes in dict.fromkeys([*product(cores, [tuple(own)]), *((each, (each,) * len(own)) for each in cores)]):
        if not any(0 in shape for shape in shapes):
            yield from (((*OTHER_SIZES[:count], *core), list(shapes)) for count in (2,))
            yield from (((2, *core, *OTHER_SIZES[1:count]), list(shapes)) for count in (3, 2, 4) if len(core) == 1)
            yield from (((*OTHER_SIZES[:count], *core), list(shapes)) for count in (3, 1))


def tensor_counts(forward: Any) -> list[int]:
    """How many tensors a call may pass: x, and perhaps a gate or a residual."""
    parameters = [each for each in inspect.signature(forward).parameters.values() if each.kind < each.VAR_POSITIONAL]
    required = max(1, sum(each.default is each.empty for each in parameters) - 1)
    return [required + 1, required] if len(parameters) > required + 1 else [required]


def blank(shape: Shape, dtype: torch.dtype, device: torch.device = CPU) -> tuple[Any, ...]:
    """A contiguous tensor, as a trace is told of it."""
    return dtype, device, shape, tuple(range(len(shape))), (False,) * len(shape)


def probed(module: nn.Module, stand_in: StandIn) -> Program | str:
    """The module's formula in 16 bits, where rounding shows; or why it has none."""
    state, _ = stand_in.refresh(module)
    if not state.may_be_a_norm or state.obstacle:
        return state.obstacle if state.may_be_a_norm else "it computes no LayerNorm, RMSNorm, GroupNorm or L2 norm"
    tensors, errors = [read() for read in state.tensors], list[Exception]()
    dtype = next((each.dtype for each in tensors if each.dtype == torch.float16), torch.bfloat16)
    for count, (x, shapes) in product(tensor_counts(stand_in.forward), guesses(module, tensors)):
        dtypes = [dtype if each.is_floating_point() else each.dtype for each in tensors]
        described = (*[blank(x, dtype)] * count, *map(blank, shapes, dtypes))
        try:
            if program := stand_in.traced(module, ((TENSOR,) * count, (), None, ()), described, ""):
                return unfit_program(program) or program
        except Exception as error:
            errors.append(error)
    refusal = next((each for each in errors if isinstance(each, FusionError)), None)
    return str(refusal or "its forward runs on none of the shapes that its parameters and settings suggest")

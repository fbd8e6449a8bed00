"""Decides, before a module has had any input, whether it is a norm: by tracing it on shapes that it might be given."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..tracing.assembly import Program
from ..tracing.cache import Attempt, Refusal, attempt
from ..tracing.errors import FusionError, Unfollowed, UnknownOp
from ..tracing.tensor_meta import TensorMeta
from .patched_forward import unfit_program

Shape = tuple[int, ...]
ANY_WIDTH, OTHER_SIZES = 48, (2, 3, 5, 7)
CPU = torch.device("cpu")
NO_SHAPE = "its forward runs on none of the shapes that its parameters and settings suggest"


class Guess(NamedTuple):
    x: Shape
    # The parameters are given this shape, since sharding and offloading may have emptied them.
    parameters: Shape | None = None


def shape_of(tensor: Tensor) -> Shape:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))  # DeepSpeed keeps the whole shape there.


def tensors_of(module: nn.Module) -> list[Tensor]:
    loose = [value for each in module.modules() for value in vars(each).values() if isinstance(value, Tensor)]
    return [*module.parameters(), *module.buffers(), *loose]


def core_shapes(module: nn.Module) -> list[Shape]:
    """Returns the sizes that x's normalised axes may have, from the module's tensors and from its settings."""
    settings = [value for each in module.modules() for name, value in vars(each).items() if not name.startswith("_")]
    listed = [[shape] if type(shape) is int else shape for shape in (*map(shape_of, tensors_of(module)), *settings)]
    whole = [shape for shape in listed if isinstance(shape, tuple | list) and all(type(each) is int for each in shape)]
    found = [core for shape in whole if 0 not in shape and (core := tuple(size for size in shape if size > 1))]
    return list(dict.fromkeys([*list(dict.fromkeys(found))[:4], (ANY_WIDTH,)]))


def guesses(module: nn.Module) -> Iterator[Guess]:
    cores, own = core_shapes(module), [*map(shape_of, tensors_of(module))]
    pairs = [] if any(0 in shape for shape in own) else [(core, None) for core in cores]
    for core, parameters in (*pairs, *((each, each) for each in cores if set(own) - {each})):
        yield Guess((*OTHER_SIZES[:2], *core), parameters)
        yield from (Guess((2, *core, *OTHER_SIZES[1:count]), parameters) for count in (3, 2, 4) if len(core) == 1)
        yield from (Guess((*OTHER_SIZES[:count], *core), parameters) for count in (3, 1))
    # A parameter may also have one number for each head.
    yield from (Guess((*OTHER_SIZES[:2], *core, ANY_WIDTH)) for core, _ in pairs if core in own and len(core) == 1)


def tensor_counts(forward: Any) -> list[int]:
    """Returns how many tensors a call may pass: x, and perhaps a gate or a residual."""
    parameters = [each for each in inspect.signature(forward).parameters.values() if each.kind < each.VAR_POSITIONAL]
    required = max(1, sum(each.default is each.empty for each in parameters) - 1)
    return [required + 1, required] if len(parameters) > required + 1 else [required]


def call_of(module: nn.Module, count: int) -> Any:
    return type(module).forward, (module, *[torch.empty(0, device="meta")] * count), {}


def trace_guess(
    module: nn.Module, guess: Guess, count: int, dtypes: tuple[torch.dtype, torch.dtype], device: torch.device = CPU
) -> Attempt:
    """Traces the forward on `count` contiguous inputs. `dtypes` are those of the inputs and of the parameters."""

    def describe(tensors: Sequence[Tensor]) -> TensorMeta:
        if len(tensors) <= count:
            return TensorMeta.dense(dtypes[0], device, guess.x)
        dtype = dtypes[1] if tensors[-1].is_floating_point() else tensors[-1].dtype
        return TensorMeta.dense(dtype, device, guess.parameters or shape_of(tensors[-1]))

    return attempt(call_of(module, count), describe, "none")


class Prober:
    """Examines a model's modules. One that reads the same as an earlier one of its class is not traced again."""

    def __init__(self) -> None:
        self.known: dict[tuple[Any, ...], list[tuple[dict[Any, Any], Program | str]]] = defaultdict(list)

    def examine(self, module: nn.Module) -> Program | str:
        """Returns the module's formula in 16 bits, where rounding shows; or why it has none."""
        tensors = tensors_of(module)
        dtype = torch.float16 if any(each.dtype == torch.float16 for each in tensors) else torch.bfloat16
        alike = self.known[(type(module), dtype, tuple(map(shape_of, tensors)), tuple(core_shapes(module)))]
        for guards, verdict in alike:
            if all(guard(*call_of(module, count)) is not None for (_, count), guard in guards.items()):
                return verdict
        guards, refusals = {}, list[Refusal]()
        for count, guess in product(tensor_counts(type(module).forward), guesses(module)):
            scenario, _, outcome = trace_guess(module, guess, count, (dtype, dtype))
            guards[scenario.key, count] = scenario.guard
            if isinstance(outcome, Program):
                verdict = unfit_program(outcome) or outcome
                break
            refusals.append(outcome)
        else:
            telling = [each for kind in (UnknownOp, FusionError, Unfollowed) for each in refusals if each.kind is kind]
            verdict = telling[0].reason if telling else NO_SHAPE
        alike.append((guards, verdict))
        return verdict

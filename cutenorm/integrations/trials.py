"""Runs a CPU copy of a module, with random parameters, and compares a recipe with it."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .observer import Mismatch, Observer
from .recipe import PROFILE, Recipe, Signature

FP32 = torch.float32
HALVES = (torch.bfloat16, torch.float16)
# The rows of an fp32 probe have these sizes, so that any eps decides the result of some row, and none that of others.
ROW_SCALES = (1e-3, 1.0, 1e-7, 1e-6, 1e-5, 1e-4, 3e-3, 1e-2, 0.1, 30.0, 1e3)
FP32_TOLERANCE = 2e-5
LEADING_SIZES = {0: (), 1: (13,), 2: (3, 5), 3: (2, 3, 2)}


class DoesNotRun(Mismatch):
    """The module refuses this input, so nobody calls it that way."""


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in {**module._parameters, **module._buffers}.items() if tensor is not None}


def cpu_copy(module: nn.Module, dtypes: tuple[torch.dtype, ...] | None = None, training: bool = False) -> nn.Module:
    """With no hooks, and new values: the real ones may be all ones, sharded or on the meta device."""
    blank, generator = nn.Module(), torch.Generator().manual_seed(0)
    copy = object.__new__(type(module))
    copy.__dict__.update(module.__dict__ | blank.__dict__ | {"training": training, PROFILE: None})
    copy._modules = {name: child and cpu_copy(child, training=training) for name, child in module._modules.items()}
    copy._parameters = dict.fromkeys([*module._parameters, *module._buffers])
    for index, (name, tensor) in enumerate(own_tensors(module).items()):
        values = 0.25 + torch.randn(tuple(tensor.shape), generator=generator, dtype=FP32, device="cpu")
        copy._parameters[name] = nn.Parameter(values.to(dtypes[index] if dtypes else FP32))
    return copy


def close(actual: Tensor, wanted: Tensor, tolerance: float) -> bool:
    """Relative to each row's size. Both have their rows along the last axis."""
    actual, wanted = actual.float(), wanted.float()
    return bool(((actual - wanted).abs() <= tolerance * wanted.abs().amax(-1, keepdim=True)).all())


@dataclass
class Trial:
    """One run of the module."""

    module: nn.Module
    x: Tensor
    gate: Tensor | None
    y: Tensor
    observer: Observer

    @staticmethod
    def run(
        template: nn.Module, signature: Signature, core: tuple[int, ...], axis: int, training: bool = False
    ) -> "Trial":
        count, generator = len(signature.order) - len(core), torch.Generator().manual_seed(1)
        leading = LEADING_SIZES.get(count, (3,) + (2,) * (count - 1))
        exact = {signature.dtype, *signature.parameter_dtypes, signature.gate_dtype or FP32} == {FP32}
        scales = torch.tensor(
            list(itertools.islice(itertools.cycle(ROW_SCALES if exact else [1.0]), math.prod(leading)))
        )

        def probe(scale: Tensor | float, dtype: torch.dtype, order: tuple[int, ...]) -> Tensor:
            values = (scale * (0.5 + torch.randn(*leading, *core, generator=generator, dtype=FP32))).movedim(-1, axis)
            return torch.empty_permuted(values.shape, order, dtype=dtype).copy_(values)

        x = probe(scales.view(*leading, *[1] * len(core)), signature.dtype, signature.order)
        gate = probe(1.5, signature.gate_dtype, signature.gate_order or ()) if signature.gate_dtype else None
        module, observer = cpu_copy(template, signature.parameter_dtypes, training), Observer(signature.autocast)
        arguments = [x] if gate is None else [x, gate]
        try:
            with torch.inference_mode(), observer:
                y = module.forward(*arguments)
        except Mismatch:
            raise
        except Exception as error:
            raise DoesNotRun(f"it fails on a probe input: {type(error).__name__}: {error}"[:120]) from error
        if not isinstance(y, Tensor) or y.shape != x.shape:
            raise DoesNotRun("it does not return one tensor of x's shape")
        if any(tensor._version > 1 for tensor in arguments):
            raise Mismatch("it changes its input")
        return Trial(module, x, gate, y, observer)

    def agrees(self, recipe: Recipe, tolerance: float) -> bool:
        with torch.no_grad():
            rows = recipe.geometry.rows
            return close(rows(recipe.apply(own_tensors(self.module), self.x, self.gate)), rows(self.y), tolerance)

    def gradients_agree(self, recipe: Recipe) -> bool:
        arguments = [tensor.detach().requires_grad_() for tensor in (self.x, self.gate) if tensor is not None]
        leaves, dy = (
            [*arguments, *self.module.parameters()],
            torch.randn(self.y.shape, generator=torch.Generator().manual_seed(2)),
        )
        outputs = (
            self.module.forward(*arguments),
            recipe.apply(own_tensors(self.module), arguments[0], arguments[1] if arguments[1:] else None),
        )
        if not outputs[0].requires_grad:
            return False
        theirs, ours = (torch.autograd.grad(y, leaves, dy, materialize_grads=True) for y in outputs)
        return all(close(a.flatten(), b.flatten(), 50 * FP32_TOLERANCE) for a, b in zip(ours, theirs, strict=True))

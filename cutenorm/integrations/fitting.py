"""Finds the recipe that does what a module does, by running a CPU copy of it with random parameters."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..ops.options import Options
from .observer import Mismatch, Observer
from .recipe import PROFILE, Geometry, Recipe, Signature, memory_order

FP32 = torch.float32
HALVES = (torch.bfloat16, torch.float16)
# The rows of an fp32 probe have these sizes, so that any eps decides the result of some row, and none that of others.
ROW_SCALES = (1e-3, 1.0, 1e-7, 1e-6, 1e-5, 1e-4, 3e-3, 1e-2, 0.1, 30.0, 1e3)
FP32_TOLERANCE = 2e-5
HALF_TOLERANCE = 0.04  # five bf16 steps: the module may round each of its own steps
LEADING_SIZES = {0: (), 1: (13,), 2: (3, 5), 3: (2, 3, 2)}
ANY_WIDTH = 40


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
            return close(rows(recipe.apply(self.module, self.x, self.gate)), rows(self.y), tolerance)

    def gradients_agree(self, recipe: Recipe) -> bool:
        arguments = [tensor.detach().requires_grad_() for tensor in (self.x, self.gate) if tensor is not None]
        leaves, dy = (
            [*arguments, *self.module.parameters()],
            torch.randn(self.y.shape, generator=torch.Generator().manual_seed(2)),
        )
        outputs = (
            self.module.forward(*arguments),
            recipe.apply(self.module, arguments[0], arguments[1] if arguments[1:] else None),
        )
        if not outputs[0].requires_grad:
            return False
        theirs, ours = (torch.autograd.grad(y, leaves, dy, materialize_grads=True) for y in outputs)
        return all(close(a.flatten(), b.flatten(), 50 * FP32_TOLERANCE) for a, b in zip(ours, theirs, strict=True))


def settings(module: nn.Module, kind: type) -> list:
    return [value for name, value in vars(module).items() if type(value) is kind and not name.startswith("_")]


def core_shapes(template: nn.Module) -> list[tuple[int, ...]]:
    """The shapes that x's normalised axes may have."""
    if tensors := list(own_tensors(template).values()):
        return [tuple(size for size in tensors[0].shape if size != 1) or (1,)]
    shapes = [
        *settings(template, tuple),
        *settings(template, torch.Size),
        *((width,) for width in settings(template, int)),
    ]
    usable = [shape for shape in shapes if shape and all(type(size) is int and size > 1 for size in shape)]
    return [(ANY_WIDTH,), *(tuple(shape) for shape in usable if math.prod(shape) <= 2**20)]


def hypotheses(trial: Trial, core: tuple[int, ...], axis: int) -> Iterator[Recipe]:
    geometries, width = [Geometry(axis)], core[-1]
    if axis == -1 and len(core) > 1:
        geometries.append(Geometry(span=len(core)))
    elif axis == -1:
        counts = [
            count
            for size in settings(trial.module, int)
            if 1 < size < width and width % size == 0
            for count in (size, width // size)
        ]
        geometries += [Geometry(groups=count) for count in dict.fromkeys(counts)]
    roles = dict.fromkeys(itertools.permutations([*own_tensors(trial.module), None, None], 2))
    gates = itertools.product(("silu", "sigmoid"), (False, True)) if trial.gate is not None else [("silu", False)]
    epsilons = dict.fromkeys([*(number for number in trial.observer.numbers if 0 <= number <= 1), 0.0])
    for geometry, (weight, bias), (activation, first), eps, center in itertools.product(
        geometries, roles, gates, epsilons, (False, True)
    ):
        for offset in (0.0, 1.0) if weight else (0.0,):
            options = Options(center, eps, offset, gate_activation=activation, gate_first=first)
            yield Recipe(geometry, options, weight, bias, trial.gate is not None)


def fit_formula(template: nn.Module, signature: Signature, core: tuple[int, ...], axis: int) -> Recipe:
    """The maths, found in fp32, where rounding is out of the way."""
    trial = Trial.run(template, signature, core, axis)
    for recipe in hypotheses(trial, core, axis):
        try:
            if not trial.agrees(recipe, FP32_TOLERANCE):
                continue
        except (ValueError, RuntimeError, IndexError):  # a parameter's shape does not suit this role
            continue
        if not Trial.run(template, signature, core, axis, training=True).agrees(recipe, FP32_TOLERANCE):
            raise Mismatch("it computes something else in training")
        if not trial.gradients_agree(recipe):
            raise Mismatch("its gradients are not those of its formula")
        return recipe if recipe.weight or recipe.bias else with_width_rule(template, signature, core, recipe)
    raise Mismatch("its output fits no variant of RMSNorm or LayerNorm")


def with_width_rule(template: nn.Module, signature: Signature, core: tuple[int, ...], recipe: Recipe) -> Recipe:
    """With no parameter to fix the width, a module either takes any width or refuses all but one."""
    try:
        wider = Trial.run(template, signature, (*core[:-1], 2 * core[-1]), recipe.geometry.axis)
    except DoesNotRun:
        return replace(recipe, fixed_shape=core[-recipe.geometry.span :])
    if not wider.agrees(recipe, FP32_TOLERANCE):
        raise Mismatch("its formula changes with the width of its input")
    return recipe


def sorted_values(tensor: Tensor) -> Tensor:
    """The same for a tensor and any permutation or exact cast of it."""
    return tensor.flatten().float().sort().values


def fit_rounding(trial: Trial, recipe: Recipe) -> Recipe:
    """Looks among the module's intermediate results for the normalised row, and for other things that it rounds."""
    options, rows, results = recipe.options, recipe.geometry.rows, trial.observer.results
    if options.eps not in (0.0, *trial.observer.numbers):  # it may be the epsilon of x's dtype
        options = options._replace(eps=torch.finfo(trial.x.dtype).eps)
    bare = replace(recipe, weight=None, bias=None, options=options._replace(weight_offset=0.0, out_dtype=FP32))
    n = rows(bare.apply(trial.module, trial.x, trial.gate if options.gate_first else None))

    def holds(result: Tensor, values: Tensor, tolerance: float) -> bool:
        """The module may have its rows in a shape of its own."""
        shapes = [result] + ([rows(result.reshape(trial.x.shape))] if result.numel() == trial.x.numel() else [])
        return any(
            view.numel() == values.numel() and close(view.reshape(values.shape), values, tolerance) for view in shapes
        )

    halves = [result for result in results if result.dtype in HALVES]
    rounded_n = [result for result in halves if holds(result, n, HALF_TOLERANCE)]
    round_to = rounded_n[0].dtype if rounded_n else None
    known = [
        *rounded_n[:1],
        trial.y,
        trial.x,
        *trial.module.parameters(),
        *([] if trial.gate is None else [trial.gate]),
    ]
    values = [sorted_values(tensor) for tensor in known]
    drops = not all(any(torch.equal(found, each) for each in values) for found in map(sorted_values, halves))
    if round_to == trial.y.dtype and not (recipe.weight or recipe.bias or recipe.gated):
        round_to = None
    y_order = memory_order(rows(trial.y))
    order = None if y_order == memory_order(rows(trial.x)) else y_order
    return replace(
        recipe, options=options._replace(round_to=round_to, out_dtype=trial.y.dtype, order=order), drops_rounding=drops
    )


def fit(template: nn.Module, signature: Signature) -> Recipe:
    rank = len(signature.order)
    in_fp32 = Signature(
        FP32,
        signature.order,
        signature.gate_dtype and FP32,
        signature.gate_order,
        (FP32,) * len(signature.parameter_dtypes),
        None,
    )
    failures: list[Mismatch] = []
    for core in (core for core in core_shapes(template) if len(core) <= rank):
        for axis in [-1, *range(1, rank - 1)] if len(core) == 1 else [-1]:
            try:
                formula = fit_formula(template, in_fp32, core, axis)
            except Mismatch as failure:
                failures += [failure] if axis in (-1, 1) else []  # other axes run by accident of broadcasting
                continue
            trial = Trial.run(template, signature, core, axis)
            recipe = fit_rounding(trial, formula)
            if (
                not trial.agrees(recipe, HALF_TOLERANCE)
                or recipe.apply(trial.module, trial.x, trial.gate).stride() != trial.y.stride()
            ):
                raise Mismatch(f"it computes something else, or has other strides, with {signature}")
            return recipe
    raise min(failures, key=lambda failure: isinstance(failure, DoesNotRun), default=DoesNotRun("x has too few axes"))

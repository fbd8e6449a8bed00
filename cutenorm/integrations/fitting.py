"""Finds the recipe that does what a module does: first its formula, then its rounding."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..options import Options
from ..runtime.operation import memory_order
from .observer import Mismatch
from .recipe import Geometry, Recipe, Signature
from .trials import FP32, FP32_TOLERANCE, HALVES, DoesNotRun, Trial, close, own_tensors

HALF_TOLERANCE = 0.04  # five bf16 steps: the module may round each of its own steps
ANY_WIDTH = 40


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
    n = rows(bare.apply(own_tensors(trial.module), trial.x, trial.gate if options.gate_first else None))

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
                or recipe.apply(own_tensors(trial.module), trial.x, trial.gate).stride() != trial.y.stride()
            ):
                raise Mismatch(f"it computes something else, or has other strides, with {signature}")
            return recipe
    raise min(failures, key=lambda failure: isinstance(failure, DoesNotRun), default=DoesNotRun("x has too few axes"))

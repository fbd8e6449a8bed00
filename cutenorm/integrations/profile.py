"""What is known about one kind of module. Recipes are fitted when first needed, so a later `.to()` gets its own."""

import inspect
import math
import weakref
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple
from typing import Any, TypeVar

import torch
from torch import Tensor, is_autocast_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy

from ..ops.checks import FLOATS
from ..options import Options
from ..runtime.operation import memory_order
from ..torch_private import constant_under_dynamo
from .fitting import fit
from .observer import Mismatch
from .recipe import Geometry, Recipe, Signature
from .trials import FP32, DoesNotRun, cpu_copy, own_tensors

MOST_PARAMETER_ELEMENTS = 2**20
MODULE_INTERNALS = frozenset(vars(nn.Module()))
Result = TypeVar("Result")

profiles: "weakref.WeakValueDictionary[Hashable, Profile]" = weakref.WeakValueDictionary()
by_name: "weakref.WeakValueDictionary[str, Profile]" = weakref.WeakValueDictionary()


def isolated(function: Callable[..., Result], *arguments: Any) -> Result:
    """Autocast, grad mode, the default device and every kind of tracing belong to a thread, so use a new one."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def configuration(module: nn.Module) -> tuple[Any, ...]:
    """Equal for modules that differ only in the values of their parameters."""
    plain = (int, float, str, tuple, torch.dtype, type(None))
    attributes = [
        (name, repr(value) if isinstance(value, plain) else id(value))
        for name, value in vars(module).items()
        if name not in MODULE_INTERNALS
    ]
    shapes = [(name, is_lazy(tensor) or tuple(tensor.shape)) for name, tensor in own_tensors(module).items()]
    return type(module), *attributes, *shapes, *map(configuration, module.children())


def check_structure(module: nn.Module) -> None:
    tensors = own_tensors(module).values()
    if "forward" in vars(module):
        raise Mismatch("something else has replaced its forward")
    if any(own_tensors(child) for child in module.modules() if child is not module):
        raise Mismatch("its submodules have parameters")
    if any(is_lazy(tensor) for tensor in tensors):
        raise Mismatch("its parameters are not made yet")
    if len(tensors) > 2 or any(
        not t.is_floating_point() or not 0 < math.prod(t.shape) <= MOST_PARAMETER_ELEMENTS for t in tensors
    ):
        raise Mismatch("its parameters and buffers are not a weight and a bias")


class Profile:
    """Raises Mismatch unless every way of calling the module that runs at all has a recipe."""

    def __init__(self, module: nn.Module) -> None:
        self.template, self.tensor_names = cpu_copy(module), tuple(own_tensors(module))
        self.arguments = inspect.signature(self.template.forward)
        self.recipes: dict[tuple[Any, ...], Recipe | str] = {}
        self.name = hex(id(self))
        by_name[self.name] = self
        parameters = list(self.arguments.parameters.values())
        if not 1 <= len(parameters) <= 2 or any(each.kind is not each.POSITIONAL_OR_KEYWORD for each in parameters):
            raise Mismatch(f"its forward takes ({', '.join(self.arguments.parameters)}), not x and perhaps a gate")
        self.input_name, self.gate_name = parameters[0].name, parameters[1].name if parameters[1:] else None
        self.rank = self.first_rank(gated=bool(self.gate_name))
        if self.gate_name:
            with suppress(DoesNotRun):  # the gate may be required
                self.first_rank(gated=False)

    @staticmethod
    def of(module: nn.Module) -> "Profile":
        check_structure(module)
        key = configuration(module)
        profile = profiles[key] = profiles.get(key) or isolated(Profile, module)
        return profile

    def plain_signature(self, rank: int, dtype: torch.dtype, gated: bool) -> Signature:
        order = tuple(range(rank))
        return Signature(
            dtype, order, dtype if gated else None, order if gated else None, (dtype,) * len(self.tensor_names), None
        )

    def first_rank(self, gated: bool) -> int:
        ranks: list[int] = []
        refusals = []
        for rank in (3, 4, 2, 5):
            try:
                if rank < 5 or not ranks:
                    fit(self.template, self.plain_signature(rank, FP32, gated))
                    ranks.append(rank)
            except DoesNotRun as refusal:
                refusals.append(refusal)
        if not ranks:
            raise refusals[0]
        return ranks[0]

    def recipe(self, signature: tuple[Any, ...]) -> Recipe | str:
        """A string says why there is none."""
        if signature not in self.recipes:
            described = Signature(*signature)
            dtypes = {described.dtype, described.gate_dtype or FP32, *described.parameter_dtypes}
            try:
                if unsupported := dtypes.difference(FLOATS):
                    raise Mismatch(f"cutenorm has no kernels for {', '.join(map(str, unsupported))}")
                self.recipes[signature] = isolated(fit, self.template, described)
            except Mismatch as mismatch:
                self.recipes[signature] = str(mismatch)
        return self.recipes[signature]

    def recipe_for(self, tensors: Mapping[str, Tensor], x: Tensor, gate: Tensor | None) -> Recipe | str:
        device = "cuda" if x.is_cuda else "cpu"
        gate_dtype = gate_order = None
        if gate is not None:
            gate_dtype, gate_order = gate.dtype, memory_order(gate if gate.dim() == x.dim() else x)
        dtypes, autocast = (
            tuple([each.dtype for each in tensors.values()]),
            device if is_autocast_enabled(device) else None,
        )
        signature = x.dtype, memory_order(x), gate_dtype, gate_order, dtypes, autocast
        if not is_dynamo_compiling():
            return self.recipes.get(signature) or self.recipe(signature)
        fields = recipe_as_constants(self.name, signature)
        return fields if isinstance(fields, str) else Recipe(Geometry(*fields[0]), Options(*fields[1]), *fields[2:])


@constant_under_dynamo
def recipe_as_constants(profile_name: str, signature: tuple[Any, ...]) -> Any:
    """Dynamo takes tuples of numbers and strings as constants, but not objects with methods."""
    recipe = by_name[profile_name].recipe(signature)
    return (
        recipe
        if isinstance(recipe, str)
        else tuple(tuple(field) if isinstance(field, tuple) else field for field in astuple(recipe))
    )

"""`patch` and `unpatch`. A patched module is the same object, with a subclass of its class that replaces `forward`."""

import dis
import inspect
from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .observer import Mismatch
from .profile import Profile, configuration
from .recipe import PROFILE
from .report import Entry, Report
from .trials import HALVES, own_tensors


def new_patched(original: Any) -> nn.Module:
    """Pickles of whole patched models name this function."""
    return object.__new__(patched_class(original))


@cache
def patched_class(original: Any) -> type:
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Tensor:
        profile = self._cutenorm_profile
        if profile is None:
            return original.forward(self, *arguments, **keywords)
        if len(arguments) == 1 and not keywords:
            x, gate, expected = arguments[0], None, 1
        else:
            given = dict(zip((profile.input_name, profile.gate_name), arguments, strict=False), **keywords)
            x, gate = given.get(profile.input_name), given.get(profile.gate_name)
            expected = 2 if profile.gate_name and profile.gate_name in given else 1
        if not isinstance(x, Tensor) or len(arguments) + len(keywords) > expected:
            raise TypeError(f"{original.__name__} takes {profile.arguments}, and {profile.input_name} must be a tensor")
        tensors = {name: getattr(self, name) for name in profile.tensor_names}
        recipe = profile.recipe_for(tensors, x, gate)
        if not isinstance(recipe, str):
            return recipe.apply(tensors, x, gate)
        if x.is_cuda:
            raise RuntimeError(
                f"cutenorm cannot stand in for {original.__name__} on this input: {recipe}. Use cutenorm.unpatch."
            )
        return original.forward(self, *arguments, **keywords)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return new_patched, (original,), {name: value for name, value in vars(self).items() if name != PROFILE}

    def restore(self: Any, state: dict[str, Any]) -> None:
        self.__class__ = original
        original.__setstate__(self, state)
        attach(self, Profile.of(self))

    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "__setstate__": restore,
        PROFILE: None,
        "_cutenorm_original": original,
    }
    return type(original.__name__, (original,), members | {"__module__": original.__module__})


def attach(module: nn.Module, profile: Profile) -> None:
    original: Any = type(module)
    module.__class__ = patched_class(original)
    vars(module)[PROFILE] = profile


def detach(module: nn.Module) -> None:
    """If a wrapper such as FSDP has subclassed our class since, it stays, and defers to the original."""
    vars(module).pop(PROFILE, None)
    module.__class__ = vars(type(module)).get("_cutenorm_original", type(module))


@cache
def children_read_directly(parent: type) -> set[str]:
    """The attributes whose weight or bias a class's methods use, as a fused fast path does."""
    found = set()
    for name, method in inspect.getmembers(parent, inspect.isfunction):
        if "init" not in name and not hasattr(nn.Module, name) or name == "forward":
            loads = [
                step.argval if step.opname == "LOAD_ATTR" else None
                for step in dis.get_instructions(inspect.unwrap(method))
            ]
            for child, tensor, after in zip(loads, loads[1:], loads[2:], strict=False):
                if child and tensor in ("weight", "bias") and after not in ("dtype", "device", "shape"):
                    found.add(child)
    return found


def describe(model: nn.Module, name: str, module: nn.Module, profile: Profile) -> Entry:
    """Rounding shows only in 16 bits, so an fp32 module is described as it would be in bf16."""
    dtype = next((tensor.dtype for tensor in own_tensors(module).values() if tensor.dtype in HALVES), torch.bfloat16)
    signature = profile.plain_signature(profile.rank, dtype, bool(profile.gate_name))
    recipe = profile.recipe(signature)
    if isinstance(recipe, str):  # some keep their parameters in fp32
        recipe = profile.recipe(signature._replace(parameter_dtypes=(torch.float32,) * len(profile.tensor_names)))
    if isinstance(recipe, str):
        raise Mismatch(recipe)
    notes = ["in 16 bits it rounds other steps too, which now stay in fp32"] * recipe.drops_rounding
    parent_name, _, own_name = name.rpartition(".")
    parent: Any = type(model.get_submodule(parent_name))
    if own_name in children_read_directly(parent):
        notes.append(f"{parent.__name__} reads its parameters, and may bypass it")
    return Entry(name, type(module).__name__, str(recipe), "; ".join(notes))


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def patch(model: nn.Module) -> Report:
    """Makes every module of `model` that computes a norm run cutenorm's kernels, in place, with the same maths."""
    check_model(model)
    unpatch(model)
    report = Report()
    refusals: dict[Hashable, str] = {}
    replaced_parents: list[str] = []  # their children no longer run
    for name, module in model.named_modules():
        kind = type(module).__name__
        if any(name.startswith(f"{outer}.") or not outer for outer in replaced_parents):
            continue
        try:
            if refusals.get(key := configuration(module)):
                raise Mismatch(refusals[key])
            profile = Profile.of(module)
            report.entries.append(describe(model, name, module, profile))
            attach(module, profile)
            replaced_parents += [name] * bool(module._modules)
        except Mismatch as mismatch:
            refusals[key] = str(mismatch)
            if "norm" in f"{kind} {name.rpartition('.')[2]}".lower() and not isinstance(module, nn.Identity):
                report.entries.append(Entry(name, kind, None, str(mismatch)))
            else:
                report.other_modules += 1
    return report


def unpatch(model: nn.Module) -> None:
    """Gives every patched module of `model` its own forward back."""
    check_model(model)
    for module in model.modules():
        detach(module)

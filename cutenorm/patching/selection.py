"""`patch` and `unpatch`: which modules of a model are taken."""

import dis
import inspect
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from ..ops.checks import whole_number
from ..tracing.assembly import Program
from .probe import Prober
from .report import Entry, Report
from .subclassing import attach, bound_forwards, detach
from .variant_name import variant_name

Skip = str | type | nn.Module


@cache
def children_read_directly(parent: type) -> set[str]:
    """Returns the attributes whose weight or bias a class's methods use, as a fused fast path does."""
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


def notes_on(model: nn.Module, name: str) -> str:
    parent_name, _, own_name = name.rpartition(".")
    parent: Any = type(model.get_submodule(parent_name))
    return f"{parent.__name__} reads its parameters, and may bypass it" * (own_name in children_read_directly(parent))


def structural_refusal(module: nn.Module) -> str | None:
    if type(module).__module__.startswith("cutenorm."):
        return "it runs cutenorm already"
    if "forward" in vars(module) and not bound_forwards(module):
        return "something else has replaced its forward"
    if any(next(child.parameters(), None) is not None for child in module.children()):
        return "its submodules have parameters"
    return "its parameters are not made yet" if any(map(is_lazy, module.parameters())) else None


def skipped_modules(model: nn.Module, skip: Skip | Iterable[Skip]) -> set[nn.Module]:
    found: set[nn.Module] = set()
    for item in skip if isinstance(skip, Iterable) and not isinstance(skip, str | nn.Module) else [skip]:
        if not isinstance(item, str | type | nn.Module):
            raise TypeError(f"skip takes names, classes and modules, not {type(item).__name__}")
        chosen = [
            module
            for name, module in model.named_modules(remove_duplicate=False)
            if module is item
            or (isinstance(item, str) and fnmatchcase(name, item))
            or (isinstance(item, type) and isinstance(module, item))
        ]
        if not chosen and not isinstance(item, type):
            raise ValueError(f"skip has {item!r:.100}, which is no module of the model")
        found.update(inner for module in chosen for inner in module.modules())
    return found


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def patch(
    model: nn.Module, *, skip: Skip | Iterable[Skip] = (), keep_16_bit: bool = False, min_elements: int = 2**24
) -> Report:
    """Makes every module of `model` that computes a norm run cutenorm's kernels, in place, with the same maths.

    `skip` names modules to leave alone, with all that is in them: by name or wildcard, by class, or themselves.
    With `keep_16_bit`, a norm that would give fp32 under autocast gives autocast's dtype. A module that is one kernel
    in torch too trains on fewer than `min_elements` with its own forward, which takes the host less time.
    """
    check_model(model)
    if (min_elements := whole_number("min_elements", min_elements)) < 0:
        raise ValueError(f"min_elements must be at least 0, not {min_elements}")
    left_alone, report, prober = skipped_modules(model, skip), Report(), Prober()
    unpatch(model)
    taken: set[nn.Module] = set()  # The children of a replaced module no longer run.
    for name, module in model.named_modules():
        if module in taken:
            continue
        kind = type(module).__name__
        refusal = "it is in skip" if module in left_alone else structural_refusal(module)
        found = refusal or prober.examine(module)
        if isinstance(found, Program):
            report.entries.append(Entry(name, kind, variant_name(found), notes_on(model, name)))
            attach(module, keep_16_bit, min_elements if found.is_one_kernel else 0)
            taken.update(module.modules())
        elif "norm" in f"{kind} {name.rpartition('.')[2]}".lower() and not isinstance(module, nn.Identity):
            report.entries.append(Entry(name, kind, None, found))
        else:
            report.other_modules += 1
    return report


def unpatch(model: nn.Module) -> None:
    """Gives every patched module of `model` its own forward back."""
    check_model(model)
    for module in model.modules():
        detach(module)

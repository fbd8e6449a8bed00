"""A fused function inside torch.compile.

Dynamo runs `next_step` for real while it compiles, and traces the guard that this returns. All that the guard reads
thus becomes a guard of Dynamo's own. A trace gets only descriptions of tensors here, so when it meets a tensor that it
was not told of, it stops; the guard so far fetches that tensor, and the next trace knows it.
"""

import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..ops.checks import concrete
from ..torch_private import constant_under_dynamo
from .assembly import Program
from .cache import Refusal, attempt, is_final
from .errors import FusionError, Unfollowed
from .programs import run_program
from .tensor_meta import ATTEMPTS, DynamicAxes, TensorMeta, all_described

TENSOR = "a tensor"
# Dynamo passes only constants to `next_step`, so a fused function is found by a name, and so is a guard.
fused_by_name: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
guards, guard_names = SimpleNamespace(), dict[Any, str]()


class NewTensor(Unfollowed):
    """A trace has met a tensor of which it has no description."""


def outlined(value: Any) -> tuple[Any, ...]:
    return (TENSOR, value.requires_grad) if isinstance(value, Tensor) else (None, value)


def placeholder(outline: tuple[Any, ...]) -> Any:
    kind, value = outline
    return torch.empty(0, device="meta", requires_grad=value) if kind == TENSOR else value


def plain_tuples(value: Any) -> Any:
    return tuple(map(plain_tuples, value)) if isinstance(value, tuple) else value


@constant_under_dynamo
def next_step(
    name: str, outlines: tuple[Any, ...], keys: tuple[str, ...], metas: tuple[Any, ...], dynamic: DynamicAxes
) -> tuple[str, str, Any]:
    """Returns what to do ("run", "fetch", "retry", "raise" or "unfused"), a guard's name, and a program or a reason."""

    def describe(tensors: Sequence[Tensor]) -> TensorMeta:
        if len(tensors) > len(metas):
            raise NewTensor
        return TensorMeta(*metas[len(tensors) - 1])

    fused, values, split = fused_by_name[name], list(map(placeholder, outlines)), len(outlines) - len(keys)
    given = fused.function, tuple(values[:split]), dict(zip(keys, values[split:], strict=True))
    scenario, _, outcome = attempt(given, describe, dynamic)
    if not scenario.suits_dynamo:
        return "unfused", "", ""
    if isinstance(outcome, Refusal) and outcome.kind is not NewTensor:
        if dynamic != ATTEMPTS[-1] and not is_final(outcome):
            return "retry", "", ""
        if issubclass(outcome.kind, FusionError):
            return "raise", "", outcome.reason
        fused.warn_once(outcome.reason)
        return "unfused", "", ""
    if scenario.key not in guard_names:
        guard_names[scenario.key] = f"guard{len(guard_names)}"
        setattr(guards, guard_names[scenario.key], scenario.guard)
    return (
        ("run" if isinstance(outcome, Program) else "fetch"),
        guard_names[scenario.key],
        plain_tuples(outcome[: len(Program._fields)] if isinstance(outcome, Program) else ()),
    )


@constant_under_dynamo
def warn_of_guard(name: str) -> str:
    fused_by_name[name].warn_once("torch.compile does not see what it reads as Python does")
    return "unfused"


def as_constant(value: Any) -> Any:
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        return concrete(value)
    return type(value)([as_constant(each) for each in value]) if type(value) in (tuple, list) else value


def call_in_graph(name: str, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Runs a fused function while Dynamo traces it.

    Where the function cannot be followed, Dynamo traces it as it would any other.
    """
    arguments = tuple([as_constant(each) for each in arguments])
    keywords = {key: as_constant(each) for key, each in keywords.items()}
    values = [*arguments, *keywords.values()]
    outlines = tuple([outlined(each) for each in values])
    for dynamic in ATTEMPTS:
        action, tensors = "fetch", [each for each in values if isinstance(each, Tensor)]
        while action == "fetch":
            action, guard, found = next_step(name, outlines, tuple(keywords), all_described(tensors, dynamic), dynamic)
            if guard:
                tensors = getattr(guards, guard)(function, arguments, keywords)
                if tensors is None:
                    action = warn_of_guard(name)
        if action == "run":
            return run_program(Program(*found), tensors)
        if action == "raise":
            raise FusionError(found)
        if action == "unfused":
            break
    return function(*arguments, **keywords)

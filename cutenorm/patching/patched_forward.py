"""Runs a patched module's call as one formula, or decides that the module's own forward must."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled, nn

from ..cubins.bundle import BundleError
from ..formula.dtypes import dtype_name
from ..formula.text import from_text
from ..nn.functional import is_for_torch
from ..ops.checks import FLOATS
from ..ops.direct_path import PLAIN_TYPES
from ..torch_private import TRACING_TENSORS, dual_level, own_parameters
from ..tracing.assembly import Program
from ..tracing.cache import Caller, Refusal
from ..tracing.recogniser import count_norms
from ..tracing.trace import is_tracing, tracing_threads

# The reasons that have been given for each class, so that a model's hundred norms make one warning.
warned: "weakref.WeakKeyDictionary[type, set[str]]" = weakref.WeakKeyDictionary()
MOST_WARNINGS = 8  # One class gives no more warnings than this.


def unfit_program(program: Program) -> str | None:
    if not count_norms([output.node for output in from_text(program.formula).outputs]):
        return "it computes no LayerNorm, RMSNorm, GroupNorm or L2 norm"
    return "it has a dropout, whose mask would change" if program.masks else None


def objection(program: Program, tensors: Sequence[Tensor]) -> str | None:
    if is_for_torch(tensors[0]) or type(tensors[0]) in TRACING_TENSORS:
        return "a tracer is at work"
    for tensor in (tensors[index] for index, _ in program.operands):
        if (tensor.dim() and tensor.dtype not in FLOATS) or tensor.device.type not in ("cuda", "cpu"):
            return f"cutenorm has no kernels for {dtype_name(tensor.dtype)} on {tensor.device.type}"
    if program.transposes_groups:
        return "its GroupNorm changes the layout, which torch does faster"
    return "cutenorm has no forward-mode derivatives" if dual_level() >= 0 else unfit_program(program)


def trains_on_few(min_elements: int, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Tests for a call so small that the host sets its pace, and an autograd function in Python would slow it."""
    x: Any = arguments[1] if len(arguments) > 1 else next(iter(keywords.values()), None)
    if type(x) not in PLAIN_TYPES:
        return False
    for each in own_parameters(arguments[0]).values():
        if each is not None and each.requires_grad:
            return x.numel() < min_elements
    return x.requires_grad and x.numel() < min_elements


class PatchedForward(Caller):
    """The forward of one patched module. `function` is the code that it stands in for."""

    def __init__(self, function: Callable[..., Any], min_elements: int) -> None:
        super().__init__(objection)
        self.function, self.min_elements = function, min_elements

    def call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Runs the module's forward. The module is the first of the arguments."""
        is_small = self.min_elements and is_grad_enabled() and trains_on_few(self.min_elements, arguments, keywords)
        if is_small or (tracing_threads and is_tracing()):
            return self.function(*arguments, **keywords)
        try:
            outcome = self.run(self.function, arguments, keywords)
        except (BundleError, ValueError, TypeError) as error:  # Nothing is written yet, and torch may take the call.
            outcome = Refusal(str(error))
        if type(outcome) is not Refusal:
            return outcome
        result = self.function(*arguments, **keywords)  # If the input is bad, this is the error to see.
        if not any(map(is_for_torch, (*arguments, *keywords.values()))):
            warn_once(arguments[0], outcome.reason)
        return result


def warn_once(module: nn.Module, reason: str) -> None:
    given = warned.setdefault(type(module), set())
    if reason not in given and len(given) < MOST_WARNINGS:
        given.add(reason)
        warnings.warn(f"cutenorm leaves a call of {type(module).__name__} to its own forward: {reason}", stacklevel=4)
